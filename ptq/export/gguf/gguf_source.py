"""A GGUF file as a Source: the original's architecture and tokenizer, with the file's weights."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ptq.export.gguf.layouts import find_layout
from ptq.export.gguf.placement import EMBEDDING, HEAD, LONG_FACTORS, Layout, Placement, as_rows, block_of, row_count
from ptq.export.gguf.reader import FLOAT_TYPES, GgufFile
from ptq.model.architecture import rope_settings
from ptq.model.skeleton import Skeleton
from ptq.sources.source import WrappedSource
from ptq.util.devices import CPU
from ptq.util.messages import PtqError

ROWS_AT_ONCE = 2**13  # dequantizing takes several times the room of its result
# Tools set these as they please, and they change no logit of a short text.
FREE_SETTINGS = ("context_length", "sliding_window", "block_count", "nextn_predict_layers")
# Newer converters stack these pairs, which older builds of llama.cpp cannot load.
STACKED_ROLES = {"attn_qkv_gate": ("attn_qkv", "attn_gate"), "ssm_beta_alpha": ("ssm_beta", "ssm_alpha")}


def _is_in_model(name: str, skeleton: Skeleton) -> bool:
    """A further block only drafts tokens."""
    return (block_of(name, "blk") or 0) < skeleton.depth


def _stack(name: str, first: Placement, second: Placement) -> Placement:
    rows = [torch.arange(each.shape[0]) if each.rows is None else each.rows for each in (first, second)]
    shape = (first.shape[0] + second.shape[0], first.shape[1])
    parameters = first.parameters + second.parameters
    return Placement(name, shape, parameters, first.dtype, torch.cat([rows[0], rows[1] + first.shape[0]]))


def _placements_in(file: GgufFile, skeleton: Skeleton, layout: Layout) -> dict[str, Placement]:
    """Other tools may store a tied head again, in another type, and may trim or pad the vocabulary."""
    placements = {
        placement.name: placement for placement in layout.placements if _is_in_model(placement.name, skeleton)
    }
    for name in file.tensors.keys() - placements.keys():
        role = name.removesuffix(".weight").rpartition(".")[2]
        parts = [name.replace(role, part) for part in STACKED_ROLES.get(role, ())]
        if parts and placements.keys() >= set(parts):
            placements[name] = _stack(name, *map(placements.pop, parts))
    if HEAD in file.tensors and f"{skeleton.head_name}.weight" in skeleton.tied and EMBEDDING in placements:
        placements[HEAD] = replace(placements[EMBEDDING], name=HEAD, parameters=(f"{skeleton.head_name}.weight",))
    for name in {EMBEDDING, HEAD} & placements.keys() & file.tensors.keys():
        rows = file.tensors[name].shape[0]
        if rows != placements[name].shape[0] and rows >= len(skeleton.source.load_tokenizer()):
            placements[name] = replace(
                placements[name], shape=(rows, *placements[name].shape[1:]), rows=torch.arange(rows)
            )
    return placements


def _is_near(rounded: Tensor, values: Tensor) -> bool:
    """As near as the coarsest type leaves them, and far nearer than another model's are."""
    return bool((rounded - values).norm() <= 0.6 * values.norm())


def _difference(file: GgufFile, skeleton: Skeleton, layout: Layout, placements: dict[str, Placement]) -> str | None:
    if file.architecture != layout.architecture:
        return f"its architecture is {file.architecture}, not {layout.architecture}"
    has_draft_layers = bool(file.value(f"{file.architecture}.nextn_predict_layers"))
    for name in sorted(file.tensors.keys() ^ {*placements, *layout.constants}):
        if _is_in_model(name, skeleton) or (name in file.tensors and not has_draft_layers):
            return f"it has {name}" if name in file.tensors else f"it lacks {name}"
    for name, placement in placements.items():
        shape = file.tensors[name].shape
        if [size for size in shape if size > 1] != [size for size in placement.shape if size > 1]:
            return f"{name} is {list(shape)}, not {list(placement.shape)}"
    for name, constant in layout.constants.items():
        if not _is_in_model(name, skeleton):
            continue
        values = file.dequantize(name, slice(None), CPU).float().flatten()
        wanted = constant.read().float().flatten()
        is_exact = FLOAT_TYPES.get(file.tensors[name].kind) == constant.dtype
        if len(values) != len(wanted) or not (
            values.allclose(wanted, rtol=1e-4) if is_exact else _is_near(values, wanted)
        ):
            return f"its {name}, which ptq cannot follow back into the model, has other values"
    for key, expected in layout.metadata.items():
        if key.startswith(f"{layout.architecture}.") and not key.endswith(FREE_SETTINGS):
            value = file.value(key)
            if (
                isinstance(value, int | float)
                and isinstance(expected.value, int | float)
                and not math.isclose(value, expected.value, rel_tol=1e-4)
            ):
                return f"{key} is {value:g}, not {expected.value:g}"
    return None


