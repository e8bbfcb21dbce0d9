"""Round a batch of weights by the method that was asked for, and say how well it went."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ptq.formats.grid import QuantSpec
from ptq.methods.damping import choose_damping
from ptq.methods.factorization import UNUSABLE, USUAL_DAMP, Factors, factorize, gather_columns
from ptq.methods.gptq import tracking_feedback
from ptq.methods.half_floats import HalfFloats
from ptq.methods.quantizer import Quantizer
from ptq.methods.ranges import RoundedWeight
from ptq.methods.scalar_grid import ScalarGrid
from ptq.methods.two_sided import solve_in_row_chunks
from ptq.methods.vector_codes import VectorCodes

EMPTY_HESSIAN = "rounded to nearest, as the Hessian was empty"
GPTQ_WAS_WORSE = "rounded to nearest, as GPTQ did worse"
TRACKING_DID_NOT_GENERALIZE = "not tracked, as that did not carry over to other tokens"
SMALLEST_IMPORTANCE = 1e-3  # of the mean: a channel that the text never reached still counts a little


@dataclass(frozen=True)
class RoundingConfig:
    gptq: bool = False
    refine: bool = False
    act_order: bool = True
    damp: float | None = None  # as a share of H's mean diagonal; None to choose it from the text


@dataclass(frozen=True)
class RoundingProblem:
    weight: Tensor  # [batch, out, in]: layers that read one input, stacked along `out`
    layer_rows: Sequence[int]  # how many of the rows each layer has
    hessian: Tensor  # [batch, in, in]; without GPTQ, its diagonal [batch, in] will do
    drift: Tensor | None = None  # [batch, 2, in, out]: see tracking_feedback
    output_hessian: Tensor | None = None  # [out, out], for a batch of one whose rows have their own scales
    halves: Tensor | None = None  # [batch, 2, n, n]: see choose_damping

    @property
    def has_full_hessian(self) -> bool:
        return self.hessian.dim() == 3


@dataclass(frozen=True)
class RoundingResult:
    rounded: RoundedWeight
    errors: list[list[float]]  # [batch][layer]: squared output error over squared output
    fallbacks: list[list[str]]  # [batch]


def quantizer_for(spec: QuantSpec) -> Quantizer:
    if spec.grid.element.is_half:
        return HalfFloats(spec)
    return VectorCodes(spec) if spec.grid.element.has_codebook else ScalarGrid(spec)


def _floored(importance: Tensor) -> Tensor:
    return importance / importance.mean(1, keepdim=True).clamp(min=1e-30) + SMALLEST_IMPORTANCE


def plain_importance(problem: RoundingProblem) -> Tensor:
    """Of each column, without feedback."""
    return _floored(problem.hessian.diagonal(dim1=1, dim2=2) if problem.has_full_hessian else problem.hessian)


def _column_order(problem: RoundingProblem, spec: QuantSpec, config: RoundingConfig) -> Tensor:
    batch, _, columns = problem.weight.shape
    if not config.act_order:
        return torch.arange(columns, device=problem.weight.device).expand(batch, -1)
    return quantizer_for(spec).order(problem.hessian)


def _damping(problem: RoundingProblem, config: RoundingConfig) -> list[float]:
    if config.damp is None and problem.halves is not None:
        return choose_damping(problem.hessian, problem.halves)
    return [USUAL_DAMP if config.damp is None else config.damp] * len(problem.hessian)


def _damping_fallbacks(used: float, requested: float) -> list[str]:
    if used == requested:
        return []
    if used == UNUSABLE:
        return [EMPTY_HESSIAN]
    return [f"damped by {used:g}, as the Hessian was singular"]


def factorize_problem(
    problem: RoundingProblem, order: Tensor, config: RoundingConfig
) -> tuple[Factors, Tensor, list[list[str]]]:
    """Also returns tracking's feedback, and the fallbacks of each of the batch."""
    damping = _damping(problem, config)
    factors = factorize(problem.hessian, order, damping)
    fallbacks = list(map(_damping_fallbacks, factors.damping, damping))
    drift = problem.drift
    if drift is None:
        return factors, torch.zeros_like(problem.weight), fallbacks
    ordered = gather_columns(drift.mT.flatten(1, 2), factors.order).unflatten(1, (2, -1))
    feedback, shares = tracking_feedback(ordered, factors)
    is_dropped = (shares == 0) & drift.flatten(1).any(1)
    for index in is_dropped.nonzero()[:, 0].tolist():
        fallbacks[index].append(TRACKING_DID_NOT_GENERALIZE)
    return factors, feedback, fallbacks


