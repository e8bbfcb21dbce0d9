"""Weights as the kernels read them: pieces of 128 rows by 128 columns, each with its ranges. See weights.cuh."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ptq.formats.compressed import Layer
from ptq.formats.grid import per_row
from ptq.formats.packing import pack, to_fields
from ptq.formats.scheme import Scheme
from ptq.kernels.cast import CAST_GROUPS

SIDE = 128
FP4_FACTOR = 2.0 ** (126 - 32)  # makes up for the codes' exponent bias, but for weights.cuh's SHRINKAGE
BYTE_FACTOR = 2.0**74  # gives every positive E4M3 value the same four top bits as a bfloat16


class Layout(NamedTuple):
    """The kernels' constants of the same names."""

    bits: int
    exponent_bits: int
    run: int
    zeros: int
    x_bits: int
    x_float: int
    x_group: int


def eight_bit_obstacle(scheme: Scheme) -> str | None:
    """Why a scheme with rounded activations cannot run on 8-bit tensor cores, if it cannot."""
    weights, inputs = scheme.weights, scheme.activations
    assert inputs is not None
    partners = {"int8": ["int8"], "int4": ["int8", "fp8"], "fp8": ["fp8"], "fp8_e5m2": ["fp8"]}
    if inputs.element.name not in partners.get(weights.element.name, []):
        return "they need both sides in INT8 or both in FP8, or else INT4 weights"
    if not weights.symmetric or (weights.group_size and not inputs.symmetric):
        return "they take zero points only on activations, and only beside weights per channel or tensor"
    if (weights.group_size or 32) % 32:
        return "they need a group size that is a multiple of 32"
    if inputs.group_size and (inputs.group_size != weights.group_size or inputs.group_size not in CAST_GROUPS):
        return f"they need activation groups that match the weights' and are one of {CAST_GROUPS}"
    if (inputs.granularity == "tensor") != scheme.static:
        return "they take a stored scale per tensor, or a measured one per token or group"
    return None


def is_emulated(scheme: Scheme) -> bool:
    """Whether a card rounds the activations but then multiplies in 16 bits, for want of a kernel."""
    return scheme.activations is not None and not scheme.is_eight_bit and eight_bit_obstacle(scheme) is not None


def kernel_obstacle(scheme: Scheme) -> str | None:
    """Why no kernel runs the scheme, if none does."""
    if scheme.is_eight_bit:
        return eight_bit_obstacle(scheme)
    return "they need a group size that is a multiple of 8" if (scheme.weights.group_size or 8) % 8 else None


def layout_of(scheme: Scheme) -> Layout:
    weights, inputs = scheme.weights, scheme.activations
    code, run = (weights.element.bits, weights.element.exponent_bits), math.gcd(weights.group_size or SIDE, SIDE)
    if inputs is None or is_emulated(scheme):
        return Layout(*code, run, int(not weights.symmetric), 16, 0, 0)
    run = run if weights.group_size else 0
    return Layout(*code, run, int(not inputs.symmetric), 8, int(inputs.element.is_float), inputs.group_size or 0)


def _arrange(fields: Tensor, layout: Layout) -> Tensor:
    """[rows, columns] in whole pieces, as [panels, steps, bytes]."""
    panels, steps = len(fields) // SIDE, fields.shape[1] // SIDE
    if layout.x_bits == 16:
        # [panel, warp and g, row, step, half, eight columns, t, member] to [member, panel, step, half, thread, pair]
        fields = fields.view(panels, 64, 2, steps, 2, 8, 4, 2).permute(7, 0, 3, 4, 1, 6, 5, 2)
        low, high = pack(fields.reshape(2, panels, steps, 2, 256, 16), layout.bits, word_bits=16)
        words = (low | high << 16).unflatten(-1, (-1, math.gcd(layout.bits, 4))).transpose(3, 4)
    elif layout.bits == 4:
        # [panel, warp and g, row, step, half, sixteen columns, t, member]: a word has four members of two rows
        nibbles = (2, 7) if layout.x_float else (7, 2)
        fields = fields.view(panels, 64, 2, steps, 2, 4, 4, 4).permute(0, 3, 4, 1, 6, 5, *nibbles)
        words = pack(fields.reshape(panels, steps, -1), 4)
    else:
        chunks, places = fields.view(panels, 16, 8, steps, 8, 16), torch.arange(8, device=fields.device)
        words = chunks.permute(0, 3, 1, 2, 4, 5)[:, :, :, places[:, None], places[:, None] ^ places]
    return words.reshape(panels, steps, -1).contiguous().view(torch.uint8)


