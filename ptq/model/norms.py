"""transformers writes an RMS norm as six passes over its input. PyTorch has it as one."""

import copy
import inspect
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm

PROBE_SIZES = (1e-3, 1.0, 1e5)  # tiny inputs show where epsilon enters, and huge ones any clamp


def _fused_forward(norm: Any, epsilon: float, x: Tensor) -> Tensor:
    weight = norm.weight  # in tuning it is no parameter
    if x.dtype != weight.dtype or x.shape[-1:] != weight.shape:
        return type(norm).forward(norm, x)
    return rms_norm(x, weight.shape, weight, epsilon)


def _is_rms_norm(module: nn.Module, epsilon: float) -> bool:
    parameters = dict(module.named_parameters())
    if list(parameters) != ["weight"] or parameters["weight"].dim() != 1:
        return False
    if len(inspect.signature(module.forward).parameters) != 1:
        return False
    generator = torch.Generator().manual_seed(0)
    probe = copy.deepcopy(module).to("cpu", torch.float32)
    probe.get_parameter("weight").data.uniform_(0.5, 1.5, generator=generator)
    x = torch.randn(1, len(PROBE_SIZES), len(parameters["weight"]), generator=generator).add(0.5)
    x *= torch.tensor(PROBE_SIZES)[:, None]
    try:
        return torch.allclose(probe.forward(x), _fused_forward(probe, epsilon, x), rtol=1e-4, atol=0)
    except RuntimeError:  # it wants another shape
        return False


def rms_norm_epsilon(module: nn.Module) -> float | None:
    """None unless the module is seen to compute a plain RMS norm."""
    epsilon = getattr(module, "variance_epsilon", None) or getattr(module, "eps", None)
    return epsilon if isinstance(epsilon, float) and _is_rms_norm(module, epsilon) else None


def fuse_norms(block: nn.Module) -> nn.Module:
    for module in block.modules():
        if epsilon := rms_norm_epsilon(module):
            vars(module)["forward"] = partial(_fused_forward, module, epsilon)
    return block
