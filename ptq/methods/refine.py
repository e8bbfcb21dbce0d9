"""Descend on the layer's loss from GPTQ's answer, by turns in the scales and in the codes. No step can raise it.

The loss of a row is e H eᵀ + 2 e·pull, where e = w − q and `pull` is what tracking and the other rows add.
"""

import torch
from torch import Tensor

from ptq.formats.grid import storable
from ptq.kernels.launch import has_kernels
from ptq.kernels.solver import fit_scales_on_card
from ptq.methods.gptq import sweep_fixed
from ptq.methods.ranges import Ranges, Rounded, Target

ROUNDS = 2


def _fit_scales(
    weight: Tensor, rounded: Rounded, ratios: Tensor, diagonal: Tensor, pull: Tensor, target: Target
) -> Ranges:
    """Least squares for one group's scales at a time, the codes being fixed."""
    width, zeros = target.width(weight.shape[-1]), rounded.ranges.zeros
    errors, scales = (weight - rounded.dense(target)).contiguous(), rounded.ranges.scales.contiguous().clone()
    levels = rounded.codes.unflatten(2, (-1, width))
    levels = levels if zeros is None else levels - zeros[..., None]
    weighted = levels * diagonal.unflatten(2, (-1, width))
    slopes = (pull.unflatten(2, (-1, width)) * weighted).sum(-1)
    own_ratios = ratios.unflatten(2, (-1, width)).unflatten(1, (-1, width)).diagonal(dim1=1, dim2=3)
    curvatures = (torch.einsum("brgi,bijg->brgj", levels, own_ratios) * weighted).sum(-1)
    if has_kernels(weight.device):
        fit_scales_on_card((levels, weighted, slopes, curvatures), scales, errors, ratios, target.form)
        return Ranges(scales, zeros)
    for group, (part, error) in enumerate(zip(ratios.split(width, 2), errors.split(width, 2), strict=True)):
        scale, curvature = scales[..., group], curvatures[..., group]
        slope = slopes[..., group] + (errors @ part * weighted[:, :, group]).sum(-1)
        fitted = storable(scale + slope / curvature.clamp(min=1e-20), target.dtype)
        step = fitted - scale
        helps = (step * (step * curvature - 2 * slope) < 0) & (fitted.sign() == scale.sign())
        error.addcmul_(levels[:, :, group], (step * helps)[..., None], value=-1)
        scale.copy_(torch.where(helps, fitted, scale))
    return Ranges(scales, zeros)


def refine(weight: Tensor, rounded: Rounded, ratios: Tensor, diagonal: Tensor, pull: Tensor, target: Target) -> Rounded:
    """H is given as its `diagonal` [batch, 1, in] and the `ratios` of each column to its diagonal entry."""
    columns, pull = weight.shape[-1], pull / diagonal
    groups = (torch.arange(columns, device=weight.device) // target.width(columns)).expand(len(weight), -1)
    for _ in range(ROUNDS):
        ranges = _fit_scales(weight, rounded, ratios, diagonal, pull, target) if target.has_own_rows else rounded.ranges
        current = Rounded(rounded.codes, ranges).dense(target)
        # Coordinate descent is GPTQ's sweep from the current answer, with H's own rows passing changes on.
        step = torch.baddbmm(pull, weight - current, ratios)
        rounded = Rounded(sweep_fixed(current, step, ratios, ranges, groups, target), ranges)
    return rounded
