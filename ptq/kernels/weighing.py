"""Elementwise steps ahead of a Hessian. Where an operand is broadcast, PyTorch takes four times as long."""

import math

import torch
from torch import Tensor

from ptq.kernels.gpu import has_kernels
from ptq.kernels.launch import aligned, launch
from ptq.util.numbers import ceil_div

THREADS = 256
VALUES_PER_THREAD = 8


def _suits_kernel(x: Tensor, dtype: torch.dtype) -> bool:
    has_whole_chunks = x.numel() > 0 and x.shape[-1] % VALUES_PER_THREAD == 0
    return x.dtype == dtype == torch.bfloat16 and has_whole_chunks and has_kernels(x.device)


def _rows(x: Tensor) -> Tensor:
    return aligned(x.flatten(0, -2), 1)


def _launch(
    x: Tensor, divisors: Tensor | None, other: Tensor | None, token_weights: Tensor | None, out: Tensor
) -> Tensor:
    *stack, tokens, columns = x.shape
    blocks = (math.prod(stack) * tokens, ceil_div(columns, THREADS * VALUES_PER_THREAD))
    arguments = (_rows(x), divisors, other, token_weights, out.view(-1), tokens, columns)
    launch("weigh", {"BF16": 1, "THREADS": THREADS}, x.device, blocks, THREADS, arguments)
    return out


def weigh_tokens(x: Tensor, token_weights: Tensor, out: Tensor) -> Tensor:
    """x [..., tokens, channels] times its weights [..., tokens, 1]. `out` is contiguous."""
    if _suits_kernel(x, out.dtype):
        return _launch(x, None, None, token_weights.float().contiguous(), out)
    # Token weights need no precision, and multiplying within one dtype is twice as fast.
    return torch.mul(x, token_weights.to(out.dtype), out=out)


def input_gap(x: Tensor, original_x: Tensor, input_scales: Tensor | None) -> Tensor:
    """original_x / input_scales - x, with scales [..., channels]."""
    if input_scales is None:
        return original_x - x
    if _suits_kernel(original_x, x.dtype):
        return _launch(original_x, input_scales.float().clone(), _rows(x), None, x.new_empty(x.shape))
    # Arithmetic within one dtype is many times faster. The gap is small, so the factor needs two terms in it.
    factors = 1 / input_scales.float()[..., None, :]
    leading = factors.to(x.dtype)
    return torch.addcmul(-x, original_x, leading).addcmul_(original_x, (factors - leading).to(x.dtype))
