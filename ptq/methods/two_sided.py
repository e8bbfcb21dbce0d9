"""GPTQ's error feedback applied to the rows too: later rows make up for the errors of earlier ones.

The loss is tr(Eᵀ G E H). G is the output Hessian, which says which errors of the outputs cancel further on.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from ptq.formats.grid import QuantSpec, concatenate_qparams
from ptq.methods.factorization import USUAL_DAMP, Factors, activation_order, column_pivots, factorize
from ptq.methods.ranges import RoundedWeight
from ptq.util.numbers import ceil_div

CHUNKS = 6  # rows within a chunk are rounded together, and cannot help each other
SMALLEST_GAIN = 0.05  # of the loss; if rows could make up for less, they are all one chunk
SHRINKAGE = 0.3  # of G towards its diagonal: it is an estimate, from one block


def shrunk(output_hessian: Tensor) -> Tensor:
    return output_hessian + SHRINKAGE * output_hessian.diagonal().diag()


def uncompensated_share(output_hessian: Tensor) -> Tensor:
    """For each row, the part of its error that later rows cannot make up for."""
    hessian = shrunk(output_hessian)
    cost_alone = hessian.diagonal() / hessian.diagonal().mean().clamp(min=1e-30) + USUAL_DAMP
    return (column_pivots(hessian) / cost_alone).clamp(max=1)


def solve_in_row_chunks(
    weight: Tensor,
    feedback: Tensor,
    output_hessian: Tensor,
    factors: Factors,
    spec: QuantSpec,
    solve: Callable[[Tensor, Tensor], RoundedWeight],
) -> RoundedWeight:
    """For a batch of one. `solve(rows, feedback)` rounds a chunk; the most sensitive rows go first."""
    hessian = shrunk(output_hessian)[None]
    row_factors = factorize(hessian, activation_order(hessian), USUAL_DAMP)
    cost_alone = 1 + USUAL_DAMP  # of the average row's error, as G is factorized with a mean diagonal of one
    if row_factors.pivots.mean() > (1 - SMALLEST_GAIN) * cost_alone:
        return solve(weight, feedback)
    order = row_factors.order[0]
    upper = row_factors.upper[0]
    weight = weight[:, order]
    feedback = feedback[:, order]
    residuals = torch.empty_like(weight)
    chunk_size = ceil_div(len(order), CHUNKS)
    chunks = []
    for start in range(0, len(order), chunk_size):
        rows = slice(start, start + chunk_size)
        chunk_feedback = feedback[:, rows]
        if start > 0:
            carried = upper[:start, rows].T @ residuals[0, :start]
            correction = torch.linalg.solve_triangular(upper[rows, rows].T, carried, upper=False, unitriangular=True)
            chunk_feedback = chunk_feedback + correction
        chunk = solve(weight[:, rows], chunk_feedback)
        residuals[:, rows] = factors.residuals(weight[:, rows] - chunk.dequantize(spec), feedback[:, rows])
        chunks.append(chunk)

    original_order = order.argsort()
    codes = torch.cat([chunk.codes for chunk in chunks], 1)
    qparams = concatenate_qparams([chunk.qparams for chunk in chunks], 1)
    return RoundedWeight(codes[:, original_order], qparams.map(lambda table: table[:, original_order]))