def _loss(
    problem: RoundingProblem, rounded: RoundedWeight, feedback: Tensor, factors: Factors, spec: QuantSpec
) -> Tensor:
    residuals = factors.residuals(problem.weight - rounded.dequantize(spec), feedback)
    weighted = residuals if problem.output_hessian is None else problem.output_hessian @ residuals
    return (weighted * residuals * factors.pivots[:, None]).sum((1, 2))


def _copy_member_(destination: RoundedWeight, source: RoundedWeight, index: int) -> None:
    destination.codes[index] = source.codes[index]
    for table, source_table in zip(destination.qparams, source.qparams, strict=True):
        if table is not None and source_table is not None:
            table[index] = source_table[index]


def _gptq(problem: RoundingProblem, spec: QuantSpec, config: RoundingConfig) -> tuple[RoundedWeight, list[list[str]]]:
    quantizer = quantizer_for(spec)
    factors, feedback, fallbacks = factorize_problem(problem, _column_order(problem, spec, config), config)
    if config.refine:
        ratios, diagonal = factors.damped_hessian(problem.hessian)

    def solve(rows: Tensor, row_feedback: Tensor) -> RoundedWeight:
        rounded = quantizer.sweep(rows, problem.layer_rows, row_feedback, factors)
        if config.refine:
            rounded = quantizer.refine(rows, rounded, ratios, diagonal, factors.linear_term(row_feedback))
        return rounded

    if problem.output_hessian is None:
        rounded = solve(problem.weight, feedback)
    else:
        rounded = solve_in_row_chunks(problem.weight, feedback, problem.output_hessian, factors, spec, solve)

    if config.refine:
        nearest = quantizer.nearest(problem.weight, problem.layer_rows, _floored(diagonal[:, 0]))
        nearest_loss = _loss(problem, nearest, feedback, factors, spec)
        gptq_loss = _loss(problem, rounded, feedback, factors, spec)
        for index in (nearest_loss < gptq_loss).nonzero()[:, 0].tolist():
            _copy_member_(rounded, nearest, index)
            fallbacks[index].append(GPTQ_WAS_WORSE)
    return rounded, fallbacks


def _squared_outputs(weight: Tensor, problem: RoundingProblem) -> Tensor:
    """[batch, layers]: the summed squared output, if the layers had this weight."""
    if problem.has_full_hessian:
        by_row = (weight @ problem.hessian * weight).sum(-1)
    else:
        by_row = (weight * problem.hessian[:, None] * weight).sum(-1)
    return torch.stack([layer.sum(1) for layer in by_row.split(list(problem.layer_rows), 1)], 1)


def relative_errors(problem: RoundingProblem, values: Tensor) -> list[list[float]]:
    """As in RoundingResult."""
    squared_errors = _squared_outputs(values - problem.weight, problem)
    squared_outputs = _squared_outputs(problem.weight, problem)
    return (squared_errors / squared_outputs.clamp(min=1e-30)).clamp(min=0).tolist()


def round_weights(problem: RoundingProblem, spec: QuantSpec, config: RoundingConfig) -> RoundingResult:
    if config.gptq:
        rounded, fallbacks = _gptq(problem, spec, config)
    else:
        rounded = quantizer_for(spec).nearest(problem.weight, problem.layer_rows, plain_importance(problem))
        fallbacks = [[] for _ in problem.weight]
    return RoundingResult(rounded, relative_errors(problem, rounded.dequantize(spec)), fallbacks)
