"""Round a batch of weights by the method that was asked for, and say how well it went."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ptq.formats.grid import QParams, QuantSpec, concatenate_qparams
from ptq.methods.factorization import UNUSABLE, USUAL_DAMP, Factors, activation_order, factorize, gather_columns
from ptq.methods.gptq import can_search_while_sweeping, sweep_fixed, sweep_searching, tracking_feedback
from ptq.methods.ranges import RoundedWeight, choose_qparams, fit_units, group_extremes, round_to_nearest
from ptq.methods.refine import refine
from ptq.methods.two_sided import solve_in_row_chunks

EMPTY_HESSIAN = "rounded to nearest, as the Hessian was empty"
GPTQ_WAS_WORSE = "rounded to nearest, as GPTQ did worse"
TRACKING_DID_NOT_GENERALIZE = "not tracked, as that did not carry over to other tokens"
SMALLEST_IMPORTANCE = 1e-3  # of the mean: a channel that the text never reached still counts a little


@dataclass(frozen=True)
class RoundingConfig:
    gptq: bool = False
    refine: bool = False
    act_order: bool = True
    damp: float = USUAL_DAMP


@dataclass(frozen=True)
class RoundingProblem:
    weight: Tensor  # [batch, out, in]: layers that read one input, stacked along `out`
    layer_rows: Sequence[int]  # how many of the rows each layer has
    hessian: Tensor  # [batch, in, in]; without GPTQ, its diagonal [batch, in] will do
    drift: Tensor | None = None  # [batch, 2, in, out]: see tracking_feedback
    output_hessian: Tensor | None = None  # [out, out], for a batch of one whose rows have their own scales

    @property
    def has_full_hessian(self) -> bool:
        return self.hessian.dim() == 3


@dataclass(frozen=True)
class RoundingResult:
    rounded: RoundedWeight
    errors: list[list[float]]  # [batch][layer]: squared output error over squared output
    fallbacks: list[list[str]]  # [batch]


def _choose_qparams(weight: Tensor, layer_rows: Sequence[int], importance: Tensor, spec: QuantSpec) -> QParams:
    """Blocks start afresh with each layer. One scale per tensor is shared, as fused layers need."""
    if spec.grid.granularity != "block":
        return choose_qparams(weight, importance, spec)
    layers = weight.split(list(layer_rows), 1)
    return concatenate_qparams([choose_qparams(layer, importance, spec) for layer in layers], 1)


def _round_to_nearest(problem: RoundingProblem, importance: Tensor, spec: QuantSpec) -> RoundedWeight:
    importance = importance / importance.mean(1, keepdim=True).clamp(min=1e-30) + SMALLEST_IMPORTANCE
    qparams = _choose_qparams(problem.weight, problem.layer_rows, importance, spec)
    return round_to_nearest(problem.weight, qparams, spec)


def _sweep(
    weight: Tensor, layer_rows: Sequence[int], feedback: Tensor, factors: Factors, spec: QuantSpec
) -> RoundedWeight:
    """GPTQ, from and to the columns' own order."""
    order = factors.order
    original_order = order.argsort()
    group_size = spec.group_size(weight.shape[-1])
    ordered = gather_columns(weight, order)
    if can_search_while_sweeping(spec):
        group_order = order[:, None, ::group_size] // group_size
        units = None
        if spec.codec.multiples:  # a super-block's groups are swept far apart, so its units are fixed beforehand
            units = fit_units(*group_extremes(weight + gather_columns(feedback, original_order), spec), spec)
        ordered_units = units.map(lambda table: table.take_along_dim(group_order, -1)) if units else None
        codes, qparams = sweep_searching(ordered, feedback, factors, spec, ordered_units)
        qparams = qparams.select(group_order.argsort())
    else:
        qparams = _choose_qparams(weight, layer_rows, factors.pivots.gather(1, original_order), spec)
        codes = sweep_fixed(ordered, feedback, factors.upper, qparams, order // group_size, spec)
    return RoundedWeight(gather_columns(codes, original_order), qparams)


def _column_order(problem: RoundingProblem, spec: QuantSpec, config: RoundingConfig) -> Tensor:
    batch, _, columns = problem.weight.shape
    if not config.act_order:
        return torch.arange(columns, device=problem.weight.device).expand(batch, -1)
    if can_search_while_sweeping(spec):
        return activation_order(problem.hessian, spec.grid.group_size)
    return activation_order(problem.hessian)


def _damping_fallbacks(used: float, requested: float) -> list[str]:
    if used == requested:
        return []
    if used == UNUSABLE:
        return [EMPTY_HESSIAN]
    return [f"damped by {used:g}, as the Hessian was singular"]


def _initial_feedback(problem: RoundingProblem, factors: Factors) -> tuple[Tensor, list[int]]:
    """Tracking's feedback, and the members of the batch for which tracking was dropped."""
    drift = problem.drift
    if drift is None:
        return torch.zeros_like(problem.weight), []
    ordered = gather_columns(drift.mT.flatten(1, 2), factors.order).unflatten(1, (2, -1))
    feedback, shares = tracking_feedback(ordered, factors)
    is_dropped = (shares == 0) & drift.flatten(1).any(1)
    return feedback, is_dropped.nonzero()[:, 0].tolist()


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
    factors = factorize(problem.hessian, _column_order(problem, spec, config), config.damp)
    fallbacks = [_damping_fallbacks(used, config.damp) for used in factors.damping]
    feedback, untracked = _initial_feedback(problem, factors)
    for index in untracked:
        fallbacks[index].append(TRACKING_DID_NOT_GENERALIZE)
    if config.refine:
        ratios, diagonal = factors.damped_hessian(problem.hessian)

    def solve(rows: Tensor, row_feedback: Tensor) -> RoundedWeight:
        rounded = _sweep(rows, problem.layer_rows, row_feedback, factors, spec)
        if config.refine:
            rounded = refine(rows, rounded, ratios, diagonal, factors.linear_term(row_feedback), spec)
        return rounded

    if problem.output_hessian is None:
        rounded = solve(problem.weight, feedback)
    else:
        rounded = solve_in_row_chunks(problem.weight, feedback, problem.output_hessian, factors, spec, solve)

    if config.refine:
        nearest = _round_to_nearest(problem, diagonal[:, 0], spec)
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


def round_weights(problem: RoundingProblem, spec: QuantSpec, config: RoundingConfig) -> RoundingResult:
    if config.gptq:
        rounded, fallbacks = _gptq(problem, spec, config)
    else:
        importance = problem.hessian.diagonal(dim1=1, dim2=2) if problem.has_full_hessian else problem.hessian
        rounded = _round_to_nearest(problem, importance, spec)
        fallbacks = [[] for _ in problem.weight]
    squared_errors = _squared_outputs(rounded.dequantize(spec) - problem.weight, problem)
    squared_outputs = _squared_outputs(problem.weight, problem)
    errors = (squared_errors / squared_outputs.clamp(min=1e-30)).clamp(min=0)
    return RoundingResult(rounded, errors.tolist(), fallbacks)
