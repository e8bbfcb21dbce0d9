"""The four calibrators. Each reads a histogram and gives a threshold, the largest magnitude to represent."""

import torch
from torch import Tensor

from ptq.calibrate.histogram import BINS, Histogram
from ptq.formats.grid import cover, decode, encode, nearest_
from ptq.formats.scheme import Grid

ENTROPY_BINS = 2048


def scale_for(histogram: Histogram, threshold: Tensor, grid: Grid, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    low, high = torch.maximum(histogram.low.min(), -threshold), torch.minimum(histogram.high.max(), threshold)
    return cover(low.float(), high.float(), grid, dtype)


def squared_error(histogram: Histogram, thresholds: Tensor, grid: Grid) -> Tensor:
    """The summed squared rounding error under each of the thresholds."""
    near, far, counts = histogram.occupied()
    scales, zeros = scale_for(histogram, thresholds[:, None], grid, torch.float32)
    total = torch.zeros_like(thresholds, dtype=torch.float64)
    for fraction in (0.125, 0.375, 0.625, 0.875):  # a bin can be as wide as a step of the grid
        values = near.lerp(far, fraction).float()
        total += (
            decode(encode(values, scales, zeros, grid.element), scales, zeros) - values
        ).double().square() @ counts
    return total / 4


def _percentile(histogram: Histogram, percentile: float) -> Tensor:
    half = BINS // 2
    running = (histogram.counts[:half] + histogram.counts[half:]).cumsum(0).double()
    index = torch.searchsorted(running, running[-1] * (percentile / 100))
    return ((index + 1) << 16).int().view(torch.float32)


def _least_error(histogram: Histogram, peak: Tensor, grid: Grid) -> Tensor:
    thresholds = peak * torch.linspace(0, -10, 321, device=peak.device).exp2()
    return thresholds[squared_error(histogram, thresholds, grid).argmin()]


def _least_divergence(histogram: Histogram, peak: Tensor, grid: Grid) -> Tensor:
    """The entropy search: the threshold at which rounding changes the distribution of magnitudes least.

    P is the histogram up to the threshold, with all that lies beyond added to its last bin. Q is the
    same histogram without that addition, spread evenly over the occupied bins of each level.
    """
    element, device = grid.element, peak.device
    edges = torch.linspace(0, 1, ENTROPY_BINS + 1, device=device) * peak
    running = histogram.below(edges)
    running[-1] = histogram.counts.sum()
    counts = running.diff().clamp(min=0)
    # Exact zeros, as after ReLU, are exact under any threshold, and would swamp the first level.
    counts[0] = (counts[0] - histogram.counts[0] - histogram.counts[BINS // 2]).clamp(min=0)
    one_sided = not grid.symmetric and bool(histogram.low.min() >= 0)
    top = element.highest - element.lowest if one_sided else element.highest

    ends = torch.arange(ENTROPY_BINS // 16, ENTROPY_BINS + 1, 4, device=device)[:, None]
    bins = torch.arange(ENTROPY_BINS, device=device)
    values = ((bins + 0.5) / ends * top).clamp(max=top)
    values = nearest_(values, element) if element.is_float else values.round()
    levels = torch.nn.functional.pad((values.diff() != 0).cumsum(1), (1, 0))
    kept = counts * (bins < ends)
    p = kept + (bins == ends - 1) * (counts.sum() - kept.sum(1, keepdim=True))
    occupied = (p > 0).double()
    mass, width = (torch.zeros_like(p).scatter_add_(1, levels, x).gather(1, levels) for x in (kept, occupied))
    q = (occupied * mass / width.clamp(min=1)).clamp(min=1e-4)  # a ten-thousandth of a value, to keep logs finite
    p, q = p / p.sum(1, keepdim=True), q / (q * occupied).sum(1, keepdim=True)
    return edges[ends[torch.xlogy(p, p / q).sum(1).argmin(), 0]]


def threshold(histogram: Histogram, calibrator: str, grid: Grid, percentile: float) -> Tensor:
    histogram = histogram.to("cpu")  # small, and sums there come out the same every time
    peak = histogram.peaks.max()
    if calibrator == "minmax" or peak == 0:
        return peak
    if calibrator == "percentile":
        return torch.minimum(peak, _percentile(histogram, percentile))
    return (_least_error if calibrator == "mse" else _least_divergence)(histogram, peak, grid)
