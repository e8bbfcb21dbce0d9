"""A quantized block with a learned factor on each scale and each norm's weight.

A value is used as it will be stored, and its gradient passes straight through that rounding.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from ptq.export.shards import BLOCKS_SUFFIX, read_layer, restore_block
from ptq.formats.exl3_layer import INPUT_SCALES, OUTPUT_SCALES
from ptq.formats.gguf_blocks import block_units, dequantize_blocks, scale_blocks
from ptq.formats.gguf_types import GgufType, gguf_type_of
from ptq.formats.grid import QuantizedTensor
from ptq.formats.scales import ScaleCodec, scale_codec
from ptq.formats.scheme import Grid, Schemes
from ptq.formats.trellis import TrellisTensor, padded_size
from ptq.model.activation_store import ActivationStore
from ptq.model.linears import fuse_norms, is_norm
from ptq.model.loader import load_block
from ptq.model.skeleton import Skeleton


@dataclass(frozen=True)
class _Tunable(ABC):
    """One of a block's parameters. Its `tensors` wait in the store, and so are passed in."""

    key: str  # of the shard's tensor that tuning changes

    @abstractmethod
    def stored(self, tensors: Any, factors: Tensor) -> Tensor:
        """What the shard will hold."""

    @abstractmethod
    def value(self, tensors: Any, factors: Tensor) -> Tensor:
        """The parameter, with a gradient for the factors."""

    def entries(self, tensors: Any, factors: Tensor) -> dict[str, Tensor]:
        return {self.key: self.stored(tensors, factors)}


def _straight_through(stored: Tensor, exact: Tensor) -> Tensor:
    return stored + (exact - exact.detach())


@dataclass(frozen=True)
class _Norm(_Tunable):
    dtype: torch.dtype

    def stored(self, tensors: Tensor, factors: Tensor) -> Tensor:
        return (tensors * factors.detach()).to(self.dtype)

    def value(self, tensors: Tensor, factors: Tensor) -> Tensor:
        return _straight_through(self.stored(tensors, factors), tensors * factors)


Codes = tuple[Tensor, Tensor, Tensor | None]  # with their scales and zero points


@dataclass(frozen=True)
class _Scales(_Tunable):
    grid: Grid

    def stored(self, tensors: Codes, factors: Tensor) -> Tensor:
        _, scales, _ = tensors
        return ScaleCodec(scales.dtype).snap(scales * factors.detach()).to(scales.dtype)

    def value(self, tensors: Codes, factors: Tensor) -> Tensor:
        codes, scales, zeros = tensors
        tuned = _straight_through(self.stored(tensors, factors), scales * factors)
        return QuantizedTensor(self.grid, codes, tuned, zeros).dequantize()


@dataclass(frozen=True)
class _GgufBlocks(_Tunable):
    """A factor for each block or super-block, whose float16 numbers alone are fine enough.

    Its tensors are the blocks, their units, and their weights: decoding at each step would take longer than the step.
    """

    kind: GgufType
    own_order: Tensor | None  # of the stored columns

    def stored(self, tensors: tuple[Tensor, ...], factors: Tensor) -> Tensor:
        return scale_blocks(tensors[0], self.kind, factors.detach())

    def value(self, tensors: tuple[Tensor, ...], factors: Tensor) -> Tensor:
        _, units, weight = tensors
        # The factors that are left once the units are rounded to float16. A block of zeros has a unit of 0.
        achieved = ((units * factors.detach()).half() / units).nan_to_num(1)
        weight = (weight.view(len(factors), -1) * _straight_through(achieved, factors)).view_as(weight)
        return weight if self.own_order is None else weight[:, self.own_order]


@dataclass(frozen=True)
class _TrellisScales(_Tunable):
    """Its tensors are the weight without its scales, and then those: the outputs' and the inputs', padded."""

    def stored(self, tensors: tuple[Tensor, Tensor], factors: Tensor) -> Tensor:
        return (tensors[1] * factors.detach()).half()

    def value(self, tensors: tuple[Tensor, Tensor], factors: Tensor) -> Tensor:
        unscaled, scales = tensors
        rows, columns = unscaled.shape
        tuned = _straight_through(self.stored(tensors, factors), scales * factors)
        return unscaled * tuned[:rows, None] * tuned[padded_size(rows) :][:columns]

    def entries(self, tensors: tuple[Tensor, Tensor], factors: Tensor) -> dict[str, Tensor]:
        outputs, inputs = self.stored(tensors, factors).tensor_split([padded_size(len(tensors[0]))])
        return {f"{self.key}.{OUTPUT_SCALES}": outputs.clone(), f"{self.key}.{INPUT_SCALES}": inputs.clone()}


