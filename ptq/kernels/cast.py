"""Quantize activations to 8 bits."""

import torch
from torch import Tensor

from ptq.kernels.gpu import lacks_fp8
from ptq.kernels.launch import aligned, as_op, launch
from ptq.util.numbers import ceil_div, padding_to

CAST_GROUP_SIZES = (32, 64, 128, 256)
VALUES_PER_CHUNK = 8  # what a thread loads at once
CHUNKS_PER_THREAD = 4


def _empty_outputs(x: Tensor, group_size: int, symmetric: bool) -> tuple[Tensor, Tensor, Tensor]:
    tokens, columns = x.shape
    groups = ceil_div(columns, group_size) if group_size else 1
    codes = x.new_empty(tokens, columns + padding_to(columns, 16), dtype=torch.int8)
    scales = x.new_empty(groups, tokens, dtype=torch.float32)
    zeros = x.new_empty(0 if symmetric else tokens, dtype=torch.float32)
    return codes, scales, zeros


def _thread_count(chunks: int) -> int:
    for threads in (128, 256, 512):
        if CHUNKS_PER_THREAD * threads >= chunks:
            return threads
    return 1024


def _cast(
    x: Tensor, scale: Tensor | None, zero: Tensor | None, is_float: bool, group_size: int, symmetric: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """x [tokens, in] as bytes, with scales [groups, tokens] and zero points [tokens].

    A `group_size` of 0 means one scale per token. A static `scale` and `zero` are float32.
    """
    if x.dtype not in (torch.float16, torch.bfloat16):
        raise ValueError(f"The kernels take float16 or bfloat16, not {x.dtype}")
    outputs = _empty_outputs(x, group_size, symmetric)
    if len(x) == 0:
        return outputs
    x = aligned(x, 16)
    chunks = x.shape[1] // VALUES_PER_CHUNK
    threads = _thread_count(chunks)
    constants = {
        "BF16": x.dtype == torch.bfloat16,
        "FLOAT": is_float,
        "GROUP": group_size,
        "STATIC": scale is not None,
        "ZEROS": not symmetric,
        "THREADS": threads,
        "CHUNKS": ceil_div(chunks, threads),
        "EMULATE_FP8": lacks_fp8(x.device),
    }
    arguments = (x, scale, zero, *outputs, *x.shape)
    launch("cast", constants, x.device, (len(x), 1), threads, arguments, early_start=True)
    return outputs


def _fake_cast(
    x: Tensor, scale: Tensor | None, zero: Tensor | None, is_float: bool, group_size: int, symmetric: bool
) -> tuple[Tensor, ...]:
    return _empty_outputs(x, group_size, symmetric)


cast = as_op(_cast, _fake_cast)
