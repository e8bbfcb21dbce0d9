"""Linears whose weights stay quantized."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from ptq.formats.compressed_layer import decode_layer, encode_layer
from ptq.formats.grid import QuantizedLayer
from ptq.formats.w4a8 import served_weight
from ptq.kernels import reference
from ptq.kernels.cast import cast
from ptq.kernels.gemm import dequantize_binary, dequantize_tiles, gemm
from ptq.kernels.layout import SIDE, Layout, layout_of, repack
from ptq.kernels.support import kernel_obstacle
from ptq.util.messages import PtqError
from ptq.util.numbers import ceil_div

INTEGER_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32}


def needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


class _Differentiable(torch.autograd.Function):
    """Keeps no tensor for the backward pass, which dequantizes anew. Rounding of the input passes straight through."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, _bias: Tensor | None, layer: "QuantizedLinear", *expert_ends: Tensor) -> Tensor:
        ctx.layer = layer
        ctx.expert_ends = expert_ends
        return layer.multiply(x.detach(), *expert_ends)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        ends = ctx.expert_ends[0].tolist() if ctx.expert_ends else [len(gradient)]
        parts = [
            gradient[start:end] @ ctx.layer.dequantize(gradient.dtype, expert)
            for expert, (start, end) in enumerate(pairwise([0, *ends]))
            if start < end or expert == 0
        ]
        bias_gradient = gradient.sum(0) if ctx.needs_input_grad[1] else None
        return torch.cat(parts), bias_gradient, None, *(None for _ in ctx.expert_ends)


class QuantizedLinear(nn.Module):
    backend: str

    def __init__(
        self,
        layers: Sequence[QuantizedLayer],
        tensors: Mapping[str, Tensor],
        bias: nn.Parameter | None,
        dtype: torch.dtype,
    ) -> None:
        super().__init__()
        self.scheme = layers[0].scheme
        self.bias = bias
        self.dtype = dtype
        self.out_features = sum(layer.weight.shape[0] for layer in layers)
        self.in_features = layers[0].weight.shape[1]
        # The tensors are held as integers, which Module.to(dtype) leaves alone.
        self.dtypes = {name: tensor.dtype for name, tensor in tensors.items()}
        for name, tensor in tensors.items():
            self.register_buffer(f"raw_{name}", tensor.contiguous().view(INTEGER_OF_SIZE[tensor.element_size()]))

    @property
    def weight(self) -> Tensor:
        """Holds no values. Some models ask a layer's weight for its dtype or device."""
        return torch.empty(0, dtype=self.dtype, device=next(self.buffers()).device)

    def _tensors(self) -> dict[str, Tensor]:
        tensors = {}
        for name, dtype in self.dtypes.items():
            raw = getattr(self, f"raw_{name}")
            tensors[name] = raw if raw.dtype == dtype else raw.view(dtype)
        return tensors

    def dequantize(self, dtype: torch.dtype, expert: int = 0) -> Tensor:
        """The weight, [out, in]."""
        raise NotImplementedError

    def multiply(self, x: Tensor) -> Tensor:
        """The output for x [tokens, in], without gradients."""
        raise NotImplementedError

    def forward(self, x: Tensor, *expert_ends: Tensor) -> Tensor:
        inputs = x.reshape(-1, self.in_features)
        if needs_gradient(x, self.bias):
            out = _Differentiable.apply(inputs, self.bias, self, *expert_ends)
        else:
            out = self.multiply(inputs, *expert_ends)
        return out.view(*x.shape[:-1], self.out_features)

    def extra_repr(self) -> str:
        return f"{self.in_features} -> {self.out_features}, {self.scheme}"


class ReferenceLinear(QuantizedLinear):
    """Dequantizes its weight at each call, in plain torch."""

    backend = "reference"

    def __init__(self, layer: QuantizedLayer, bias: nn.Parameter | None, dtype: torch.dtype) -> None:
        tensors = encode_layer(layer, layer.weight.scales.dtype)
        tensors.pop("weight_shape", None)
        super().__init__([layer], tensors, bias, dtype)

    def layer(self) -> QuantizedLayer:
        return decode_layer("", self._tensors(), self.scheme, self.out_features, self.in_features)

    def launch_key(self) -> object:
        """Equal for layers that one launch can serve."""
        input_qparams = tuple(buffer.item() for name, buffer in self.named_buffers() if name.startswith("raw_input"))
        return self.scheme, self.in_features, self.bias is None, input_qparams

    def dequantize(self, dtype: torch.dtype, expert: int = 0) -> Tensor:
        return served_weight(self.layer(), dtype)

    def multiply(self, x: Tensor) -> Tensor:
        return reference.linear(x, self.layer(), self.bias)


class DenseLinear(QuantizedLinear):
    """Dequantizes its weight once. In float32 it computes what the reference does."""

    backend = "cpu"

    def __init__(self, layer: QuantizedLayer, bias: nn.Parameter | None, dtype: torch.dtype) -> None:
        tensors = {"values": served_weight(layer, dtype)} | _static_qparams(layer)
        super().__init__([layer], tensors, bias, dtype)

    def dequantize(self, dtype: torch.dtype, expert: int = 0) -> Tensor:
        return self._tensors()["values"].to(dtype)

    def multiply(self, x: Tensor) -> Tensor:
        if self.scheme.activations and len(x):
            tensors = self._tensors()
            static = tensors.get("input_scale"), tensors.get("input_zero")
            x = reference.cast(x, self.scheme.activations, *static).dequantize().to(x.dtype)
        return nn.functional.linear(x, self.dequantize(x.dtype), self.bias)


