"""Refuse a damaged weight by name, before its inf or NaN has spread to others."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ptq.util.errors import PtqError


def check_finite_weights(weights: Mapping[str, Tensor]) -> None:
    # A norm is finite only if every term is, and takes one pass.
    norms = torch.stack([torch.linalg.vector_norm(value, torch.inf).float() for value in weights.values()])
    for name, is_finite in zip(weights, norms.isfinite().tolist(), strict=True):
        if not is_finite:
            raise PtqError(f"{name} holds inf or NaN. Check the checkpoint, and that it fits the --dtype.")
