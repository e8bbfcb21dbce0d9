"""Linears whose weights stay quantized."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from ptq.formats.compressed_layer import decode_layer, encode_layer
from ptq.formats.grid import QuantizedLayer
from ptq.kernels import reference
from ptq.kernels.cast import cast
from ptq.kernels.gemm import gemm
from ptq.kernels.layout import SIDE, layout_of, repack
from ptq.kernels.support import kernel_obstacle
from ptq.util.errors import PtqError

INTEGER_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32}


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
        self.out_features = sum(len(layer.weight.codes) for layer in layers)
        self.in_features = layers[0].weight.codes.shape[1]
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

    def forward(self, x: Tensor) -> Tensor:
        out = reference.linear(x.reshape(-1, self.in_features), self.layer(), self.bias)
        return out.view(*x.shape[:-1], self.out_features)


class KernelLinear(QuantizedLinear):
    """Runs on the CUDA kernels."""

    backend = "cuda"

    def __init__(
        self,
        stacks: Sequence[Sequence[QuantizedLayer]],
        bias: nn.Parameter | None,
        dtype: torch.dtype,
        gated: bool = False,
    ) -> None:
        """A stack is layers that quantize their input alike, with their outputs side by side. Each expert has one.

        With `gated`, a stack is a gate and an up projection, and gives silu(gate) * up.
        """
        layers = stacks[0]
        first = layers[0]
        if obstacle := kernel_obstacle(first.scheme):
            raise PtqError(f"The CUDA kernels cannot run {first.scheme}: {obstacle}. Use --backend reference.")
        repacked = [repack(stack, dtype, interleave=gated) for stack in stacks]
        tensors = {name: torch.cat([stack[name] for stack in repacked]) for name in repacked[0]}
        if first.input_scale is not None:
            tensors["input_scale"] = first.input_scale.float()
        if first.input_zero is not None:
            tensors["input_zero"] = first.input_zero.float()
        super().__init__(layers, tensors, bias, dtype)

        layout = layout_of(first.scheme)
        self.layout = list(layout)
        self.gated = gated
        self.has_8bit_inputs = layout.x_bits == 8
        grid = first.scheme.weights
        fill_whole_panels = all(len(layer.weight.codes) % SIDE == 0 for layer in layers[:-1])
        self.one_scale_per_tile = fill_whole_panels and grid.granularity == "block" and grid.group_size == SIDE
        if tensors["tiles"].is_cuda:  # the kernels fetch weights without waiting for earlier work on the stream
            torch.cuda.current_stream(tensors["tiles"].device).synchronize()

    def forward(self, x: Tensor, expert_ends: Tensor | None = None) -> Tensor:
        """For experts, x is sorted by expert, and `expert_ends` (int32) says where each one's tokens end."""
        tensors = self._tensors()
        grid = self.scheme.activations
        static = tensors.get("input_scale"), tensors.get("input_zero")
        inputs = x.reshape(-1, self.in_features)
        input_scales = None
        input_zeros = None
        if grid and self.has_8bit_inputs:
            group_size = grid.group_size or 0
            inputs, input_scales, input_zeros = cast(inputs, *static, grid.element.is_float, group_size, grid.symmetric)
        elif grid and len(inputs):
            inputs = reference.cast(inputs, grid, *static).dequantize().to(x.dtype)
        out = gemm(
            inputs,
            input_scales,
            input_zeros,
            tensors["tiles"],
            tensors.get("row_scales"),
            tensors.get("row_sums"),
            self.bias,
            expert_ends,
            self.layout,
            self.out_features,
            self.one_scale_per_tile,
            self.gated,
            x.dtype if self.has_8bit_inputs else self.dtype,
        )
        return out.view(*x.shape[:-1], out.shape[1])
