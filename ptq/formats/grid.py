"""Rounding onto a grid, and the quantized tensor that results."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ptq.formats.scales import ScaleCodec
from ptq.formats.scheme import Element, Grid, Scheme
from ptq.util.arithmetic import padding_to

FLOAT32_EXPONENT_MASK = 0x7F800000


class QParams(NamedTuple):
    """Quantization parameters: scales, and zero points of the same shape if the grid is asymmetric."""

    scales: Tensor
    zeros: Tensor | None

    def map(self, change: Callable[[Tensor], Tensor]) -> "QParams":
        zeros = None if self.zeros is None else change(self.zeros)
        return QParams(change(self.scales), zeros)

    def select(self, index: Tensor) -> "QParams":
        """Index along the last dimension."""
        return self.map(lambda table: table.take_along_dim(index, -1))

    def per_column(self, group_size: int, columns: int) -> "QParams":
        return self.map(lambda table: table.repeat_interleave(group_size, -1)[..., :columns])


def concatenate_qparams(parts: list[QParams], dim: int) -> QParams:
    scales = torch.cat([part.scales for part in parts], dim)
    zeros = [part.zeros for part in parts if part.zeros is not None]
    return QParams(scales, torch.cat(zeros, dim) if zeros else None)


@dataclass(frozen=True)
class QuantSpec:
    """All that a method must know of how a weight will be stored."""

    grid: Grid
    codec: ScaleCodec
    signed_scales: bool = False  # whether a scale may be negative
    calibrator: str = "mse"
    percentile: float = 100.0

    def group_size(self, columns: int) -> int:
        """How many of a weight's columns share a scale."""
        return min(columns, self.grid.columns_per_scale(columns))


def code_dtype(element: Element) -> torch.dtype:
    """What holds a code in memory. E4M3 has every value of the smaller floats."""
    if not element.is_float:
        return torch.int8
    if element.exponent_bits == 5:
        return torch.float8_e5m2
    return torch.float8_e4m3fn


def round_to_element_(values: Tensor, element: Element) -> Tensor:
    """Round in place to the nearest code: ties to even, saturating."""
    if element.bits == 1:
        return values.copy_(torch.ones_like(values).copysign_(values))
    values.clamp_(element.lowest, element.highest)
    if not element.is_float:
        return values.round_()
    power_below = (values.float().view(torch.int32) & FLOAT32_EXPONENT_MASK).view(torch.float32)
    step = power_below.clamp_(min=element.smallest_normal).mul_(2.0**-element.mantissa_bits)
    return values.div_(step).round_().mul_(step)


def quantize(values: Tensor, scales: Tensor, zeros: Tensor | None, element: Element) -> Tensor:
    """The nearest codes, as floats. Scales and zero points broadcast against the values."""
    scaled = values / scales
    if zeros is not None:
        scaled.add_(zeros)
    return round_to_element_(scaled, element)


def dequantize(codes: Tensor, scales: Tensor, zeros: Tensor | None) -> Tensor:
    if zeros is None:
        return codes * scales
    return (codes - zeros) * scales


def fake_quantize(values: Tensor, scales: Tensor, zeros: Tensor | None, element: Element) -> Tensor:
    return dequantize(quantize(values, scales, zeros, element), scales, zeros)


def compute_qparams(low: Tensor, high: Tensor, grid: Grid, codec: ScaleCodec, signed_scales: bool = False) -> QParams:
    """The scales and zero points whose grid spans low..high, and zero.

    An integer grid has one more negative level than positive. A signed scale turns that side
    towards the largest magnitude.
    """
    element = grid.element
    steps = element.highest - element.lowest
    low = low.clamp(max=0)
    high = high.clamp(min=0)
    if not grid.symmetric:
        scales = codec.snap((high - low).abs() / steps)
        return QParams(scales, round_to_element_(element.lowest - low / scales, element))
    if signed_scales:
        extreme = torch.where(high > -low, high, low)
        return QParams(codec.snap(extreme / element.lowest), None)
    magnitude = torch.maximum(high, -low).abs()
    return QParams(codec.snap(magnitude / (steps / 2)), None)


def values_by_scale(matrix: Tensor, grid: Grid) -> Tensor:
    """[rows, columns] as [scale rows, scale columns, values under one scale]. Partial blocks are padded with zeros."""
    rows, columns = matrix.shape
    height = grid.rows_per_scale(rows)
    width = grid.columns_per_scale(columns)
    if rows % height or columns % width:
        matrix = pad(matrix, (0, padding_to(columns, width), 0, padding_to(rows, height)))
    blocks = matrix.unflatten(1, (-1, width)).unflatten(0, (-1, height))
    return blocks.transpose(1, 2).flatten(2)


def minmax_qparams(matrix: Tensor, grid: Grid, codec: ScaleCodec, signed_scales: bool = False) -> QParams:
    low, high = values_by_scale(matrix, grid).aminmax(dim=-1)
    return compute_qparams(low, high, grid, codec, signed_scales)


def expand_to_rows(table: Tensor, grid: Grid, rows: int) -> Tensor:
    """A table of scales or zero points, with one row for each row of the matrix."""
    height = grid.rows_per_scale(rows)
    if height == 1:
        return table
    return table.repeat_interleave(height, 0)[:rows]


def expand_to_values(table: Tensor, grid: Grid, rows: int, columns: int) -> Tensor:
    """A table of scales or zero points, repeated so that it broadcasts against the matrix."""
    table = expand_to_rows(table, grid, rows)
    if table.shape[1] == 1:
        return table
    return table.repeat_interleave(grid.columns_per_scale(columns), 1)[:, :columns]


@dataclass(frozen=True)
class QuantizedTensor:
    grid: Grid
    codes: Tensor  # [out, in], in code_dtype
    scales: Tensor  # grid.scale_shape(out, in), with any global scale already applied
    zeros: Tensor | None = None  # like scales
    global_scale: Tensor | None = None  # see ScaleCodec

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        rows, columns = self.codes.shape
        qparams = QParams(self.scales, self.zeros)
        qparams = qparams.map(lambda table: expand_to_values(table.to(dtype), self.grid, rows, columns))
        return dequantize(self.codes.to(dtype), *qparams)


@dataclass(frozen=True)
class QuantizedLayer:
    """All that is stored for a quantized Linear, except its bias."""

    scheme: Scheme
    weight: QuantizedTensor
    input_scale: Tensor | None = None  # of static activations; for NVFP4, their global scale
    input_zero: Tensor | None = None


def quantize_matrix(matrix: Tensor, grid: Grid, scales: Tensor, zeros: Tensor | None) -> QuantizedTensor:
    """Round to nearest under the given scales and zero points."""
    rows, columns = matrix.shape
    expanded = QParams(scales, zeros).map(lambda table: expand_to_values(table, grid, rows, columns))
    codes = quantize(matrix, *expanded, grid.element)
    return QuantizedTensor(grid, codes.to(code_dtype(grid.element)), scales, zeros)
