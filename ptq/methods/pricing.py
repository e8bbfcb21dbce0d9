"""What each of some schemes would add to the KL, given how much each of a matrix's errors matters."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ptq.formats.grid import QuantSpec
from ptq.methods.damping import choose_damping
from ptq.methods.factorization import column_pivots
from ptq.methods.rounding import quantizer_for
from ptq.methods.trellis_scales import expected_errors

SAMPLED_WEIGHTS = {"cpu": 2**16, "cuda": 2**19}  # of the matrices that are priced together
FEWEST_ROWS = 4  # of each


class MatrixSensitivity(NamedTuple):
    """An error e in row r and column c adds about ½ e² · row_shares[r] · importance[c]."""

    weight: Tensor
    importance: Tensor
    row_shares: Tensor


def importance_after_feedback(hessian: Tensor, halves: Tensor) -> Tensor:
    """GPTQ's pivots, for a batch. Damping stands for what other text would add, so it takes its share of H's size."""
    damping = choose_damping(hessian, halves)
    sizes = hessian.diagonal(dim1=1, dim2=2).mean(1) / (1 + hessian.new_tensor(damping))
    return column_pivots(hessian, damping) * sizes[:, None]


def _sample(matrix: MatrixSensitivity, count: int) -> tuple[Tensor, Tensor]:
    """Rows of size one, each as likely as its errors are costly, and the size of all rows that one stands for."""
    sizes = torch.linalg.vector_norm(matrix.weight, dim=1, dtype=torch.float32) / matrix.weight.shape[1] ** 0.5
    # A GPU's running sums do not repeat to the bit.
    cumulative = (sizes.square() * matrix.row_shares).cpu().double().cumsum(0)
    share = cumulative[-1] / count
    rows = torch.searchsorted(cumulative, (torch.arange(count) + 0.5) * share).clamp(max=len(sizes) - 1)
    rows = rows.to(sizes.device)
    return matrix.weight[rows] / sizes[rows, None].clamp(min=1e-30), share.float()


def _errors(weight: Tensor, importance: Tensor, spec: QuantSpec) -> Tensor:
    if spec.grid.element.is_trellis:
        return expected_errors(weight, importance, spec.grid.element.bits)
    return quantizer_for(spec).nearest_errors(weight, importance)


def price(matrices: Sequence[MatrixSensitivity], options: Sequence[QuantSpec]) -> list[list[float]]:
    """[matrix][option], for matrices of one input size, such as a layer's experts."""
    first = matrices[0].weight
    count = max(FEWEST_ROWS, SAMPLED_WEIGHTS[first.device.type] // first.shape[1] // len(matrices))
    samples, shares = zip(*(_sample(matrix, min(count, len(first))) for matrix in matrices), strict=True)
    batch = torch.stack(samples)
    importance = torch.stack([matrix.importance for matrix in matrices])
    errors = torch.stack([_errors(batch, importance, spec) for spec in options], 1)
    return (errors.cpu() * torch.stack(shares)[:, None] / 2).tolist()
