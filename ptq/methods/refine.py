"""Descend on the layer's loss from GPTQ's answer, by turns in the scales and in the codes.

No step can raise it, but for the rounding of GGUF's offsets to float16.
The loss of a row is e H eᵀ + 2 e·b, where e = w − q and the linear term b is what tracking and the other rows add.
H is given as its `diagonal` [batch, 1, in] and the `ratios` of each column to its diagonal entry.
"""

import torch
from torch import Tensor

from ptq.formats.grid import QParams, QuantSpec, offsets_of, zeros_for_offsets
from ptq.formats.scheme import Grid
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


def _fit_plain_scales(
    weight: Tensor, rounded: RoundedWeight, ratios: Tensor, diagonal: Tensor, linear_term: Tensor, spec: QuantSpec
) -> Tensor:
    errors = (weight - rounded.dequantize(spec)).contiguous()
    scales = rounded.qparams.scales.contiguous().clone()
    terms = _scale_fit_terms(rounded, ratios, diagonal, linear_term, spec.group_size(weight.shape[-1]))
    fit = solver.fit_scales_ if has_kernels(weight.device) else _fit_scales_in_torch_
    fit(terms, scales, errors, ratios, spec)
    return scales


def _stretched(qparams: QParams, scales: Tensor, scale_units: Tensor | None, spec: QuantSpec) -> QParams:
    """Under new scales. Offsets follow them as closely as they can be stored."""
    if qparams.zeros is None or not spec.codec.has_offsets:
        return QParams(scales, qparams.zeros, scale_units)
    element = spec.grid.element
    offsets = offsets_of(qparams.zeros, qparams.scales, element)
    offset_units = None
    if qparams.offset_units is None or qparams.scale_units is None or scale_units is None:
        offsets = spec.codec.snap(offsets * scales / qparams.scales)
    else:
        offset_units = spec.codec.snap(qparams.offset_units * scale_units / qparams.scale_units)
        offsets = (offsets / qparams.offset_units).round() * offset_units
    return QParams(scales, zeros_for_offsets(offsets, scales, element), scale_units, offset_units)


def fit_scales(
    weight: Tensor, rounded: RoundedWeight, ratios: Tensor, diagonal: Tensor, linear_term: Tensor, spec: QuantSpec
) -> QParams:
    """Least squares for one group's scales at a time, the codes being fixed."""
    qparams = rounded.qparams
    if qparams.scale_units is None or spec.codec.multiples is None:
        scales = _fit_plain_scales(weight, rounded, ratios, diagonal, linear_term, spec)
        return _stretched(qparams, scales, None, spec)

    # The multiples' steps are too coarse to gain from. A unit is the plain scale of its whole super-block.
    groups = spec.codec.multiples.groups
    size = groups * spec.group_size(weight.shape[-1])
    super_spec = QuantSpec(Grid(spec.grid.element, "group", size), spec.codec.for_trials())
    multiples = qparams.scales / qparams.scale_units  # exactly, as both have few bits
    levels = RoundedWeight(rounded.codes, QParams(multiples, qparams.zeros)).dequantize(spec)
    super_blocks = RoundedWeight(levels, QParams(qparams.scale_units[..., ::groups], None))
    units = _fit_plain_scales(weight, super_blocks, ratios, diagonal, linear_term, super_spec)
    units = units.repeat_interleave(groups, -1)
    return _stretched(qparams, multiples * units, units, spec)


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
