"""Scales for a layer's input channels: the weight's columns are multiplied by them, its inputs divided."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from ptq.methods.ranges import Target, round_to_nearest, search_ranges

INPUT_POWERS = (0.0, 0.2, 0.4, 0.6, 0.8)
WEIGHT_POWERS = (0.0, 0.25, 0.5, 0.75)
SMOOTHING_STRENGTHS = (0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
TRIAL_RANGES = 4  # enough to rank scalings; the winner gets the full search


def _tie(values: Tensor, rows: Tensor, reduce: str) -> Tensor:
    """Channels that come from one row of their producer need one scale."""
    order = rows.argsort(stable=True)
    tied = values[order].view(len(rows.unique()), -1)
    pooled = tied.mean(1, keepdim=True) if reduce == "mean" else tied.amax(1, keepdim=True)
    return pooled.expand_as(tied).flatten()[order.argsort()]


def _logarithm(values: Tensor) -> Tensor:
    """Centred, and floored so that a dead channel gets a finite scale."""
    logarithm = values.clamp(min=values.mean() * 1e-4).clamp(min=1e-30).log()
    return logarithm - logarithm.mean()


def _best(candidates: Tensor, loss: Callable[[Tensor], Tensor]) -> Tensor:
    return loss(candidates).nan_to_num(torch.inf).argmin()


def awq_scales(
    weight: Tensor, importance: Tensor, gram: Tensor | None, rows: Tensor, target: Target, bound: float
) -> Tensor:
    """The scales, among importance^(a/2) / mean(W²)^(b/2), that round with the least output error.

    With a Gram matrix that error is tr(ΔW H ΔWᵀ). Without one it is Σ importance · ΔW², which is
    what GPTQ leaves. No scaling is always a candidate, and wins ties.
    """
    if target.grid.element.has_global_scale:
        target = replace(target, dtype=torch.bfloat16)  # stands for E4M3 under each candidate's own global scale
    inputs = _logarithm(_tie(importance, rows, "mean")) / 2
    weights = _logarithm(_tie(weight.square().mean(0), rows, "mean")) / 2

    def scales(a: Tensor, b: Tensor) -> Tensor:
        return (a[:, None] * inputs - b[:, None] * weights).exp().clamp(1 / bound, bound)

    def loss(candidates: Tensor) -> Tensor:
        scaled = weight * candidates[:, None]
        ranges, errors = search_ranges(scaled, importance / candidates.square(), target, TRIAL_RANGES)
        if gram is None:
            return errors
        difference = (round_to_nearest(scaled, ranges, target).dense(target) - scaled) / candidates[:, None]
        return (difference @ gram * difference).sum((1, 2))

    # The loss is smooth in both powers, so two lines through the grid do as well as all of it.
    a, b = (torch.tensor(powers, device=weight.device) for powers in (INPUT_POWERS, WEIGHT_POWERS))
    best_a = a[_best(scales(a, b[1:2]), loss)[None]]
    candidates = torch.cat([torch.ones_like(inputs)[None], scales(best_a, b)])
    return candidates[_best(candidates, loss)[None]][0]


def smoothing_scales(
    weight: Tensor, peaks: Tensor, mean_squares: Tensor, inputs: Tensor, rows: Tensor, bound: float
) -> Tensor:
    """SmoothQuant's peak(X)^a / peak(W)^(1-a), at the strength that adds the least noise to the output.

    Both sides are on integer grids of the same width, so each adds noise in proportion to its squared
    range: a weight row's, or that of a row of `inputs`, which stand for what one activation scale covers.
    """
    strengths = torch.tensor(SMOOTHING_STRENGTHS, device=weight.device)[:, None]
    x, w = (_logarithm(_tie(values, rows, "max")) for values in (peaks, weight.abs().amax(0)))
    candidates = (strengths * x - (1 - strengths) * w).exp().clamp(1 / bound, bound)
    candidates = torch.cat([torch.ones_like(x)[None], candidates])
    column_squares = weight.square().mean(0)

    def noise(scales: Tensor) -> Tensor:
        from_inputs = (inputs / scales).abs().amax(1).square().mean() * (column_squares * scales.square()).sum()
        from_weights = (weight * scales).abs().amax(1).square().mean() * (mean_squares / scales.square()).sum()
        return from_inputs + from_weights

    return candidates[_best(candidates, lambda batch: torch.stack([noise(scales) for scales in batch]))[None]][0]
