"""The solvers' inner loops. Each has a plain-torch form, which is the CPU path and the kernel's oracle."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from ptq.formats.grid import nearest_
from ptq.formats.scheme import Element, Grid
from ptq.kernels.launch import has_kernels, launch, prepared

WIDEST_SWEEP = 128
SWEEP_BYTES = 72192  # sweep.cu's shared memory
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
    """Round columns in turn, each from weight + feedback + the earlier errors times `upper`.

    Returns codes, errors and misses, [batch, width, candidates, out], from ranges [batch, 1 or width, candidates, out].
    """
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


def _range_constants(grid: Grid, dtype: torch.dtype, signed: bool) -> dict[str, int]:
    stored = torch.finfo(dtype)
    return _element_constants(grid.element) | {
        "ZEROS": not grid.symmetric,
        "SIGNED": signed,
        "SCALE_MANTISSA": -round(math.log2(stored.eps)),
        "SCALE_EXPONENT": round(math.log2(stored.tiny)),
    }


def sweep_on_card(
    weight: Tensor,
    feedback: Tensor,
    upper: Tensor,
    ranges: tuple[Tensor, Tensor | None],
    choice: Tensor | tuple[Tensor, Tensor],
    width: int,
    form: tuple[Grid, torch.dtype, bool],
) -> Tensor:
    """The codes of all columns, `width` at a time. `form` is the grid, the scales' dtype, and if they are signed.

    `choice` is each column's place among the ranges; or the pivots and ratios of a search, which fills them in.
    """
    (batch, rows, columns), (grid, dtype, _) = weight.shape, form
    pivots, ratios, groups = (None, None, choice) if isinstance(choice, Tensor) else (*choice, None)
    candidates = 0 if ratios is None else ratios.shape[1]
    constants = _range_constants(*form) | {"CANDIDATES": candidates}
    blocks = (-(-rows // (128 // max(4, candidates))), batch)
    given = [None if x is None else x.contiguous() for x in (weight, feedback, upper, pivots, ratios, groups, *ranges)]
    codes, errors = weight.new_empty(weight.shape), weight.new_empty(weight.shape)
    limits = (float(grid.element.lowest), float(grid.element.highest), torch.finfo(dtype).max)
    fixed = prepared(*given, codes, errors, rows, columns, ranges[0].shape[2], *limits)
    for start in range(0, columns, width):
        carried = errors.narrow(2, 0, start).bmm(upper[:, :start, start : start + width]) if start else None
        arguments = (*fixed, carried, start, min(width, columns - start))
        launch("sweep", constants, weight.device, blocks, 128, arguments, SWEEP_BYTES)
    return codes


def fit_scales_on_card(
    terms: tuple[Tensor, ...], scales: Tensor, errors: Tensor, ratios: Tensor, form: tuple[Grid, torch.dtype, bool]
) -> None:
    """refine.py's loop over the groups. `terms` are the levels, weighted levels, slopes and curvatures."""
    (batch, rows, columns), constants = errors.shape, _range_constants(*form)
    width, terms = columns // scales.shape[2], tuple(term.contiguous() for term in terms)
    fixed = prepared(*terms, scales, errors, batch * rows, columns, width, torch.finfo(form[1]).max)
    for group, part in enumerate(ratios.split(width, 2)):
        launch(
            "fit_scale", constants, errors.device, (-(-batch * rows // 4), 1), 128, (*fixed, errors.bmm(part), group)
        )
