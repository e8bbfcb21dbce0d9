"""One Cholesky factorization and no inverse: H = U D Uᵀ with U unit upper triangular, in the order of rounding."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

USUAL_DAMP = 0.08  # for factorizations that only rank or weigh columns; GPTQ's own is a setting
SMALLEST_PIVOT = 1e-6  # of the mean diagonal; below this, float32 has only noise left
UNUSABLE = torch.inf  # the damping of a Hessian that is given up on; U is then the identity


@dataclass(frozen=True)
class Factors:
    order: Tensor  # [batch, in]: the columns, first rounded first
    upper: Tensor  # U [batch, in, in]
    pivots: Tensor  # diag D [batch, in]: what a unit of squared residual in each column costs
    mean_diagonal: Tensor  # [batch]: what H was divided by
    damping: list[float]  # what each Hessian needed

    def damped_hessian(self, hessian: Tensor) -> tuple[Tensor, Tensor]:
        """The matrix that was factorized, in the columns' own order.

        Returns it with each column divided by its diagonal entry, and that diagonal as [batch, 1, in].
        """
        damped = hessian / self.mean_diagonal.clamp(min=1e-30)[:, None, None]
        damped.diagonal(dim1=1, dim2=2).add_(hessian.new_tensor(self.damping).nan_to_num(posinf=1)[:, None])
        diagonal = damped.diagonal(dim1=1, dim2=2)[:, None].clone()
        return damped.div_(diagonal), diagonal

    def residuals(self, error: Tensor, feedback: Tensor) -> Tensor:
        """Rounding residual of each column after error feedback. The loss is Σ pivot · residual²."""
        return torch.baddbmm(feedback, gather_columns(error, self.order), self.upper)

    def linear_term(self, feedback: Tensor) -> Tensor:
        """The feedback as the loss's linear term, in the columns' own order."""
        ordered = (feedback * self.pivots[:, None]) @ self.upper.mT
        return gather_columns(ordered, self.order.argsort())


def gather_columns(matrix: Tensor, order: Tensor) -> Tensor:
    return matrix.gather(-1, order[:, None].expand(-1, matrix.shape[1], -1))


def group_order(hessian: Tensor, group_size: int) -> Tensor:
    """The groups of columns, by the largest input of each."""
    peaks = hessian.diagonal(dim1=1, dim2=2).unflatten(1, (-1, group_size)).amax(-1)
    return peaks.argsort(descending=True, stable=True)


def activation_order(hessian: Tensor, group_size: int | None = None) -> Tensor:
    """GPTQ's act-order: the columns with the largest inputs first. With a group size, each group stays together."""
    diagonal = hessian.diagonal(dim1=1, dim2=2)
    if group_size is None:
        return diagonal.argsort(descending=True, stable=True)
    order_within = diagonal.unflatten(1, (-1, group_size)).argsort(descending=True, stable=True)
    groups = group_order(hessian, group_size)[..., None]
    return (order_within.take_along_dim(groups, 1) + group_size * groups).flatten(1)


def _next_damping(damping: float) -> float:
    if damping >= 1:
        return UNUSABLE
    return max(10 * damping, 0.01)


def factorize(hessian: Tensor, order: Tensor, damp: float | Sequence[float]) -> Factors:
    """Raises the damping of any Hessian that is singular, and gives up on one that is empty."""
    mean_diagonal = hessian.diagonal(dim1=1, dim2=2).mean(1)
    # The lower factor of the reversed matrix is the upper factor, reversed.
    # It is gathered in two steps: indexing would expand the order into two int64 matrices on a GPU.
    reverse = order.flip(1)
    reordered = gather_columns(hessian.gather(1, reverse[..., None].expand_as(hessian)), reverse)
    reordered.div_(mean_diagonal.clamp(min=1e-30)[:, None, None])
    undamped = reordered.diagonal(dim1=1, dim2=2).clone()
    damping = list(damp) if isinstance(damp, Sequence) else [damp] * len(hessian)
    for index, is_empty in enumerate((mean_diagonal <= 1e-30).tolist()):
        if is_empty:
            damping[index] = UNUSABLE
    while True:
        for index, amount in enumerate(damping):
            if amount == UNUSABLE:
                reordered[index].zero_()
        amounts = undamped.new_tensor(damping)[:, None]
        reordered.diagonal(dim1=1, dim2=2).copy_(torch.where(amounts.isinf(), 1.0, undamped + amounts))
        lower, status = torch.linalg.cholesky_ex(reordered)
        roots = lower.diagonal(dim1=1, dim2=2).clone()
        succeeded = (status == 0) & (roots.square().amin(1) > SMALLEST_PIVOT)
        failed = [index for index, is_sound in enumerate(succeeded.tolist()) if not is_sound]
        if not failed:
            break
        for index in failed:
            damping[index] = _next_damping(damping[index])
    del reordered  # makes room for the copies below
    lower = lower.contiguous()
    upper = lower.div_(roots[:, None]).flip(1, 2)
    return Factors(order, upper, roots.flip(1).square(), mean_diagonal, damping)


def column_pivots(hessian: Tensor, damp: float | Sequence[float] = USUAL_DAMP) -> Tensor:
    """diag D of a matrix, or of each of a batch, in the columns' own order."""
    batch = hessian.reshape(-1, *hessian.shape[-2:])
    factors = factorize(batch, activation_order(batch), damp)
    return factors.pivots.gather(1, factors.order.argsort()).view(hessian.shape[:-1])
