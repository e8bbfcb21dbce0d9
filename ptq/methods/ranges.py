"""Choose the range that each of a weight's scales covers.

Weights come in batches, [batch, out, in], so that experts are solved together. Scales and zero
points are [batch, out, groups]: rows that share a scale each hold a copy of it.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ptq.formats.grid import (
    QParams,
    QuantSpec,
    Units,
    compute_qparams,
    dequantize,
    expand_to_rows,
    quantize,
    values_by_scale,
)
from ptq.formats.histogram import Histogram, choose_threshold
from ptq.formats.scheme import Element, Grid
from ptq.kernels import solver, solver_reference
from ptq.kernels.gpu import has_kernels
from ptq.util.numbers import padding_to

CANDIDATES = 20
UNIT_HEADROOM = 1.05  # GPTQ's feedback widens a group's range a little


class RoundedWeight(NamedTuple):
    codes: Tensor  # [batch, out, in], as floats
    qparams: QParams

    def dequantize(self, spec: QuantSpec) -> Tensor:
        columns = self.codes.shape[-1]
        return dequantize(self.codes, *self.qparams.per_column(spec.group_size(columns), columns))


def round_to_nearest(weight: Tensor, qparams: QParams, spec: QuantSpec) -> RoundedWeight:
    columns = weight.shape[-1]
    codes = quantize(weight, *qparams.per_column(spec.group_size(columns), columns), spec.grid.element)
    return RoundedWeight(codes, qparams)


def _reduce_shared_rows(table: Tensor, grid: Grid, reduce: Callable[..., Tensor]) -> Tensor:
    """Reduce over the rows that share a scale, and give each of them the result."""
    rows = table.shape[1]
    height = grid.rows_per_scale(rows)
    if height == 1:
        return table
    later_dimensions = (0, 0) * (table.dim() - 2)
    padded = pad(table, (*later_dimensions, 0, padding_to(rows, height)))
    reduced = reduce(padded.unflatten(1, (-1, height)), 2)
    return reduced.repeat_interleave(height, 1)[:, :rows]


def group_extremes(weight: Tensor, spec: QuantSpec) -> tuple[Tensor, Tensor]:
    """The lowest and the highest value under each scale."""
    group_size = spec.group_size(weight.shape[-1])
    if padding := padding_to(weight.shape[-1], group_size):
        weight = pad(weight, (0, padding))
    groups = weight.unflatten(-1, (-1, group_size))
    low = _reduce_shared_rows(groups.amin(-1), spec.grid, torch.amin)
    high = _reduce_shared_rows(groups.amax(-1), spec.grid, torch.amax)
    return low, high


def fit_units(low: Tensor, high: Tensor, spec: QuantSpec) -> Units | None:
    """For each group, the units under which its super-block's widest range can be stored. None if there are none."""
    multiples = spec.codec.multiples
    if multiples is None:
        return None

    def units_for(values: Tensor) -> Tensor:
        peaks = values.abs().unflatten(-1, (-1, multiples.groups)).amax(-1)
        units = spec.codec.snap(UNIT_HEADROOM * peaks / multiples.highest)
        return units.repeat_interleave(multiples.groups, -1)

    free = compute_qparams(low, high, spec.grid, spec.codec.for_trials(), spec.signed_scales)
    return Units(units_for(free.scales), None if spec.grid.symmetric else units_for(low.clamp(max=0)))


def _float_ratios(spec: QuantSpec, count: int, device: torch.device) -> Tensor:
    """Sliding a float's levels within an octave can fit them better. Clipping helps only the coarsest, FP4."""
    if spec.codec.is_power_of_two:
        return torch.tensor([0.0, -1.0, 1.0], device=device).exp2()
    octaves = torch.arange(count, device=device) / count
    if spec.grid.element.is_fp4:
        octaves = 1.25 * octaves - 0.4
    return octaves.exp2()


def _integer_ratio_limits(element: Element) -> tuple[float, float]:
    """The largest and the smallest candidate. The fewer the levels, the more clipping pays."""
    if element.is_ternary_or_binary:
        return 1.0, 0.15 * element.bits  # 1.0 keeps weights that are ternary or binary already
    if element.bits < 4:
        return 1.1, 0.45
    if element.bits == 4:
        return 1.1, 0.7
    if element.bits < 8:
        return 1.1, 0.8
    return 1.04, 0.85


def _gguf_ratio_limits(grid: Grid) -> tuple[float, float]:
    """A small group gains nothing from clipping more than about a step, and much from trying wider grids."""
    step = 2 / 2**grid.element.bits  # as a share of either end
    if grid.symmetric:
        return 1 + min(0.25, 5 * step), 1 - 1.2 * step
    return 1.06, 1 - 0.8 * step


