"""The GEMM of activations with a packed weight, as a torch op."""

import ctypes
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear, silu

from ptq.formats.packing import unpack
from ptq.kernels.gpu import is_hopper, lacks_fp8, properties
from ptq.kernels.launch import Kernel, aligned, as_op, launch, tensor_map
from ptq.kernels.layout import SIDE, Layout
from ptq.kernels.tiling import Tiling, choose_tiling, expert_tiling, has_own_inbox, pipeline_size, prefers_single_warps
from ptq.util.numbers import ceil_div

SIGN_THREADS = 256
GEMM_THREADS = 128
ROWS_PER_BLOCK = 64
MAX_OCTETS = 8  # of 8 tokens, in a block
# Before Hopper, dequantizing the weight once and calling cuBLAS should beat decoding it for more than two tiles.
MAX_TOKENS_BEFORE_CUBLAS = 128
CONSUMER_THREADS = 256
LARGE_TILE_TOKENS = 128
FINISH_OCTETS = 4  # of 8 tokens, for each block that adds streamed shares
NO_TENSOR_MAP = ctypes.create_string_buffer(128)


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


class Problem(NamedTuple):
    """All that decides how a GEMM is launched."""

    tokens: int
    rows: int
    columns: int
    experts: int | None
    tile_bytes: int
    layout: Layout
    one_scale_per_tile: bool
    gated: bool
    dtype: torch.dtype
    device: torch.device


# Of x, the operands in the order of the kernels' parameters, the experts' ends, and the output.
Run = Callable[[Tensor, tuple[Tensor | None, ...], Tensor | None, Tensor], None]


@cache
def _constants(layout: Layout, dtype: torch.dtype) -> dict[str, int]:
    constants = {name.upper(): value for name, value in layout._asdict().items()}
    return constants | {"BF16": dtype == torch.bfloat16}


def dequantize_tiles(
    tiles: Tensor, row_scales: Tensor | None, layout: Layout, shape: tuple[int, int], dtype: torch.dtype
) -> Tensor:
    """Of a layout for 16-bit inputs. The dense weight's columns must be a multiple of 8."""
    dense = tiles.new_empty(shape, dtype=dtype)
    panels, steps, _ = tiles.shape
    arguments = (tiles, row_scales, dense, *shape)
    launch("dequantize", _constants(layout, dtype), tiles.device, (steps, panels), CONSUMER_THREADS, arguments)
    return dense


def _gate(out: Tensor) -> Tensor:
    return silu(out[:, ::2]).mul_(out[:, 1::2])


