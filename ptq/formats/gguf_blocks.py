"""The bytes of GGUF's blocks, in both directions.

A block holds codes, scales and offsets, and a weight is level(code) * scale - offset. Each of those numbers is cut
into runs of bits, and each run has its own stretch of the block. The codebook types are in iq_blocks.py.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from ptq.formats.gguf_types import GGUF_TYPES, GgufType
from ptq.formats.grid import QParams, QuantizedTensor, code_dtype, concatenate_qparams, offsets_of
from ptq.formats.iq_blocks import dequantize_iq_blocks, iq_block_units, pack_iq_blocks, scale_iq_blocks
from ptq.util.numbers import batched


class Field(NamedTuple):
    """`bits` bits of each of a block's `numbers`, from bit `shift` up.

    They fill the lowest bits of `width` bytes, then the next bits of the same bytes, and then the next `width` bytes.
    """

    numbers: str
    bits: int = 8
    width: int = 1
    shift: int = 0


# d and m are a block's two float16s: the scale and the minimum, or the units of the scales s and the offsets t.
D, M = Field("d"), Field("m")
LAYOUTS = {
    "q4_0": (D, Field("q", 4, 16)),
    "q4_1": (D, M, Field("q", 4, 16)),
    "q5_0": (D, Field("q", 1, 1, shift=4), Field("q", 4, 16)),
    "q5_1": (D, M, Field("q", 1, 1, shift=4), Field("q", 4, 16)),
    "q8_0": (D, Field("q")),
    "iq4_nl": (D, Field("q", 4, 16)),
    "iq4_xs": (D, Field("s", 2, 1, shift=4), Field("s", 4, 1), Field("q", 4, 16)),
    "q2_k": (Field("st"), Field("q", 2, 32), D, M),
    "q3_k": (Field("q", 1, 32, shift=2), Field("q", 2, 32), Field("s", 4, 8), Field("s", 2, 4, shift=4), D),
    "q4_k": (D, M, Field("st"), Field("q", 4, 32)),
    "q5_k": (D, M, Field("st"), Field("q", 1, 32, shift=4), Field("q", 4, 32)),
    "q6_k": (Field("q", 4, 64), Field("q", 2, 32, shift=4), Field("s"), D),
}
SIX_BIT_SCALE_BIAS = 32
WEIGHTS_AT_ONCE = 2**24

Numbers = dict[str, Tensor]  # uint8 [blocks, count]


def _pack_field(numbers: Tensor, field: Field) -> Tensor:
    runs = (numbers >> field.shift) & (2**field.bits - 1)
    shifts = torch.arange(0, 8, field.bits, dtype=torch.uint8, device=numbers.device)
    return (runs.unflatten(1, (-1, len(shifts), field.width)) << shifts[:, None]).sum(2, dtype=torch.uint8).flatten(1)


def _unpack_field(stored: Tensor, field: Field) -> Tensor:
    shifts = torch.arange(0, 8, field.bits, dtype=torch.uint8, device=stored.device)
    runs = (stored.unflatten(1, (-1, 1, field.width)) >> shifts[:, None]) & (2**field.bits - 1)
    return runs.flatten(1) << field.shift


def _count(numbers: str, kind: GgufType) -> int:
    if numbers == "q":
        return kind.block_size
    if numbers in ("d", "m"):
        return 2
    assert kind.multiples
    return 12 if numbers == "st" and kind.multiples.highest == 63 else kind.multiples.groups


def _join_multiples(scales: Tensor, offsets: Tensor, kind: GgufType) -> Tensor:
    """Nibbles share a byte. Of sixteen 6-bit numbers, the last eight are spread around the first."""
    if kind.name == "q2_k":
        return scales | offsets << 4
    first = torch.cat([scales[:, :4], offsets[:, :4]], 1)
    last = torch.cat([scales[:, 4:], offsets[:, 4:]], 1)
    return torch.cat([first | (last >> 4) << 6, last[:, :4] & 15 | last[:, 4:] << 4], 1)


def _split_multiples(joined: Tensor, kind: GgufType) -> tuple[Tensor, Tensor]:
    if kind.name == "q2_k":
        return joined & 15, joined >> 4
    first = joined[:, :8] & 63
    last = torch.cat([joined[:, 8:] & 15, joined[:, 8:] >> 4], 1) | (joined[:, :8] >> 6) << 4
    return torch.cat([first[:, :4], last[:, :4]], 1), torch.cat([first[:, 4:], last[:, 4:]], 1)


def _float16_bytes(values: Tensor) -> Tensor:
    return values[:, 0].half().contiguous().view(torch.uint8).view(-1, 2)


def _float16_values(stored: Tensor) -> Tensor:
    return stored.contiguous().view(torch.float16).float()


def _encode_codes(codes: Tensor, kind: GgufType) -> Tensor:
    element = kind.grid.element
    if element.levels:
        return torch.bucketize(codes, codes.new_tensor(element.levels), out_int32=True).to(torch.uint8)
    return (codes if element.bits == 8 else codes - int(element.lowest)).view(torch.uint8)


def _decode_levels(stored: Tensor, kind: GgufType) -> Tensor:
    element = kind.grid.element
    if element.levels:
        return torch.tensor(element.levels, dtype=torch.float32, device=stored.device)[stored.int()]
    if element.bits == 8:
        return stored.view(torch.int8).float()
    return stored.float().add_(element.lowest) if kind.grid.symmetric else stored.float()


def _encode_scales(weight: QuantizedTensor, kind: GgufType) -> Numbers:
    def by_block(table: Tensor) -> Tensor:
        return table.reshape(-1, kind.multiples.groups if kind.multiples else 1)

    offsets = None if weight.zeros is None else offsets_of(weight.zeros, weight.scales, kind.grid.element)
    if weight.scale_units is None:
        numbers = {"d": _float16_bytes(by_block(weight.scales))}
        return numbers if offsets is None else numbers | {"m": _float16_bytes(by_block(-offsets))}

    numbers = {"d": _float16_bytes(by_block(weight.scale_units))}
    multiples = by_block(weight.scales / weight.scale_units).round().to(torch.int8)
    if offsets is None or weight.offset_units is None:
        bias = 0 if kind.name == "q6_k" else SIX_BIT_SCALE_BIAS
        return numbers | {"s": (multiples + bias).view(torch.uint8)}
    offset_multiples = by_block(offsets / weight.offset_units).round().clamp(0, 63).to(torch.uint8)
    joined = _join_multiples(multiples.view(torch.uint8), offset_multiples, kind)
    return numbers | {"m": _float16_bytes(by_block(weight.offset_units)), "st": joined}


def _decode_scales(numbers: Numbers, kind: GgufType) -> tuple[Tensor, Tensor | None]:
    """Scales and offsets, [blocks, groups]."""
    scales = _float16_values(numbers["d"])
    if "st" in numbers:
        multiples, offset_multiples = _split_multiples(numbers["st"], kind)
        return scales * multiples, _float16_values(numbers["m"]) * offset_multiples
    if "s" in numbers:
        bias = 0 if kind.name == "q6_k" else SIX_BIT_SCALE_BIAS
        return scales * (numbers["s"].view(torch.int8) - bias), None
    return scales, -_float16_values(numbers["m"]) if "m" in numbers else None


def pack_blocks(weight: QuantizedTensor) -> Tensor:
    """uint8 [rows, bytes of a row]"""
    kind = GGUF_TYPES[weight.grid.element.name]
    if weight.grid.element.has_codebook:
        return pack_iq_blocks(weight, kind)
    if weight.grid.element.is_half:
        return weight.codes.view(torch.uint8)
    numbers = _encode_scales(weight, kind) | {"q": _encode_codes(weight.codes.reshape(-1, kind.block_size), kind)}
    blocks = torch.cat([_pack_field(numbers[field.numbers], field) for field in LAYOUTS[kind.name]], 1)
    return blocks.view(len(weight.codes), -1)


def _field_sizes(kind: GgufType) -> list[int]:
    return [_count(field.numbers, kind) * field.bits // 8 for field in LAYOUTS[kind.name]]


def _unpack_numbers(rows: Tensor, kind: GgufType) -> Numbers:
    layout = LAYOUTS[kind.name]
    numbers: Numbers = {}
    for field, stored in zip(layout, rows.reshape(-1, kind.block_bytes).split(_field_sizes(kind), 1), strict=True):
        numbers[field.numbers] = _unpack_field(stored, field) | numbers.get(field.numbers, 0)
    return numbers


def dequantize_blocks(rows: Tensor, kind: GgufType) -> Tensor:
    """float32 [rows, columns], exactly as llama.cpp has them."""
    if kind.grid.element.has_codebook:
        return dequantize_iq_blocks(rows, kind)
    if kind.grid.element.is_half:
        return rows.view(code_dtype(kind.grid.element)).float()
    numbers = _unpack_numbers(rows, kind)
    scales, offsets = _decode_scales(numbers, kind)
    values = _decode_levels(numbers["q"], kind).unflatten(1, (scales.shape[1], -1)).mul_(scales[..., None])
    if offsets is not None:
        values.sub_(offsets[..., None])
    return values.view(len(rows), -1)


def block_units(rows: Tensor, kind: GgufType) -> Tensor:
    """[blocks, 1]: the float16 number that each block's scales are multiples of, in float32."""
    if kind.grid.element.has_codebook:
        return iq_block_units(rows, kind)
    return _float16_values(_unpack_numbers(rows, kind)["d"])


