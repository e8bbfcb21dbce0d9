"""The layout of any architecture, found by matching an unquantized GGUF's values with the model's.

ptq follows rows that were moved, columns that were reordered, and transposes. Any other tensor is taken from the
template, if it holds this very model's values: however they were moved, the count of each is as it was.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from ptq.export.gguf.conversion import tensor_name_map, usual_name
from ptq.export.gguf.placement import (
    EMBEDDING,
    HEAD,
    Constant,
    Layout,
    Placement,
    as_rows,
    block_of,
    is_in_language_model,
    row_count,
    stored_shapes,
)
from ptq.export.gguf.reader import FLOAT_TYPES, GgufFile
from ptq.model.skeleton import Skeleton, stored_twice
from ptq.probing.trial import NEVER_CALLED
from ptq.util.devices import CPU
from ptq.util.messages import PtqError, progress
from ptq.util.numbers import examples
from ptq.util.privacy import redact

VALUES_AT_ONCE = 2**22
# What a converter may do to the values: nothing, a norm's offset, or the decay of a state-space layer.
CONVERSIONS: tuple[Callable[[Tensor], Tensor], ...] = (
    lambda values: values,
    lambda values: values.float() + 1,
    lambda values: values + 1,
    lambda values: -values.float().exp(),
)
NORM_OFFSETS = (0.0, 1.0)
OUTDATED_KEYS = (
    "general.architecture",
    "general.file_type",
    "general.quantization_version",
    "general.alignment",
    "split.",
)


class MismatchError(PtqError):
    def __init__(self, path: Path, reason: str, remedy: str) -> None:
        super().__init__(f"{path} {reason}. {remedy}")
        self.reason = reason


def _counts(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Of each bfloat16 number, once the values are stored in `dtype`."""
    parts = (
        part.to(dtype).bfloat16().view(torch.int16).int() + 2**15 for part in values.flatten().split(VALUES_AT_ONCE)
    )
    return torch.stack([torch.bincount(part, minlength=2**16) for part in parts]).sum(0)


def _take(pools: dict[torch.dtype, Tensor], values: Tensor) -> bool:
    """Takes the values out of a pool that holds them all."""
    for convert in CONVERSIONS:
        for dtype, pool in pools.items():
            if (counts := _counts(convert(values), dtype)).le(pool).all():
                pool -= counts
                return True
    return False


def _unplaced_rows(skeleton: Skeleton, layout: Layout) -> dict[str, Tensor]:
    """By key, for each parameter that has a place: which of its rows have none."""
    unplaced: dict[str, Tensor] = {}
    for placement in layout.placements:
        sizes = [row_count(skeleton.model.get_parameter_or_buffer(name).shape) for name in placement.parameters]
        is_left = torch.ones(sum(sizes), dtype=torch.bool)
        is_left[slice(None) if placement.rows is None else placement.rows] = False
        if placement.name in (EMBEDDING, HEAD) and is_left.any():  # rows beyond the tokenizer's may be trimmed
            is_left[len(skeleton.source.load_tokenizer()) :] = False
        for name, own in zip(placement.parameters, is_left.split(sizes), strict=True):
            key = skeleton.keys[name]
            unplaced[key] = unplaced.get(key, own) & own
    return unplaced


def unaccounted_tensors(skeleton: Skeleton, layout: Layout) -> list[str]:
    """The keys of the language model's tensors whose values the file would not hold."""
    unused = {f"{layer}.weight" for layer, reason in skeleton.kept.items() if reason == NEVER_CALLED}
    parameters = dict(skeleton.model.named_parameters()).keys() - unused
    names = {key: name for name, key in skeleton.keys.items() if name in parameters} | skeleton.converted
    names = {key: name for key, name in names.items() if is_in_language_model(skeleton, name)}
    for copy, _ in stored_twice(skeleton):
        names.pop(copy, None)
    unplaced = _unplaced_rows(skeleton, layout)
    keys = [key for key in names if key not in unplaced or unplaced[key].any()]

    pools: dict[int | None, dict[torch.dtype, Tensor]] = defaultdict(dict)  # by block
    for name, constant in layout.constants.items():
        values = constant.read()
        pool = pools[block_of(name, "blk")]
        pool[values.dtype] = _counts(values, values.dtype) + pool.get(values.dtype, 0)
    lists = [entry.value for key, entry in layout.metadata.items() if key.startswith("xielu.")]
    settings = {value for values in lists for value in values}  # where one activation's learned numbers go
    missing = []
    # The largest go first, as a small tensor's values could be found among theirs by chance.
    for key in sorted(keys, key=lambda key: -skeleton.source.headers[key].numel()):
        values = skeleton.oriented(names[key], skeleton.source.read([key])[key])
        if values.numel() == 1 and values.item() in settings:
            continue
        pool = pools[block_of(names[key], skeleton.blocks_name)]
        if not _take(pool, as_rows(values)[unplaced[key]] if key in unplaced else values):
            missing.append(key)
    return missing


