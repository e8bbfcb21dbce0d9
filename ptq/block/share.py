"""Round a stage's layers in pieces that fit in memory, shared out among the ranks: experts whole, others by rows."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ptq import ranks
from ptq.calibrate.moments import Moments
from ptq.formats.grid import Quantized, code_dtype, global_scale_for
from ptq.methods.ranges import Target
from ptq.methods.rounding import Settings, round_weights


class Problem(NamedTuple):
    """Layers that read one input, or some rows of each."""

    weights: Sequence[Tensor]
    statistics: Tensor  # H, or only its channels' importance
    drifts: Sequence[Tensor]  # each layer's, or none
    metrics: Sequence[Tensor]  # each layer's G, or none
    global_scale: Tensor | None

    def rows(self, part: int, parts: int) -> "Problem":
        cuts = [slice(len(w) * part // parts, len(w) * (part + 1) // parts) for w in self.weights]
        return self._replace(
            weights=[weight[cut] for weight, cut in zip(self.weights, cuts, strict=True)],
            drifts=[drift[..., cut] for drift, cut in zip(self.drifts, cuts, strict=False)],
            metrics=[metric[cut, cut] for metric, cut in zip(self.metrics, cuts, strict=False)],
        )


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


def pose(
    weights: Sequence[Tensor],
    known: Moments | Tensor,
    metrics: Sequence[Tensor],
    members: Sequence[int],
    target: Target,
) -> Problem:
    """The problem of those `members` of a group that share the target. `known` is what was measured of its input."""
    drift = known.drift if isinstance(known, Moments) else None
    drifts = () if drift is None else drift.split([len(weight) for weight in weights], -1)
    weights, drifts, metrics = ([each[i] for i in members] if each else [] for each in (weights, drifts, metrics))
    global_scale = None
    if target.grid.element.has_global_scale:  # one for all, as fused layers need
        global_scale = global_scale_for(torch.stack([torch.linalg.vector_norm(w, torch.inf) for w in weights]).max())
    return Problem(weights, known.gram if isinstance(known, Moments) else known, drifts, metrics, global_scale)


def _stack(tensors: Sequence[Tensor]) -> Tensor:
    return torch.stack(list(tensors)) if len(tensors) > 1 else tensors[0][None]


def _round_batch(problems: Sequence[Problem], target: Target, settings: Settings) -> list[Piece]:
    first, grid = problems[0], target.grid
    heights = [len(member) for member in first.weights]
    stacked = _stack([torch.cat(list(each.weights)) for each in problems]).float()
    drift = _stack([torch.cat(list(each.drifts), -1) for each in problems]) if first.drifts else None
    if units := [each.global_scale for each in problems if each.global_scale is not None]:
        stacked *= torch.stack(units)[:, None, None]
        drift = None if drift is None else drift.mul_(torch.stack(units)[:, None, None, None])
    metric = torch.block_diag(*first.metrics) if first.metrics and target.has_own_rows else None
    statistics = _stack([each.statistics for each in problems])
    outcome = round_weights(stacked, heights, statistics, drift, target, settings, metric)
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


def _join(pieces: Sequence[Piece], global_scale: Tensor | None, target: Target) -> Result:
    codes, scales, zeros, errors, fallbacks = zip(*pieces, strict=True)
    weight = Quantized(
        target.grid,
        torch.cat(codes).view(code_dtype(target.grid.element)),
        torch.cat(scales) if global_scale is None else torch.cat(scales) / global_scale,
        None if target.grid.symmetric else torch.cat(zeros),
        global_scale,
    )
    return Result(weight, sum(errors) / len(errors), sorted({what for some in fallbacks for what in some}))


def round_stage(problems: Sequence[Problem], target: Target, settings: Settings, at_once: int) -> list[Result]:
    """One problem, or one for each expert, solved about `at_once` weights at a time. Returns their layers, flat."""
    first, size = problems[0], sum(weight.numel() for weight in problems[0].weights)
    device, count = first.weights[0].device, len(first.weights)
    if len(problems) == 1 and target.has_own_rows:
        parts = min(-(-size // (at_once * ranks.count())) * ranks.count(), *map(len, first.weights))
        mine = [
            piece
            for part in range(parts)[ranks.my_share(parts)]
            for piece in _round_batch([first.rows(part, parts)], target, settings)
        ]
        pieces = [piece for some in ranks.gather(mine, device) for piece in some]
        return [_join(pieces[member::count], first.global_scale, target) for member in range(count)]
    share, step = problems[ranks.my_share(len(problems))], max(1, at_once // size)
    mine = [
        piece
        for start in range(0, len(share), step)
        for piece in _round_batch(share[start : start + step], target, settings)
    ]
    pieces = [piece for some in ranks.gather(mine, device) for piece in some]
    return [_join([piece], problems[index // count].global_scale, target) for index, piece in enumerate(pieces)]
