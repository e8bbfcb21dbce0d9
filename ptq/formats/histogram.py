"""A histogram whose bins are the float's own leading bits.

The bins are fixed, cover every finite value and are under 0.8% wide, so nothing is ever rebinned
and the counts do not depend on the order or the batching of the data.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from ptq.util.distributed import all_reduce

BINS = 2**16  # sign, exponent and seven bits of mantissa
NEGATIVE_BINS_START = BINS // 2
DROPPED_BITS = 16  # of a float32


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
