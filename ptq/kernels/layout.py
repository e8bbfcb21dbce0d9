"""Weights as the kernels read them: tiles of 128 rows by 128 columns, each with its scales. See weights.cuh.

A panel is a row of tiles, and a step is one tile along it.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ptq.formats.grid import QuantizedLayer, QuantizedTensor, expand_to_rows
from ptq.formats.packing import pack, to_fields
from ptq.formats.scheme import NVFP4, Grid, Scheme
from ptq.formats.w4a8 import rounds_products, split_scales
from ptq.kernels.support import is_emulated
from ptq.util.numbers import padding_to

SIDE = 128
FP4_FACTOR = 2.0 ** (126 - 32)  # makes up for the codes' exponent bias, except for weights.cuh's SHRINKAGE
BYTE_FACTOR = 2.0**74  # gives every positive E4M3 value the same four top bits as a bfloat16
FP4_SIGN_BIT = 8
TABLE_BITS = 0b111


class Layout(NamedTuple):
    """The kernels' constants of the same names."""

    bits: int
    exponent_bits: int
    run: int  # columns of a tile that share a scale; 0 if the epilogue scales whole rows
    zeros: int
    x_bits: int
    x_float: int
    x_group: int


def layout_of(scheme: Scheme) -> Layout:
    weights = scheme.weights
    inputs = scheme.activations
    element = weights.element
    run = math.gcd(weights.group_size or SIDE, SIDE)
    if inputs is None or is_emulated(scheme):
        zeros = int(not weights.symmetric)
        return Layout(element.bits, element.exponent_bits, run, zeros, x_bits=16, x_float=0, x_group=0)
    return Layout(
        element.bits,
        element.exponent_bits,
        run=run if weights.group_size else 0,
        zeros=int(not inputs.symmetric),
        x_bits=inputs.element.bits,
        x_float=int(inputs.element.is_float),
        x_group=inputs.group_size or 0,
    )


def _tile_codes(fields: Tensor, layout: Layout) -> Tensor:
    """[rows, columns] in whole tiles, as [panels, steps, bytes]."""
    panels = fields.shape[0] // SIDE
    steps = fields.shape[1] // SIDE
    if layout.x_bits == 16:
        # [panel, warp and g, row, step, half, eight columns, t, member] to [member, panel, step, half, thread, pair]
        fields = fields.view(panels, 64, 2, steps, 2, 8, 4, 2).permute(7, 0, 3, 4, 1, 6, 5, 2)
        low, high = pack(fields.reshape(2, panels, steps, 2, 256, 16), layout.bits, word_bits=16)
        words_per_load = math.gcd(layout.bits, 4)
        words = (low | (high << 16)).unflatten(-1, (-1, words_per_load)).transpose(3, 4)
    elif layout.x_bits == 1:
        words = pack(fields.view(panels, SIDE, steps, SIDE).transpose(1, 2), 1)
    elif layout.bits < 8:
        # [panel, warp and g, row, step, half, word, sixteen columns, t, member]: a word has four members of two rows
        order_in_word = (6, 2, 8) if layout.x_float else (8, 6, 2)
        fields = fields.view(panels, 64, 2, steps, 2, layout.bits, -1, 4, 4).permute(0, 3, 4, 1, 7, 5, *order_in_word)
        words = pack(fields.reshape(panels, steps, -1), layout.bits)
    else:
        # Plain rows, swizzled in chunks of 16 bytes.
        chunks = fields.view(panels, 16, 8, steps, 8, 16).permute(0, 3, 1, 2, 4, 5)
        index = torch.arange(8, device=fields.device)
        words = chunks[:, :, :, index[:, None], index[:, None] ^ index]
    return words.reshape(panels, steps, -1).contiguous().view(torch.uint8)


def _spread_fp4_bits(tiles: Tensor) -> Tensor:
    """Move each code's mantissa, exponent and sign bits to where weights.cuh finds a bfloat16 in the fewest steps."""
    words = tiles.view(torch.int32)
    spread = torch.zeros_like(words)
    for bit in range(32):
        member, within_half = divmod(bit, 16)
        pair, bit_of_code = divmod(within_half, 4)
        if pair < 3:
            position = (6, 7, 8, 15)[bit_of_code] + 3 * pair
        else:
            position = (3, 4, 0, 1)[bit_of_code]
        spread |= ((words >> bit) & 1) << ((position + 16 * member) % 32)
    return spread.view(torch.uint8)


def _append(tiles: Tensor, table: Tensor) -> Tensor:
    """Put each tile's part of `table` behind its codes."""
    return torch.cat([tiles, table.flatten(2).contiguous().view(torch.uint8)], 2)


