"""Linears whose weights stay quantized."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from ptq.errors import PtqError
from ptq.formats.compressed import Layer, read_layer, write_layer
from ptq.kernels import reference
from ptq.kernels.cast import cast
from ptq.kernels.layout import SIDE, kernel_obstacle, layout_of, repack
from ptq.kernels.product import product


class QuantizedLinear(nn.Module):
    backend: str

    def __init__(
        self, layers: Sequence[Layer], tensors: Mapping[str, Tensor], bias: nn.Parameter | None, dtype: torch.dtype
    ) -> None:
        super().__init__()
        self.scheme, self.bias, self.dtype = layers[0].scheme, bias, dtype
        self.out_features = sum(len(layer.weight.codes) for layer in layers)
        self.in_features = layers[0].weight.codes.shape[1]
        # Held as integers, which Module.to(dtype) leaves alone.
        self.dtypes = {name: tensor.dtype for name, tensor in tensors.items()}
        for name, tensor in tensors.items():
            integer = {1: torch.int8, 2: torch.int16, 4: torch.int32}[tensor.element_size()]
            self.register_buffer(f"raw_{name}", tensor.contiguous().view(integer))

    @property
    def weight(self) -> Tensor:
        """Holds no values. Some models ask a layer's weight for its dtype or device."""
        return torch.empty(0, dtype=self.dtype, device=next(self.buffers()).device)

    def _tensors(self) -> dict[str, Tensor]:
        raw = {name: getattr(self, f"raw_{name}") for name in self.dtypes}
        return {name: x if x.dtype == self.dtypes[name] else x.view(self.dtypes[name]) for name, x in raw.items()}

    def extra_repr(self) -> str:
        return f"{self.in_features} -> {self.out_features}, {self.scheme}"


class ReferenceLinear(QuantizedLinear):
    backend = "reference"

    def __init__(self, layer: Layer, bias: nn.Parameter | None, dtype: torch.dtype) -> None:
        tensors = write_layer(layer, layer.weight.scales.dtype)
        tensors.pop("weight_shape", None)
        super().__init__([layer], tensors, bias, dtype)

    def layer(self) -> Layer:
        return read_layer("", self._tensors(), self.scheme, self.out_features, self.in_features)

    def forward(self, x: Tensor) -> Tensor:
        out = reference.linear(x.reshape(-1, self.in_features), self.layer(), self.bias)
        return out.view(*x.shape[:-1], self.out_features)


class KernelLinear(QuantizedLinear):
    backend = "cuda"

    def __init__(
        self, stacks: Sequence[Sequence[Layer]], bias: nn.Parameter | None, dtype: torch.dtype, gated: bool = False
    ) -> None:
        """A stack is layers that round their input alike, with their outputs side by side. Each expert has one.

        With `gated`, a stack is a gate and its value, and gives silu(gate) * value.
        """
        layers, scheme = stacks[0], stacks[0][0].scheme
        if obstacle := kernel_obstacle(scheme):
            raise PtqError(f"The CUDA kernels cannot run {scheme}: {obstacle}. Use --backend reference.")
        each = [repack(stack, dtype, alternate=gated) for stack in stacks]
        tensors = {name: x if "input" in name else torch.cat([e[name] for e in each]) for name, x in each[0].items()}
        super().__init__(layers, tensors, bias, dtype)
        self.layout, self.gated = list(layout_of(scheme)), gated
        self.is_eight_bit = layout_of(scheme).x_bits == 8
        whole = all(len(layer.weight.codes) % SIDE == 0 for layer in layers[:-1])
        self.in_blocks = whole and scheme.weights.tile(1, 1) == (SIDE, SIDE)
        if tensors["pieces"].is_cuda:  # the kernels fetch weights without waiting for earlier work on the stream
            torch.cuda.current_stream(tensors["pieces"].device).synchronize()

    def forward(self, x: Tensor, ends: Tensor | None = None) -> Tensor:
        """For experts, x is sorted by them, and `ends` (int32) says where each one's tokens end."""
        tensors, rows, grid = self._tensors(), x.reshape(-1, self.in_features), self.scheme.activations
        stored = tensors.get("input_scale"), tensors.get("input_zero")
        inputs: tuple[Tensor | None, ...] = (rows, None, None)
        if grid and self.is_eight_bit:
            inputs = cast(rows, *stored, grid.element.is_float, grid.group_size or 0, grid.symmetric)
        elif grid and len(rows):
            inputs = (reference.cast(rows, grid, *stored).dense().to(x.dtype), None, None)
        weights = tensors["pieces"], tensors.get("row_scales"), tensors.get("row_sums"), self.bias, ends
        dtype = x.dtype if self.is_eight_bit else self.dtype
        out = product(*inputs, *weights, self.layout, self.out_features, self.in_blocks, self.gated, dtype)
        return out.view(*x.shape[:-1], out.shape[1])
