"""Round a batch of weights by the method that was asked for, and say how well it went."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ptq.methods.gptq import can_search, sweep_fixed, sweep_searching, tracking_feedback
from ptq.methods.hessian import DAMP, Factors, activity_order, factorize, pick_columns
from ptq.methods.ranges import Ranges, Rounded, Target, choose_ranges, round_to_nearest
from ptq.methods.refine import refine
from ptq.methods.two_sided import in_row_chunks

NO_HESSIAN = "rounded to nearest, as the Hessian was empty"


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


def _by_layer(per_row: Tensor, heights: Sequence[int]) -> Tensor:
    return torch.stack([part.sum(1) for part in per_row.split(list(heights), 1)], 1)


def _nearest(weight: Tensor, heights: Sequence[int], statistics: Tensor, target: Target) -> Rounded:
    importance = statistics.diagonal(dim1=1, dim2=2) if statistics.dim() == 3 else statistics
    # A channel that the text never reached still counts a little.
    importance = importance / importance.mean(1, keepdim=True).clamp(min=1e-30) + 1e-3
    return round_to_nearest(weight, _ranges(weight, heights, importance, target), target)


def _gptq(
    weight: Tensor,
    heights: Sequence[int],
    gram: Tensor,
    drift: Tensor | None,
    metric: Tensor | None,
    target: Target,
    settings: Settings,
) -> tuple[Rounded, list[list[str]]]:
    damp = DAMP if settings.damp is None else settings.damp
    if settings.act_order:
        order = activity_order(gram, target.grid.group_size if can_search(target) else None)
    else:
        order = torch.arange(weight.shape[-1], device=weight.device).expand(len(weight), -1)
    factors = factorize(gram, order, damp)
    fallbacks = [
        []
        if used == damp
        else [NO_HESSIAN if used == torch.inf else f"damped by {used:g}, as the Hessian was singular"]
        for used in factors.damping
    ]
    feedback = torch.zeros_like(weight)
    if drift is not None:
        feedback, shares = tracking_feedback(pick_columns(drift.mT.flatten(1, 2), order).unflatten(1, (2, -1)), factors)
        for notes, harmful in zip(fallbacks, ((shares == 0) & drift.flatten(1).any(1)).tolist(), strict=True):
            notes += ["not tracked, as that did not carry over to other tokens"] * harmful
    hessian = factors.damped(gram) if settings.refine else None

    def solve(rows: Tensor, feedback: Tensor) -> Rounded:
        rounded = _sweep(rows, heights, feedback, factors, target)
        return rounded if hessian is None else refine(rows, rounded, *hessian, factors.pull(feedback), target)

    if metric is None:
        rounded = solve(weight, feedback)
    else:
        rounded = in_row_chunks(weight, feedback, metric, factors, target, solve)
    if hessian is not None:
        plain = _nearest(weight, heights, hessian[1][:, 0], target)
        misses = (factors.misses(weight - each.dense(target), feedback) for each in (plain, rounded))
        losses = [((z if metric is None else metric @ z) * z * factors.pivots[:, None]).sum((1, 2)) for z in misses]
        for index in (losses[0] < losses[1]).nonzero()[:, 0].tolist():
            for mine, other in zip((rounded.codes, *rounded.ranges), (plain.codes, *plain.ranges), strict=True):
                if mine is not None and other is not None:
                    mine[index] = other[index]
            fallbacks[index].append("rounded to nearest, as GPTQ did worse")
    return rounded, fallbacks


def _sweep(weight: Tensor, heights: Sequence[int], feedback: Tensor, factors: Factors, target: Target) -> Rounded:
    order, inverse, width = factors.order, factors.order.argsort(), target.width(weight.shape[-1])
    ordered = pick_columns(weight, order)
    if can_search(target):
        codes, ranges = sweep_searching(ordered, feedback, factors, target)
        ranges = ranges.pick(order[:, None, ::width].argsort())
    else:
        ranges = _ranges(weight, heights, factors.pivots.gather(1, inverse), target)
        codes = sweep_fixed(ordered, feedback, factors.upper, ranges, order // width, target)
    return Rounded(pick_columns(codes, inverse), ranges)


def round_weights(
    weight: Tensor,
    heights: Sequence[int],
    statistics: Tensor,
    drift: Tensor | None,
    target: Target,
    settings: Settings,
    metric: Tensor | None = None,
) -> Outcome:
    """weight [batch, out, in] stacks layers of `heights` rows. `statistics` is H, or only its diagonal.

    `metric` is G [out, out], for a batch of one whose rows have their own scales.
    """
    if settings.gptq:
        rounded, fallbacks = _gptq(weight, heights, statistics, drift, metric, target, settings)
    else:
        rounded, fallbacks = _nearest(weight, heights, statistics, target), [[] for _ in weight]
    lost, whole = (_by_layer(_energy(x, statistics), heights) for x in (rounded.dense(target) - weight, weight))
    return Outcome(rounded, (lost / whole.clamp(min=1e-30)).clamp(min=0).tolist(), fallbacks)