def _spread_fp4(pieces: Tensor) -> Tensor:
    """Move each code's mantissa, exponent and sign bits to where weights.cuh finds a bfloat16 in the fewest steps."""
    words = pieces.view(torch.int32)
    spread = torch.zeros_like(words)
    for bit in range(32):
        member, pair, part = bit // 16, bit // 4 % 4, bit % 4
        place = (6, 7, 8, 15)[part] + 3 * pair if pair < 3 else (3, 4, 0, 1)[part]
        spread |= (words >> bit & 1) << (place + 16 * member) % 32
    return spread.view(torch.uint8)


def _with_byte_scales(fields: Tensor, scales: Tensor, layout: Layout) -> Tensor:
    """NVFP4's pieces, from its stored scales. A byte holds neither a sign nor zero, so the codes take those over."""
    scales = pad(scales, (0, fields.shape[1] // layout.run - scales.shape[1]))[..., None]
    fields = (fields.unflatten(1, (-1, layout.run)) ^ 8 * (scales < 0).byte()) * (scales != 0)
    pieces = _spread_fp4(_arrange(fields.flatten(1), layout))
    # [panel, warp and g, row, step, half, word, run] to [run, row, panel, step, half, warp and g, word]
    kept = (scales * BYTE_FACTOR).view(torch.int32) >> 20 & 0xFF
    even, odd = kept.view(len(pieces), 64, 2, -1, 2, 2, 2).permute(6, 2, 0, 3, 4, 1, 5)
    words = even[0] << 4 | odd[0] << 12 | even[1] << 20 | odd[1] << 28 | odd[1] >> 4
    return torch.cat([pieces, words.flatten(2).contiguous().view(torch.uint8)], 2).view(torch.int8)


def stack_rows(parts: Sequence[Tensor], alternate: bool) -> Tensor:
    return torch.stack(list(parts), 1).flatten(0, 1) if alternate else torch.cat(list(parts))


def repack(layers: Sequence[Layer], dtype: torch.dtype, alternate: bool = False) -> dict[str, Tensor]:
    """Layers of one scheme as one weight: each below the last, or with their rows alternating."""
    first, weights = layers[0], [layer.weight for layer in layers]
    grid, layout, columns = first.scheme.weights, layout_of(first.scheme), first.weight.codes.shape[1]

    def whole_panels(parts: Sequence[Tensor]) -> Tensor:
        stacked = stack_rows(parts, alternate)
        return pad(stacked, (0, 0, 0, -len(stacked) % SIDE))

    def table(name: str) -> Tensor:
        return whole_panels([per_row(getattr(weight, name).float(), grid, len(weight.codes)) for weight in weights])

    codes = pad(whole_panels([weight.codes.view(torch.int8) for weight in weights]), (0, -columns % SIDE))
    is_plain = layout.x_bits == layout.bits
    fields = codes if is_plain else to_fields(codes.view(first.weight.codes.dtype), grid.element)
    stored = {"input_scale": first.input_scale, "input_zero": first.input_zero}
    tensors, scales = {name: x.float() for name, x in stored.items() if x is not None}, table("scales")
    if grid.element.has_global_scale and dtype == torch.bfloat16:
        units = whole_panels([w.global_scale.expand(len(w.codes), 1) for w in weights if w.global_scale is not None])
        pieces = _with_byte_scales(fields, (scales * units).to(torch.float8_e4m3fn).float(), layout)
        return tensors | {
            "pieces": pieces,
            "row_scales": FP4_FACTOR / BYTE_FACTOR / units.where(units != 0, 1).flatten(),
        }
    pieces = _arrange(fields, layout)
    if grid.element.scale_type and dtype == torch.bfloat16:
        pieces, scales = _spread_fp4(pieces), scales * FP4_FACTOR
    boost = 16 if (layout.bits, layout.x_bits, layout.x_float) == (4, 8, 0) else 1
    if layout.run:
        starts = torch.arange(0, codes.shape[1], layout.run, device=codes.device).clamp(max=columns - 1)
        ranges = torch.stack([scales / boost] if grid.symmetric else [scales, table("zeros")])
        ranges = ranges[..., starts // (grid.group_size or columns)].to(dtype if layout.x_bits == 16 else torch.float32)
        # [table, panel, warp and g, row, step, run] to [panel, step, run, warp and g, table, row]
        ranges = ranges.reshape(len(ranges), len(pieces), 64, 2, pieces.shape[1], -1).permute(1, 4, 5, 2, 0, 3)
        pieces = torch.cat([pieces, ranges.flatten(2).contiguous().view(torch.uint8)], 2)
    else:
        tensors["row_scales"] = scales.flatten() / boost
        if layout.zeros:
            tensors["row_sums"] = boost * codes.sum(1, dtype=torch.int32)
    return tensors | {"pieces": pieces.view(torch.int8)}
