"""Rounding onto a grid, and the quantized weight that results."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ptq.formats.scheme import Element, Grid

LARGEST_NVFP4 = 6 * 448  # the largest code times the largest scale


def code_dtype(element: Element) -> torch.dtype:
    """What holds a code in memory. E4M3 has every value of the smaller floats."""
    if not element.is_float:
        return torch.int8
    return torch.float8_e5m2 if element.exponent_bits == 5 else torch.float8_e4m3fn


def scale_dtype(element: Element, model_dtype: torch.dtype) -> torch.dtype:
    return getattr(torch, element.scale_type) if element.scale_type else model_dtype


def global_scale_for(peak: Tensor) -> Tensor:
    """For NVFP4 weights. A power of two keeps every weight exact in bfloat16; the range search needs room above."""
    return (LARGEST_NVFP4 / 2 / peak.float().clamp(min=2.0**-40)).log2().floor().exp2()


def nearest_(values: Tensor, element: Element) -> Tensor:
    """Round in place to the element's nearest code, ties to even, saturating."""
    if element.bits == 1:
        return values.copy_(torch.ones_like(values).copysign_(values))
    values.clamp_(element.lowest, element.highest)
    if not element.is_float:
        return values.round_()
    # Masking the mantissa off leaves the power of two below each value.
    binade = (values.float().view(torch.int32) & 0x7F800000).view(torch.float32)
    step = binade.clamp_(min=element.smallest_normal).mul_(2.0**-element.mantissa_bits)
    return values.div_(step).round_().mul_(step)


def encode(values: Tensor, scales: Tensor, zeros: Tensor | None, element: Element) -> Tensor:
    """The nearest codes, as floats. Scales and zero points broadcast against the values."""
    scaled = values / scales
    return nearest_(scaled if zeros is None else scaled.add_(zeros), element)


def decode(codes: Tensor, scales: Tensor, zeros: Tensor | None) -> Tensor:
    return (codes if zeros is None else codes - zeros) * scales


def storable(scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Scales as they will be read back, never zero. Codes must be chosen against these."""
    if dtype == torch.float8_e8m0fnu:
        # The power of two that puts what was meant for the code 6 between 3.5 and 7.
        return (scales * (6 / 7)).clamp_(min=2.0**-60).log2_().ceil_().exp2_()
    info = torch.finfo(dtype)
    smallest = max(info.tiny * info.eps, 2.0**-60)  # its square is still a normal float32
    return scales.abs().clamp_(smallest, info.max).to(dtype).to(scales.dtype).copysign_(scales)


def cover(
    low: Tensor, high: Tensor, grid: Grid, dtype: torch.dtype, signed: bool = False
) -> tuple[Tensor, Tensor | None]:
    """The scales and zero points whose grid spans low..high, and zero.

    An integer grid has one more negative level than positive. A signed scale turns that side
    towards the largest magnitude.
    """
    element = grid.element
    low, high = low.clamp(max=0), high.clamp(min=0)
    if not grid.symmetric:
        scales = storable((high - low).abs() / (element.highest - element.lowest), dtype)
        return scales, nearest_(element.lowest - low / scales, element)
    if signed:
        return storable(torch.where(high > -low, high, low) / element.lowest, dtype), None
    return storable(torch.maximum(high, -low).abs() / ((element.highest - element.lowest) / 2), dtype), None


def tiles(matrix: Tensor, grid: Grid) -> Tensor:
    """[rows, columns] as [scale rows, scale columns, values under one scale]; partial tiles gain zeros."""
    rows, columns = matrix.shape
    height, width = grid.tile(rows, columns)
    if rows % height or columns % width:
        matrix = torch.nn.functional.pad(matrix, (0, -columns % width, 0, -rows % height))
    return matrix.unflatten(1, (-1, width)).unflatten(0, (-1, height)).transpose(1, 2).flatten(2)


def per_row(table: Tensor, grid: Grid, rows: int) -> Tensor:
    """A table of scales or zero points with one row for each row of the weight."""
    height = grid.tile(rows, 1)[0]
    return table if height == 1 else table.repeat_interleave(height, 0)[:rows]


def per_value(table: Tensor, grid: Grid, rows: int, columns: int) -> Tensor:
    """A table of scales or zero points, spread so that it broadcasts against the weight."""
    table = per_row(table, grid, rows)
    return table if table.shape[1] == 1 else table.repeat_interleave(grid.tile(rows, columns)[1], 1)[:, :columns]


@dataclass(frozen=True)
class Quantized:
    grid: Grid
    codes: Tensor  # [out, in], in code_dtype
    scales: Tensor  # grid.scale_shape(out, in), floating
    zeros: Tensor | None = None  # like scales, holding whole numbers
    global_scale: Tensor | None = None  # what `scales` are multiplied by to be stored

    def dense(self, dtype: torch.dtype = torch.float32) -> Tensor:
        rows, columns = self.codes.shape
        scales = per_value(self.scales.to(dtype), self.grid, rows, columns)
        zeros = None if self.zeros is None else per_value(self.zeros.to(dtype), self.grid, rows, columns)
        return decode(self.codes.to(dtype), scales, zeros)


def round_to_grid(weight: Tensor, grid: Grid, scales: Tensor, zeros: Tensor | None) -> Quantized:
    rows, columns = weight.shape
    spread_zeros = None if zeros is None else per_value(zeros, grid, rows, columns)
    codes = encode(weight, per_value(scales, grid, rows, columns), spread_zeros, grid.element)
    return Quantized(grid, codes.to(code_dtype(grid.element)), scales, zeros)
