"""Linears whose weights stay on a trellis."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from ptq.formats.grid import QuantizedLayer
from ptq.formats.trellis import TrellisTensor
from ptq.kernels.linear import QuantizedLinear, ReferenceLinear
from ptq.kernels.trellis_gemm import dequantize_rings, repack_trellises, trellis_gemm


def _weight_of(layer: QuantizedLayer) -> TrellisTensor:
    assert isinstance(layer.weight, TrellisTensor)
    return layer.weight


class ReferenceTrellis(ReferenceLinear):
    def __init__(self, layer: QuantizedLayer, bias: nn.Parameter | None, dtype: torch.dtype) -> None:
        weight = _weight_of(layer)
        tensors = {"codes": weight.codes, "scales": weight.scales, "input_scales": weight.input_scales}
        QuantizedLinear.__init__(self, [layer], tensors, bias, dtype)
        self.codebook = weight.codebook
        self.without_tensors = replace(weight, **dict.fromkeys(tensors))  # type: ignore[arg-type]

    def layer(self) -> QuantizedLayer:
        return QuantizedLayer(self.scheme, replace(self.without_tensors, **self._tensors()))  # type: ignore[arg-type]

    def launch_key(self) -> object:
        return self.scheme, self.in_features, self.bias is None, self.codebook


class KernelTrellis(QuantizedLinear):
    """Runs on the CUDA kernels. It takes what a KernelLinear does."""

    backend = "cuda"

    def __init__(
        self,
        stacks: Sequence[Sequence[QuantizedLayer]],
        bias: nn.Parameter | None,
        dtype: torch.dtype,
        interleave: bool = False,
    ) -> None:
        repacked = [repack_trellises(list(map(_weight_of, stack)), interleave) for stack in stacks]
        tensors = {name: torch.cat([stack[name] for stack in repacked]) for name in repacked[0]}
        super().__init__(stacks[0], tensors, bias, dtype)
        self.codebook = _weight_of(stacks[0][0]).codebook
        self.stride = len(stacks[0]) if interleave else 1
        if tensors["rings"].is_cuda:  # the kernels fetch weights without waiting for earlier work on the stream
            torch.cuda.current_stream(tensors["rings"].device).synchronize()

    def _gemm(self, x: Tensor, expert_ends: Tensor | None, gated: bool) -> Tensor:
        layout = (self.codebook, self.out_features, self.stride)
        return trellis_gemm(x, *self._tensors().values(), self.bias, expert_ends, *layout, gated)

    def multiply(self, x: Tensor, expert_ends: Tensor | None = None) -> Tensor:
        return self._gemm(x, expert_ends, gated=False)

    def gated(self, x: Tensor) -> Tensor:
        return self._gemm(x.reshape(-1, self.in_features), None, gated=True).view(*x.shape[:-1], self.out_features // 2)

    def dequantize(self, dtype: torch.dtype, expert: int = 0) -> Tensor:
        tensors = [tensor[expert] for tensor in self._tensors().values()]
        dense = dequantize_rings(tensors, self.codebook, self.out_features, self.stride, self.dtype)
        return dense[:, : self.in_features].to(dtype)
