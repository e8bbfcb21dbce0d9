"""The solver's inner loops in plain torch: the CPU path, and what the kernels are tested against."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ptq.formats.grid import QParams, round_to_element_
from ptq.formats.scheme import Element
from ptq.util.numbers import padding_to

PANEL = 16  # columns whose feedback from all earlier panels is added in one GEMM
CPU_VALUES_AT_ONCE = 2**17  # so that twenty passes over them stay in the cache
GPU_VALUES_AT_ONCE = 2**26


def _in_groups(x: Tensor, group_size: int) -> Tensor:
    return pad(x, (0, padding_to(x.shape[-1], group_size))).unflatten(-1, (-1, group_size))


def range_errors(weight: Tensor, importance: Tensor, candidates: QParams, group_size: int, element: Element) -> Tensor:
    """Σ importance · error² for each group under each candidate range.

    weight [batch, out, in]; importance [batch, in]; candidates and the result [batch, out, groups, candidates].
    """
    scales, zeros = candidates[:2]
    errors = torch.empty_like(scales)
    weight = _in_groups(weight, group_size)
    importance = _in_groups(importance, group_size)
    values_at_once = GPU_VALUES_AT_ONCE if weight.is_cuda else CPU_VALUES_AT_ONCE
    rows_at_once = max(1, values_at_once // importance[0].numel())
    for matrix in range(len(weight)):
        for start in range(0, weight.shape[1], rows_at_once):
            rows = (matrix, slice(start, start + rows_at_once))
            for candidate in range(scales.shape[-1]):
                exact = weight[rows] / scales[rows][..., candidate, None]
                if zeros is not None:
                    exact += zeros[rows][..., candidate, None]
                squares = round_to_element_(exact.clone(), element).sub_(exact).square_()
                errors[rows][..., candidate] = squares.mul_(importance[matrix]).sum(-1)
    return errors * scales.square()


def sweep(
    weight: Tensor, feedback: Tensor, upper: Tensor, qparams: QParams, element: Element
) -> tuple[Tensor, Tensor, Tensor]:
    """Round columns in turn, each from weight + feedback + the earlier errors times `upper`.

    weight and feedback are [batch, out, columns], and qparams [batch, 1 or columns, candidates, out].
    Returns codes, errors (weight - rounded) and residuals (the value after error feedback - rounded),
    each [batch, columns, candidates, out].
    """
    batch, rows, columns = weight.shape
    shape = (batch, columns, qparams.scales.shape[2], rows)
    values = (weight + feedback).mT[:, :, None].contiguous().expand(shape).contiguous()
    weight = weight.mT[:, :, None].contiguous()
    codes = weight.new_empty(shape)
    errors = weight.new_empty(shape)
    flat_values = values.flatten(2)
    flat_errors = errors.flatten(2)
    lower = upper.mT.contiguous()
    scales, zeros = QParams(*qparams[:2]).map(lambda table: table.contiguous().expand(shape))[:2]
    # A column's arithmetic is so little that indexing would take longer, so each tensor is taken apart at once.
    by_column = zip(*(table.unbind(1) for table in (values, weight, scales, codes, errors)), strict=True)
    passes_on = upper[..., None, None].unbind(1)
    zero_columns = None if zeros is None else zeros.unbind(1)
    for column, (value, exact, scale, code, error) in enumerate(by_column):
        if column > 0 and column % PANEL == 0:
            panel = slice(column, column + PANEL)
            flat_values[:, panel].baddbmm_(lower[:, panel, :column], flat_errors[:, :column])
        torch.div(value, scale, out=code)
        if zero_columns is None:
            level = round_to_element_(code, element)
        else:
            level = round_to_element_(code.add_(zero_columns[column]), element) - zero_columns[column]
        torch.addcmul(exact, level, scale, value=-1, out=error)
        value.addcmul_(level, scale, value=-1)
        # Within a panel, a GEMM would take longer to start than this takes.
        if later := min(PANEL - 1 - column % PANEL, columns - 1 - column):
            values.narrow(1, column + 1, later).addcmul_(passes_on[column].narrow(1, column + 1, later), error[:, None])
    return codes, errors, values
