"""Learn a rotation under which weights have light tails, so that a group's levels span a shorter range.

A random rotation leaves them Gaussian. Descending on their fourth power fits these very weights, and needs no text.
"""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

ANGLE = 0.2  # of the first step, in radians; later ones shrink linearly
MOMENTUM = 0.85
STRIDE = 4  # a step reads one part in so many, since many rough steps get further than a few exact ones
# Weights that are left out gain nothing, and lose nothing.
MAX_WEIGHTS = {"cpu": 2**30, "cuda": 2**33}
# Five rounds of this odd polynomial bring singular values from 0.002..1 to about 1 (Jordan et al., 2024: Muon).
EVENING_ROUNDS = 5
EVENING_COEFFICIENTS = (3.4445, -4.775, 2.0315)

Part = Callable[[], Tensor]  # gives unit vectors, [rotations, vectors, size]


def unit_vectors(vectors: Tensor) -> Tensor:
    """Each with a mean square of one, since a row's error is relative to its own size."""
    vectors = vectors.float()
    return (vectors * vectors.square().mean(-1, keepdim=True).clamp(min=1e-30).rsqrt()).bfloat16()


def _normalized(matrices: Tensor) -> Tensor:
    return matrices / torch.linalg.matrix_norm(matrices, keepdim=True).clamp(min=1e-30)


def _turn_uphill(parts: Iterable[Part], rotations: Tensor, dtype: torch.dtype) -> Tensor:
    """The gradient of the summed fourth powers, as skew-symmetric matrices."""
    gradient = torch.zeros_like(rotations)
    rotations = rotations.to(dtype)
    for fetch in parts:
        rotated = fetch().to(dtype) @ rotations
        gradient += rotated.mT @ rotated.pow(3)
    return gradient - gradient.mT


def _evened(turn: Tensor) -> Tensor:
    """The same planes, each turned by about a radian. A few planes would otherwise take the whole step."""
    linear, cubic, quintic = EVENING_COEFFICIENTS
    turn = _normalized(turn)
    for _ in range(EVENING_ROUNDS):
        gram = turn @ turn.mT
        factor = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        turn = torch.baddbmm(turn, factor, turn, beta=linear)
    return (turn - turn.mT) / 2


def _more_orthogonal(matrices: Tensor) -> Tensor:
    """A Newton-Schulz step, which squares a small error."""
    return torch.baddbmm(matrices, matrices, matrices.mT @ matrices, beta=1.5, alpha=-0.5)


def learn_rotations(
    parts: Sequence[Part], steps: int, dtype: torch.dtype, after_step: Callable[[], object] = lambda: None
) -> Tensor:
    """R [rotations, size, size], for vectors @ R. The GEMMs over the vectors run in `dtype`."""
    first = parts[0]()
    count, _, size = first.shape
    rotations = torch.eye(size, device=first.device).repeat(count, 1, 1)
    velocity = torch.zeros_like(rotations)
    stride = min(STRIDE, len(parts))
    for step in range(steps):
        uphill = _turn_uphill(parts[step % stride :: stride], rotations, dtype)
        velocity = MOMENTUM * velocity + _normalized(uphill)
        angle = ANGLE * (1 - step / steps)
        rotations = _more_orthogonal(torch.baddbmm(rotations, rotations, _evened(velocity), alpha=-angle))
        after_step()
    return _more_orthogonal(_more_orthogonal(rotations.double())).float()