class GgufSource(WrappedSource):
    def __init__(self, file: GgufFile, skeleton: Skeleton, layout: Layout, device: torch.device) -> None:
        """`skeleton` is the original's. Weights are dequantized on `device`, and `read` leaves them there."""
        super().__init__(skeleton.source)
        placements = _placements_in(file, skeleton, layout)
        if difference := _difference(file, skeleton, layout, placements):
            raise PtqError(f"{file.path} is not a GGUF of {skeleton.source.name}: {difference}. Check the reference.")
        self.origin = replace(self.origin, name=str(file.path), weight_files=frozenset(file.parts))
        self.file = file
        self.skeleton = skeleton
        self.device = device
        self.placements_of = defaultdict(list)
        for placement in placements.values():
            for parameter in placement.parameters:
                self.placements_of[parameter].append(placement)
        self.parameter_of = {key: name for name, key in skeleton.keys.items()}
        for copy, original in skeleton.tied.items():
            if copy in self.placements_of and original in self.placements_of:  # the file has untied them
                key = skeleton.keys.get(copy, copy)
                self.parameter_of[key] = copy
                self.headers = self.headers | {key: self.headers[skeleton.keys[original]]}
            elif copy in skeleton.keys and original in self.placements_of:
                self.parameter_of[skeleton.keys[copy]] = original

    def load_config(self) -> Any:
        config = self.inner.load_config()
        if LONG_FACTORS in self.file.tensors:  # llama.cpp chooses by its context's size, and not by the text's
            rope = rope_settings(config.get_text_config())
            rope["short_factor"] = rope["long_factor"]
        return config

    @property
    def size(self) -> int:
        return self.file.tensor_bytes

    def _row_pairs(self, parameter: str, placement: Placement) -> tuple[Tensor, Tensor]:
        """The rows of the file's tensor that come from a parameter, and which of its rows they are."""
        sizes = [row_count(self.skeleton.model.get_parameter_or_buffer(name).shape) for name in placement.parameters]
        index = placement.parameters.index(parameter)
        start = sum(sizes[:index])
        rows = torch.arange(sum(sizes)) if placement.rows is None else placement.rows
        in_file = ((rows >= start) & (rows < start + sizes[index])).nonzero()[:, 0]
        return in_file, rows[in_file] - start

    def _read_rows(self, placement: Placement, rows: Tensor) -> Tensor:
        """As they were before any transposition. A stack of vectors has a row for each value."""
        is_of_vectors = self.skeleton.model.get_parameter_or_buffer(placement.parameters[0]).dim() < 2
        if not (placement.is_transposed or is_of_vectors or len(self.file.tensors[placement.name].shape) == 1):
            return self.file.dequantize(placement.name, rows, self.device)
        whole = self.file.dequantize(placement.name, slice(None), self.device).view(placement.shape)
        if is_of_vectors:
            return whole.flatten()[rows]
        return as_rows(torch.atleast_2d(whole.mT if placement.is_transposed else whole))[rows]

    def _read_parameter(self, parameter: str) -> Tensor:
        values = torch.empty(self.skeleton.model.get_parameter_or_buffer(parameter).shape, device=self.device)
        rows = as_rows(values)
        pairs = [(placement, *self._row_pairs(parameter, placement)) for placement in self.placements_of[parameter]]
        if len(torch.cat([own_rows for _, _, own_rows in pairs]).unique()) < len(rows):  # a trimmed vocabulary
            stored = parameter if parameter in self.skeleton.keys else self.skeleton.tied[parameter]
            (original,) = self.inner.read([self.skeleton.keys[stored]]).values()
            values.copy_(self.skeleton.oriented(parameter, original))
        for placement, file_rows, own_rows in pairs:
            for stored, own in zip(file_rows.split(ROWS_AT_ONCE), own_rows.split(ROWS_AT_ONCE), strict=True):
                rows[own] = placement.restore(self._read_rows(placement, stored))
        return self.skeleton.oriented(parameter, values)

    def read(self, keys: Iterable[str]) -> dict[str, Tensor]:
        """In float32. A vision tower is the original's, and so is what the file is known to hold unchanged."""
        keys = list(keys)
        in_file = [key for key in keys if self.parameter_of.get(key) in self.placements_of]
        tensors = self.inner.read(key for key in keys if key not in in_file)
        return tensors | {key: self._read_parameter(self.parameter_of[key]) for key in in_file}


def open_gguf(path: Path, original: Skeleton, template: str | Path | None, device: torch.device) -> GgufSource:
    file = GgufFile(path)
    return GgufSource(file, original, find_layout(original, template, with_tokenizer=False), device)
