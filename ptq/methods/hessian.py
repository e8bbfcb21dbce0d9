"""One Cholesky factorization and no inverse: H = U D Uᵀ with U unit upper triangular, in the order of rounding."""

from dataclasses import dataclass

import torch
from torch import Tensor

DAMP = 0.08  # results at 3 and 4 bits hardly depend on it; at 2 bits, 0.03 and 0.2 are both worse
SMALLEST_PIVOT = 1e-6  # of the mean diagonal; below this, float32 has only noise left


@dataclass(frozen=True)
class Factors:
    order: Tensor  # [batch, in]: the columns, first rounded first
    upper: Tensor  # U [batch, in, in]
    pivots: Tensor  # diag D [batch, in]: what a unit of squared error in each column costs
    units: Tensor  # [batch]: the mean diagonal that H was divided by
    damping: list[float]  # what each needed; infinite where H was of no use, and U is the identity

    def damped(self, gram: Tensor) -> tuple[Tensor, Tensor]:
        """The matrix that was factorized, in the columns' own order: over its diagonal, and that diagonal."""
        hessian = gram / self.units.clamp(min=1e-30)[:, None, None]
        hessian.diagonal(dim1=1, dim2=2).add_(gram.new_tensor(self.damping).clamp(max=1)[:, None])
        diagonal = hessian.diagonal(dim1=1, dim2=2)[:, None].clone()
        return hessian.div_(diagonal), diagonal

    def misses(self, error: Tensor, feedback: Tensor) -> Tensor:
        """How far each value was from its code when its turn came. The loss is Σ pivot · miss²."""
        return torch.baddbmm(feedback, pick_columns(error, self.order), self.upper)

    def pull(self, feedback: Tensor) -> Tensor:
        """The feedback as the loss's linear term, in the columns' own order."""
        return pick_columns((feedback * self.pivots[:, None]) @ self.upper.mT, self.order.argsort())


def pick_columns(matrix: Tensor, order: Tensor) -> Tensor:
    return matrix.gather(-1, order[:, None].expand(-1, matrix.shape[1], -1))


def activity_order(gram: Tensor, group_size: int | None = None) -> Tensor:
    """The most active columns first. With a group size, each group stays together."""
    activity = gram.diagonal(dim1=1, dim2=2)
    if group_size is None:
        return activity.argsort(descending=True, stable=True)
    sorted_activity, within = activity.unflatten(1, (-1, group_size)).sort(descending=True, stable=True)
    groups = sorted_activity[..., 0].argsort(descending=True, stable=True)[..., None]
    return (within.take_along_dim(groups, 1) + group_size * groups).flatten(1)


def factorize(gram: Tensor, order: Tensor, damp: float) -> Factors:
    """Raises the damping of any matrix that is singular, and gives up on one that is empty."""
    units = gram.diagonal(dim1=1, dim2=2).mean(1)
    # The lower factor of the reversed matrix is the upper factor, reversed.
    # It is gathered in two steps: indexing would spread the order into two int64 matrices on a card.
    reverse = order.flip(1)
    hessian = pick_columns(gram.gather(1, reverse[..., None].expand_as(gram)), reverse)
    hessian.div_(units.clamp(min=1e-30)[:, None, None])
    diagonal = hessian.diagonal(dim1=1, dim2=2)
    undamped = diagonal.clone()
    damping = [damp if usable else torch.inf for usable in (units > 1e-30).tolist()]
    while True:
        for matrix in (matrix for matrix, amount in zip(hessian, damping, strict=True) if amount == torch.inf):
            matrix.zero_()
        amounts = undamped.new_tensor(damping)[:, None]
        diagonal.copy_(torch.where(amounts.isinf(), 1.0, undamped + amounts))
        lower, status = torch.linalg.cholesky_ex(hessian)
        roots = lower.diagonal(dim1=1, dim2=2).clone()
        sound = ((status == 0) & (roots.square().amin(1) > SMALLEST_PIVOT)).tolist()
        if all(sound):
            del hessian, diagonal
            lower = lower.contiguous()
            return Factors(order, lower.div_(roots[:, None]).flip(1, 2), roots.flip(1).square(), units, damping)
        damping = [d if ok else max(10 * d, 0.01) if d < 1 else torch.inf for d, ok in zip(damping, sound, strict=True)]


def column_pivots(gram: Tensor) -> Tensor:
    """diag D of one matrix, in the columns' own order."""
    factors = factorize(gram[None], activity_order(gram[None]), DAMP)
    return factors.pivots[0, factors.order[0].argsort()]
