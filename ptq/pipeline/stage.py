"""Round a stage's layers in parts that fit in memory, shared among the ranks: experts whole, others by rows."""

from collections.abc import Sequence
from operator import itemgetter
from typing import NamedTuple

import torch
from torch import Tensor

from ptq.formats.grid import QParams, QuantizedTensor, QuantSpec, code_dtype, concatenate_qparams
from ptq.methods.rounding import RoundingConfig, RoundingResult, round_weights
from ptq.pipeline.problems import Problem, RoundedLayer, as_batch, from_all_ranks
from ptq.pipeline.trellis_stage import round_trellis_stage
from ptq.util.distributed import get_world_size, rank_slice
from ptq.util.numbers import batched, ceil_div


class LayerPart(NamedTuple):
    """Some rows of a rounded layer, or all of them."""

    codes: Tensor  # as int8, which pickles on any version of torch
    qparams: QParams
    error: float
    fallbacks: list[str]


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
    batch = as_batch(problems, spec)
    return _split_into_layers(round_weights(batch, spec, config), batch.layer_rows, spec)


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
    parts = from_all_ranks(parts, problem.hessian.device)
    layers = len(problem.weights)
    return [_join(parts[layer::layers], problem.global_scale, spec) for layer in range(layers)]


def _round_whole(
    problems: Sequence[Problem], spec: QuantSpec, config: RoundingConfig, weights_at_once: int
) -> list[RoundedLayer]:
    first = problems[0]
    batch_size = max(1, weights_at_once // sum(weight.numel() for weight in first.weights))
    own_problems = problems[rank_slice(len(problems))]
    parts = []
    for some in batched(own_problems, batch_size):
        parts += _round_batch(some, spec, config)
    parts = from_all_ranks(parts, first.hessian.device)
    layers = len(first.weights)
    return [_join([part], problems[index // layers].global_scale, spec) for index, part in enumerate(parts)]


def round_stage(
    problems: Sequence[Problem], spec: QuantSpec, config: RoundingConfig, weights_at_once: int
) -> list[RoundedLayer]:
    """One problem, or one for each expert. Returns all of their layers, in order."""
    if spec.grid.element.is_trellis:
        return round_trellis_stage(problems, spec, config, weights_at_once)
    if len(problems) == 1 and spec.grid.has_row_scales:
        return _round_by_rows(problems[0], spec, config, weights_at_once)
    return _round_whole(problems, spec, config, weights_at_once)
