"""The scale of each input and output of a weight on a trellis: chosen before it is rounded, and fitted afterwards."""

from typing import NamedTuple

import torch
from torch import Tensor

from ptq.formats.trellis import HADAMARD, padded

# By bits, how far the codebook is stretched for the least error on unit Gaussians.
STRETCH = {1: 0.88, 2: 1.0, 3: 1.06, 4: 1.1, 5: 1.15, 6: 1.2, 7: 1.27, 8: 1.34}
ERROR_PER_BIT = 1 / 3.9  # the factor by which one more bit lowers the squared error
SMALLEST_VARIANCE = 1e-4  # of the mean; a channel of zeros, or of padding, counts as this
FITTING_ROUNDS = 2


class Metric(NamedTuple):
    """What errors cost along one side of a batch of matrices."""

    pivots: Tensor  # [batch, size]: of each channel alone, after any feedback
    hessian: Tensor | None = None  # [batch, size, size], damped; None if it is the diagonal of those

    @property
    def diagonal(self) -> Tensor:
        return self.pivots if self.hessian is None else self.hessian.diagonal(dim1=1, dim2=2)

    def weigh(self, matrix: Tensor) -> Tensor:
        """Along its last dimension."""
        return matrix * self.pivots[:, None] if self.hessian is None else matrix @ self.hessian


def _balance(variances: Tensor, pivots: Tensor) -> Tensor:
    """Padded, with random signs, and such that each run of channels has unit variance once it is divided by them.

    Mixing spreads the error evenly over a run, and a channel's scale then stretches its share. The product of the
    run's variance and its cost is least at this fourth root.
    """
    floor = (SMALLEST_VARIANCE * variances.mean(1, keepdim=True)).clamp(min=1e-20)
    variances = padded(variances).clamp(min=floor).unflatten(1, (-1, HADAMARD))
    scales = (variances / padded(pivots / pivots.mean(1, keepdim=True), fill=1).view_as(variances)) ** 0.25
    scales = (scales * (variances / scales.square()).mean(2, keepdim=True).sqrt()).flatten(1)
    signs = 2 * torch.randint(2, scales.shape[1:], generator=torch.Generator().manual_seed(0)) - 1
    return scales * signs.to(scales.device)


def _variances(squares: Tensor, other_scales: Tensor) -> Tensor:
    """Of each row, once the columns are divided by their scales and mixed."""
    return (squares @ other_scales[:, : squares.shape[2], None] ** -2)[..., 0] / other_scales.shape[1]


def choose_input_scales(weight: Tensor, outputs: Metric, inputs: Metric, bits: int) -> Tensor:
    """They carry the weight's size, so that the outputs' scales are near one. Runtimes hold both in float16."""
    squares = weight.square()
    output_scales = _balance(squares.mean(2), outputs.pivots)
    output_scales /= output_scales.square().mean(1, keepdim=True).sqrt()
    return STRETCH[bits] * _balance(_variances(squares.mT, output_scales), inputs.pivots)


def choose_output_scales(weight: Tensor, outputs: Metric, input_scales: Tensor, bits: int) -> Tensor:
    return STRETCH[bits] * _balance(_variances(weight.square(), input_scales), outputs.pivots)


def fit_scales(
    weight: Tensor, rounded: Tensor, outputs: Metric, inputs: Metric, fits_inputs: bool
) -> tuple[Tensor, Tensor]:
    """Factors for the rows of `rounded`, and for its columns, that lower tr(Eᵀ G E H). It is scaled by them in place.

    Each step moves one side's factors as if they did not interact, and as far along that line as is best.
    """

    def weigh(matrix: Tensor) -> Tensor:
        return outputs.weigh(inputs.weigh(matrix).mT).mT

    def total(matrix: Tensor) -> Tensor:
        return matrix.sum((1, 2), keepdim=True)

    factors = {2: torch.ones_like(rounded[:, :, :1]), 1: torch.ones_like(rounded[:, :1])}  # by what they span
    slopes = weigh(weight - rounded)
    for dim in FITTING_ROUNDS * ((2, 1) if fits_inputs else (2,)):
        curvatures = rounded.square().mul_(outputs.diagonal[..., None]).mul_(inputs.diagonal[:, None])
        direction = (slopes * rounded).sum(dim, keepdim=True) / curvatures.sum(dim, keepdim=True).clamp(min=1e-30)
        change = rounded * direction
        weighed = weigh(change)
        step = total(slopes * change) / total(weighed * change).clamp(min=1e-30)
        rounded.addcmul_(change, step)
        slopes.addcmul_(weighed, step, value=-1)
        factors[dim] *= 1 + step * direction
    return factors[2][..., 0], factors[1][:, 0]


def expected_errors(weight: Tensor, importance: Tensor, bits: int) -> Tensor:
    """About Σ importance · error² for each of the batch. Mixed values are Gaussian, so no search is needed to tell."""
    runs = padded((weight.square().sum(1) * importance).sqrt()).unflatten(1, (-1, HADAMARD))
    return ERROR_PER_BIT**bits * runs.sum(2).square().sum(1) / HADAMARD
