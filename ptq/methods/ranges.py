"""The range that each of a weight's scales covers.

Weights come in batches, [batch, out, in], so that experts are solved together. Scales and zero
points are [batch, out, groups]: rows that share a scale each hold a copy of it.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ptq.calibrate.calibrators import threshold
from ptq.calibrate.histogram import Histogram
from ptq.formats.grid import cover, decode, encode, per_row, tiles
from ptq.formats.scheme import Grid
from ptq.kernels.solver import range_errors

CANDIDATES = 20


@dataclass(frozen=True)
class Target:
    """Everything about the stored form that a method needs."""

    grid: Grid
    dtype: torch.dtype  # of the stored scales
    signed: bool = False
    calibrator: str = "mse"
    percentile: float = 100.0

    @property
    def has_own_rows(self) -> bool:
        """Whether a row's scales can change without touching any other row."""
        return self.grid.granularity in ("group", "channel")

    @property
    def form(self) -> tuple[Grid, torch.dtype, bool]:
        return self.grid, self.dtype, self.signed

    def width(self, columns: int) -> int:
        return min(columns, self.grid.tile(1, columns)[1])


class Ranges(NamedTuple):
    scales: Tensor
    zeros: Tensor | None

    def map(self, change: Callable[[Tensor], Tensor]) -> "Ranges":
        return Ranges(change(self.scales), None if self.zeros is None else change(self.zeros))

    def pick(self, index: Tensor) -> "Ranges":
        return self.map(lambda table: table.take_along_dim(index, -1))

    def spread(self, width: int, columns: int) -> "Ranges":
        """A copy for each column."""
        return self.map(lambda table: table.repeat_interleave(width, -1)[..., :columns])


class Rounded(NamedTuple):
    codes: Tensor  # [batch, out, in], as floats
    ranges: Ranges

    def dense(self, target: Target) -> Tensor:
        columns = self.codes.shape[-1]
        return decode(self.codes, *self.ranges.spread(target.width(columns), columns))


def _over_rows(table: Tensor, grid: Grid, reduce: Callable[..., Tensor]) -> Tensor:
    """Reduce over the rows that share a scale, and give each of them the result."""
    rows = table.shape[1]
    height = grid.tile(rows, 1)[0]
    if height == 1:
        return table
    padded = pad(table, (0, 0) * (table.dim() - 2) + (0, -rows % height))
    return reduce(padded.unflatten(1, (-1, height)), 2).repeat_interleave(height, 1)[:, :rows]


def extremes(weight: Tensor, target: Target) -> tuple[Tensor, Tensor]:
    width = target.width(weight.shape[-1])
    groups = (pad(weight, (0, -weight.shape[-1] % width)) if weight.shape[-1] % width else weight).unflatten(
        -1, (-1, width)
    )
    return _over_rows(groups.amin(-1), target.grid, torch.amin), _over_rows(groups.amax(-1), target.grid, torch.amax)


@cache
def range_ratios(grid: Grid, count: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Candidate ranges, as multiples of the lowest and of the highest weight."""
    bits = grid.element.bits
    if grid.element.is_float:
        # Sliding a float's levels within an octave can fit them better. Clipping helps only the coarsest.
        octaves = torch.arange(count, device=device) / count
        if bits == 4:
            octaves = 1.25 * octaves - 0.4 if grid.element.has_global_scale else octaves.new_tensor([0, -1, 1])
        return octaves.exp2(), octaves.exp2()
    widest, narrowest = (1.1, 0.45) if bits < 4 else (1.1, 0.7) if bits < 8 else (1.04, 0.85)
    if grid.element.lowest == -1:
        widest, narrowest = 1.0, 0.15 * bits  # the first keeps weights that are ternary or binary already
    elif bits in (5, 6):
        narrowest = 0.8
    if grid.symmetric:
        ratios = torch.linspace(widest, narrowest, count, device=device)
        return ratios, ratios
    ratios = torch.linspace(1.0, narrowest, math.isqrt(count) + 1 + (bits < 4), device=device)
    return ratios.repeat_interleave(len(ratios)), ratios.repeat(len(ratios))


def candidate_ranges(low: Tensor, high: Tensor, target: Target, count: int = CANDIDATES) -> Ranges:
    """Ranges around low..high, along a new last dimension."""
    low_ratios, high_ratios = range_ratios(target.grid, count, low.device)
    low, high = low[..., None] * low_ratios, high[..., None] * high_ratios
    return Ranges(*cover(low, high, target.grid, target.dtype, target.signed))


def search_ranges(weight: Tensor, importance: Tensor, target: Target, count: int = CANDIDATES) -> tuple[Ranges, Tensor]:
    """The ranges with the least Σ importance · error², and that sum for each weight of the batch."""
    candidates = candidate_ranges(*extremes(weight, target), target, count)
    errors = range_errors(weight, importance, *candidates, target.width(weight.shape[-1]), target.grid.element)
    best = _over_rows(errors, target.grid, torch.sum).argmin(-1, keepdim=True)
    return candidates.pick(best).map(lambda table: table[..., 0]), errors.gather(-1, best).sum((1, 2, 3))


def _percentile_limits(matrix: Tensor, target: Target) -> Tensor:
    magnitudes = tiles(matrix, target.grid).abs()
    rank = (magnitudes.shape[-1] - 1) * (1 - target.percentile / 100)  # counted from the largest
    top = magnitudes.topk(min(int(rank) + 2, magnitudes.shape[-1])).values
    return per_row(top[..., int(rank)].lerp(top[..., -1], rank % 1), target.grid, len(matrix))


def _entropy_limits(matrix: Tensor, peaks: Tensor, target: Target) -> Tensor:
    """A group is too small for a histogram, so all groups are pooled, each relative to its own peak."""
    columns = matrix.shape[1]
    histogram = Histogram.empty(columns, matrix.device)
    histogram.add(matrix / Ranges(peaks, None).spread(target.width(columns), columns).scales.clamp(min=1e-30))
    return peaks * threshold(histogram, "kl", target.grid, target.percentile).item()


def choose_ranges(weight: Tensor, importance: Tensor, target: Target) -> Ranges:
    if target.calibrator == "mse":
        return search_ranges(weight, importance, target)[0]
    low, high = extremes(weight, target)
    limits = torch.maximum(high, -low)
    if target.calibrator == "percentile":
        limits = torch.stack([_percentile_limits(matrix, target) for matrix in weight])
    elif target.calibrator == "kl":
        limits = torch.stack([_entropy_limits(*pair, target) for pair in zip(weight, limits, strict=True)])
    # Unsigned: these calibrators promise that the range is covered, which a signed scale's short side is not.
    return Ranges(*cover(torch.maximum(low, -limits), torch.minimum(high, limits), target.grid, target.dtype))


def round_to_nearest(weight: Tensor, ranges: Ranges, target: Target) -> Rounded:
    columns = weight.shape[-1]
    return Rounded(encode(weight, *ranges.spread(target.width(columns), columns), target.grid.element), ranges)
