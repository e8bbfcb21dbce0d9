"""The solvers' inner loops. Each has a plain-torch form, which is the CPU path and the kernel's oracle."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ptq.formats.grid import nearest_
from ptq.formats.scheme import Element
from ptq.kernels.launch import has_kernels, launch

WIDEST_SWEEP = 128
PANEL = 16
CACHED_VALUES = 2**17  # what a CPU works on at a time, so that twenty passes stay in its cache


def _element_constants(element: Element) -> dict[str, int]:
    return {"EXPONENT_BITS": element.exponent_bits, "MANTISSA_BITS": element.mantissa_bits}


def plain_range_errors(
    weight: Tensor, importance: Tensor, scales: Tensor, zeros: Tensor | None, width: int, element: Element
) -> Tensor:
    errors = torch.empty_like(scales)
    weight, importance = (pad(x, (0, -x.shape[-1] % width)).unflatten(-1, (-1, width)) for x in (weight, importance))
    step = max(1, (2**26 if weight.is_cuda else CACHED_VALUES) // importance[0].numel())
    for matrix in range(len(weight)):
        for start in range(0, weight.shape[1], step):
            rows = (matrix, slice(start, start + step))
            for candidate in range(scales.shape[-1]):
                exact = weight[rows] / scales[rows][..., candidate, None]
                if zeros is not None:
                    exact += zeros[rows][..., candidate, None]
                error = nearest_(exact.clone(), element).sub_(exact).square_()
                errors[rows][..., candidate] = error.mul_(importance[matrix]).sum(-1)
    return errors * scales.square()


def range_errors(
    weight: Tensor, importance: Tensor, scales: Tensor, zeros: Tensor | None, width: int, element: Element
) -> Tensor:
    """Σ importance · error² for each group of `width` columns under each candidate range.

    weight [batch, out, in]; importance [batch, in]; scales, zeros and the result [batch, out, groups, candidates].
    """
    if not has_kernels(weight.device):
        return plain_range_errors(weight, importance, scales, zeros, width, element)
    errors = torch.empty(scales.shape, device=scales.device)
    tensors = [None if x is None else x.contiguous() for x in (weight, importance, scales, zeros)]
    sizes = (*weight.shape[1:], width, *scales.shape[2:], float(element.lowest), float(element.highest))
    blocks = (-(-errors[0].numel() // 256), len(weight))
    launch("range_errors", _element_constants(element), weight.device, blocks, 256, (*tensors, errors, *sizes))
    return errors


def plain_sweep(
    weight: Tensor, feedback: Tensor, upper: Tensor, scales: Tensor, zeros: Tensor | None, element: Element
) -> tuple[Tensor, Tensor, Tensor]:
    """Codes, errors and misses, [batch, width, candidates, out], from ranges [batch, 1 or width, candidates, out]."""
    batch, rows, width = weight.shape
    shape = (batch, width, scales.shape[2], rows)
    weight, start = weight.mT[:, :, None].contiguous(), (weight + feedback).mT[:, :, None].contiguous()
    values, codes, errors = start.expand(shape).contiguous(), weight.new_empty(shape), weight.new_empty(shape)
    flat_values, flat_errors, lower = values.flatten(2), errors.flatten(2), upper.mT.contiguous()
    scales = scales.contiguous().expand(shape)
    zeros = None if zeros is None else zeros.contiguous().expand(shape)
    for column in range(width):
        first = column - column % PANEL
        if column > first:
            flat_values[:, column, None].baddbmm_(lower[:, column, None, first:column], flat_errors[:, first:column])
        elif column:
            flat_values[:, first : first + PANEL].baddbmm_(
                lower[:, first : first + PANEL, :first], flat_errors[:, :first]
            )
        scale, value = scales[:, column], values[:, column]
        code = torch.div(value, scale, out=codes[:, column])
        level = (
            nearest_(code, element)
            if zeros is None
            else nearest_(code.add_(zeros[:, column]), element) - zeros[:, column]
        )
        torch.addcmul(weight[:, column], level, scale, value=-1, out=errors[:, column])
        value.addcmul_(level, scale, value=-1)
    return codes, errors, values


def _launch_sweep(
    weight: Tensor,
    feedback: Tensor,
    upper: Tensor,
    pivots: Tensor | None,
    scales: Tensor,
    zeros: Tensor | None,
    element: Element,
    outputs: tuple[Tensor | None, ...],
) -> None:
    trial = pivots is not None
    batch, rows, width = weight.shape
    upper = pad(upper, (0, WIDEST_SWEEP - width, 0, WIDEST_SWEEP - width)) if width < WIDEST_SWEEP else upper
    tensors = [None if x is None else x.contiguous() for x in (weight, feedback, upper, pivots, scales, zeros)]
    sizes = (rows, width, scales.shape[-1], float(element.lowest), float(element.highest))
    blocks = (-(-rows * (scales.shape[-1] if trial else 1) // 64), batch)
    constants = _element_constants(element) | {"TRIAL": trial}
    launch("sweep", constants, weight.device, blocks, 64, (*tensors, *outputs, *sizes))


def sweep(
    weight: Tensor, feedback: Tensor, upper: Tensor, scales: Tensor, zeros: Tensor | None, element: Element
) -> tuple[Tensor, Tensor]:
    """Round columns in turn, each from weight + feedback + the earlier errors times `upper`.

    weight and feedback are [batch, out, width]; the ranges likewise, or one to a row. Returns the codes,
    and the errors weight - rounded.
    """
    if not has_kernels(weight.device):
        zeros = None if zeros is None else zeros.mT[:, :, None]
        codes, errors, _ = plain_sweep(weight, feedback, upper, scales.mT[:, :, None], zeros, element)
        return codes[:, :, 0].mT, errors[:, :, 0].mT
    codes, errors = (torch.empty(weight.shape, device=weight.device) for _ in range(2))
    _launch_sweep(weight, feedback, upper, None, scales, zeros, element, (codes, errors, None))
    return codes, errors


def sweep_costs(
    weight: Tensor,
    feedback: Tensor,
    upper: Tensor,
    pivots: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    element: Element,
) -> Tensor:
    """The output error that a sweep would leave under each candidate range. All three are [batch, out, candidates]."""
    if not has_kernels(weight.device):
        zeros = None if zeros is None else zeros.mT[:, None]
        misses = plain_sweep(weight, feedback, upper, scales.mT[:, None], zeros, element)[2]
        return (pivots[:, None] @ misses.square_().flatten(2)).view(len(weight), -1, weight.shape[1]).mT
    costs = torch.empty(scales.shape, device=weight.device)
    _launch_sweep(weight, feedback, upper, pivots, scales, zeros, element, (None, None, costs))
    return costs
