"""How much to damp a Hessian, from how well one half of the text foretells the other.

GPTQ moves its errors into the directions that H calls cheap, and some of those are cheap only in the calibration text.
Damping holds that back. The best amount is nearly the same for a few hundred of the columns as for all of them, so
trying many amounts costs next to nothing.
"""

import torch
from torch import Tensor

AMOUNTS = tuple(2.0**power for power in range(-5, 3))  # as shares of the typical diagonal entry
NEGLIGIBLE_LOSS = 0.01  # likewise
CAUTION = 1.0
LEAST = 0.2
COPIES_PER_AMOUNT = 4  # of the halves


def typical_diagonal(hessian: Tensor) -> Tensor:
    """The median over the channels that saw any input. A few huge ones would set a mean."""
    diagonal = hessian.diagonal(dim1=-2, dim2=-1)
    return torch.where(diagonal > 0, diagonal, torch.nan).nanmedian(-1).values.nan_to_num(0)


def share_of_mean(hessian: Tensor) -> Tensor:
    """The typical diagonal entry, over the mean one."""
    return typical_diagonal(hessian) / hessian.diagonal(dim1=-2, dim2=-1).mean(-1).clamp(min=1e-30)


def held_out_losses(halves: Tensor, amounts: Tensor) -> Tensor:
    """[batch, 2, amounts, n]: what GPTQ on each of halves [batch, 2, n, n] would lose on the other, by column.

    Its residuals are as white noise, and an error is its residual times U⁻¹. So that is the diagonal of U⁻¹ H U⁻ᵀ.
    """
    halves = halves / typical_diagonal(halves).clamp(min=1e-30)[..., None, None]
    # With the smallest inputs first, the lower factor is that of GPTQ's usual order.
    order = halves.sum(1, keepdim=True).diagonal(dim1=2, dim2=3).argsort(stable=True)
    halves = halves.take_along_dim(order[..., None], 2).take_along_dim(order[..., None, :], 3)[:, :, None]
    identity = torch.eye(halves.shape[-1], dtype=halves.dtype, device=halves.device)
    lower, status = torch.linalg.cholesky_ex(halves + amounts[:, None, None] * identity)
    inverse = torch.linalg.solve_triangular(lower, identity * lower, upper=False)
    losses = (inverse @ halves.flip(1) * inverse).sum(-1)
    return torch.where(status[..., None] == 0, losses, torch.inf)


def choose_damping(hessian: Tensor, halves: Tensor) -> list[float]:
    """For each of hessian [batch, in, in], as a share of its mean diagonal."""
    amounts = halves.new_tensor(AMOUNTS)
    at_once = max(1, hessian.numel() // (COPIES_PER_AMOUNT * halves.numel()))  # within the room of one more Hessian
    losses = torch.cat([held_out_losses(halves, some) for some in amounts.split(at_once)], 2)
    # In logarithms, so that one huge channel does not decide for all.
    scores = (losses + NEGLIGIBLE_LOSS).log().sum((1, 3))
    best = amounts[scores.argmin(1)]
    return ((LEAST + CAUTION * best) * share_of_mean(hessian)).tolist()
