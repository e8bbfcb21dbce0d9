"""Round a batch of weights to a trellis: scale and mix both sides, sweep the tiles, and fit the scales."""

from typing import NamedTuple

import torch
from torch import Tensor

from ptq.formats.grid import QuantSpec
from ptq.formats.trellis import HADAMARD, TILE, mix, pack_rings, padded
from ptq.methods.factorization import (
    USUAL_DAMP,
    activation_order,
    column_pivots,
    factorize,
    gather_columns,
    group_order,
)
from ptq.methods.rounding import RoundingConfig, RoundingProblem, factorize_problem, plain_importance, relative_errors
from ptq.methods.trellis_scales import Metric, choose_input_scales, choose_output_scales, fit_scales
from ptq.methods.trellis_sweep import Rounded, round_to_nearest, sweep_both_ways, sweep_columns
from ptq.methods.two_sided import shrunk
from ptq.util.torch_modes import exact_matmuls

MIXED_DAMP = 0.01  # padding and dead channels cost nothing, and would be sent more error than a trellis can hold


class TrellisResult(NamedTuple):
    rings: Tensor
    output_scales: Tensor
    input_scales: Tensor
    error: float
    fallbacks: list[str]


def _aim(problem: RoundingProblem, config: RoundingConfig) -> tuple[Tensor, Metric, list[list[str]]]:
    """The weight that tracking asks for, the metric of its inputs, and any fallbacks."""
    if not config.gptq:
        return problem.weight, Metric(plain_importance(problem)), [[] for _ in problem.weight]
    factors, feedback, fallbacks = factorize_problem(problem, activation_order(problem.hessian), config)
    original_order = factors.order.argsort()
    shift = torch.linalg.solve_triangular(factors.upper, feedback, upper=True, left=False, unitriangular=True)
    ratios, diagonal = factors.damped_hessian(problem.hessian)
    inputs = Metric(factors.pivots.gather(1, original_order), ratios.mul_(diagonal))
    return problem.weight + gather_columns(shift, original_order), inputs, fallbacks


def _output_metric(problem: RoundingProblem) -> Metric:
    hessian = problem.output_hessian
    if hessian is None:
        return Metric(torch.ones_like(problem.weight[..., 0]))
    if hessian.dim() == 1:
        return Metric((hessian / hessian.mean().clamp(min=1e-30) + USUAL_DAMP)[None])
    hessian = shrunk(hessian)
    hessian /= hessian.diagonal().mean().clamp(min=1e-30)
    hessian.diagonal().add_(USUAL_DAMP)
    return Metric(column_pivots(hessian, 0)[None], hessian[None])


def _mixed_hessian(metric: Metric, scales: Tensor) -> Tensor:
    """A diagonal one becomes a batch of small ones, as its runs do not interact."""
    if metric.hessian is None:
        hessian = (padded(metric.pivots) * scales.square()).view(-1, HADAMARD).diag_embed()
    else:
        hessian = padded(metric.hessian, 2).mul_(scales[:, None]).mul_(scales[..., None])
    with exact_matmuls():
        return mix(hessian)


def _order(hessian: Tensor, act_order: bool) -> Tensor:
    """Of the channels, with each run kept together."""
    in_order = torch.arange(hessian.shape[1], device=hessian.device)
    if not act_order:
        return in_order.expand(len(hessian), -1)
    return in_order.view(-1, HADAMARD)[group_order(hessian, HADAMARD)].flatten(1)


def _block_factor(hessian: Tensor, order: Tensor) -> Tensor:
    """U of H = U D Uᵀ, where D has a block for each tile: a tile's own channels cannot help one another."""
    strips = factorize(hessian, order, MIXED_DAMP).upper.unflatten(2, (-1, TILE)).transpose(1, 2)
    blocks = strips.unflatten(2, (-1, TILE)).diagonal(dim1=1, dim2=2).movedim(-1, 1)
    identity = torch.eye(TILE, device=hessian.device)
    return (strips @ torch.linalg.solve_triangular(blocks, identity, upper=True)).transpose(1, 2).flatten(2)


def _sweep(mixed: Tensor, hessian: Tensor, row_hessian: Tensor | None, bits: int, act_order: bool) -> Rounded:
    order = _order(hessian, act_order)
    upper = _block_factor(hessian, order)
    del hessian
    if row_hessian is None:
        rounded = sweep_columns(gather_columns(mixed, order), upper, bits)
    else:
        row_upper = _block_factor(row_hessian, _order(row_hessian, act_order=False))
        rounded = sweep_both_ways(gather_columns(mixed, order), upper, row_upper, bits)
    return Rounded(*(gather_columns(matrix, order.argsort()) for matrix in rounded))


def shared_input_scales(problem: RoundingProblem, spec: QuantSpec, config: RoundingConfig) -> Tensor:
    """For a layer that is rounded in slices of rows. `problem` has a sample of them."""
    weight, inputs, _ = _aim(problem, config)
    return choose_input_scales(weight, _output_metric(problem), inputs, spec.grid.element.bits)


def round_to_trellis(
    problem: RoundingProblem, spec: QuantSpec, config: RoundingConfig, given_scales: Tensor | None = None
) -> list[TrellisResult]:
    """Each of the batch is one layer. Its `output_hessian` may be only a diagonal. Given input scales are kept."""
    bits = spec.grid.element.bits
    _, rows, columns = problem.weight.shape
    weight, inputs, fallbacks = _aim(problem, config)
    outputs = _output_metric(problem)
    input_scales = choose_input_scales(weight, outputs, inputs, bits) if given_scales is None else given_scales
    output_scales = choose_output_scales(weight, outputs, input_scales, bits)
    with exact_matmuls():
        mixed = mix(padded(weight, 2).div_(output_scales[..., None]).div_(input_scales[:, None]))
    if config.gptq:
        row_hessian = None if problem.output_hessian is None else _mixed_hessian(outputs, output_scales)
        symbols, errors = _sweep(mixed, _mixed_hessian(inputs, input_scales), row_hessian, bits, config.act_order)
    else:
        symbols, errors = round_to_nearest(mixed, bits)

    # Padding gets scales of zero, as some runtimes pass its outputs on.
    output_scales, input_scales = output_scales[:, :rows], input_scales[:, :columns]
    with exact_matmuls():
        rounded = mix(mixed.sub_(errors))[:, :rows, :columns] * output_scales[..., None] * input_scales[:, None]
    del mixed, errors
    output_factors, input_factors = fit_scales(weight, rounded, outputs, inputs, fits_inputs=given_scales is None)
    output_scales = padded(output_scales * output_factors).half()
    input_scales = padded(input_scales * input_factors).half()
    layer_errors = [error for (error,) in relative_errors(problem, rounded)]
    return list(map(TrellisResult, pack_rings(symbols, bits), output_scales, input_scales, layer_errors, fallbacks))
