"""The product of activations with a packed weight, as a torch op."""

import ctypes
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ptq.kernels.launch import aligned, as_op, card, is_hopper, lacks_fp8, launch, tensor_map
from ptq.kernels.layout import SIDE, Layout
from ptq.kernels.tiling import Tiling, choose_tiling, has_own_inbox, prefers_single_warps, ring, routed_tiling

# Before Hopper, widening the weight once and calling cuBLAS should beat decoding it for more than two tiles.
MOST_UNWIDENED = 128
NO_MAP = ctypes.create_string_buffer(128)


@cache
def _constants(layout: Layout, dtype: torch.dtype) -> dict[str, int]:
    return {name.upper(): value for name, value in layout._asdict().items()} | {"BF16": dtype == torch.bfloat16}


def _widened(pieces: Tensor, row_scales: Tensor | None, layout: Layout, x: Tensor, rows: int) -> Tensor:
    dense, blocks = x.new_empty(rows, x.shape[1]), (pieces.shape[1], len(pieces))
    launch("widen", _constants(layout, x.dtype), x.device, blocks, 256, (pieces, row_scales, dense, *dense.shape))
    return dense


def _launch_long(x: Tensor, operands: tuple[Any, ...], out: Tensor, layout: Layout) -> None:
    multiprocessors, token_tiles, rows = card(x.device).multi_processor_count, -(-len(x) // 128), out.shape[1]
    panels = 2 if token_tiles * -(-rows // 256) > multiprocessors // 2 else 1
    blocks = min(multiprocessors, token_tiles * -(-rows // (SIDE * panels)))
    constants = {"HOPPER": 1, "WARPGROUPS": 1, "PANELS": panels, "STAGES": 12 // (1 + panels)}
    constants |= _constants(layout, out.dtype)
    arguments = (tensor_map(x, 128), *operands, out, *out.shape, x.shape[1])
    shared_bytes = card(x.device).shared_memory_per_block_optin
    launch("long_product", constants, x.device, (blocks, 1), 384, arguments, shared_bytes, early_start=True)


def _launch_tiles(
    x: Tensor, operands: tuple[Any, ...], ends: Tensor | None, out: Tensor, layout: Layout, rows: int, tiling: Tiling
) -> None:
    device, hopper, (tokens, columns), split = x.device, is_hopper(x.device), x.shape, tiling.shares > 1
    experts = 1 if ends is None else len(ends)
    token_tiles = min(tokens, (tokens + experts * (tiling.tokens - 1)) // tiling.tokens)  # for any routing
    tiles, (_, steps, piece_bytes) = token_tiles * -(-rows // SIDE), operands[2].shape
    blocks = tiles if split else min(tiles, card(device).multi_processor_count * tiling.resident)
    turns, memory = -(-steps // tiling.shares) * -(-tiles // blocks), card(device).shared_memory_per_multiprocessor
    stages, shared_bytes = ring(tiling, layout, piece_bytes, turns, memory, hopper)
    producers = 32 if hopper and tiling.tokens < 128 else 128
    constants = _constants(layout, out.dtype) | {
        "HOPPER": hopper,
        "WARPGROUPS": hopper and not prefers_single_warps(tiling.tokens, layout),
        "EMULATE_FP8": lacks_fp8(device),
        "TOKENS": tiling.tokens,
        "PRODUCERS": producers,
        "RESIDENT": tiling.resident,
        "GATED": out.shape[1] < rows,
        "ROUTED": ends is not None,
        "SPLIT": split,
        "OWN_INBOX": has_own_inbox(tiling),
    }
    finishes, grid = split and not hopper, (tiling.shares, blocks)
    scratch = torch.empty(*grid, tiling.tokens, SIDE, dtype=torch.float32, device=device) if finishes else None
    sizes = (tokens, rows, columns, experts, token_tiles, stages)
    arguments = (tensor_map(x, tiling.tokens) if hopper else NO_MAP, x, *operands, ends, scratch, out, *sizes)
    cluster = tiling.shares if hopper else 1
    launch("product", constants | {"FINISH": 0}, device, grid, 256 + producers, arguments, shared_bytes, True, cluster)
    if finishes:
        launch("product", constants | {"FINISH": 1}, device, grid, 256, arguments, early_start=True)


def _product(
    x: Tensor,
    x_scales: Tensor | None,
    x_zeros: Tensor | None,
    pieces: Tensor,
    row_scales: Tensor | None,
    row_sums: Tensor | None,
    bias: Tensor | None,
    ends: Tensor | None,
    layout_fields: list[int],
    rows: int,
    in_blocks: bool,
    gated: bool,
    dtype: torch.dtype,
) -> Tensor:
    """x [tokens, in], or what `cast` made of it, times what `repack` gave. See product.cu.

    With `in_blocks`, a piece has one scale.
    """
    layout, hopper, tokens = Layout(*layout_fields), is_hopper(x.device), len(x)
    dtypes = {dtype, dtype if layout.x_bits == 8 else x.dtype, dtype if bias is None else bias.dtype}
    if len(dtypes) > 1 or x.device != pieces.device or -(-x.shape[1] // SIDE) != pieces.shape[1]:
        raise ValueError(f"A {dtype} layer on {pieces.device} cannot take {x.dtype} {x.shape} on {x.device}")
    x, panels = aligned(x, 16 // x.itemsize), -(-rows // SIDE)
    if layout.x_bits == 16 and ends is None and not hopper and tokens > MOST_UNWIDENED:
        out = torch.nn.functional.linear(x, _widened(pieces, row_scales, layout, x, rows), bias)
        return torch.nn.functional.silu(out[:, ::2]).mul_(out[:, 1::2]) if gated else out
    out = x.new_empty(tokens, rows // 2 if gated else rows + rows % 2, dtype=dtype)
    operands = (x_scales, x_zeros, pieces, row_scales, row_sums, bias)
    multiprocessors = card(x.device).multi_processor_count
    is_plain = layout.bits == layout.x_bits and rows % 8 == 0 and (in_blocks or not layout.run) and not gated
    if tokens and ends is not None:
        tiling = routed_tiling(tokens, len(ends), layout, hopper)
        _launch_tiles(x, operands, ends, out, layout, rows, tiling)
    elif hopper and is_plain and tokens > 128 and 2 * panels * -(-tokens // 128) > multiprocessors:
        _launch_long(x, operands, out, layout)
    elif tokens:
        tiling = choose_tiling(tokens, panels, x.shape[1], layout, multiprocessors, hopper)
        _launch_tiles(x, operands, None, out, layout, rows, tiling)
    return out[:, :rows].clone(memory_format=torch.contiguous_format) if rows % 2 else out


def _empty_product(x: Tensor, *rest: Any) -> Tensor:
    *_, rows, _, gated, dtype = rest
    return x.new_empty(x.shape[0], rows // (1 + gated), dtype=dtype)


product = as_op(_product, _empty_product)
