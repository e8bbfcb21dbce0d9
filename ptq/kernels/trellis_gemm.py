"""The product of activations with weights on a trellis, as a torch op."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, silu

from ptq.formats.trellis import HADAMARD, MULTIPLIERS, TILE, TrellisTensor
from ptq.kernels.gpu import properties
from ptq.kernels.launch import aligned, as_op, launch
from ptq.util.numbers import ceil_div

GEMM_THREADS = 256
FINISH_WARPS = 4
RUNS = 4  # of 128 columns, that a block holds at a time
TOKEN_TILES = (8, 16, 32)
BYTE_TILES = (1, 4)  # see trellis_bytes.cuh
RESIDENT = {1: 6, 4: 5, 8: 6, 16: 4, 32: 3}  # by a tile's tokens: blocks to a multiprocessor, as far as registers go
MAX_TOKENS_BEFORE_CUBLAS = 128  # beyond this, dequantizing the weight once is quicker than decoding it for each tile


def repack_trellises(stack: Sequence[TrellisTensor], interleave: bool) -> dict[str, Tensor]:
    """For layers of one input, side by side. Each panel of 128 outputs lies together. See trellis_gemm.cu."""
    stride = len(stack) if interleave else 1
    table = []
    start = 0
    for index, weight in enumerate(stack):
        rows, _ = weight.shape
        table += [(index, start + stride * row, min(HADAMARD, rows - row)) for row in range(0, rows, HADAMARD)]
        start += 1 if interleave else rows
    panels = [weight.codes.unflatten(1, (-1, HADAMARD // TILE)).transpose(0, 1) for weight in stack]
    return {
        "rings": torch.cat(panels)[None],
        "input_scales": torch.stack([weight.input_scales for weight in stack])[None],
        "output_scales": torch.cat([weight.scales for weight in stack])[None],
        "table": torch.tensor([table], dtype=torch.int32, device=stack[0].codes.device),
    }


def _constants(rings: Tensor, codebook: str, dtype: torch.dtype) -> dict[str, int]:
    half_bits = rings.shape[-1] // 8
    return {"HALF_BITS": half_bits, "CODEBOOK": list(MULTIPLIERS).index(codebook), "BF16": dtype == torch.bfloat16}


def dequantize_rings(tensors: Sequence[Tensor], codebook: str, rows: int, stride: int, dtype: torch.dtype) -> Tensor:
    """Of one expert's tensors, in the order of `repack_trellises`. Its columns are padded."""
    rings, input_scales, *_ = tensors
    columns = input_scales.shape[-1]
    dense = rings.new_empty(rows, columns, dtype=dtype)
    constants = _constants(rings, codebook, dtype) | {"STRIDE": stride}
    blocks = (columns // HADAMARD, len(rings))
    shared_bytes = 4 * HADAMARD * (HADAMARD + 1)
    launch("trellis_dequantize", constants, rings.device, blocks, HADAMARD, (*tensors, dense, columns), shared_bytes)
    return dense


def _shared_bytes(half_bits: int, tile: int) -> int:
    """The size of trellis_gemm.cu's `Chunk`."""
    rings = RUNS * (HADAMARD // TILE) * (HADAMARD * half_bits + 32)
    if tile in BYTE_TILES:
        return rings + 8 * tile * (RUNS * HADAMARD + 16 + RUNS)
    return rings + 2 * tile * (RUNS * HADAMARD + 8)


def _partial_sums(
    x: Tensor, rings: Tensor, input_scales: Tensor, table: Tensor, expert_ends: Tensor | None, codebook: str
) -> Tensor:
    """[tokens, panels, shares, 128], before the outputs are mixed."""
    tokens, columns = x.shape
    experts, panels, *_ = rings.shape
    constants = _constants(rings, codebook, x.dtype)
    can_use_bytes = codebook == "mul1" and constants["HALF_BITS"] % 2 == 0
    tiles = BYTE_TILES + TOKEN_TILES if can_use_bytes else TOKEN_TILES
    tile = next((tile for tile in tiles if tile * experts >= tokens), tiles[-1])
    slots = min(tokens, (tokens + experts * (tile - 1)) // tile)  # enough for any routing
    shares = ceil_div(columns, RUNS * HADAMARD)
    if tokens > TOKEN_TILES[0]:  # then the sums are worth saving on
        shares = min(shares, ceil_div(RESIDENT[tile] * properties(x.device).multi_processor_count, slots * panels))
    sums = x.new_empty(tokens, panels, shares, HADAMARD, dtype=torch.float32)
    constants |= {
        "TOKENS": tile,
        "BY_BYTES": tile in BYTE_TILES,
        "RUNS": RUNS,
        "RESIDENT": RESIDENT[tile],
        "ROUTED": expert_ends is not None,
        "HOPPER": 0,
    }
    shared_bytes = _shared_bytes(constants["HALF_BITS"], tile)
    sizes = (tokens, columns, panels, input_scales.shape[1], experts)
    arguments = (x, rings, input_scales, table, expert_ends, sums, *sizes)
    blocks = (slots * panels, shares)
    launch("trellis_gemm", constants, x.device, blocks, GEMM_THREADS, arguments, shared_bytes, early_start=True)
    return sums


def _trellis_gemm(
    x: Tensor,
    rings: Tensor,
    input_scales: Tensor,
    output_scales: Tensor,
    table: Tensor,
    bias: Tensor | None,
    expert_ends: Tensor | None,
    codebook: str,
    rows: int,
    stride: int,
    gated: bool,
) -> Tensor:
    """x [tokens, in], times what `repack_trellises` gave for each expert."""
    x = aligned(x, HADAMARD)
    tokens, columns = x.shape
    has_right_dtypes = x.dtype in (torch.float16, torch.bfloat16) and (bias is None or bias.dtype == x.dtype)
    if not has_right_dtypes or columns != input_scales.shape[-1] or x.device != rings.device:
        raise ValueError(f"This layer on {rings.device} cannot take {x.dtype} {x.shape} on {x.device}")
    if expert_ends is None and tokens > MAX_TOKENS_BEFORE_CUBLAS:
        tensors = [tensor[0] for tensor in (rings, input_scales, output_scales, table)]
        out = linear(x, dequantize_rings(tensors, codebook, rows, stride, x.dtype), bias)
        return silu(out[:, ::2]).mul_(out[:, 1::2]) if gated else out

    parts = 2 if gated else 1
    out = x.new_empty(tokens, rows // parts)
    if tokens:
        sums = _partial_sums(x, rings, input_scales, table, expert_ends, codebook)
        _, panels, shares, _ = sums.shape
        constants = _constants(rings, codebook, x.dtype) | {"STRIDE": stride, "GATED": gated, "WARPS": FINISH_WARPS}
        blocks = (ceil_div(tokens * panels // parts, FINISH_WARPS), 1)
        arguments = (sums, output_scales, bias, table, expert_ends, out, tokens, rows, panels, shares, len(rings))
        launch("trellis_finish", constants, x.device, blocks, 32 * FINISH_WARPS, arguments, early_start=True)
    return out


def _fake_trellis_gemm(x: Tensor, *rest: Any) -> Tensor:
    *_, rows, _, gated = rest
    return x.new_empty(x.shape[0], rows // 2 if gated else rows)


trellis_gemm = as_op(_trellis_gemm, _fake_trellis_gemm)
