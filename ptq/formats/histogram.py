"""A histogram of activations, and the four calibrators that read a threshold off it: the largest magnitude to keep.

The bins are the float's own leading bits. They are fixed, cover every finite value and are under 0.8% wide, so nothing
is ever rebinned and the counts do not depend on the order or the batching of the data.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from ptq.formats.grid import QParams, compute_qparams, fake_quantize, round_to_element_
from ptq.formats.scales import ScaleCodec
from ptq.formats.scheme import Grid
from ptq.util.distributed import all_reduce

BINS = 2**16  # sign, exponent and seven bits of mantissa
NEGATIVE_BINS_START = BINS // 2
DROPPED_BITS = 16  # of a float32
POINTS_IN_BIN = (0.125, 0.375, 0.625, 0.875)  # a bin can be as wide as a step of the grid, so one point is too few
MSE_OCTAVES = 10  # below the peak
MSE_CANDIDATES = 321
KL_BINS = 2048
KL_SMALLEST_COUNT = 1e-4  # keeps logarithms finite


def bin_edge(index: Tensor) -> Tensor:
    """The edge of each bin that is nearer to zero."""
    return (index << DROPPED_BITS).int().view(torch.float32)


@dataclass
class Histogram:
    counts: Tensor  # [BINS], int64
    low: Tensor  # [channels]: the minimum
    high: Tensor  # [channels]: the maximum
    squares: Tensor  # [channels]: the sum of squares

    @classmethod
    def empty(cls, channels: int, device: torch.device | str = "cpu") -> "Histogram":
        counts = torch.zeros(BINS, dtype=torch.int64, device=device)
        low = torch.full((channels,), torch.inf, device=device)
        squares = torch.zeros(channels, dtype=torch.float64, device=device)
        return cls(counts, low, -low, squares)

    @classmethod
    def merge(cls, parts: list["Histogram"]) -> "Histogram":
        return cls(
            counts=torch.stack([part.counts for part in parts]).sum(0),
            low=torch.stack([part.low for part in parts]).amin(0),
            high=torch.stack([part.high for part in parts]).amax(0),
            squares=torch.stack([part.squares for part in parts]).sum(0),
        )

    def add(self, x: Tensor) -> None:
        x = x.reshape(-1, len(self.low)).float().contiguous()
        if len(x) == 0:
            return
        bins = (x.view(torch.int32).flatten() >> DROPPED_BITS) & (BINS - 1)
        self.counts += torch.bincount(bins, minlength=BINS)
        self.low = torch.minimum(self.low, x.amin(0))
        self.high = torch.maximum(self.high, x.amax(0))
        self.squares += torch.linalg.vector_norm(x, dim=0).double().square()

    def merge_ranks(self) -> "Histogram":
        return Histogram(
            counts=all_reduce(self.counts),
            low=all_reduce(self.low, "MIN"),
            high=all_reduce(self.high, "MAX"),
            squares=all_reduce(self.squares),
        )

    def to(self, device: torch.device | str) -> "Histogram":
        return Histogram(self.counts.to(device), self.low.to(device), self.high.to(device), self.squares.to(device))

    def rescaled(self, scales: Tensor) -> "Histogram":
        """For X / scales. Only the per-channel figures can follow: the counts are left as they were."""
        return Histogram(self.counts, self.low / scales, self.high / scales, self.squares / scales.square())

    @property
    def tokens(self) -> int:
        return int(self.counts.sum()) // len(self.low)

    @property
    def peaks(self) -> Tensor:
        """Each channel's largest magnitude."""
        return torch.maximum(self.high, -self.low).clamp(min=0)

    @property
    def mean_squares(self) -> Tensor:
        return (self.squares / max(1, self.tokens)).float()

    @property
    def magnitude_counts(self) -> Tensor:
        """The counts of |x|."""
        return self.counts[:NEGATIVE_BINS_START] + self.counts[NEGATIVE_BINS_START:]

    def occupied_bins(self) -> tuple[Tensor, Tensor, Tensor]:
        """The bins in use: their edge nearer to zero, their farther edge, and their counts."""
        index = self.counts.nonzero()[:, 0]
        near = bin_edge(index).double()
        far = bin_edge(index + 1).double()
        far = far.clamp(self.low.min().clamp(max=0), self.high.max().clamp(min=0))
        return near, far, self.counts[index].double()

    def count_below(self, magnitudes: Tensor) -> Tensor:
        """How many values lie under each magnitude, taking them as evenly spread within a bin."""
        counts = self.magnitude_counts.double()
        bits = magnitudes.float().view(torch.int32)
        index = (bits >> DROPPED_BITS).long()
        fraction = (bits & (2**DROPPED_BITS - 1)) / 2**DROPPED_BITS
        return counts.cumsum(0)[index] - counts[index] * (1 - fraction)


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
