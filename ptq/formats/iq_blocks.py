"""The bytes of GGUF's codebook types, in both directions.

A block is one little-endian string of bits. Its layout lists the runs of bits in order, each with the number that it
belongs to: the float16 unit d, a vector's index, a sign, or a group's step s, which makes its multiple 2s + 1.
"""

from collections import Counter
from collections.abc import Iterator
from functools import cache
from itertools import zip_longest
from typing import NamedTuple

import torch
from torch import Tensor

from ptq.formats.codebooks import SPAN, codebook_of
from ptq.formats.gguf_types import SUPER_BLOCK, GgufType
from ptq.formats.grid import QuantizedTensor

Run = tuple[str, int, int]  # so many bits of the next of these numbers, from this bit of it up

D = [("d", 16, 0)]
LOW_INDEX = [("index", 8, 0)]
SEVEN_SIGNS = [("signs", 7, 0)]
EIGHT_SIGNS = [("signs", 8, 0)]
STEP = [("step", 4, 0)]
SHORT_STEP = [("step", 3, 0)]
LAYOUTS: dict[str, list[Run]] = {
    "iq1_s": D + 32 * LOW_INDEX + 8 * (4 * [("index", 3, 8)] + SHORT_STEP + [("book", 1, 0)]),
    "iq1_m": 32 * LOW_INDEX
    + 32 * [("index", 4, 8)]
    + [run for shift in (0, 4, 8, 12) for run in [*4 * SHORT_STEP, ("d", 4, shift)]],
    "iq2_xxs": D + 8 * (4 * LOW_INDEX + 4 * SEVEN_SIGNS + STEP),
    "iq2_xs": D + 32 * [("index", 9, 0), *SEVEN_SIGNS] + 16 * STEP,
    "iq2_s": D + 32 * LOW_INDEX + 32 * EIGHT_SIGNS + 32 * [("index", 2, 8)] + 16 * STEP,
    "iq3_xxs": D + 64 * LOW_INDEX + 8 * (4 * SEVEN_SIGNS + STEP),
    "iq3_s": D + 64 * LOW_INDEX + 64 * [("index", 1, 8)] + 32 * EIGHT_SIGNS + 8 * STEP,
}


class _Piece(NamedTuple):
    """Bits that lie together in one number and in one byte."""

    number: int
    shift: int  # within the number
    byte: int
    bit: int  # within the byte
    mask: int


def _pieces(layout: list[Run], numbers: str) -> Iterator[_Piece]:
    seen: Counter[Run] = Counter()
    position = 0
    for run in layout:
        name, bits, shift = run
        while bits:
            byte, bit = divmod(position, 8)
            taken = min(bits, 8 - bit)
            if name == numbers:
                yield _Piece(seen[run], shift, byte, bit, 2**taken - 1)
            position += taken
            shift += taken
            bits -= taken
        seen[run] += 1


@cache
def _moves(kind: GgufType, numbers: str, into_bytes: bool, device: torch.device) -> Tensor:
    """[pieces, 4, destinations]: the source of each piece, its shift there, its mask, and its shift here."""
    pieces = list(_pieces(LAYOUTS[kind.name], numbers))
    moves: list[list[tuple[int, ...]]] = [[] for _ in range(kind.block_bytes if into_bytes else pieces[-1].number + 1)]
    for number, shift, byte, bit, mask in pieces:
        if into_bytes:
            moves[byte].append((number, shift, mask, bit))
        else:
            moves[number].append((byte, bit, mask, shift))
    padded = list(zip_longest(*moves, fillvalue=(0, 0, 0, 0)))
    return torch.tensor(padded, dtype=torch.int32, device=device).mT.contiguous()


def _move_bits(values: Tensor, moves: Tensor, dtype: torch.dtype) -> Tensor:
    moved = values.new_zeros(len(values), moves.shape[-1], dtype=dtype)
    for source, source_shift, mask, shift in moves:
        moved |= ((values.index_select(1, source) >> source_shift & mask) << shift).to(dtype)
    return moved


def _pack(numbers: str, values: Tensor, kind: GgufType) -> Tensor:
    """Blocks that hold only these numbers."""
    return _move_bits(values, _moves(kind, numbers, True, values.device), torch.uint8)


