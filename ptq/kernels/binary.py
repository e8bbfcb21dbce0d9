"""Binary weights times binary activations, by XOR and popcount."""

import torch
from torch import Tensor

from ptq.formats.packing import unpack
from ptq.kernels.launch import aligned, launch
from ptq.kernels.layout import SIDE
from ptq.util.arithmetic import ceil_div

SIGN_THREADS = 256
GEMM_THREADS = 128
ROWS_PER_BLOCK = 64
MAX_OCTETS = 8  # of 8 tokens, in a block


def binary_gemm(x: Tensor, tiles: Tensor, row_scales: Tensor | None, bias: Tensor | None, rows: int) -> Tensor:
    """x [tokens, in] counts by its signs, times each token's mean magnitude."""
    tokens, columns = x.shape
    out = x.new_empty(tokens, rows)
    if not tokens:
        return out
    words = tiles.shape[1] * SIDE // 32
    bits = x.new_empty(tokens, words, dtype=torch.int32)
    scales = x.new_empty(tokens, dtype=torch.float32)
    constants: dict[str, int] = {"BF16": x.dtype == torch.bfloat16}
    arguments = (aligned(x, 8), bits, scales, columns, words)
    launch("signs", constants, x.device, (tokens, 1), SIGN_THREADS, arguments, early_start=True)

    octets = 1 if tokens <= 16 else MAX_OCTETS
    blocks = (ceil_div(tokens, 8 * octets), ceil_div(rows, ROWS_PER_BLOCK))
    operands = (bits, scales, tiles, row_scales, bias, out, tokens, rows, columns)
    launch("binary_gemm", constants | {"OCTETS": octets}, x.device, blocks, GEMM_THREADS, operands, early_start=True)
    return out


def dequantize_binary(tiles: Tensor, row_scales: Tensor) -> Tensor:
    """In float32, with the padding of whole tiles."""
    words = tiles.view(torch.int32).unflatten(2, (SIDE, -1)).transpose(1, 2).reshape(len(row_scales), -1)
    return (2.0 * unpack(words, 1, tiles.shape[1] * SIDE) - 1) * row_scales[:, None]