def scale_blocks(rows: Tensor, kind: GgufType, factors: Tensor) -> Tensor:
    """A copy with each block's weights multiplied by one of `factors` [blocks, 1], as nearly as float16 allows."""
    if kind.grid.element.has_codebook:
        return scale_iq_blocks(rows, kind, factors)
    layout = LAYOUTS[kind.name]
    blocks = rows.reshape(-1, kind.block_bytes).clone()
    for field, stored in zip(layout, blocks.split(_field_sizes(kind), 1), strict=True):
        if field in (D, M):
            stored.copy_(_float16_bytes(_float16_values(stored) * factors))
    return blocks.view_as(rows)


def stored_values(weight: QuantizedTensor) -> Tensor:
    """What a reader will get. Offsets make that differ from `weight.dequantize()` in the last bits."""
    if weight.zeros is None:
        return weight.dequantize()
    return dequantize_blocks(pack_blocks(weight), GGUF_TYPES[weight.grid.element.name])


def _joined(weights: Sequence[QuantizedTensor]) -> QuantizedTensor:
    tables = [QParams(each.scales, each.zeros, each.scale_units, each.offset_units) for each in weights]
    scales, zeros, *units = concatenate_qparams(tables, 0)
    return QuantizedTensor(weights[0].grid, torch.cat([each.codes for each in weights]), scales, zeros, None, *units)


def map_rows(function: Callable[[QuantizedTensor], Tensor], weights: Sequence[QuantizedTensor]) -> Iterator[Tensor]:
    """As `map`, for a function that takes each row by itself, and weights of one GGUF type.

    Packing takes a hundred steps, whatever the size. So small weights, such as experts', go through it together.
    """
    for (rows, columns), alike in groupby(weights, key=lambda weight: weight.shape):
        at_once = max(1, WEIGHTS_AT_ONCE // (rows * columns))
        for some in batched(list(alike), at_once):
            yield from function(_joined(some) if len(some) > 1 else some[0]).split(rows)