@cache
def candidate_ratios(spec: QuantSpec, count: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """About `count` candidate ranges, as multiples of the lowest and of the highest weight."""
    element = spec.grid.element
    if element.is_float:
        ratios = _float_ratios(spec, count, device)
        return ratios, ratios
    largest, smallest = _gguf_ratio_limits(spec.grid) if element.is_gguf else _integer_ratio_limits(element)
    if spec.grid.symmetric:
        ratios = torch.linspace(largest, smallest, count, device=device)
        return ratios, ratios
    # With zero points, each end moves by itself.
    steps = math.isqrt(count) + (2 if element.bits < 4 else 1)
    ratios = torch.linspace(largest if element.is_gguf else 1.0, smallest, steps, device=device)
    return ratios.repeat_interleave(steps), ratios.repeat(steps)


def candidate_qparams(
    low: Tensor, high: Tensor, spec: QuantSpec, count: int = CANDIDATES, units: Units | None = None
) -> QParams:
    """For ranges around low..high, along a new last dimension."""
    low_ratios, high_ratios = candidate_ratios(spec, count, low.device)
    lows = low[..., None] * low_ratios
    highs = high[..., None] * high_ratios
    units = units.map(lambda table: table[..., None]) if units else None
    return compute_qparams(lows, highs, spec.grid, spec.codec, spec.signed_scales, units)


def search_qparams(
    weight: Tensor, importance: Tensor, spec: QuantSpec, count: int = CANDIDATES
) -> tuple[QParams, Tensor]:
    """The candidates with the least Σ importance · error², and that sum for each weight of the batch."""
    low, high = group_extremes(weight, spec)
    candidates = candidate_qparams(low, high, spec, count, fit_units(low, high, spec))
    range_errors = solver.range_errors if has_kernels(weight.device) else solver_reference.range_errors
    errors = range_errors(weight, importance, candidates, spec.group_size(weight.shape[-1]), spec.grid.element)
    best = _reduce_shared_rows(errors, spec.grid, torch.sum).argmin(-1, keepdim=True)
    qparams = candidates.select(best).map(lambda table: table[..., 0])
    return qparams, errors.gather(-1, best).sum((1, 2, 3))


def _percentile_limits(matrix: Tensor, spec: QuantSpec) -> Tensor:
    magnitudes = values_by_scale(matrix, spec.grid).abs()
    count = magnitudes.shape[-1]
    rank = (count - 1) * (1 - spec.percentile / 100)  # counted from the largest
    top = magnitudes.topk(min(int(rank) + 2, count)).values
    limits = top[..., int(rank)].lerp(top[..., -1], rank % 1)
    return expand_to_rows(limits, spec.grid, len(matrix))


def _kl_limits(matrix: Tensor, peaks: Tensor, spec: QuantSpec) -> Tensor:
    """A group is too small for a histogram, so all groups are pooled, each relative to its own peak."""
    columns = matrix.shape[1]
    peak_of_column = peaks.repeat_interleave(spec.group_size(columns), -1)[:, :columns]
    histogram = Histogram.empty(columns, matrix.device)
    histogram.add(matrix / peak_of_column.clamp(min=1e-30))
    return peaks * choose_threshold(histogram, "kl", spec.grid, spec.percentile).item()


def _calibrated_qparams(weight: Tensor, importance: Tensor, spec: QuantSpec) -> QParams:
    if spec.calibrator == "mse":
        return search_qparams(weight, importance, spec)[0]
    low, high = group_extremes(weight, spec)
    limits = torch.maximum(high, -low)
    if spec.calibrator == "percentile":
        limits = torch.stack([_percentile_limits(matrix, spec) for matrix in weight])
    elif spec.calibrator == "kl":
        limits = torch.stack([_kl_limits(matrix, peaks, spec) for matrix, peaks in zip(weight, limits, strict=True)])
    low = torch.maximum(low, -limits)
    high = torch.minimum(high, limits)
    # Unsigned: these calibrators promise that the range is covered, which a signed scale's short side is not.
    unsigned = replace(spec, signed_scales=False)
    return compute_qparams(low, high, spec.grid, spec.codec, units=fit_units(low, high, unsigned))


def choose_qparams(weight: Tensor, importance: Tensor, spec: QuantSpec) -> QParams:
    """By the spec's calibrator."""
    qparams = _calibrated_qparams(weight, importance, spec)
    return qparams._replace(scales=spec.codec.snap_rows(qparams.scales))
