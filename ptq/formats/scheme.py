"""Descriptions of what is stored, and the shapes of layers. No torch here: the command line reads these."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from ptq.util.numbers import ceil_div

Shapes = Mapping[str, tuple[int, int]]  # layer -> (out_features, in_features)


@dataclass(frozen=True)
class Element:
    """The type of a code: a signed integer, or a small float if it has exponent bits."""

    name: str
    bits: int
    lowest: float
    highest: float
    exponent_bits: int = 0
    group_size: int | None = None  # if the format fixes it
    scale_format: str = "plain"  # which ScaleCodec stores its scales
    levels: tuple[int, ...] = ()  # if only these integers are codes
    has_codebook: bool = False  # whether neighbouring codes must make up one of its vectors

    @property
    def is_float(self) -> bool:
        return self.exponent_bits > 0

    @property
    def is_fp8(self) -> bool:
        return self.is_float and self.bits == 8

    @property
    def is_fp4(self) -> bool:
        return self.is_float and self.bits == 4

    @property
    def is_half(self) -> bool:
        return self.bits == 16

    @property
    def is_gguf(self) -> bool:
        return self.scale_format == "gguf"

    @property
    def is_trellis(self) -> bool:
        return self.scale_format == "trellis"

    @property
    def is_ternary_or_binary(self) -> bool:
        return self.lowest == -1

    @property
    def mantissa_bits(self) -> int:
        return self.bits - 1 - self.exponent_bits

    @property
    def smallest_normal(self) -> float:
        return 2.0 ** (2 - 2 ** (self.exponent_bits - 1))


def _integer(bits: int) -> Element:
    half = 2 ** (bits - 1)
    return Element(f"int{bits}", bits, -half, half - 1)


INTEGER_BIT_WIDTHS = (2, 3, 4, 5, 6, 8)
FP8 = Element("fp8", 8, -448, 448, exponent_bits=4)
NVFP4 = Element("nvfp4", 4, -6, 6, exponent_bits=2, group_size=16, scale_format="nvfp4")
MXFP4 = Element("mxfp4", 4, -6, 6, exponent_bits=2, group_size=32, scale_format="mxfp4")
ELEMENTS = {
    element.name: element
    for element in (
        *map(_integer, INTEGER_BIT_WIDTHS),
        FP8,
        Element("fp8_e5m2", 8, -57344, 57344, exponent_bits=5),
        Element("fp6", 6, -7.5, 7.5, exponent_bits=2),
        NVFP4,
        MXFP4,
        Element("ternary", 2, -1, 1),
        Element("binary", 1, -1, 1),  # has no zero
    )
}


@dataclass(frozen=True)
class Grid:
    """The values that a matrix may take, (code - zero point) * scale, and how much of it one scale covers."""

    element: Element
    granularity: str  # "tensor", "channel" (one row: a token, for activations), "group" or "block"
    group_size: int | None = None  # columns of a group, or the side of a block
    symmetric: bool = True

    @property
    def has_row_scales(self) -> bool:
        """Whether no scale is shared between rows, so that rows can be solved apart."""
        return self.granularity in ("group", "channel")

    def rows_per_scale(self, rows: int) -> int:
        if self.granularity == "tensor":
            return rows
        if self.granularity == "block" and self.group_size:
            return self.group_size
        return 1

    def columns_per_scale(self, columns: int) -> int:
        return self.group_size or columns

    def scale_shape(self, rows: int, columns: int) -> tuple[int, int]:
        return ceil_div(rows, self.rows_per_scale(rows)), ceil_div(columns, self.columns_per_scale(columns))


def trellis_grid(rate: float) -> Grid:
    """Its codes mean nothing one by one: see formats/trellis.py. Other tools write half rates too."""
    element = Element(f"trellis{rate:g}", math.ceil(rate), -math.inf, math.inf, scale_format="trellis")
    return Grid(element, "tensor")


KV_CACHE_GRID = Grid(FP8, "tensor")
TRELLIS_BIT_WIDTHS = range(1, 9)
TRELLISES = {grid.element.name: grid for grid in map(trellis_grid, TRELLIS_BIT_WIDTHS)}


@dataclass(frozen=True)
class Scheme:
    """How one layer is quantized."""

    weights: Grid
    activations: Grid | None = None
    static: bool = False  # the activations' scale is calibrated and stored; for NVFP4, only the global one
    column_order: tuple[int, ...] = field(default=(), repr=False)  # in which they are stored and grouped, if not theirs

    @property
    def is_w4a8_fp8(self) -> bool:
        return self.weights.element.name == "int4" and self.activations is not None and self.activations.element.is_fp8

    @property
    def is_w8a8(self) -> bool:
        return self.activations is not None and self.weights.element.bits == 8

    @property
    def is_w1a1(self) -> bool:
        return self.activations is not None and self.weights.element.bits == self.activations.element.bits == 1

    def __str__(self) -> str:
        text = _describe_weights(self.weights)
        if self.activations:
            text += ", " + _describe_activations(self.activations, self.static)
        return text


Schemes = Mapping[str, Scheme]  # by layer


def _describe_zero_points(grid: Grid) -> str:
    return "" if grid.symmetric else " with zero points"


def _describe_weights(grid: Grid) -> str:
    if grid.element.is_gguf:
        return f"{grid.element.name.upper()} weights"
    if grid.element.is_trellis:
        return f"{grid.element.name.removeprefix('trellis')}-bit trellis weights"
    if grid.granularity == "group":
        extent = f"in groups of {grid.group_size}"
    elif grid.granularity == "block":
        extent = f"in {grid.group_size}x{grid.group_size} blocks"
    else:
        extent = f"per {grid.granularity}"
    return f"{grid.element.name} weights {extent}{_describe_zero_points(grid)}"


def _describe_activations(grid: Grid, static: bool) -> str:
    extent = {"tensor": "tensor", "channel": "token"}.get(grid.granularity, f"{grid.group_size} values")
    timing = "static" if static and grid.granularity == "tensor" else "dynamic"
    return f"{timing} {grid.element.name} activations per {extent}{_describe_zero_points(grid)}"


def weight_count(shapes: Shapes, layers: Iterable[str] | None = None) -> int:
    return sum(math.prod(shapes[name]) for name in (shapes if layers is None else layers))


def largest_input_size(shapes: Shapes) -> int:
    return max(in_features for _, in_features in shapes.values())
