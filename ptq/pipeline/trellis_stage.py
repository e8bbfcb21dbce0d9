"""Round a stage's layers to a trellis, each with scales of its own, in parts that fit in memory and suit the ranks."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from ptq.formats.grid import QuantSpec
from ptq.formats.trellis import HADAMARD, TrellisTensor
from ptq.methods.rounding import RoundingConfig, RoundingProblem
from ptq.methods.trellis_rounding import TrellisResult, round_to_trellis, shared_input_scales
from ptq.pipeline.problems import Problem, RoundedLayer, as_batch, from_all_ranks
from ptq.util.distributed import broadcast, get_world_size, rank_slice
from ptq.util.numbers import batched, ceil_div


def _as_batch(problems: Sequence[Problem], spec: QuantSpec) -> RoundingProblem:
    return replace(as_batch(problems, spec), output_hessian=next(iter(problems[0].output_hessians), None))


def _join(parts: Sequence[TrellisResult]) -> TrellisResult:
    return TrellisResult(
        rings=torch.cat([part.rings for part in parts], 1),
        output_scales=torch.cat([part.output_scales for part in parts]),
        input_scales=parts[0].input_scales,
        error=sum(part.error for part in parts) / len(parts),
        fallbacks=sorted({what for part in parts for what in part.fallbacks}),
    )


def _round_by_rows(problem: Problem, spec: QuantSpec, config: RoundingConfig, slices: int) -> TrellisResult:
    (weight,) = problem.weights
    sample = _as_batch([problem.with_rows([slice(None, None, slices)])], spec)
    input_scales = broadcast(shared_input_scales(sample, spec, config), weight.device)
    del sample
    runs = ceil_div(len(weight), HADAMARD)
    parts = []
    for index in range(slices)[rank_slice(slices)]:
        rows = slice(HADAMARD * (runs * index // slices), HADAMARD * (runs * (index + 1) // slices))
        parts += round_to_trellis(_as_batch([problem.with_rows([rows])], spec), spec, config, input_scales)
    return _join(from_all_ranks(parts, weight.device))


def _round_layer(
    problems: Sequence[Problem], spec: QuantSpec, config: RoundingConfig, weights_at_once: int
) -> list[TrellisResult]:
    """Of one problem, or of each expert."""
    (weight,) = problems[0].weights
    slices_per_rank = ceil_div(weight.numel(), weights_at_once * get_world_size())
    slices = min(slices_per_rank * get_world_size(), ceil_div(len(weight), HADAMARD))
    if len(problems) == 1 and slices > 1:
        return [_round_by_rows(problems[0], spec, config, slices)]
    batch_size = max(1, weights_at_once // max(weight.numel(), problems[0].hessian.numel()))
    own_problems = problems[rank_slice(len(problems))]
    results = []
    for some in batched(own_problems, batch_size):
        results += round_to_trellis(_as_batch(some, spec), spec, config)
    return from_all_ranks(results, weight.device)


def round_trellis_stage(
    problems: Sequence[Problem], spec: QuantSpec, config: RoundingConfig, weights_at_once: int
) -> list[RoundedLayer]:
    """As `round_stage`."""
    by_layer = [
        _round_layer([problem.layer(index) for problem in problems], spec, config, weights_at_once)
        for index in range(len(problems[0].weights))
    ]
    layers = []
    for of_problem in zip(*by_layer, strict=True):
        for result, (rows, columns) in zip(of_problem, (weight.shape for weight in problems[0].weights), strict=True):
            rings, output_scales, input_scales, error, fallbacks = result
            weight = TrellisTensor(
                spec.grid, rings, output_scales, input_scales=input_scales, unpadded_shape=(rows, columns)
            )
            layers.append(RoundedLayer(weight, error, fallbacks))
    return layers
