"""The GEMM of activations with a packed weight, as a torch op."""

import ctypes
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear, silu

from ptq.kernels.binary import binary_gemm
from ptq.kernels.gpu import is_hopper, lacks_fp8, properties
from ptq.kernels.launch import aligned, as_op, launch, tensor_map
from ptq.kernels.layout import SIDE, Layout
from ptq.kernels.tiling import Tiling, choose_tiling, expert_tiling, has_own_inbox, pipeline_size, prefers_single_warps
from ptq.util.arithmetic import ceil_div

# Before Hopper, dequantizing the weight once and calling cuBLAS should beat decoding it for more than two tiles.
MAX_TOKENS_BEFORE_CUBLAS = 128
CONSUMER_THREADS = 256
LARGE_TILE_TOKENS = 128
NO_TENSOR_MAP = ctypes.create_string_buffer(128)


class Operands(NamedTuple):
    """In the order of the kernels' parameters."""

    x_scales: Tensor | None
    x_zeros: Tensor | None
    tiles: Tensor
    row_scales: Tensor | None
    row_sums: Tensor | None
    bias: Tensor | None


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


def _launch_large_gemm(x: Tensor, operands: Operands, out: Tensor, layout: Layout) -> None:
    gpu = properties(x.device)
    rows = out.shape[1]
    token_tiles = ceil_div(len(x), LARGE_TILE_TOKENS)
    double_panels_fill_gpu = token_tiles * ceil_div(rows, 2 * SIDE) > gpu.multi_processor_count // 2
    panels = 2 if double_panels_fill_gpu else 1
    blocks = min(gpu.multi_processor_count, token_tiles * ceil_div(rows, SIDE * panels))
    constants = {"HOPPER": 1, "WARPGROUPS": 1, "PANELS": panels, "STAGES": 12 // (1 + panels), "PING": 0, "RS": 0}
    constants |= _constants(layout, out.dtype)
    arguments = (*operands, out, *out.shape, x.shape[1])
    threads = CONSUMER_THREADS + 128
    shared_bytes = gpu.shared_memory_per_block_optin
    x_map = tensor_map(x, LARGE_TILE_TOKENS)
    launch("large_gemm", constants, x.device, (blocks, 1), threads, arguments, shared_bytes, True, first_argument=x_map)


def _launch_gemm(
    x: Tensor, operands: Operands, expert_ends: Tensor | None, out: Tensor, layout: Layout, rows: int, tiling: Tiling
) -> None:
    device = x.device
    gpu = properties(device)
    hopper = is_hopper(device)
    tokens, columns = x.shape
    _, steps, tile_bytes = operands.tiles.shape
    experts = 1 if expert_ends is None else len(expert_ends)
    # Enough for any routing: each expert may leave its last tile nearly empty.
    token_tiles = min(tokens, (tokens + experts * (tiling.tokens - 1)) // tiling.tokens)
    output_tiles = token_tiles * ceil_div(rows, SIDE * tiling.panels)
    is_split = tiling.split_k > 1
    blocks = output_tiles if is_split else min(output_tiles, gpu.multi_processor_count * tiling.resident)
    steps_per_block = ceil_div(steps, tiling.split_k) * ceil_div(output_tiles, blocks)
    memory = gpu.shared_memory_per_multiprocessor
    stages, shared_bytes = pipeline_size(tiling, layout, tile_bytes, steps_per_block, memory, hopper)
    producers = 32 if hopper and tiling.tokens < 128 else 128
    warpgroups = hopper and not prefers_single_warps(tiling.tokens, layout)
    constants = _constants(layout, out.dtype) | {
        "HOPPER": hopper,
        "WARPGROUPS": warpgroups,
        "OVERLAPS": warpgroups and tiling.tokens * tiling.panels**2 <= 256,
        "ELECT": 0,
        "PANELS": tiling.panels,
        "EMULATE_FP8": lacks_fp8(device),
        "TOKENS": tiling.tokens,
        "PRODUCERS": producers,
        "RESIDENT": tiling.resident,
        "GATED": out.shape[1] < rows,
        "ROUTED": expert_ends is not None,
        "SPLIT": is_split,
        "OWN_INBOX": has_own_inbox(tiling),
        "FINISH": 0,
    }
    grid = (tiling.split_k, blocks)
    # Without clusters, partial sums meet in global memory, and a second launch adds them.
    scratch = None
    if is_split and not hopper:
        scratch = torch.empty(*grid, tiling.tokens, SIDE, dtype=torch.float32, device=device)
    x_map = tensor_map(x, tiling.tokens) if hopper else NO_TENSOR_MAP
    arguments = (x, *operands, expert_ends, scratch, out, tokens, rows, columns, experts, token_tiles, stages)
    threads = CONSUMER_THREADS * tiling.panels + producers
    cluster = tiling.split_k if hopper else 1
    launch("gemm", constants, device, grid, threads, arguments, shared_bytes, True, cluster, x_map)
    if scratch is not None:
        launch(
            "gemm", constants | {"FINISH": 1}, device, grid, CONSUMER_THREADS, arguments, 0, True, first_argument=x_map
        )


def _check_input(x: Tensor, operands: Operands, layout: Layout, dtype: torch.dtype) -> None:
    has_right_dtype = layout.x_bits == 8 or x.dtype == dtype
    has_right_bias = operands.bias is None or operands.bias.dtype == dtype
    has_right_size = ceil_div(x.shape[1], SIDE) == operands.tiles.shape[1]
    if not (has_right_dtype and has_right_bias and has_right_size and x.device == operands.tiles.device):
        raise ValueError(f"A {dtype} layer on {operands.tiles.device} cannot take {x.dtype} {x.shape} on {x.device}")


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
    operands = Operands(x_scales, x_zeros, tiles, row_scales, row_sums, bias)
    _check_input(x, operands, layout, dtype)
    if layout.x_bits == 1:
        out = binary_gemm(x, tiles, row_scales, bias, rows)
        return _gate(out) if gated else out
    x = aligned(x, 16 // x.itemsize)
    tokens = len(x)
    hopper = is_hopper(x.device)
    if layout.x_bits == 16 and expert_ends is None and not hopper and tokens > MAX_TOKENS_BEFORE_CUBLAS:
        out = linear(x, dequantize_tiles(tiles, row_scales, layout, (rows, x.shape[1]), dtype), bias)
        return _gate(out) if gated else out

    # The kernel stores pairs of outputs, so an odd number of them is padded.
    out = x.new_empty(tokens, rows // 2 if gated else rows + rows % 2, dtype=dtype)
    panels = ceil_div(rows, SIDE)
    multiprocessors = properties(x.device).multi_processor_count
    needs_no_decoding = layout.bits == layout.x_bits and (one_scale_per_tile or not layout.run)
    suits_large_gemm = hopper and needs_no_decoding and rows % 8 == 0 and not gated
    is_large = tokens > LARGE_TILE_TOKENS and 2 * panels * ceil_div(tokens, LARGE_TILE_TOKENS) > multiprocessors
    if tokens and expert_ends is not None:
        tiling = expert_tiling(tokens, len(expert_ends), layout, hopper)
        _launch_gemm(x, operands, expert_ends, out, layout, rows, tiling)
    elif suits_large_gemm and is_large:
        _launch_large_gemm(x, operands, out, layout)
    elif tokens:
        tiling = choose_tiling(tokens, panels, x.shape[1], layout, multiprocessors, hopper)
        _launch_gemm(x, operands, None, out, layout, rows, tiling)
    if rows % 2:
        return out[:, :rows].clone(memory_format=torch.contiguous_format)
    return out


def _fake_gemm(x: Tensor, *rest: Any) -> Tensor:
    *_, rows, _, gated, dtype = rest
    return x.new_empty(x.shape[0], rows // 2 if gated else rows, dtype=dtype)


gemm = as_op(_gemm, _fake_gemm)
