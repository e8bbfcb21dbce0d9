"""What the formats share that hold ptq's integer or FP8 codes unchanged, in a layout of their own."""

from abc import abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ptq.export.compressed_tensors import CompressedTensors, config_to_write
from ptq.export.exporter import copy_assets
from ptq.export.shards import Schemes, SolvedModel
from ptq.formats.grid import QuantizedLayer
from ptq.formats.scales import ScaleCodec
from ptq.formats.scheme import ELEMENTS, Scheme
from ptq.formats.shapes import Shapes
from ptq.model.skeleton import Skeleton
from ptq.sources.folder import FolderSource
from ptq.sources.foreign import ForeignSource
from ptq.sources.source import Source
from ptq.util.dtypes import dtype_name
from ptq.util.errors import PtqError
from ptq.util.files import write_json, write_tensors
from ptq.util.progress import progress

HARMLESS_CHANGE = 2.0**-10  # twice what float16 rounds away within its normal range


class MisfitError(PtqError):
    """A format cannot hold a scheme. `flags` are those of a `ptq quantize` run whose result it can."""

    def __init__(self, reason: str, flags: str) -> None:
        super().__init__(f"{reason}. " + (f"Use {flags}." if flags else "Leave that setting out."))
        self.reason = reason
        self.flags = flags


def cast_scales(name: str, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Refuses if a row's weights would change by more than a thousandth of their size, or of the median row's."""
    exact = torch.atleast_2d(scales.float())
    cast = ScaleCodec(dtype).snap(exact)
    sizes = exact.norm(dim=1)
    if not ((cast - exact).norm(dim=1) <= HARMLESS_CHANGE * sizes.clamp(min=sizes.median())).all():
        raise MisfitError(f"The scales of {name} are too large or too small for {dtype_name(dtype)}", "")
    return cast.to(dtype).view_as(scales)


def with_scales_in(dtype: torch.dtype, name: str, layer: QuantizedLayer) -> QuantizedLayer:
    weight = replace(layer.weight, scales=cast_scales(name, layer.weight.scales, dtype))
    input_scale = None if layer.input_scale is None else cast_scales(f"{name}'s input", layer.input_scale, dtype)
    return replace(layer, weight=weight, input_scale=input_scale)


def alternatives(values: Iterable[int]) -> str:
    *others, last = map(str, values)
    return f"{', '.join(others)} or {last}" if others else last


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
    weight_map: dict[str, str] = {}
    total_size = 0
    parts = solved.parts()
    parts[-1].layers.extend(more_layers)
    for number, (layers, other_keys) in enumerate(progress(parts, "Repacking"), 1):
        tensors = solved.tensors.read(other_keys)
        for name in layers:
            tensors |= {f"{skeleton.stored_name(name)}.{suffix}": value for suffix, value in encode(name).items()}
        tensors = rearrange(tensors)
        file = f"model.{number:05}-of-{len(parts):05}.safetensors"  # the dot sets it apart from a work shard
        write_tensors(folder / file, tensors)
        weight_map |= dict.fromkeys(tensors, file)
        total_size += sum(tensor.nbytes for tensor in tensors.values())
    write_json(
        folder / "model.safetensors.index.json", {"metadata": {"total_size": total_size}, "weight_map": weight_map}
    )
    copy_assets(skeleton.source, folder)
    write_json(folder / "config.json", config_to_write(skeleton) | config)


class Repacker(CompressedTensors):
    """By default, for integer weights without quantized activations."""

    publishes_shards = False
    title: str  # for messages
    bit_widths: tuple[int, ...]

    def __init__(self, skeleton: Skeleton) -> None:
        if not skeleton.is_language_model:
            raise PtqError(
                f"{self.title} is written for language models, and this is a {type(skeleton.model).__name__}."
            )
        self.skeleton = skeleton

    def check_scheme(self, scheme: Scheme) -> None:
        element = scheme.weights.element
        if scheme.activations or element.name not in [f"int{bits}" for bits in self.bit_widths]:
            nearest = min(self.bit_widths, key=lambda bits: (abs(bits - element.bits), -bits))
            holds = f"integer weights of {alternatives(self.bit_widths)} bits, with 16-bit activations"
            raise MisfitError(f"{self.title} holds {holds}, not {scheme}", f"--bits {nearest}")
        super().check_scheme(scheme)

    def check_model(self, schemes: Schemes, shapes: Shapes, has_kv_scales: bool) -> None:
        if has_kv_scales:
            raise MisfitError(f"{self.title} has no place for the scales of --kv-cache", "")

    def target_options(self, default: Scheme, columns: int) -> list[Scheme]:
        grids = [replace(default.weights, element=ELEMENTS[f"int{bits}"]) for bits in self.bit_widths]
        return [replace(default, weights=grid) for grid in grids]

    @abstractmethod
    def layer_bits(self, scheme: Scheme, shape: tuple[int, int], dtype: torch.dtype) -> int: ...

    def layer_bytes(self, scheme: Scheme, shape: tuple[int, int], dtype: torch.dtype) -> int:
        return self.layer_bits(scheme, shape, dtype) // 8

    def variants(self, solved: SolvedModel, written: Source) -> dict[str, Source]:
        return {}

    def read_back(self, solved: SolvedModel, device: torch.device) -> Source:
        return ForeignSource(FolderSource(str(solved.folder), solved.folder, self.skeleton.source.trust_remote_code))
