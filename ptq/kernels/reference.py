"""Each op in plain torch: the CPU back end, and what the kernels are tested against."""

import torch
from torch import Tensor

from ptq.formats.compressed import Layer
from ptq.formats.grid import Quantized, cover, round_to_grid, tiles
from ptq.formats.scheme import Grid


def cast(x: Tensor, grid: Grid, scale: Tensor | None = None, zero: Tensor | None = None) -> Quantized:
    """Quantize activations [tokens, in] over their own range, or with a stored scale (for NVFP4, the global one)."""
    x = x.float()
    if scale is not None and grid.element.has_global_scale:
        low, high = tiles(x * scale, grid).aminmax(dim=-1)
        return round_to_grid(x, grid, cover(low, high, grid, torch.float8_e4m3fn)[0] / scale, None)
    if scale is not None:
        return round_to_grid(x, grid, scale.float().view(1, 1), None if zero is None else zero.float().view(1, 1))
    return round_to_grid(x, grid, *cover(*tiles(x, grid).aminmax(dim=-1), grid, torch.float32))


def linear(x: Tensor, layer: Layer, bias: Tensor | None) -> Tensor:
    if layer.scheme.activations is None or not len(x):
        return torch.nn.functional.linear(x, layer.weight.dense(x.dtype), bias)
    rounded = cast(x, layer.scheme.activations, layer.input_scale, layer.input_zero).dense()
    return torch.nn.functional.linear(rounded, layer.weight.dense(), None if bias is None else bias.float()).to(x.dtype)