def _static_qparams(layer: QuantizedLayer) -> dict[str, Tensor]:
    found = {"input_scale": layer.input_scale, "input_zero": layer.input_zero}
    return {name: tensor.float() for name, tensor in found.items() if tensor is not None}


class KernelLinear(QuantizedLinear):
    """Runs on the CUDA kernels."""

    backend = "cuda"

    def __init__(
        self,
        stacks: Sequence[Sequence[QuantizedLayer]],
        bias: nn.Parameter | None,
        dtype: torch.dtype,
        interleave: bool = False,
    ) -> None:
        """A stack is layers that quantize their input alike, with their outputs side by side. Each expert has one.

        With `interleave`, a stack is a gate and an up projection, whose outputs alternate.
        """
        layers = stacks[0]
        first = layers[0]
        if obstacle := kernel_obstacle(first.scheme):
            raise PtqError(f"The CUDA kernels cannot run {first.scheme}: {obstacle}. Use --backend reference.")
        repacked = [repack(stack, dtype, interleave) for stack in stacks]
        tensors = {name: torch.cat([stack[name] for stack in repacked]) for name in repacked[0]}
        super().__init__(layers, tensors | _static_qparams(first), bias, dtype)

        layout = layout_of(first.scheme)
        self.layout = list(layout)
        self.input_bits = layout.x_bits
        grid = first.scheme.weights
        fill_whole_panels = all(len(layer.weight.codes) % SIDE == 0 for layer in layers[:-1])
        self.one_scale_per_tile = fill_whole_panels and grid.granularity == "block" and grid.group_size == SIDE
        if tensors["tiles"].is_cuda:  # the kernels fetch weights without waiting for earlier work on the stream
            torch.cuda.current_stream(tensors["tiles"].device).synchronize()

    def _gemm(
        self, x: Tensor, tensors: dict[str, Tensor], bias: Tensor | None, expert_ends: Tensor | None, gated: bool
    ) -> Tensor:
        grid = self.scheme.activations
        static = tensors.get("input_scale"), tensors.get("input_zero")
        inputs = x
        input_scales = None
        input_zeros = None
        if grid and self.input_bits == 8:
            group_size = grid.group_size or 0
            inputs, input_scales, input_zeros = cast(x, *static, grid.element.is_float, group_size, grid.symmetric)
        elif grid and self.input_bits == 16 and len(x):
            inputs = reference.cast(x, grid, *static).dequantize().to(x.dtype)
        return gemm(
            inputs,
            input_scales,
            input_zeros,
            tensors["tiles"],
            tensors.get("row_scales"),
            tensors.get("row_sums"),
            bias,
            expert_ends,
            self.layout,
            self.out_features,
            self.one_scale_per_tile,
            gated,
            x.dtype if self.input_bits == 8 else self.dtype,
        )

    def multiply(self, x: Tensor, expert_ends: Tensor | None = None) -> Tensor:
        """For experts, x is sorted by expert, and `expert_ends` (int32) says where each one's tokens end."""
        return self._gemm(x, self._tensors(), self.bias, expert_ends, gated=False)

    def gated(self, x: Tensor) -> Tensor:
        """silu(gate) * up in one launch, of an interleaved stack. It has no gradient."""
        out = self._gemm(x.reshape(-1, self.in_features), self._tensors(), self.bias, None, gated=True)
        return out.view(*x.shape[:-1], self.out_features // 2)

    def dequantize(self, dtype: torch.dtype, expert: int = 0) -> Tensor:
        tensors = self._tensors()
        panels = ceil_div(self.out_features, SIDE)
        for name, count in (("tiles", panels), ("row_scales", panels * SIDE), ("row_sums", panels * SIDE)):
            if name in tensors:
                tensors[name] = tensors[name][expert * count : (expert + 1) * count]
        if self.input_bits == 1:
            dense = dequantize_binary(tensors["tiles"], tensors["row_scales"])
            return dense[: self.out_features, : self.in_features].to(dtype)
        if self.scheme.activations is None or self.input_bits == 16:
            shape = (self.out_features, tensors["tiles"].shape[1] * SIDE)
            dense = dequantize_tiles(
                tensors["tiles"], tensors.get("row_scales"), Layout(*self.layout), shape, self.dtype
            )
            return dense[:, : self.in_features].to(dtype)
        # Only the GEMM decodes these layouts, so it multiplies them by the identity, as that is rounded.
        static = tensors.get("input_scale"), tensors.get("input_zero")
        identity = torch.eye(self.in_features, dtype=self.dtype, device=tensors["tiles"].device)
        if static[0] is not None:
            identity *= 16 * static[0]  # a code that INT8 and FP8 both have
        rounded = reference.cast(identity[:1], self.scheme.activations, *static).dequantize()[0, 0]
        return (self._gemm(identity, tensors, None, None, gated=False).T / rounded).to(dtype)
