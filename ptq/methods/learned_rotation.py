"""Learn a rotation under which weights have light tails, so that a group's levels span a shorter range.

A random rotation leaves them Gaussian. Descending on their fourth power fits these very weights, and needs no text.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ptq.util.progress import progress

ANGLE = 0.1  # of the first step, in radians; later ones shrink linearly
MOMENTUM = 0.8
# Weights that are left out gain nothing, and lose nothing.
MAX_WEIGHTS = {"cpu": 2**30, "cuda": 2**33}


def unit_vectors(vectors: Tensor) -> Tensor:
    """Each row with a mean square of one, since a row's error is relative to its own size."""
    vectors = vectors.float()
    return (vectors * vectors.square().mean(1, keepdim=True).clamp(min=1e-30).rsqrt()).bfloat16()


def _turn_uphill(parts: Sequence[Callable[[], Tensor]], rotation: Tensor, dtype: torch.dtype) -> Tensor:
    """The gradient of the summed fourth powers, as a skew-symmetric matrix."""
    gradient = torch.zeros_like(rotation)
    rotation = rotation.to(dtype)
    for fetch in parts:
        rotated = fetch().to(dtype) @ rotation
        gradient += rotated.T @ rotated.pow(3)
    return gradient - gradient.T


def _orthogonalized(matrix: Tensor) -> Tensor:
    """Newton-Schulz steps, which take out what rounding has let in."""
    matrix = matrix.double()
    for _ in range(3):
        matrix = 1.5 * matrix - 0.5 * matrix @ (matrix.T @ matrix)
    return matrix.float()


def learn_rotation(parts: Sequence[Callable[[], Tensor]], steps: int, dtype: torch.dtype) -> Tensor:
    """R, for vectors @ R. Each of `parts` gives some unit vectors, and GEMMs run in `dtype`."""
    first = parts[0]()
    size = first.shape[1]
    identity = torch.eye(size, device=first.device)
    rotation = identity
    velocity = torch.zeros_like(identity)
    for step in progress(range(steps), "Learning a rotation", steps):
        uphill = _turn_uphill(parts, rotation, dtype)
        velocity = MOMENTUM * velocity + uphill / uphill.norm().clamp(min=1e-30)
        angle = ANGLE * (1 - step / steps)
        half_turn = velocity * (angle / 2 * size**0.5 / velocity.norm().clamp(min=1e-30))
        rotation = rotation @ torch.linalg.solve(identity + half_turn, identity - half_turn)  # Cayley's transform
    return _orthogonalized(rotation)