def _trellis_tensors(weight: TrellisTensor) -> tuple[Tensor, Tensor]:
    """Decoding it at each step would take longer than the step."""
    unscaled = replace(weight, scales=weight.scales.ne(0), input_scales=weight.input_scales.ne(0))
    return unscaled.dequantize(torch.float16), torch.cat([weight.scales, weight.input_scales])


class TunableBlock(nn.Module):
    """Its tensors wait in the store between calls."""

    def __init__(
        self,
        skeleton: Skeleton,
        index: int,
        shard: Mapping[str, Tensor],
        schemes: Schemes,
        device: torch.device,
        store: ActivationStore,
    ) -> None:
        """`skeleton` is the original's."""
        super().__init__()
        self.block = fuse_norms(load_block(skeleton, index, device))
        restore_block(skeleton, index, self.block, shard, schemes)
        prefix = skeleton.prefix(index)
        self.dtypes = {name: value.dtype for name, value in self.block.named_parameters()}
        self.tunables: dict[str, _Tunable] = {}
        self.frozen_grids: dict[str, Grid] = {}  # of the layers whose scales are too coarse to tune
        self.log_factors: dict[str, Tensor] = {}
        self.bits: dict[str, int] = {}  # of each quantized layer
        tensors: dict[str, Any] = {name: value.detach() for name, value in self.block.named_parameters()}
        tensors |= dict(self.block.named_buffers())

        def add(name: str, tunable: _Tunable, shape: tuple[int, ...]) -> None:
            self.tunables[name] = tunable
            self.log_factors[name] = torch.zeros(shape, device=device)

        for module_name, module in self.block.named_modules():
            name = f"{module_name}.weight"
            stored_name = skeleton.stored_name(prefix + module_name)
            scheme = schemes.get(prefix + module_name)
            if scheme is None:
                key = skeleton.keys.get(prefix + name)
                if is_norm(module) and key and prefix + name not in skeleton.shared:
                    add(name, _Norm(key, shard[key].dtype), tensors[name].shape)
                continue
            if scheme.weights.element.is_half:
                continue
            self.bits[name] = scheme.weights.element.bits
            if scheme.weights.element.is_gguf:
                kind = gguf_type_of(scheme)
                key = f"{stored_name}.{BLOCKS_SUFFIX}"
                blocks = shard[key].to(device, copy=True)
                units = block_units(blocks, kind)
                tensors[name] = (blocks, units, dequantize_blocks(blocks, kind).half())
                own_order = torch.tensor(scheme.column_order, device=device).argsort() if scheme.column_order else None
                add(name, _GgufBlocks(key, kind, own_order), units.shape)
                continue
            weight = read_layer(shard, stored_name, scheme, tensors[name]).weight
            if isinstance(weight, TrellisTensor):
                tensors[name] = _trellis_tensors(weight)
                add(name, _TrellisScales(stored_name), tensors[name][1].shape)
                continue
            tensors[name] = (weight.codes, weight.scales, weight.zeros)
            if scale_codec(scheme.weights.element).is_tunable:
                add(name, _Scales(f"{stored_name}.weight_scale", weight.grid), weight.scales.shape)
            else:
                self.frozen_grids[name] = weight.grid
        self.fetch = store.keep(tensors, device)
        self.block.to("meta")

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        tensors = dict(self.fetch())
        for name, tunable in self.tunables.items():
            tensors[name] = tunable.value(tensors[name], self.log_factors[name].exp()).to(self.dtypes[name])
        for name, grid in self.frozen_grids.items():
            tensors[name] = QuantizedTensor(grid, *tensors[name]).dequantize().to(self.dtypes[name])
        return functional_call(self.block, tensors, args, kwargs)

    def tuned_tensors(self) -> dict[str, Tensor]:
        """By the shard's keys."""
        tensors = self.fetch()
        return {
            key: value.cpu()
            for name, tunable in self.tunables.items()
            for key, value in tunable.entries(tensors[name], self.log_factors[name].exp()).items()
        }
