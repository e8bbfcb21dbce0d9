"""GGUF's block types, as grids that the solver can round to. No torch here: the command line reads these."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from ptq.formats.scheme import Element, Grid, Scheme

SUPER_BLOCK = 256
IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


class Multiples(NamedTuple):
    """The groups of a super-block store their scales and offsets as whole multiples of its float16 units."""

    groups: int
    highest: int  # in magnitude
    odd_over: int = 0  # if the multiples are odd numbers, and the unit is divided by this


@dataclass(frozen=True)
class GgufType:
    grid: Grid
    block_size: int  # in weights
    block_bytes: int
    multiples: Multiples | None

    @property
    def name(self) -> str:
        return self.grid.element.name

    @property
    def scheme(self) -> Scheme:
        return Scheme(self.grid)

    def row_bytes(self, columns: int) -> int:
        return columns // self.block_size * self.block_bytes


def _type(
    name: str, bits: int, group_size: int, block_bytes: int, offsets: bool, highest_multiple: int = 0
) -> GgufType:
    levels = IQ4_LEVELS if name.startswith("iq4") else ()
    highest = max(levels, default=2 ** (bits - 1) - 1)
    lowest = max(-127, min(levels, default=-highest - 1))  # llama.cpp's kernels negate 8-bit codes
    element = Element(name, bits, lowest, highest, group_size=group_size, scale_format="gguf", levels=levels)
    grid = Grid(element, "group", group_size, symmetric=not offsets)
    if not highest_multiple:
        return GgufType(grid, group_size, block_bytes, None)
    return GgufType(grid, SUPER_BLOCK, block_bytes, Multiples(SUPER_BLOCK // group_size, highest_multiple))


def _codebook_type(name: str, group_size: int, block_bytes: int, highest_multiple: int, over: int) -> GgufType:
    bits = int(name[2])
    element = Element(name, bits, -127, 127, group_size=group_size, scale_format="gguf", has_codebook=True)
    multiples = Multiples(SUPER_BLOCK // group_size, highest_multiple, over)
    return GgufType(Grid(element, "group", group_size), SUPER_BLOCK, block_bytes, multiples)


def _half_type(name: str, exponent_bits: int) -> GgufType:
    element = Element(name, 16, -math.inf, math.inf, exponent_bits, scale_format="gguf")
    return GgufType(Grid(element, "channel"), 1, 2, None)


GGUF_TYPES = {
    kind.name: kind
    for kind in (
        _codebook_type("iq1_s", group_size=32, block_bytes=50, highest_multiple=15, over=8),
        _codebook_type("iq1_m", group_size=16, block_bytes=56, highest_multiple=15, over=8),
        _codebook_type("iq2_xxs", group_size=32, block_bytes=66, highest_multiple=31, over=8),
        _codebook_type("iq2_xs", group_size=16, block_bytes=74, highest_multiple=31, over=8),
        _codebook_type("iq2_s", group_size=16, block_bytes=82, highest_multiple=31, over=8),
        _codebook_type("iq3_xxs", group_size=32, block_bytes=98, highest_multiple=31, over=4),
        _codebook_type("iq3_s", group_size=32, block_bytes=110, highest_multiple=31, over=1),
        _type("q2_k", bits=2, group_size=16, block_bytes=84, offsets=True, highest_multiple=15),
        _type("q3_k", bits=3, group_size=16, block_bytes=110, offsets=False, highest_multiple=31),
        _type("iq4_xs", bits=4, group_size=32, block_bytes=136, offsets=False, highest_multiple=31),
        _type("iq4_nl", bits=4, group_size=32, block_bytes=18, offsets=False),
        _type("q4_0", bits=4, group_size=32, block_bytes=18, offsets=False),
        _type("q4_k", bits=4, group_size=32, block_bytes=144, offsets=True, highest_multiple=63),
        _type("q4_1", bits=4, group_size=32, block_bytes=20, offsets=True),
        _type("q5_0", bits=5, group_size=32, block_bytes=22, offsets=False),
        _type("q5_k", bits=5, group_size=32, block_bytes=176, offsets=True, highest_multiple=63),
        _type("q5_1", bits=5, group_size=32, block_bytes=24, offsets=True),
        _type("q6_k", bits=6, group_size=16, block_bytes=210, offsets=False, highest_multiple=127),
        _type("q8_0", bits=8, group_size=32, block_bytes=34, offsets=False),
        _half_type("bf16", exponent_bits=8),
        _half_type("f16", exponent_bits=5),
    )
}
# What llama-quantize makes whole files of.
GGUF_MIXES = (
    *("iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq2_m", "iq3_xxs", "iq3_xs", "iq3_s", "iq3_m"),
    *("q2_k", "q3_k_s", "q3_k_m", "q3_k_l", "iq4_xs", "iq4_nl", "q4_0", "q4_1", "q4_k_s", "q4_k_m"),
    *("q5_0", "q5_1", "q5_k_s", "q5_k_m", "q6_k", "q8_0", "bf16", "f16"),
)
GGUF_NAMES = tuple(dict.fromkeys([*GGUF_MIXES, *GGUF_TYPES]))


def gguf_type_of(scheme: Scheme) -> GgufType:
    return GGUF_TYPES[scheme.weights.element.name]
