"""Each inference op in plain torch: the CPU backend, and what the kernels are tested against."""

import torch
from torch import Tensor

from ptq.formats.grid import QuantizedLayer, QuantizedTensor, minmax_qparams, quantize_matrix
from ptq.formats.scales import scale_codec
from ptq.formats.scheme import Grid
from ptq.formats.w4a8 import served_weight


def cast(x: Tensor, grid: Grid, scale: Tensor | None = None, zero: Tensor | None = None) -> QuantizedTensor:
    """Quantize activations [tokens, in] over their own range, or with a static scale (for NVFP4, the global one)."""
    x = x.float()
    codec = scale_codec(grid.element)
    if grid.element.bits == 1:  # of all scales, a token's mean magnitude errs least
        return quantize_matrix(x, grid, codec.snap(x.abs().mean(1, keepdim=True)), None)
    if scale is None:
        return quantize_matrix(x, grid, *minmax_qparams(x, grid, codec))
    if codec.has_global_scale:
        group_scales, _ = minmax_qparams(x * scale, grid, codec)
        return quantize_matrix(x, grid, group_scales / scale, None)
    if zero is not None:
        zero = zero.float().view(1, 1)
    return quantize_matrix(x, grid, scale.float().view(1, 1), zero)


def linear(x: Tensor, layer: QuantizedLayer, bias: Tensor | None) -> Tensor:
    if layer.scheme.activations is None or len(x) == 0:
        return torch.nn.functional.linear(x, layer.weight.dequantize(x.dtype), bias)
    rounded = cast(x, layer.scheme.activations, layer.input_scale, layer.input_zero).dequantize()
    if bias is not None:
        bias = bias.float()
    return torch.nn.functional.linear(rounded, served_weight(layer), bias).to(x.dtype)
