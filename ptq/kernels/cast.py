"""Activations to 8 bits."""

import torch
from torch import Tensor

from ptq.kernels.launch import aligned, as_op, lacks_fp8, launch

CAST_GROUPS = (32, 64, 128, 256)


def _cast_outputs(x: Tensor, group_size: int, symmetric: bool) -> tuple[Tensor, Tensor, Tensor]:
    tokens, columns = x.shape
    return (
        x.new_empty(tokens, columns + -columns % 16, dtype=torch.int8),
        x.new_empty(-(-columns // group_size) if group_size else 1, tokens, dtype=torch.float32),
        x.new_empty(0 if symmetric else tokens, dtype=torch.float32),
    )


def _cast(
    x: Tensor, scale: Tensor | None, zero: Tensor | None, is_float: bool, group_size: int, symmetric: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """x [tokens, in] as bytes, with scales [groups, tokens] and zero points [tokens]. A group of 0 is a token.

    A stored `scale` and `zero` are float32.
    """
    if x.dtype not in (torch.float16, torch.bfloat16):
        raise ValueError(f"The kernels take float16 or bfloat16, not {x.dtype}")
    outputs = _cast_outputs(x, group_size, symmetric)
    if len(x):
        x = aligned(x, 16)
        chunks = x.shape[1] // 8
        threads = next((count for count in (128, 256, 512) if 4 * count >= chunks), 1024)
        constants = {
            "BF16": x.dtype == torch.bfloat16,
            "FLOAT": is_float,
            "GROUP": group_size,
            "STATIC": scale is not None,
            "ZEROS": not symmetric,
            "THREADS": threads,
            "CHUNKS": -(-chunks // threads),
            "EMULATE_FP8": lacks_fp8(x.device),
        }
        launch(
            "cast", constants, x.device, (len(x), 1), threads, (x, scale, zero, *outputs, *x.shape), early_start=True
        )
    return outputs


def _empty_cast(
    x: Tensor, scale: Tensor | None, zero: Tensor | None, is_float: bool, group_size: int, symmetric: bool
) -> tuple[Tensor, ...]:
    return _cast_outputs(x, group_size, symmetric)


cast = as_op(_cast, _empty_cast)
