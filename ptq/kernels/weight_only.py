"""The product of 16-bit activations with packed weights of any width: layout, tiling and the torch op."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ptq.formats.grid import Quantized, per_row
from ptq.formats.packing import pack, to_fields
from ptq.formats.scheme import Grid
from ptq.kernels.launch import aligned, card, launch

STEP = 64  # columns that a warp takes at a time
MOST_ROW_TILES = 4
# Above this many tokens, widening the weight once and calling cuBLAS is faster than widening per token tile.
MOST_FUSED_TOKENS = 128


class Tiling(NamedTuple):
    row_tiles: int
    token_tiles: int
    warps: int
    stages: int


def repack(weight: Quantized, dtype: torch.dtype) -> dict[str, Tensor]:
    """Codes and ranges in the order that weight_only.cu reads them, padded to whole tiles."""
    grid, bits = weight.grid, weight.grid.element.bits
    rows, columns = weight.codes.shape
    extra_rows = -rows % (16 * MOST_ROW_TILES)
    fields = pad(to_fields(weight.codes, grid.element), (0, -columns % STEP, 0, extra_rows))
    tiles, steps = fields.shape[0] // 16, fields.shape[1] // STEP
    # [tile, row, g, step, half, t, pair, member] to [member, tile, step, g, t, half, row, pair]
    fields = fields.view(tiles, 2, 8, steps, 2, 4, 4, 2).permute(7, 0, 3, 2, 5, 4, 1, 6)
    low, high = pack(fields.reshape(2, tiles, steps, 32, 16), bits, word_bits=16)
    codes = (low | high << 16).unflatten(-1, (-1, math.gcd(bits, 4))).transpose(2, 3).contiguous()

    tables = [weight.scales] if weight.zeros is None else [weight.scales, weight.zeros]
    ranges = torch.stack([per_row(table, grid, rows).to(dtype) for table in tables])
    groups = -(-steps * STEP // grid.group_size) if grid.group_size else 1
    ranges = pad(ranges, (0, groups - ranges.shape[2], 0, extra_rows))
    # [table, tile, row, g, group] to [tile, group, g, table, row]
    return {"codes": codes, "ranges": ranges.unflatten(1, (tiles, 2, 8)).permute(1, 4, 3, 0, 2).contiguous()}


def choose_tiling(tokens: int, rows: int, columns: int, multiprocessors: int) -> Tiling:
    token_tiles = 1 if tokens <= 8 else 2 if tokens <= 16 else 4
    # Taller blocks reread x less often, but there must be enough of them to fill the card.
    blocks = -(-rows // 16) * -(-tokens // (8 * token_tiles))
    least = (1.2 if token_tiles == 1 else 0.9) * multiprocessors
    row_tiles = next((n for n in (4, 2) if n <= 2 * token_tiles and blocks / n >= least), 1)
    # Aim at 16 warps on each multiprocessor, with at least four steps for each warp.
    per_multiprocessor = blocks / row_tiles / multiprocessors
    warps = 16 if per_multiprocessor <= 2 else 8 if per_multiprocessor <= 3 else 4
    warps = min(warps, 8 if row_tiles * token_tiles > 4 else 16, 16 if columns >= 4096 else 8 if columns >= 2048 else 4)
    return Tiling(row_tiles, token_tiles, warps, 4)


def _format(codes: Tensor, ranges: Tensor, exponent_bits: int, group_size: int) -> dict[str, int]:
    return {
        "BF16": ranges.dtype == torch.bfloat16,
        "BITS": codes.shape[2] * codes.shape[4],
        "EXPONENT_BITS": exponent_bits,
        "GROUP": group_size,
        "ZEROS": ranges.shape[3] == 2,
    }


def _widen(codes: Tensor, ranges: Tensor, layout: dict[str, int], rows: int, columns: int) -> Tensor:
    dense, warps = ranges.new_empty(rows, columns), 8
    blocks = (-(-codes.shape[1] // warps), -(-rows // 16))
    arguments = (codes, ranges, dense, rows, columns, ranges.shape[1])
    launch("weight_only", layout | {"WIDEN": 1, "WARPS": warps}, codes.device, blocks, 32 * warps, arguments)
    return dense


def _fused(
    x: Tensor, codes: Tensor, ranges: Tensor, bias: Tensor | None, layout: dict[str, int], rows: int, tiling: Tiling
) -> Tensor:
    tokens, columns = x.shape
    row_tiles, token_tiles, warps, stages = tiling
    range_words = (1 + layout["ZEROS"]) * (2 if layout["GROUP"] % STEP else 1)
    stage_bytes = 128 * row_tiles * (layout["BITS"] + range_words)
    while warps * stages * stage_bytes > card(x.device).shared_memory_per_block_optin:
        stages, warps = (stages - 2, warps) if stages > 2 else (stages, warps // 2)
    shared_bytes = warps * max(stages * stage_bytes, 4 * 8 * token_tiles * (16 * row_tiles + 4))
    constants = {"WIDEN": 0, "ROW_TILES": row_tiles, "TOKEN_TILES": token_tiles, "WARPS": warps, "STAGES": stages}
    blocks = (-(-rows // (16 * row_tiles)), -(-tokens // (8 * token_tiles)))
    out = x.new_empty(tokens, rows)
    arguments = (x, codes, ranges, bias, out, tokens, rows, columns, ranges.shape[1])
    launch("weight_only", layout | constants, x.device, blocks, 32 * warps, arguments, shared_bytes, early_start=True)
    return out


@torch.library.custom_op("ptq::weight_only_linear", mutates_args=(), device_types="cuda")
def weight_only_linear(
    x: Tensor, codes: Tensor, ranges: Tensor, bias: Tensor | None, rows: int, exponent_bits: int, group_size: int
) -> Tensor:
    """x [tokens, in] times the weight that `repack` laid out. A group size of 0 means a whole row."""
    if x.dtype != ranges.dtype or x.device != codes.device or -(-x.shape[1] // STEP) != codes.shape[1]:
        raise ValueError(f"A {ranges.dtype} layer on {codes.device} cannot take {x.dtype} {x.shape} on {x.device}")
    if not len(x):
        return x.new_empty(0, rows)
    x, layout = aligned(x, 8), _format(codes, ranges, exponent_bits, group_size)
    if len(x) > MOST_FUSED_TOKENS:
        return torch.nn.functional.linear(x, _widen(codes, ranges, layout, rows, x.shape[1]), bias)
    tiling = choose_tiling(len(x), rows, x.shape[1], card(x.device).multi_processor_count)
    return _fused(x, codes, ranges, bias, layout, rows, tiling)


@weight_only_linear.register_fake
def _(
    x: Tensor, codes: Tensor, ranges: Tensor, bias: Tensor | None, rows: int, exponent_bits: int, group_size: int
) -> Tensor:
    return x.new_empty(x.shape[0], rows)


def linear(x: Tensor, tensors: dict[str, Tensor], grid: Grid, bias: Tensor | None, rows: int) -> Tensor:
    exponent_bits, group_size = grid.element.exponent_bits, grid.group_size or 0
    return weight_only_linear(x, tensors["codes"], tensors["ranges"], bias, rows, exponent_bits, group_size)
