"""Descend on the layer's loss from GPTQ's answer, by turns in the scales and in the codes. No step can raise it.

The loss of a row is e H eᵀ + 2 e·b, where e = w − q and the linear term b is what tracking and the other rows add.
H is given as its `diagonal` [batch, 1, in] and the `ratios` of each column to its diagonal entry.
"""

import torch
from torch import Tensor

from ptq.formats.grid import QParams, QuantSpec
from ptq.kernels import solver
from ptq.kernels.gpu import has_kernels
from ptq.kernels.solver import ScaleFitTerms
from ptq.methods.gptq import sweep_fixed
from ptq.methods.ranges import RoundedWeight

ROUNDS = 2


def _scale_fit_terms(
    rounded: RoundedWeight, ratios: Tensor, diagonal: Tensor, linear_term: Tensor, group_size: int
) -> ScaleFitTerms:
    """The loss is a parabola in each scale. These are the parts of it that no other scale changes."""
    in_groups = (-1, group_size)
    levels = rounded.codes.unflatten(2, in_groups)
    if rounded.qparams.zeros is not None:
        levels = levels - rounded.qparams.zeros[..., None]
    weighted_levels = levels * diagonal.unflatten(2, in_groups)
    slopes = (linear_term.unflatten(2, in_groups) * weighted_levels).sum(-1)
    diagonal_blocks = ratios.unflatten(2, in_groups).unflatten(1, in_groups).diagonal(dim1=1, dim2=3)
    curvatures = (torch.einsum("brgi,bijg->brgj", levels, diagonal_blocks) * weighted_levels).sum(-1)
    return ScaleFitTerms(levels, weighted_levels, slopes, curvatures)


def _fit_scales_in_torch_(
    terms: ScaleFitTerms, scales: Tensor, errors: Tensor, ratios: Tensor, spec: QuantSpec
) -> None:
    group_size = spec.group_size(errors.shape[-1])
    for group in range(scales.shape[-1]):
        columns = slice(group * group_size, (group + 1) * group_size)
        scale = scales[..., group]
        curvature = terms.curvatures[..., group]
        slope = terms.slopes[..., group] + (errors @ ratios[..., columns] * terms.weighted_levels[:, :, group]).sum(-1)
        fitted = spec.codec.snap(scale + slope / curvature.clamp(min=1e-20))
        step = fitted - scale
        lowers_loss = step * (step * curvature - 2 * slope) < 0
        accepted = lowers_loss & (fitted.sign() == scale.sign())
        errors[..., columns].addcmul_(terms.levels[:, :, group], (step * accepted)[..., None], value=-1)
        scale.copy_(torch.where(accepted, fitted, scale))


def fit_scales(
    weight: Tensor, rounded: RoundedWeight, ratios: Tensor, diagonal: Tensor, linear_term: Tensor, spec: QuantSpec
) -> QParams:
    """Least squares for one group's scales at a time, the codes being fixed."""
    errors = (weight - rounded.dequantize(spec)).contiguous()
    scales = rounded.qparams.scales.contiguous().clone()
    terms = _scale_fit_terms(rounded, ratios, diagonal, linear_term, spec.group_size(weight.shape[-1]))
    fit = solver.fit_scales_ if has_kernels(weight.device) else _fit_scales_in_torch_
    fit(terms, scales, errors, ratios, spec)
    return QParams(scales, rounded.qparams.zeros)


def refine(
    weight: Tensor, rounded: RoundedWeight, ratios: Tensor, diagonal: Tensor, linear_term: Tensor, spec: QuantSpec
) -> RoundedWeight:
    batch, _, columns = weight.shape
    linear_term = linear_term / diagonal
    groups = torch.arange(columns, device=weight.device) // spec.group_size(columns)
    for _ in range(ROUNDS):
        qparams = rounded.qparams
        if spec.grid.has_row_scales and not spec.codec.couples_a_row:
            qparams = fit_scales(weight, rounded, ratios, diagonal, linear_term, spec)
        current = RoundedWeight(rounded.codes, qparams).dequantize(spec)
        # Coordinate descent is GPTQ's sweep from the current answer, with H's own rows passing changes on.
        step = torch.baddbmm(linear_term, weight - current, ratios)
        codes = sweep_fixed(current, step, ratios, qparams, groups.expand(batch, -1), spec)
        rounded = RoundedWeight(codes, qparams)
    return rounded
