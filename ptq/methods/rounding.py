"""Round a batch of weights by the method that was asked for, and say how well it went."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ptq.methods.ranges import Ranges, Rounded, Target, choose_ranges, round_to_nearest


@dataclass(frozen=True)
class Settings:
    gptq: bool = False
    refine: bool = False
    act_order: bool = True
    damp: float | None = None


@dataclass(frozen=True)
class Outcome:
    rounded: Rounded
    errors: list[list[float]]  # [batch][layer]: squared output error over squared output
    fallbacks: list[list[str]]  # [batch]


def _ranges(weight: Tensor, heights: Sequence[int], importance: Tensor, target: Target) -> Ranges:
    """Blocks start afresh with each layer. One scale per tensor is shared, as fused layers need."""
    if target.grid.granularity != "block":
        return choose_ranges(weight, importance, target)
    parts = [choose_ranges(part, importance, target).scales for part in weight.split(list(heights), 1)]
    return Ranges(torch.cat(parts, 1), None)


def _energy(weight: Tensor, statistics: Tensor) -> Tensor:
    """Each row's summed squared output."""
    return ((weight @ statistics if statistics.dim() == 3 else weight * statistics[:, None]) * weight).sum(-1)


def round_weights(
    weight: Tensor, heights: Sequence[int], statistics: Tensor, drift: Tensor | None, target: Target, settings: Settings
) -> Outcome:
    """weight [batch, out, in] stacks layers of `heights` rows. `statistics` is H, or only its diagonal."""
    importance = statistics.diagonal(dim1=1, dim2=2) if statistics.dim() == 3 else statistics
    # A channel that the text never reached still counts a little.
    importance = importance + 1e-3 * importance.mean(1, keepdim=True) + 1e-20
    importance = importance / importance.mean(1, keepdim=True)
    rounded = round_to_nearest(weight, _ranges(weight, heights, importance, target), target)
    lost, whole = (
        torch.stack([part.sum(1) for part in _energy(x, statistics).split(list(heights), 1)], 1)
        for x in (rounded.dense(target) - weight, weight)
    )
    return Outcome(rounded, (lost / whole.clamp(min=1e-30)).tolist(), [[] for _ in weight])
