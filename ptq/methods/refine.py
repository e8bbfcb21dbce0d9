"""Descend on the layer's loss from GPTQ's answer, by turns in the scales and in the codes. No step can raise it.

The loss of a row is e H eᵀ + 2 e·pull, where e = w − q and `pull` is what tracking and the other rows add.
"""

import torch
from torch import Tensor

from ptq.formats.grid import storable
from ptq.methods.gptq import sweep_fixed
from ptq.methods.ranges import Ranges, Rounded, Target

ROUNDS = 2


def _fit_scales(
    weight: Tensor, rounded: Rounded, ratios: Tensor, diagonal: Tensor, pull: Tensor, target: Target
) -> Ranges:
    """Least squares for one group's scales at a time, the codes being fixed."""
    width, error = target.width(weight.shape[-1]), weight - rounded.dense(target)
    scales, zeros = rounded.ranges.scales.clone(), rounded.ranges.zeros
    for group in range(scales.shape[-1]):
        columns, scale = slice(group * width, (group + 1) * width), scales[..., group, None]
        levels = rounded.codes[..., columns] if zeros is None else rounded.codes[..., columns] - zeros[..., group, None]
        weighted = levels * diagonal[..., columns]
        slope = (torch.baddbmm(pull[..., columns], error, ratios[..., columns]) * weighted).sum(-1, True)
        curvature = (levels @ ratios[:, columns, columns] * weighted).sum(-1, True)
        fitted = storable(scale + slope / curvature.clamp(min=1e-20), target.dtype)
        step = fitted - scale
        helps = (step * (step * curvature - 2 * slope) < 0) & (fitted.sign() == scale.sign())
        error[..., columns].addcmul_(levels, step * helps, value=-1)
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
