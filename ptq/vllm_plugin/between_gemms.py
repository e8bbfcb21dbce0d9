"""vLLM's residual norms and gates, on ptq's kernels. Unlike vLLM's own, they let the next GEMM fetch its weights."""

from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.custom_op import CustomOp, op_registry_oot
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.platforms import current_platform

from ptq.kernels.block_ops import VALUES_PER_CHUNK, Norm, add_norm, gate
from ptq.kernels.launch import aligned, as_op
from ptq.vllm_plugin import EXL3, FLAG

EARLY_START_CAPABILITY = 90


def _kernels_are_wanted() -> bool:
    """Only for a model that ptq serves, and only where they gain.

    Without CUDA graphs Python sets the pace. Under tensor parallelism, vLLM fuses its own norms with its all-reduces.
    """
    config = get_current_vllm_config()
    model = config.model_config
    if model is None or model.quantization not in (FLAG, EXL3) or model.enforce_eager:
        return False
    is_sharded = config.parallel_config.tensor_parallel_size > 1
    return not is_sharded and current_platform.has_device_capability(EARLY_START_CAPABILITY)


def _suits_kernels(x: Tensor, size: int) -> bool:
    return x.dtype in (torch.float16, torch.bfloat16) and size % VALUES_PER_CHUNK == 0


def _normed_and_sum(x: Tensor, residual: Tensor, gain: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    total, normed = add_norm(aligned(residual, VALUES_PER_CHUNK), aligned(x, VALUES_PER_CHUNK), Norm(gain, epsilon))
    return normed, total


def _gated(x: Tensor) -> Tensor:
    return gate(aligned(x, VALUES_PER_CHUNK))


normed_and_sum = as_op(_normed_and_sum, lambda x, *_: (x.new_empty(x.shape), x.new_empty(x.shape)))
gated = as_op(_gated, lambda x: x.new_empty(x.shape[0], x.shape[1] // 2))


class KernelRMSNorm(RMSNorm):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.uses_kernel = _kernels_are_wanted() and self.has_weight and self.variance_size_override is None

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Any:
        has_one_dtype = residual is not None and x.dtype == residual.dtype == self.weight.dtype
        if self.uses_kernel and has_one_dtype and x.ndim == 2 and _suits_kernels(x, x.shape[-1]):
            return normed_and_sum(x, residual, self.weight, self.variance_epsilon)
        return super().forward(x, residual)


class KernelSiluAndMul(SiluAndMul):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.uses_kernel = _kernels_are_wanted()

    def forward(self, x: Tensor) -> Tensor:
        if self.uses_kernel and _suits_kernels(x, x.shape[-1] // 2):
            return gated(x.reshape(-1, x.shape[-1])).view(*x.shape[:-1], x.shape[-1] // 2)
        return super().forward(x)


def replace_norms_and_gates() -> None:
    """In the layers that are built from now on. A class that another plugin has replaced stays so."""
    if not _kernels_are_wanted():
        return
    for ours, theirs in ((KernelRMSNorm, RMSNorm), (KernelSiluAndMul, SiluAndMul)):
        if theirs.__name__ not in op_registry_oot:
            CustomOp.register_oot(ours, theirs.__name__)
            ours.name = theirs.name  # which the user's `custom_ops` knows it by
