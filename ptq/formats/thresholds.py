"""The four calibrators. Each reads a histogram and gives a threshold: the largest magnitude to represent."""

import torch
from torch import Tensor

from ptq.formats.grid import QParams, compute_qparams, fake_quantize, round_to_element_
from ptq.formats.histogram import Histogram, bin_edge
from ptq.formats.scales import ScaleCodec
from ptq.formats.scheme import Grid

POINTS_IN_BIN = (0.125, 0.375, 0.625, 0.875)  # a bin can be as wide as a step of the grid, so one point is too few
MSE_OCTAVES = 10  # below the peak
MSE_CANDIDATES = 321
KL_BINS = 2048
KL_SMALLEST_COUNT = 1e-4  # keeps logarithms finite


def qparams_for_threshold(histogram: Histogram, threshold: Tensor, grid: Grid, dtype: torch.dtype) -> QParams:
    low = torch.maximum(histogram.low.min(), -threshold)
    high = torch.minimum(histogram.high.max(), threshold)
    return compute_qparams(low.float(), high.float(), grid, ScaleCodec(dtype))


def squared_error(histogram: Histogram, thresholds: Tensor, grid: Grid) -> Tensor:
    """The summed squared rounding error under each of the thresholds."""
    near, far, counts = histogram.occupied_bins()
    qparams = qparams_for_threshold(histogram, thresholds[:, None], grid, torch.float32)
    total = torch.zeros_like(thresholds, dtype=torch.float64)
    for fraction in POINTS_IN_BIN:
        values = near.lerp(far, fraction).float()
        errors = fake_quantize(values, qparams.scales, qparams.zeros, grid.element) - values
        total += errors.double().square() @ counts
    return total / len(POINTS_IN_BIN)


def _percentile_threshold(histogram: Histogram, percentile: float) -> Tensor:
    cumulative = histogram.magnitude_counts.cumsum(0).double()
    index = torch.searchsorted(cumulative, cumulative[-1] * (percentile / 100))
    return bin_edge(index + 1)


def _mse_threshold(histogram: Histogram, peak: Tensor, grid: Grid) -> Tensor:
    thresholds = peak * torch.linspace(0, -MSE_OCTAVES, MSE_CANDIDATES, device=peak.device).exp2()
    return thresholds[squared_error(histogram, thresholds, grid).argmin()]


def _even_counts(histogram: Histogram, edges: Tensor) -> Tensor:
    """The counts of |x| between `edges`, without exact zeros."""
    cumulative = histogram.count_below(edges)
    cumulative[-1] = histogram.counts.sum()
    counts = cumulative.diff().clamp(min=0)
    # Zeros, as after ReLU, are exact under any threshold, and would swamp the first level.
    counts[0] = (counts[0] - histogram.magnitude_counts[0]).clamp(min=0)
    return counts


def _level_of_each_bin(histogram: Histogram, bins: Tensor, ends: Tensor, grid: Grid) -> Tensor:
    """[candidates, bins]: which of the grid's levels a bin rounds to, if the threshold is at `ends`."""
    element = grid.element
    top_level = element.highest
    if not grid.symmetric and histogram.low.min() >= 0:
        top_level -= element.lowest  # one-sided values get the whole grid
    values = ((bins + 0.5) / ends * top_level).clamp(max=top_level)
    values = round_to_element_(values, element) if element.is_float else values.round()
    return torch.nn.functional.pad((values.diff() != 0).cumsum(1), (1, 0))


def _kl_threshold(histogram: Histogram, peak: Tensor, grid: Grid) -> Tensor:
    """Entropy calibration: the threshold at which rounding changes the distribution of magnitudes least.

    P is the histogram up to the threshold, with all that lies beyond added to its last bin. Q is the
    same histogram without that addition, spread evenly over the occupied bins of each level.
    """
    edges = torch.linspace(0, 1, KL_BINS + 1, device=peak.device) * peak
    counts = _even_counts(histogram, edges)
    ends = torch.arange(KL_BINS // 16, KL_BINS + 1, 4, device=peak.device)[:, None]
    bins = torch.arange(KL_BINS, device=peak.device)
    levels = _level_of_each_bin(histogram, bins, ends, grid)

    def sum_over_level(values: Tensor) -> Tensor:
        return torch.zeros_like(values).scatter_add_(1, levels, values).gather(1, levels)

    unclipped = counts * (bins < ends)
    clipped = counts.sum() - unclipped.sum(1, keepdim=True)
    p = unclipped + (bins == ends - 1) * clipped
    occupied = (p > 0).double()
    q = occupied * sum_over_level(unclipped) / sum_over_level(occupied).clamp(min=1)
    q = q.clamp(min=KL_SMALLEST_COUNT)
    p = p / p.sum(1, keepdim=True)
    q = q / (q * occupied).sum(1, keepdim=True)
    best = torch.xlogy(p, p / q).sum(1).argmin()
    return edges[ends[best, 0]]


def choose_threshold(histogram: Histogram, calibrator: str, grid: Grid, percentile: float) -> Tensor:
    histogram = histogram.to("cpu")  # it is small, and sums there come out the same every time
    peak = histogram.peaks.max()
    if calibrator == "minmax" or peak == 0:
        return peak
    if calibrator == "percentile":
        return torch.minimum(peak, _percentile_threshold(histogram, percentile))
    if calibrator == "mse":
        return _mse_threshold(histogram, peak, grid)
    return _kl_threshold(histogram, peak, grid)