def _nvfp4_tiles(fields: Tensor, scales: Tensor, layout: Layout) -> Tensor:
    """From the stored E4M3 scales. A scale's byte holds neither a sign nor zero, so the codes take those over."""
    scales = pad(scales, (0, fields.shape[1] // layout.run - scales.shape[1]))[..., None]
    groups = fields.unflatten(1, (-1, layout.run))
    groups = groups ^ (FP4_SIGN_BIT * (scales < 0).byte())
    groups = groups * (scales != 0)
    tiles = _spread_fp4_bits(_tile_codes(groups.flatten(1), layout))
    scale_bytes = ((scales * BYTE_FACTOR).view(torch.int32) >> 20) & 0xFF
    # [panel, warp and g, row, step, half, word, run] to [run, row, panel, step, half, warp and g, word]
    even, odd = scale_bytes.view(len(tiles), 64, 2, -1, 2, 2, 2).permute(6, 2, 0, 3, 4, 1, 5)
    words = even[0] << 4 | odd[0] << 12 | even[1] << 20 | odd[1] << 28 | odd[1] >> 4
    return _append(tiles, words)


def _append_qparams(
    tiles: Tensor, tables: list[Tensor], grid: Grid, columns: int, run: int, dtype: torch.dtype
) -> Tensor:
    """`tables` are the scales, and any zero points."""
    panels, steps, _ = tiles.shape
    starts = torch.arange(0, steps * SIDE, run, device=tiles.device).clamp(max=columns - 1)
    by_run = torch.stack(tables)[..., starts // grid.columns_per_scale(columns)].to(dtype)
    # [table, panel, warp and g, row, step, run] to [panel, step, run, warp and g, table, row]
    return _append(tiles, by_run.reshape(len(tables), panels, 64, 2, steps, -1).permute(1, 4, 5, 2, 0, 3))


def stack_rows(parts: Sequence[Tensor], interleave: bool) -> Tensor:
    if interleave:
        return torch.stack(list(parts), 1).flatten(0, 1)
    return torch.cat(list(parts))


def _stack_panels(parts: Sequence[Tensor], interleave: bool) -> Tensor:
    stacked = stack_rows(parts, interleave)
    return pad(stacked, (0, 0, 0, padding_to(len(stacked), SIDE)))


def _stack_table(weights: Sequence[QuantizedTensor], name: str, interleave: bool) -> Tensor:
    """The weights' "scales" or "zeros", with a row for each of theirs."""
    tables = [expand_to_rows(getattr(weight, name).float(), weight.grid, len(weight.codes)) for weight in weights]
    return _stack_panels(tables, interleave)


def _w4a8_scales(layer: QuantizedLayer) -> Tensor:
    """A scale's three lowest bits choose among weights.cuh's tables of codes times an E4M3 significand."""
    scales = layer.weight.scales
    if not rounds_products(layer.scheme, scales.dtype):
        return (scales.float().view(torch.int32) & ~TABLE_BITS).view(torch.float32)
    multiples, units = split_scales(scales)
    tables = (multiples.view(torch.int32) >> 20) & TABLE_BITS
    without_significand = multiples / (1 + tables / 8) * units
    return (without_significand.view(torch.int32) & ~TABLE_BITS | tables).view(torch.float32)


def _repack_weights(
    weights: Sequence[QuantizedTensor], layout: Layout, dtype: torch.dtype, interleave: bool
) -> dict[str, Tensor]:
    grid = weights[0].grid
    columns = weights[0].codes.shape[1]
    codes = _stack_panels([weight.codes.view(torch.int8) for weight in weights], interleave)
    codes = pad(codes, (0, padding_to(columns, SIDE)))
    is_w8a8 = layout.bits == layout.x_bits == 8
    fields = codes if is_w8a8 else to_fields(codes.view(weights[0].codes.dtype), grid.element)
    scales = _stack_table(weights, "scales", interleave)

    if grid.element == NVFP4 and dtype == torch.bfloat16:
        by_row = [w.global_scale.expand(len(w.codes), 1) for w in weights if w.global_scale is not None]
        global_scales = _stack_panels(by_row, interleave)
        stored_scales = (scales * global_scales).to(torch.float8_e4m3fn).float()
        divisors = global_scales.where(global_scales != 0, 1).flatten()  # rows of padding have none
        return {"tiles": _nvfp4_tiles(fields, stored_scales, layout), "row_scales": FP4_FACTOR / BYTE_FACTOR / divisors}

    tiles = _tile_codes(fields, layout)
    if grid.element.is_fp4 and dtype == torch.bfloat16:
        tiles = _spread_fp4_bits(tiles)
        scales = scales * FP4_FACTOR
    # Beside INT8 activations, a code is decoded into the top bits of its byte.
    code_factor = 2 ** (8 - layout.bits) if layout.x_bits == 8 and not layout.x_float else 1
    if layout.run:
        tables = [scales / code_factor] if grid.symmetric else [scales, _stack_table(weights, "zeros", interleave)]
        table_dtype = dtype if layout.x_bits == 16 else torch.float32
        return {"tiles": _append_qparams(tiles, tables, grid, columns, layout.run, table_dtype)}
    tensors = {"tiles": tiles, "row_scales": scales.flatten() / code_factor}
    if layout.zeros:
        tensors["row_sums"] = code_factor * codes.sum(1, dtype=torch.int32)
    return tensors


def repack(layers: Sequence[QuantizedLayer], dtype: torch.dtype, interleave: bool = False) -> dict[str, Tensor]:
    """Layers of one scheme as one weight: each below the last, or with their rows interleaved."""
    layout = layout_of(layers[0].scheme)
    weights = [layer.weight for layer in layers]
    if layout.bits == 4 and layout.x_float and layout.run == SIDE:
        weights = [replace(layer.weight, scales=_w4a8_scales(layer)) for layer in layers]
    tensors = _repack_weights(weights, layout, dtype, interleave)
    tensors["tiles"] = tensors["tiles"].view(torch.int8)
    return tensors
