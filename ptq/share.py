"""Round a stage's layers, shared out among the ranks: experts whole, other layers by rows."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ptq import ranks
from ptq.calibrate.moments import Moments
from ptq.formats.grid import Quantized, code_dtype
from ptq.methods.ranges import Target
from ptq.methods.rounding import Settings, round_weights

WEIGHTS_AT_ONCE = 2**27  # bounds the solver's memory on a batch of experts


class Piece(NamedTuple):
    """Some rows of a layer, or all of them."""

    codes: Tensor  # as bytes, which pickle on any version of torch
    scales: Tensor
    zeros: Tensor | None
    error: float
    fallbacks: list[str]


class Result(NamedTuple):
    weight: Quantized
    error: float
    fallbacks: list[str]


def _stack(tensors: Sequence[Tensor]) -> Tensor:
    return torch.stack(list(tensors)) if len(tensors) > 1 else tensors[0][None]


def _round_batch(
    weights: Sequence[Sequence[Tensor]],
    statistics: Sequence[Tensor],
    drifts: Sequence[Tensor | None],
    metrics: Sequence[Tensor],
    target: Target,
    settings: Settings,
) -> list[Piece]:
    heights, grid = [len(member) for member in weights[0]], target.grid
    stacked = _stack([torch.cat(list(members)) for members in weights]).float()
    known = [drift for drift in drifts if drift is not None]
    metric = torch.block_diag(*metrics) if metrics and target.has_own_rows else None
    drift = _stack(known) if known else None
    outcome = round_weights(stacked, heights, _stack(statistics), drift, target, settings, metric)
    codes, pieces = outcome.rounded.codes.to(code_dtype(grid.element)).view(torch.int8), []
    for index, errors in enumerate(outcome.errors):
        start = 0
        for height, error in zip(heights, errors, strict=True):
            rows = slice(start, start + height)
            distinct = slice(start, start + height, grid.tile(height, 1)[0])
            scales, zeros = (None if table is None else table[index, distinct] for table in outcome.rounded.ranges)
            assert scales is not None
            pieces.append(Piece(codes[index, rows], scales, zeros, error, outcome.fallbacks[index]))
            start += height
    return pieces


def _join(pieces: Sequence[Piece], target: Target) -> Result:
    codes, scales, zeros, errors, fallbacks = zip(*pieces, strict=True)
    weight = Quantized(
        target.grid,
        torch.cat(codes).view(code_dtype(target.grid.element)),
        torch.cat(scales),
        None if target.grid.symmetric else torch.cat(zeros),
    )
    return Result(weight, sum(errors) / len(errors), sorted({what for some in fallbacks for what in some}))


def round_stage(
    weights: Sequence[Sequence[Tensor]],
    statistics: Sequence[Moments | Tensor],
    metrics: Sequence[Tensor],
    target: Target,
    settings: Settings,
) -> list[Result]:
    """`weights` [group][member], with each group's moments or only its channels' importance. Returns them flat.

    `metrics`, if any, are the G of a single group's members.
    """
    device = weights[0][0].device
    grams = [each.gram if isinstance(each, Moments) else each for each in statistics]
    drifts = [each.drift if isinstance(each, Moments) else None for each in statistics]
    if len(weights) == 1 and target.has_own_rows and min(map(len, weights[0])) >= ranks.count() > 1:
        members, drift = weights[0], drifts[0]
        if drift is not None:
            parts = drift.split([len(member) for member in members], -1)
            drift = torch.cat([part[..., ranks.my_share(part.shape[-1])] for part in parts], -1)
        metrics = [g[ranks.my_share(len(g)), ranks.my_share(len(g))] for g in metrics]
        mine = _round_batch([[w[ranks.my_share(len(w))] for w in members]], grams, [drift], metrics, target, settings)
        return [_join(pieces, target) for pieces in zip(*ranks.gather(mine, device), strict=True)]
    share, step = ranks.my_share(len(weights)), max(1, WEIGHTS_AT_ONCE // sum(w.numel() for w in weights[0]))
    mine = []
    for start in range(share.start, share.stop, step):
        batch = slice(start, min(start + step, share.stop))
        mine += _round_batch(weights[batch], grams[batch], drifts[batch], metrics, target, settings)
    return [_join([piece], target) for pieces in ranks.gather(mine, device) for piece in pieces]
