"""GPTQ's trick applied to the rows too: later rows make up for the errors of earlier ones.

The loss is tr(Eᵀ G E H), where G says which errors of the outputs cancel further on.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from ptq.methods.hessian import DAMP, Factors, activity_order, column_pivots, factorize
from ptq.methods.ranges import Ranges, Rounded, Target

CHUNKS = 6  # rows within a chunk are rounded together, and cannot help each other
SHRINKAGE = 0.3  # of G towards its diagonal: it is an estimate, from one block


def remaining_share(metric: Tensor) -> Tensor:
    """For each row, the part of its error that later rows cannot make up for."""
    shrunk = metric + SHRINKAGE * metric.diagonal().diag()
    alone = shrunk.diagonal() / shrunk.diagonal().mean().clamp(min=1e-30) + DAMP
    return (column_pivots(shrunk) / alone).clamp(max=1)


def in_row_chunks(
    weight: Tensor,
    feedback: Tensor,
    metric: Tensor,
    factors: Factors,
    target: Target,
    solve: Callable[[Tensor, Tensor], Rounded],
) -> Rounded:
    """For a batch of one. `solve(rows, feedback)` rounds a chunk; the most sensitive rows go first."""
    metric = (metric + SHRINKAGE * metric.diagonal().diag())[None]
    row_factors = factorize(metric, activity_order(metric), DAMP)
    order, upper = row_factors.order[0], row_factors.upper[0]
    weight, feedback = weight[:, order], feedback[:, order]
    misses, parts, size = torch.empty_like(weight), [], -(-len(order) // CHUNKS)
    for start in range(0, len(order), size):
        rows, aim = slice(start, start + size), feedback[:, start : start + size]
        if start:
            carried = upper[:start, rows].T @ misses[0, :start]
            aim = aim + torch.linalg.solve_triangular(upper[rows, rows].T, carried, upper=False, unitriangular=True)
        parts.append(solve(weight[:, rows], aim))
        misses[:, rows] = factors.misses(weight[:, rows] - parts[-1].dense(target), feedback[:, rows])

    def join(tables: list[Tensor]) -> Tensor:
        return torch.cat(tables, 1)[:, order.argsort()]

    zeros = [part.ranges.zeros for part in parts if part.ranges.zeros is not None]
    scales = join([part.ranges.scales for part in parts])
    return Rounded(join([part.codes for part in parts]), Ranges(scales, join(zeros) if zeros else None))