def _unpack(numbers: str, rows: Tensor, kind: GgufType) -> Tensor:
    """[blocks, count]"""
    return _move_bits(rows.reshape(-1, kind.block_bytes), _moves(kind, numbers, False, rows.device), torch.int32)


def _float16_bits(values: Tensor) -> Tensor:
    return values.half().view(torch.int16).int()


def _float16_values(bits: Tensor) -> Tensor:
    return bits.short().view(torch.float16).float()


def _keys(vectors: Tensor) -> Tensor:
    """The bytes of each vector, as one integer."""
    dtype = torch.int64 if vectors.shape[-1] == 8 else torch.int32
    return vectors.to(torch.int8).contiguous().view(dtype)[..., 0]


def _indices(vectors: Tensor, known: Tensor) -> Tensor:
    known_keys, order = _keys(known).sort()
    keys = _keys(vectors)
    places = torch.searchsorted(known_keys, keys).clamp_(max=len(known) - 1)
    assert known_keys[places].equal(keys), "a vector is not in its codebook"
    return order.int()[places]


def pack_iq_blocks(weight: QuantizedTensor, kind: GgufType) -> Tensor:
    """uint8 [rows, bytes of a row]"""
    assert kind.multiples
    assert weight.scale_units is not None
    codebook = codebook_of(kind.name, weight.codes.device)
    books, size, dimensions = codebook.vectors.shape
    codes = weight.codes.reshape(-1, SUPER_BLOCK)
    vectors = (codes if codebook.signs == "none" else codes.abs()).unflatten(1, (-1, dimensions))
    indices = _indices(vectors, codebook.vectors.flatten(0, 1))
    units = weight.scale_units.reshape(len(codes), -1)
    multiples = (weight.scales.reshape_as(units) / units * kind.multiples.odd_over).round().int()
    blocks = _pack("d", _float16_bits(units[:, :1]), kind)
    blocks |= _pack("step", multiples // 2, kind)
    blocks |= _pack("index", indices % size, kind)
    if books > 1:
        blocks |= _pack("book", indices.view(*units.shape, -1)[..., 0] // size, kind)
    if codebook.signs != "none":
        bits = torch.arange(SPAN, dtype=torch.uint8, device=codes.device)
        negative = (codes < 0).view(torch.uint8).unflatten(1, (-1, SPAN))
        blocks |= _pack("signs", (negative << bits).sum(-1, dtype=torch.uint8), kind)
    return blocks.view(len(weight.codes), -1)


@cache
def _sign_table(signs: str, device: torch.device) -> Tensor:
    """[stored signs, span] of 1 and -1."""
    count = SPAN if signs == "free" else SPAN - 1
    table = 1.0 - 2 * (torch.arange(2**count, device=device)[:, None] >> torch.arange(count, device=device) & 1)
    return table if signs == "free" else torch.cat([table, table.prod(1, keepdim=True)], 1)


def iq_block_units(rows: Tensor, kind: GgufType) -> Tensor:
    return _float16_values(_unpack("d", rows, kind))


def dequantize_iq_blocks(rows: Tensor, kind: GgufType) -> Tensor:
    """float32 [rows, columns], exactly as llama.cpp has them."""
    codebook = codebook_of(kind.name, rows.device)
    books, size, _ = codebook.vectors.shape
    scales = iq_block_units(rows, kind) * codebook.multiples[_unpack("step", rows, kind)]
    indices = _unpack("index", rows, kind).view(*scales.shape, -1)
    if books > 1:
        indices += size * _unpack("book", rows, kind)[..., None]
    values = codebook.vectors.flatten(0, 1)[indices].flatten(2).mul_(scales[..., None])
    if codebook.signs != "none":
        values *= _sign_table(codebook.signs, rows.device)[_unpack("signs", rows, kind)].view_as(values)
    return values.view(len(rows), -1)


def scale_iq_blocks(rows: Tensor, kind: GgufType, factors: Tensor) -> Tensor:
    """A copy with each block's weights multiplied by one of `factors` [blocks, 1], as nearly as float16 allows."""
    units = _unpack("d", rows, kind)
    changed_bits = units ^ _float16_bits(_float16_values(units) * factors)
    return rows ^ _pack("d", changed_bits, kind).view_as(rows)
