"""Rounding onto a grid, and the quantized tensor that results."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ptq.formats.scales import ScaleCodec
from ptq.formats.scheme import Element, Grid, Scheme
from ptq.util.numbers import padding_to

FLOAT32_EXPONENT_MASK = 0x7F800000


class QParams(NamedTuple):
    """Quantization parameters, as tables of one shape: scales, and zero points if the grid is asymmetric.

    Where a format stores offsets, the zero points are not whole: see `zeros_for_offsets`.
    """

    scales: Tensor
    zeros: Tensor | None
    # What each scale and offset is a whole multiple of, if the codec has `multiples`.
    scale_units: Tensor | None = None
    offset_units: Tensor | None = None

    def map(self, change: Callable[[Tensor], Tensor]) -> "QParams":
        others = (None if table is None else change(table) for table in self[1:])
        return QParams(change(self.scales), *others)

    def select(self, index: Tensor) -> "QParams":
        """Index along the last dimension."""
        return self.map(lambda table: table.take_along_dim(index, -1))

    def per_column(self, group_size: int, columns: int) -> tuple[Tensor, Tensor | None]:
        """The scales and zero points, with an entry for each column."""
        without_units = QParams(self.scales, self.zeros)
        return without_units.map(lambda table: table.repeat_interleave(group_size, -1)[..., :columns])[:2]


class Units(NamedTuple):
    """As in QParams."""

    scales: Tensor
    offsets: Tensor | None

    def map(self, change: Callable[[Tensor], Tensor]) -> "Units":
        return Units(change(self.scales), None if self.offsets is None else change(self.offsets))


def concatenate_qparams(parts: list[QParams], dim: int) -> QParams:
    scales, *others = zip(*parts, strict=True)
    joined = (None if tables[0] is None else torch.cat(tables, dim) for tables in others)
    return QParams(torch.cat(scales, dim), *joined)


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
    if element.is_half:
        return torch.float16 if element.exponent_bits == 5 else torch.bfloat16
    if element.exponent_bits == 5:
        return torch.float8_e5m2
    return torch.float8_e4m3fn


def round_to_element_(values: Tensor, element: Element) -> Tensor:
    """Round in place to the nearest code: ties to even, saturating."""
    if element.bits == 1:
        return values.copy_(torch.ones_like(values).copysign_(values))
    if element.levels:
        levels = values.new_tensor(element.levels)
        return values.copy_(levels[torch.bucketize(values.contiguous(), (levels[1:] + levels[:-1]) / 2)])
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


def zeros_for_offsets(offsets: Tensor, scales: Tensor, element: Element) -> Tensor:
    """The zero points under which the lowest code stands for -offsets."""
    return element.lowest + offsets / scales


def offsets_of(zeros: Tensor, scales: Tensor, element: Element) -> Tensor:
    return (zeros - element.lowest) * scales


def _snap_scales(scales: Tensor, codec: ScaleCodec, units: Units | None) -> Tensor:
    if units is None or codec.multiples is None:
        return codec.snap(scales)
    multiples = (scales.abs() / units.scales).round_().clamp_(1, codec.multiples.highest)
    return multiples.mul_(units.scales).copysign_(scales)


def snap_offsets(offsets: Tensor, codec: ScaleCodec, units: Units | None = None) -> Tensor:
    if units is None or units.offsets is None or codec.multiples is None:
        return codec.snap(offsets)
    return (offsets / units.offsets).round_().clamp_(0, codec.multiples.highest).mul_(units.offsets)


def compute_qparams(
    low: Tensor, high: Tensor, grid: Grid, codec: ScaleCodec, signed_scales: bool = False, units: Units | None = None
) -> QParams:
    """The scales and zero points whose grid spans low..high, and zero. `units` broadcast against the ranges.

    An integer grid has one more negative level than positive. A signed scale turns that side
    towards the largest magnitude.
    """
    element = grid.element
    steps = element.highest - element.lowest
    low = low.clamp(max=0)
    high = high.clamp(min=0)
    zeros = None
    if not grid.symmetric and codec.has_offsets:
        offsets = snap_offsets(low.abs(), codec, units)
        scales = _snap_scales((high + offsets) / steps, codec, units)
        zeros = zeros_for_offsets(offsets, scales, element)
    elif not grid.symmetric and codec.keeps_a_level_below_zero:
        scales = codec.snap(torch.maximum((high - low) / steps, high / (steps - 1)))
        zeros = round_to_element_(element.lowest - low / scales, element).clamp_(min=element.lowest + 1)
    elif not grid.symmetric:
        scales = codec.snap((high - low).abs() / steps)
        zeros = round_to_element_(element.lowest - low / scales, element)
    elif signed_scales:
        extreme = torch.where(high > -low, high, low)
        scales = _snap_scales(extreme / element.lowest, codec, units)
    else:
        magnitude = torch.maximum(high, -low).abs()
        scales = _snap_scales(magnitude / (steps / 2), codec, units)
    unit_tables = (None if table is None else table.expand_as(scales) for table in units or ())
    return QParams(scales, zeros, *unit_tables)


def values_by_scale(matrix: Tensor, grid: Grid) -> Tensor:
    """[rows, columns] as [scale rows, scale columns, values under one scale]. Partial blocks are padded with zeros."""
    rows, columns = matrix.shape
    height = grid.rows_per_scale(rows)
    width = grid.columns_per_scale(columns)
    if rows % height or columns % width:
        matrix = pad(matrix, (0, padding_to(columns, width), 0, padding_to(rows, height)))
    blocks = matrix.unflatten(1, (-1, width)).unflatten(0, (-1, height))
    return blocks.transpose(1, 2).flatten(2)


def minmax_qparams(
    matrix: Tensor, grid: Grid, codec: ScaleCodec, signed_scales: bool = False
) -> tuple[Tensor, Tensor | None]:
    """Scales and zero points."""
    low, high = values_by_scale(matrix, grid).aminmax(dim=-1)
    return compute_qparams(low, high, grid, codec, signed_scales)[:2]


def expand_to_rows(table: Tensor, grid: Grid, rows: int) -> Tensor:
    """A table of scales or zero points, with one row for each row of the matrix."""
    height = grid.rows_per_scale(rows)
    if height == 1:
        return table
    return table.repeat_interleave(height, 0)[:rows]


def expand_to_groups(table: Tensor, grid: Grid, rows: int, columns: int, group_size: int) -> Tensor:
    """A table of scales or zero points, for a format with smaller groups. Their size must divide the grid's."""
    return expand_to_rows(table, grid, rows).repeat_interleave(grid.columns_per_scale(columns) // group_size, 1)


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
    scale_units: Tensor | None = None  # see QParams
    offset_units: Tensor | None = None

    @property
    def shape(self) -> tuple[int, int]:
        rows, columns = self.codes.shape
        return rows, columns

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        rows, columns = self.shape
        qparams = QParams(self.scales, self.zeros)
        qparams = qparams.map(lambda table: expand_to_values(table.to(dtype), self.grid, rows, columns))
        return dequantize(self.codes.to(dtype), qparams.scales, qparams.zeros)


@dataclass(frozen=True)
class QuantizedLayer:
    """All that is stored for a quantized Linear, except its bias."""

    scheme: Scheme
    weight: QuantizedTensor
    input_scale: Tensor | None = None  # of static activations; for NVFP4, their global scale
    input_zero: Tensor | None = None
    input_gains: Tensor | None = None  # that multiply the input's channels first; only a graph has a place for them


def quantize_matrix(matrix: Tensor, grid: Grid, scales: Tensor, zeros: Tensor | None) -> QuantizedTensor:
    """Round to nearest under the given scales and zero points."""
    rows, columns = matrix.shape
    expanded = QParams(scales, zeros).map(lambda table: expand_to_values(table, grid, rows, columns))
    codes = quantize(matrix, expanded.scales, expanded.zeros, grid.element)
    return QuantizedTensor(grid, codes.to(code_dtype(grid.element)), scales, zeros)


def in_own_order(weight: Tensor, scheme: Scheme) -> Tensor:
    """From the order in which its columns are stored."""
    return weight[:, torch.tensor(scheme.column_order).argsort()] if scheme.column_order else weight
