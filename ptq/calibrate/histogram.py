"""A histogram whose bins are the float's own leading bits.

The bins are fixed, cover every finite value and are under 0.8% wide, so nothing is ever rebinned
and the counts do not depend on the order or the batching of the data.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from ptq.ranks import combine

BINS = 2**16  # sign, exponent and seven bits of mantissa


@dataclass
class Histogram:
    counts: Tensor  # [BINS], int64
    low: Tensor  # for each channel
    high: Tensor
    squares: Tensor

    @classmethod
    def empty(cls, channels: int, device: torch.device | str = "cpu") -> "Histogram":
        low = torch.full((channels,), torch.inf, device=device)
        counts = torch.zeros(BINS, dtype=torch.int64, device=device)
        return cls(counts, low, -low, torch.zeros(channels, dtype=torch.float64, device=device))

    def add(self, x: Tensor) -> None:
        x = x.reshape(-1, len(self.low)).float().contiguous()
        if len(x):
            self.counts += torch.bincount((x.view(torch.int32).flatten() >> 16) & (BINS - 1), minlength=BINS)
            self.low, self.high = torch.minimum(self.low, x.amin(0)), torch.maximum(self.high, x.amax(0))
            self.squares += torch.linalg.vector_norm(x, dim=0).double().square()

    @classmethod
    def pooled(cls, parts: list["Histogram"]) -> "Histogram":
        counts, low, high, squares = map(
            torch.stack, zip(*((p.counts, p.low, p.high, p.squares) for p in parts), strict=True)
        )
        return cls(counts.sum(0), low.amin(0), high.amax(0), squares.sum(0))

    def over_ranks(self) -> "Histogram":
        return Histogram(
            combine(self.counts), combine(self.low, "MIN"), combine(self.high, "MAX"), combine(self.squares)
        )

    def to(self, device: torch.device | str) -> "Histogram":
        return Histogram(*(tensor.to(device) for tensor in (self.counts, self.low, self.high, self.squares)))

    def rescaled(self, scales: Tensor) -> "Histogram":
        """For X / scales. Only the channels' figures can follow: the counts are left as they were."""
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

    def occupied(self) -> tuple[Tensor, Tensor, Tensor]:
        """The bins in use: their edge nearer to zero, their farther edge, and their counts."""
        index = self.counts.nonzero()[:, 0]
        near, far = (((index + step) << 16).int().view(torch.float32).double() for step in (0, 1))
        return near, far.clamp(self.low.min().clamp(max=0), self.high.max().clamp(min=0)), self.counts[index].double()

    def below(self, magnitudes: Tensor) -> Tensor:
        """How many values lie under each magnitude, taking them as evenly spread within a bin."""
        half = BINS // 2
        counts = (self.counts[:half] + self.counts[half:]).double()
        bits = magnitudes.float().view(torch.int32)
        index, fraction = (bits >> 16).long(), (bits & 0xFFFF) / 2**16
        return counts.cumsum(0)[index] - counts[index] * (1 - fraction)