def _large_gemm_run(problem: Problem) -> Run:
    gpu = properties(problem.device)
    token_tiles = ceil_div(problem.tokens, LARGE_TILE_TOKENS)
    double_panels_fill_gpu = token_tiles * ceil_div(problem.rows, 2 * SIDE) > gpu.multi_processor_count // 2
    panels = 2 if double_panels_fill_gpu else 1
    blocks = min(gpu.multi_processor_count, token_tiles * ceil_div(problem.rows, SIDE * panels))
    constants = {"HOPPER": 1, "WARPGROUPS": 1, "X_IN_REGISTERS": 1, "PANELS": panels, "STAGES": 12 // (1 + panels)}
    constants |= _constants(problem.layout, problem.dtype)
    launch_size = ((blocks, 1), CONSUMER_THREADS + 128, gpu.shared_memory_per_block_optin)
    kernel = Kernel("large_gemm", tuple(constants.items()), problem.device, *launch_size, early_start=True)
    sizes = (problem.tokens, problem.rows, problem.columns)
    return lambda x, operands, _, out: kernel((*operands, out, *sizes), tensor_map(x, LARGE_TILE_TOKENS))


def _gemm_run(problem: Problem, tiling: Tiling) -> Run:
    device = problem.device
    layout = problem.layout
    gpu = properties(device)
    hopper = is_hopper(device)
    experts = problem.experts or 1
    # Enough for any routing: each expert may leave its last tile nearly empty.
    token_tiles = min(problem.tokens, (problem.tokens + experts * (tiling.tokens - 1)) // tiling.tokens)
    tiles = token_tiles * ceil_div(problem.rows, SIDE)
    slots = gpu.multi_processor_count * tiling.resident
    streamed_tiles = tiles % slots if tiling.sharers else 0
    blocks = tiles if tiling.split_k > 1 else min(max(tiles, tiling.sharers), slots)
    steps_per_block = ceil_div(ceil_div(problem.columns, SIDE), tiling.split_k) * ceil_div(tiles, blocks)
    memory = gpu.shared_memory_per_multiprocessor
    stages, shared_bytes = pipeline_size(tiling, layout, problem.tile_bytes, steps_per_block, memory)
    # A whole warpgroup of producers can give its registers to the consumers.
    needs_more_registers = tiling.tokens > 128 or (tiling.tokens == 128 and layout.x_bits == 8)
    producers = 32 if hopper and not needs_more_registers else 128
    constants = _constants(layout, problem.dtype) | {
        "HOPPER": hopper,
        "WARPGROUPS": hopper and not prefers_single_warps(tiling.tokens, layout),
        "EMULATE_FP8": lacks_fp8(device),
        "TOKENS": tiling.tokens,
        "PRODUCERS": producers,
        "RESIDENT": tiling.resident,
        "GATED": problem.gated,
        "ROUTED": problem.experts is not None,
        "SPLIT": tiling.split_k > 1,
        "STREAMED": streamed_tiles > 0,
        "OWN_INBOX": has_own_inbox(tiling),
        "FINISH": 0,
    }
    launch_size = ((tiling.split_k, blocks), CONSUMER_THREADS + producers, shared_bytes)
    kernel = Kernel("gemm", tuple(constants.items()), device, *launch_size, early_start=True, cluster=tiling.split_k)
    finish = None
    if streamed_tiles:
        octets = min(FINISH_OCTETS, tiling.tokens // 8)
        finish_constants = tuple((constants | {"FINISH": octets}).items())
        finish_blocks = (tiling.tokens // 8 // octets, streamed_tiles)
        finish = Kernel("gemm", finish_constants, device, finish_blocks, CONSUMER_THREADS, early_start=True)
    sizes = (problem.tokens, problem.rows, problem.columns, experts, token_tiles)
    schedule = (tiles - streamed_tiles, tiling.sharers, stages)
    # For each thread, a share has four values of each octet and then their scale, in at most 16 bytes each.
    scratch_bytes = (tiling.sharers + streamed_tiles) * (tiling.tokens // 8 + 1) * CONSUMER_THREADS * 16

    def run(x: Tensor, operands: tuple[Tensor | None, ...], expert_ends: Tensor | None, out: Tensor) -> None:
        x_map = tensor_map(x, tiling.tokens) if hopper else NO_TENSOR_MAP
        scratch = x.new_empty(scratch_bytes, dtype=torch.uint8) if finish else None
        arguments = (x, *operands, expert_ends, scratch, out, *sizes, *schedule)
        kernel(arguments, x_map)
        if finish:
            finish(arguments, x_map)

    return run


@lru_cache(4096)
def plan_run(problem: Problem) -> Run:
    """Cached, as planning takes longer than a small GEMM runs."""
    layout = problem.layout
    hopper = is_hopper(problem.device)
    if problem.experts:
        return _gemm_run(problem, expert_tiling(problem.tokens, problem.experts, layout, hopper))
    panels = ceil_div(problem.rows, SIDE)
    multiprocessors = properties(problem.device).multi_processor_count
    needs_no_decoding = layout.bits == layout.x_bits and (problem.one_scale_per_tile or not layout.run)
    suits_large_gemm = hopper and needs_no_decoding and problem.rows % 8 == 0 and not problem.gated
    token_tiles = ceil_div(problem.tokens, LARGE_TILE_TOKENS)
    if suits_large_gemm and token_tiles > 1 and 2 * panels * token_tiles > multiprocessors:
        return _large_gemm_run(problem)
    return _gemm_run(problem, choose_tiling(problem.tokens, panels, problem.columns, layout, multiprocessors, hopper))


def _gemm(
    x: Tensor,
    x_scales: Tensor | None,
    x_zeros: Tensor | None,
    tiles: Tensor,
    row_scales: Tensor | None,
    row_sums: Tensor | None,
    bias: Tensor | None,
    expert_ends: Tensor | None,
    layout_fields: list[int],
    rows: int,
    one_scale_per_tile: bool,
    gated: bool,
    dtype: torch.dtype,
) -> Tensor:
    """x [tokens, in], or what `cast` made of it, times what `repack` gave. See gemm.cu."""
    layout = Layout(*layout_fields)
    device = x.device
    _, steps, tile_bytes = tiles.shape
    has_right_dtypes = (layout.x_bits == 8 or x.dtype == dtype) and (bias is None or bias.dtype == dtype)
    if not has_right_dtypes or ceil_div(x.shape[1], SIDE) != steps or device != tiles.device:
        raise ValueError(f"A {dtype} layer on {tiles.device} cannot take {x.dtype} {x.shape} on {device}")
    if layout.x_bits == 1:
        out = binary_gemm(x, tiles, row_scales, bias, rows)
        return _gate(out) if gated else out
    x = aligned(x, 16 // x.itemsize)
    tokens, columns = x.shape
    if layout.x_bits == 16 and expert_ends is None and tokens > MAX_TOKENS_BEFORE_CUBLAS and not is_hopper(device):
        out = linear(x, dequantize_tiles(tiles, row_scales, layout, (rows, columns), dtype), bias)
        return _gate(out) if gated else out

    # The kernel stores pairs of outputs, so an odd number of them is padded.
    out = x.new_empty(tokens, rows // 2 if gated else rows + rows % 2, dtype=dtype)
    if tokens:
        experts = None if expert_ends is None else len(expert_ends)
        run = plan_run(
            Problem(tokens, rows, columns, experts, tile_bytes, layout, one_scale_per_tile, gated, dtype, device)
        )
        run(x, (x_scales, x_zeros, tiles, row_scales, row_sums, bias), expert_ends, out)
    if rows % 2:
        return out[:, :rows].clone(memory_format=torch.contiguous_format)
    return out


def _fake_gemm(x: Tensor, *rest: Any) -> Tensor:
    *_, rows, _, gated, dtype = rest
    return x.new_empty(x.shape[0], rows // 2 if gated else rows, dtype=dtype)


gemm = as_op(_gemm, _fake_gemm)
