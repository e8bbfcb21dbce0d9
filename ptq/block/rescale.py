"""AWQ and smoothing for one block: choose scales for each fold, and apply them."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from ptq import ranks
from ptq.calibrate.histogram import Histogram
from ptq.calibrate.moments import Moments
from ptq.methods.hessian import column_pivots
from ptq.methods.ranges import Target
from ptq.methods.scaling import awq_scales, smoothing_scales
from ptq.model.folds import Fold, apply_fold
from ptq.model.structure import Group, Structure
from ptq.plan import Plan

SEARCH_ROWS = {"cpu": 512, "cuda": 2048}  # rows err independently, so a sample of them ranks the candidates


def _bound(fold: Fold, dtype: torch.dtype) -> float:
    """(1 + w) loses precision as it shrinks, and float16 has little room either way."""
    return 4.0 if fold.offset else 8.0 if dtype == torch.float16 else 64.0


def _sample_rows(block: nn.Module, groups: list[Group]) -> Tensor:
    weights = [block.get_parameter(f"{name}.weight") for group in groups for name in group.layers]
    step = max(1, sum(map(len, weights)) // SEARCH_ROWS[weights[0].device.type]) | 1  # odd, to cut across heads
    return torch.cat([weight[index % step :: step] for index, weight in enumerate(weights)]).float()


def _from_moments(
    weight: Tensor, moments: list[Moments], fold: Fold, plan: Plan, target: Target, bound: float
) -> Tensor:
    gram = moments[0].gram if len(moments) == 1 else torch.stack([each.gram for each in moments]).sum(0)
    if plan.method.scaling == "smooth":
        peaks = torch.stack([each.peaks for each in moments]).amax(0)
        inputs = peaks[None] if plan.scheme.static else torch.cat([each.sample for each in moments])
        mean_squares = gram.diagonal() / sum(each.tokens for each in moments)
        return smoothing_scales(weight, peaks, mean_squares, inputs, fold.rows, bound)
    if plan.method.gptq:
        return awq_scales(weight, column_pivots(gram), None, fold.rows, target, bound)
    return awq_scales(weight, gram.diagonal(), gram, fold.rows, target, bound)


def _from_histogram(weight: Tensor, histogram: Histogram, fold: Fold, plan: Plan, bound: float) -> Tensor:
    typical = histogram.peaks if plan.scheme.static else histogram.mean_squares.sqrt()
    return smoothing_scales(weight, histogram.peaks, histogram.mean_squares, typical[None], fold.rows, bound)


def rescale(
    block: nn.Module,
    structure: Structure,
    moments: Mapping[Group, Moments],
    histograms: Mapping[str, Histogram],
    plan: Plan,
    targets: Mapping[str, Target],
) -> dict[Fold, Tensor]:
    """Returns the scales of each fold that gains from any. Without moments, histograms are used."""
    applied, dtype = {}, plan.skeleton.stored_dtype
    group_of = {name: group for group in structure.groups for name in group.layers}
    # Last first: a fold changes its producer's rows, which the folds before it then see.
    for fold in reversed(structure.folds):
        groups = list(dict.fromkeys(group_of[name] for name in fold.consumers if name in group_of))
        groups = [g for g in groups if (moments[g].tokens if moments else histograms[g.layers[0]].tokens)]
        if not groups:
            continue
        weight, bound = _sample_rows(block, groups), _bound(fold, dtype)
        if moments:
            target = min((targets[name] for g in groups for name in g.layers), key=lambda t: t.grid.element.bits)
            scales = _from_moments(weight, [moments[group] for group in groups], fold, plan, target, bound)
        else:
            pooled = Histogram.pooled([histograms[group.layers[0]] for group in groups])
            scales = _from_histogram(weight, pooled, fold, plan, bound)
        if ((scales := ranks.from_first(scales)) != 1).any():
            applied[fold] = apply_fold(block, fold, scales, dtype)
    return applied
