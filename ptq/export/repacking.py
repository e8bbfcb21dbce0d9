"""What the formats share that hold ptq's integer or FP8 codes unchanged, in a layout of their own."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ptq.export.exporter import Exporter, MisfitError, config_to_write, copy_assets
from ptq.export.regrouping import INDEX, shard_name
from ptq.export.shards import Part, SolvedModel
from ptq.formats.grid import QuantizedLayer, QuantizedTensor, expand_to_groups
from ptq.formats.packing import to_fields
from ptq.formats.registry import stored_format
from ptq.formats.scales import ScaleCodec
from ptq.formats.scheme import Scheme
from ptq.layers.layer_plan import LayerPlan
from ptq.model.skeleton import Skeleton
from ptq.recipe import Recipe
from ptq.sources.source import Source, WithoutQuantization
from ptq.util.devices import dtype_name
from ptq.util.files import write_json, write_tensors
from ptq.util.messages import PtqError, first_line, progress

HARMLESS_CHANGE = 2.0**-10  # twice what float16 rounds away within its normal range


class Unsigned(NamedTuple):
    """weight = (codes - zeros) * scales"""

    codes: Tensor  # uint8 [out, in]
    zeros: Tensor  # uint8 [out, groups]
    scales: Tensor  # [out, groups]
    bits: int


def to_unsigned(weight: QuantizedTensor, group_size: int | None = None) -> Unsigned:
    """Of integer weights. Their scales are repeated for each `group_size` columns, which must divide their own."""
    rows, columns = weight.codes.shape
    element = weight.grid.element
    zeros = torch.zeros_like(weight.scales) if weight.zeros is None else weight.zeros
    group_size = group_size or weight.grid.columns_per_scale(columns)
    zeros = expand_to_groups(zeros, weight.grid, rows, columns, group_size)
    scales = expand_to_groups(weight.scales, weight.grid, rows, columns, group_size)
    return Unsigned(to_fields(weight.codes, element), to_fields(zeros, element), scales, element.bits)


def cast_scales(name: str, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Refuses if a row's weights would change by more than a thousandth of their size, or of the median row's."""
    exact = torch.atleast_2d(scales.float())
    cast = ScaleCodec(dtype).snap(exact)
    sizes = exact.norm(dim=1)
    if not ((cast - exact).norm(dim=1) <= HARMLESS_CHANGE * sizes.clamp(min=sizes.median())).all():
        raise MisfitError(f"The scales of {name} are too large or too small for {dtype_name(dtype)}")
    return cast.to(dtype).view_as(scales)


def with_scales_in(dtype: torch.dtype, name: str, layer: QuantizedLayer) -> QuantizedLayer:
    weight = replace(layer.weight, scales=cast_scales(name, layer.weight.scales, dtype))
    input_scale = None if layer.input_scale is None else cast_scales(f"{name}'s input", layer.input_scale, dtype)
    return replace(layer, weight=weight, input_scale=input_scale)


def read_unsigned(solved: SolvedModel, name: str, dtype: torch.dtype, group_size: int | None = None) -> Unsigned:
    return to_unsigned(with_scales_in(dtype, name, solved.read_layer(name)).weight, group_size)


def alternatives(values: Iterable[int]) -> str:
    *others, last = map(str, values)
    return f"{', '.join(others)} or {last}" if others else last


def write_shards(
    folder: Path, parts: Sequence[Any], tensors_of: Callable[[Any], dict[str, Tensor]]
) -> dict[str, Tensor]:
    """A file for each part, and their index. Returns the tensors' headers."""
    weight_map: dict[str, str] = {}
    headers: dict[str, Tensor] = {}
    for number, part in enumerate(progress(parts, "Repacking"), 1):
        tensors = tensors_of(part)
        file = shard_name(number, len(parts))
        write_tensors(folder / file, tensors)
        weight_map |= dict.fromkeys(tensors, file)
        headers |= {key: tensor.to("meta") for key, tensor in tensors.items()}
    metadata = {"total_size": sum(header.nbytes for header in headers.values())}
    write_json(folder / INDEX, {"metadata": metadata, "weight_map": weight_map})
    return headers


def write_checkpoint(
    solved: SolvedModel,
    folder: Path,
    encode: Callable[[str], dict[str, Tensor]],
    config: dict[str, Any],
    more_layers: Iterable[str] = (),
    rearrange: Callable[[dict[str, Tensor]], dict[str, Tensor]] = dict,
) -> None:
    """A block at a time. `encode` gives a quantized layer's tensors by suffix; `config` is added to the model's.

    `more_layers` are encoded too, and `rearrange` may change each file's tensors.
    """
    skeleton = solved.skeleton

    def tensors_of(part: Part) -> dict[str, Tensor]:
        tensors = solved.tensors.read(part.other_keys)
        for name in part.layers:
            tensors |= {f"{skeleton.stored_name(name)}.{suffix}": value for suffix, value in encode(name).items()}
        return rearrange(tensors)

    parts = solved.parts()
    parts[-1].layers.extend(more_layers)
    write_shards(folder, parts, tensors_of)
    copy_assets(skeleton.source, folder)
    write_json(folder / "config.json", config_to_write(skeleton) | config)


