"""Round a stage's layers in parts that fit in memory, shared among the ranks: experts whole, others by rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import NamedTuple

import torch
from torch import Tensor

from ptq.calibrate.hessian import InputStats
from ptq.formats.grid import QParams, QuantizedTensor, QuantSpec, code_dtype, concatenate_qparams
from ptq.methods.rounding import RoundingConfig, RoundingProblem, RoundingResult, round_weights
from ptq.util.distributed import all_gather, get_world_size, rank_slice
from ptq.util.numbers import ceil_div


@dataclass(frozen=True)
class Problem:
    """Layers that read one input and share a scheme."""

    weights: Sequence[Tensor]
    hessian: Tensor  # or only its diagonal
    drifts: Sequence[Tensor] = ()  # one for each layer, or none
    output_hessians: Sequence[Tensor] = ()  # likewise
    global_scale: Tensor | None = None

    def row_slice(self, index: int, count: int) -> "Problem":
        """One of `count` equal shares of each layer's rows."""
        cuts = [slice(len(weight) * index // count, len(weight) * (index + 1) // count) for weight in self.weights]
        return replace(
            self,
            weights=[weight[cut] for weight, cut in zip(self.weights, cuts, strict=True)],
            drifts=[drift[..., cut] for drift, cut in zip(self.drifts, cuts, strict=False)],
            output_hessians=[hessian[cut, cut] for hessian, cut in zip(self.output_hessians, cuts, strict=False)],
        )


class LayerPart(NamedTuple):
    """Some rows of a rounded layer, or all of them."""

    codes: Tensor  # as int8, which pickles on any version of torch
    qparams: QParams
    error: float
    fallbacks: list[str]


class RoundedLayer(NamedTuple):
    weight: QuantizedTensor
    error: float
    fallbacks: list[str]


def build_problem(
    weights: Sequence[Tensor],
    stats: InputStats | Tensor,
    output_hessians: Sequence[Tensor],
    members: Sequence[int],
    spec: QuantSpec,
) -> Problem:
    """For those `members` of an input's layers that have the spec. `stats` may be only the Hessian's diagonal."""

    def of_members(values: Sequence[Tensor]) -> list[Tensor]:
        return [values[index] for index in members] if values else []

    drifts: Sequence[Tensor] = ()
    if isinstance(stats, InputStats) and stats.drift is not None:
        drifts = stats.drift.split([len(weight) for weight in weights], -1)
    return Problem(
        weights=of_members(weights),
        hessian=stats.hessian if isinstance(stats, InputStats) else stats,
        drifts=of_members(drifts),
        output_hessians=of_members(output_hessians),
        global_scale=spec.codec.fit_global_scale(of_members(weights)),
    )


def _stack(tensors: list[Tensor]) -> Tensor:
    return torch.stack(tensors) if len(tensors) > 1 else tensors[0][None]  # the latter spares a copy


def _as_batch(problems: Sequence[Problem], spec: QuantSpec) -> RoundingProblem:
    first = problems[0]
    weight = _stack([torch.cat(list(problem.weights)) for problem in problems]).float()
    drift = _stack([torch.cat(list(problem.drifts), -1) for problem in problems]) if first.drifts else None
    if global_scales := [problem.global_scale for problem in problems if problem.global_scale is not None]:
        weight *= torch.stack(global_scales)[:, None, None]
        if drift is not None:
            drift *= torch.stack(global_scales)[:, None, None, None]
    output_hessian = None
    if first.output_hessians and spec.grid.has_row_scales:
        output_hessian = torch.block_diag(*first.output_hessians)
    hessian = _stack([problem.hessian for problem in problems])
    return RoundingProblem(weight, [len(layer) for layer in first.weights], hessian, drift, output_hessian)


def _split_into_layers(result: RoundingResult, layer_rows: Sequence[int], spec: QuantSpec) -> list[LayerPart]:
    codes = result.rounded.codes.to(code_dtype(spec.grid.element)).view(torch.int8)
    parts = []
    for member, errors in enumerate(result.errors):
        start = 0
        for rows, error in zip(layer_rows, errors, strict=True):
            end = start + rows
            distinct = slice(start, end, spec.grid.rows_per_scale(rows))  # rows that share a scale each hold a copy
            qparams = result.rounded.qparams.map(itemgetter((member, distinct)))
            parts.append(LayerPart(codes[member, start:end], qparams, error, result.fallbacks[member]))
            start = end
    return parts


def _round_batch(problems: Sequence[Problem], spec: QuantSpec, config: RoundingConfig) -> list[LayerPart]:
    batch = _as_batch(problems, spec)
    return _split_into_layers(round_weights(batch, spec, config), batch.layer_rows, spec)


def _from_all_ranks(parts: list[LayerPart], device: torch.device) -> list[LayerPart]:
    return [part for rank_parts in all_gather(parts, device) for part in rank_parts]


def _join(parts: Sequence[LayerPart], global_scale: Tensor | None, spec: QuantSpec) -> RoundedLayer:
    codes = torch.cat([part.codes for part in parts]).view(code_dtype(spec.grid.element))
    scales, zeros, *units = concatenate_qparams([part.qparams for part in parts], 0)
    if global_scale is not None:
        scales = scales / global_scale
    error = sum(part.error for part in parts) / len(parts)
    fallbacks = sorted({what for part in parts for what in part.fallbacks})
    return RoundedLayer(QuantizedTensor(spec.grid, codes, scales, zeros, global_scale, *units), error, fallbacks)


def _round_by_rows(
    problem: Problem, spec: QuantSpec, config: RoundingConfig, weights_at_once: int
) -> list[RoundedLayer]:
    size = sum(weight.numel() for weight in problem.weights)
    slices_per_rank = ceil_div(size, weights_at_once * get_world_size())
    slices = min(slices_per_rank * get_world_size(), *map(len, problem.weights))
    parts = []
    for index in range(slices)[rank_slice(slices)]:
        parts += _round_batch([problem.row_slice(index, slices)], spec, config)
    parts = _from_all_ranks(parts, problem.hessian.device)
    layers = len(problem.weights)
    return [_join(parts[layer::layers], problem.global_scale, spec) for layer in range(layers)]


def _round_whole(
    problems: Sequence[Problem], spec: QuantSpec, config: RoundingConfig, weights_at_once: int
) -> list[RoundedLayer]:
    first = problems[0]
    batch_size = max(1, weights_at_once // sum(weight.numel() for weight in first.weights))
    own_problems = problems[rank_slice(len(problems))]
    parts = []
    for start in range(0, len(own_problems), batch_size):
        parts += _round_batch(own_problems[start : start + batch_size], spec, config)
    parts = _from_all_ranks(parts, first.hessian.device)
    layers = len(first.weights)
    return [_join([part], problems[index // layers].global_scale, spec) for index, part in enumerate(parts)]


def round_stage(
    problems: Sequence[Problem], spec: QuantSpec, config: RoundingConfig, weights_at_once: int
) -> list[RoundedLayer]:
    """One problem, or one for each expert. Returns all of their layers, in order."""
    if len(problems) == 1 and spec.grid.has_row_scales:
        return _round_by_rows(problems[0], spec, config, weights_at_once)
    return _round_whole(problems, spec, config, weights_at_once)