def _row_hashes(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """Of the rows' bits in `dtype`. The sums wrap around."""
    generator = torch.Generator().manual_seed(0)
    words = matrix.shape[1] * dtype.itemsize // 2
    factors = torch.randint(-(2**63), 2**63 - 1, (words,), generator=generator) | 1
    parts = matrix.split(max(1, VALUES_AT_ONCE // words))
    bits = (part.to(dtype).clone(memory_format=torch.contiguous_format).view(torch.int16) for part in parts)
    return torch.cat([(each * factors).sum(1) for each in bits])


class _Matcher:
    """A tensor is looked for among the parameters of its own block, or among those outside all blocks."""

    def __init__(self, skeleton: Skeleton, template: GgufFile) -> None:
        self.skeleton = skeleton
        self.template = template
        self.shapes = stored_shapes(skeleton)
        self.name_map = tensor_name_map(template.architecture, skeleton.depth)
        self.hashes: dict[tuple[str, torch.dtype], Tensor] = {}

    def _original(self, parameter: str) -> Tensor:
        (tensor,) = self.skeleton.source.read([self.skeleton.keys[parameter]]).values()
        return as_rows(self.skeleton.oriented(parameter, tensor))

    def _neighbours(self, name: str) -> list[str]:
        block = block_of(name, "blk")
        if block is None:
            return [parameter for parameter in self.shapes if not self.skeleton.is_in_block(parameter)]
        return [parameter for parameter in self.shapes if parameter.startswith(self.skeleton.prefix(block))]

    def _hashes_of(self, parameter: str, dtype: torch.dtype) -> Tensor:
        if (parameter, dtype) not in self.hashes:
            self.hashes[parameter, dtype] = _row_hashes(self._original(parameter), dtype)
        return self.hashes[parameter, dtype]

    def _ambiguous(self, name: str, parameters: Iterable[str]) -> PtqError:
        reason = f"has a {name} that matches {examples(list(parameters))} in more than one way"
        return MismatchError(self.template.path, reason, "Some of their values are equal, and ptq will not guess.")

    def _usually_named(self, name: str, parameters: list[str]) -> list[str]:
        return [parameter for parameter in parameters if self.name_map and usual_name(parameter, self.name_map) == name]

    def _owners(self, name: str, wanted: Tensor, dtype: torch.dtype, columns: int) -> list[str]:
        """The parameters that hold the wanted rows. A row that several hold, such as one of zeros, decides nothing."""
        candidates = [each for each in self._neighbours(name) if self.shapes[each][1:][-1:] == (columns,)]
        holds = {each: torch.isin(wanted, self._hashes_of(each, dtype)) for each in candidates}
        holders = sum((rows.int() for rows in holds.values()), torch.zeros(len(wanted), dtype=torch.int32))
        if not holders.all():
            return []
        owners = [each for each, rows in holds.items() if (rows & (holders == 1)).any()]
        holding_any = [each for each, rows in holds.items() if rows.any()]
        for choice in (owners, self._usually_named(name, holding_any)):
            if choice and torch.stack([holds[each] for each in choice]).any(0).all():
                return choice
        raise self._ambiguous(name, holding_any)

    def _place_rows(self, name: str, shape: tuple[int, ...], rows: Tensor) -> Placement | None:
        dtype = rows.dtype
        wanted = _row_hashes(rows, dtype)
        owners = self._owners(name, wanted, dtype, rows.shape[1])
        if not owners:
            return None
        stacked = torch.cat([self._hashes_of(owner, dtype) for owner in owners])
        if torch.equal(stacked, wanted):
            return Placement(name, shape, tuple(owners), dtype)
        ordered, order = stacked.sort()
        first = torch.searchsorted(ordered, wanted)
        is_repeated = torch.searchsorted(ordered, wanted, right=True) - first > 1
        same_position = torch.arange(len(wanted)).clamp(max=len(stacked) - 1)
        stays = stacked[same_position] == wanted
        if (is_repeated & ~stays).any():
            raise self._ambiguous(name, owners)
        return Placement(name, shape, tuple(owners), dtype, torch.where(stays, same_position, order[first]))

    def _place_columns(self, name: str, matrix: Tensor) -> Placement | None:
        wanted = _row_hashes(matrix.T, matrix.dtype)
        for parameter in self._neighbours(name):
            if self.shapes[parameter] == matrix.shape:
                ordered, order = _row_hashes(self._original(parameter).T, matrix.dtype).sort()
                if torch.equal(ordered, wanted.sort().values) and len(ordered.unique()) == len(ordered):
                    columns = order[torch.searchsorted(ordered, wanted)]
                    return Placement(name, tuple(matrix.shape), (parameter,), matrix.dtype, columns=columns)
        return None

    def place_matrix(self, name: str, shape: tuple[int, ...]) -> Placement | None:
        rows = self.template.dequantize(name, slice(None), CPU)
        if placement := self._place_rows(name, shape, rows):
            return placement
        if placement := self._place_rows(name, shape, as_rows(rows.view(shape).mT)):
            return replace(placement, is_transposed=True)
        return self._place_columns(name, rows) if len(shape) == 2 else None

    def _is_match(self, placement: Placement, values: Tensor) -> bool:
        original = torch.cat([self._original(parameter) for parameter in placement.parameters])
        moved = original if placement.rows is None else original[placement.rows]
        # A converter may add the offset before it widens the values, or after.
        sums = ((moved + placement.offset), (moved.float() + placement.offset))
        return any(torch.equal(total.to(values.dtype), values) for total in sums)

    def place_vector(self, name: str, size: int, dtype: torch.dtype, weight: Placement | None) -> Placement | None:
        """A bias moves as the rows of its `weight` do. Any other vector is the same, or one more."""
        values = self.template.dequantize(name, slice(None), CPU).flatten()
        if weight:
            biases = tuple(f"{layer}.bias" for layer in weight.layers)
            bias = Placement(name, (size,), biases, dtype, weight.rows)
            return bias if set(biases) <= self.shapes.keys() and self._is_match(bias, values) else None
        candidates = [each for each in self._neighbours(name) if self.shapes[each] == (size,)]
        tried = [
            Placement(name, (size,), (each,), dtype, None, offset) for each in candidates for offset in NORM_OFFSETS
        ]
        found = [placement for placement in tried if self._is_match(placement, values)]
        if len(found) > 1:
            parameters = [placement.parameters[0] for placement in found]
            named = self._usually_named(name, parameters)
            if len(named) != 1:
                raise self._ambiguous(name, parameters)
            return found[parameters.index(named[0])]
        return found[0] if found else None


def _open_template(path: Path) -> GgufFile:
    if not path.is_file():
        raise PtqError(f"There is no file {path} for --gguf-template.")
    template = GgufFile(path)
    if quantized := [name for name, tensor in template.tensors.items() if tensor.kind not in FLOAT_TYPES]:
        raise PtqError(f"{path} has quantized tensors, such as {quantized[0]}. Pass an F16, BF16 or F32 file.")
    return template


def _find_placements(skeleton: Skeleton, template: GgufFile) -> dict[str, Placement | None]:
    matcher = _Matcher(skeleton, template)
    found: dict[str, Placement | None] = {}
    matrices_first = sorted(template.tensors.items(), key=lambda entry: len(entry[1].shape) == 1)
    for name, tensor in progress(matrices_first, "Matching the template"):
        shape = tensor.shape
        dtype = FLOAT_TYPES[tensor.kind]
        if len(shape) > 1:
            found[name] = matcher.place_matrix(name, shape)
        else:
            weight = found.get(name.replace(".bias", ".weight")) if name.endswith(".bias") else None
            is_matrix = weight is not None and len(weight.shape) > 1
            found[name] = matcher.place_vector(name, shape[0], dtype, weight if is_matrix else None)
    return found


def _read_constant(template: GgufFile, name: str) -> Tensor:
    return template.dequantize(name, slice(None), CPU).view(template.tensors[name].shape)


def template_layout(skeleton: Skeleton, path: str | Path) -> Layout:
    """With the template's tokenizer. A tensor that has the model's values in another form is copied from it."""
    template = _open_template(Path(path).expanduser())
    skeleton.source.fetch()
    found = _find_placements(skeleton, template)
    placements = [placement for placement in found.values() if placement]
    sizes = {
        name: math.prod(tensor.shape) for name, tensor in template.tensors.items() if block_of(name, "blk") is not None
    }
    if 2 * sum(size for name, size in sizes.items() if found[name]) <= sum(sizes.values()):
        reason = f"has mostly other matrices than {skeleton.source.name}"
        raise MismatchError(template.path, reason, "Pass a GGUF of this very model.")
    constants = {}
    for name in (name for name, placement in found.items() if placement is None):
        tensor = template.tensors[name]
        constants[name] = Constant(tensor.shape, FLOAT_TYPES[tensor.kind], partial(_read_constant, template, name))
    metadata = {key: value for key, value in template.metadata.items() if not key.startswith(OUTDATED_KEYS)}
    for key, entry in metadata.items():
        if isinstance(entry.value, str) and not key.startswith("tokenizer."):
            metadata[key] = replace(entry, value=redact(entry.value))
    layout = Layout(template.architecture, placements, constants, metadata)
    if missing := unaccounted_tensors(skeleton, layout):
        remedy = "Pass a GGUF of this very model: for an adapter, of the model with the adapter merged."
        raise MismatchError(template.path, f"does not hold {skeleton.source.name}'s {examples(missing)}", remedy)
    return layout