class Repacker(Exporter):
    """By default, for integer weights without quantized activations."""

    title: str  # for messages
    holds_embeddings = False  # quantized ones
    takes_encoders = False

    def __init__(self, skeleton: Skeleton, recipe: Recipe) -> None:
        super().__init__(skeleton, recipe)
        if not (skeleton.is_language_model or (self.takes_encoders and skeleton.is_encoder)):
            kinds = "decoder-only language models" + " and encoders" * self.takes_encoders
            what = type(skeleton.model).__name__
            raise PtqError(f"{self.title} is for {kinds}, and this is a {what}. Use --format compressed-tensors.")

    def check_scheme(self, scheme: Scheme) -> None:
        grid = scheme.weights
        if scheme.activations or grid.element.name not in [f"int{bits}" for bits in self.bit_widths]:
            nearest = min(self.bit_widths, key=lambda bits: (abs(bits - grid.element.bits), -bits))
            holds = f"integer weights of {alternatives(self.bit_widths)} bits, with 16-bit activations"
            raise MisfitError(f"{self.title} holds {holds}, not {scheme}", f"--bits {nearest}")
        if not grid.has_row_scales or (grid.group_size or 0) % 8:
            raise MisfitError(f"{self.title} takes channels, or groups that 8 divides, not {scheme}", "--group-size 32")

    def check(self, layers: LayerPlan) -> None:
        for scheme in dict.fromkeys(layers.schemes.values()):
            self.check_scheme(scheme)
        if layers.has_kv_scales:
            raise MisfitError(f"{self.title} has no place for the scales of --kv-cache")
        if self.skeleton.embedding_matrix in layers.schemes and not self.holds_embeddings:
            raise MisfitError(f"{self.title} has no place for what --embeddings quantizes")


class RepackedSource(WithoutQuantization):
    """A checkpoint in such a layout, dequantized as it is read."""

    suffixes: tuple[str, ...]  # of a quantized layer's tensors

    def __init__(self, inner: Source, settings: dict[str, Any], variant: str, known_variants: Sequence[str]) -> None:
        super().__init__(inner)
        self.settings = settings
        if str(settings.get(variant, known_variants[0])).lower() not in known_variants:
            raise self.unreadable(f"it is of the {settings[variant]} variant")
        self.layers = {key.removesuffix(".scales") for key in inner.headers if key.endswith(".scales")}
        packed = {f"{layer}.{suffix}" for layer in self.layers for suffix in self.suffixes}
        if missing := sorted(packed - inner.headers.keys()):
            raise self.unreadable(f"{missing[0]} is missing")
        self.headers = {key: header for key, header in inner.headers.items() if key not in packed}
        dtype = next((header.dtype for header in self.headers.values() if header.is_floating_point()), torch.float16)
        for layer in sorted(self.layers):
            headers = {suffix: inner.headers[f"{layer}.{suffix}"] for suffix in self.suffixes}
            if headers["scales"].dim() != 2:
                raise self.unreadable(f"{layer} has scales that are no matrix")
            self.headers[f"{layer}.weight"] = torch.empty(self.shape(layer, headers), dtype=dtype, device="meta")

    def unreadable(self, reason: str) -> PtqError:
        return PtqError(f"ptq cannot read {self.name} in the {stored_format(self.inner.config)} format: {reason}.")

    @abstractmethod
    def shape(self, layer: str, headers: Mapping[str, Tensor]) -> tuple[int, int]: ...

    @abstractmethod
    def dequantize(self, layer: str, tensors: Mapping[str, Tensor]) -> Tensor: ...

    def _read_layer(self, layer: str) -> Tensor:
        stored = self.inner.read(f"{layer}.{suffix}" for suffix in self.suffixes)
        try:
            return self.dequantize(layer, {suffix: stored[f"{layer}.{suffix}"] for suffix in self.suffixes})
        except (RuntimeError, IndexError) as error:
            raise self.unreadable(f"the tensors of {layer} do not fit together ({first_line(error)})") from error

    def read(self, keys: Iterable[str]) -> dict[str, Tensor]:
        """The quantized weights come in float32."""
        keys = list(keys)
        quantized = {key for key in keys if key.endswith(".weight") and key.removesuffix(".weight") in self.layers}
        tensors = self.inner.read(key for key in keys if key not in quantized)
        return tensors | {key: self._read_layer(key.removesuffix(".weight")) for key in quantized}
