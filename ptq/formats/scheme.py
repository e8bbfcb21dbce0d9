"""Descriptions of what is stored. No torch here: the command line reads these."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Element:
    """A code's type: a signed integer, or a small float if it has exponent bits."""

    name: str
    bits: int
    lowest: float
    highest: float
    exponent_bits: int = 0
    # The FP4 formats fix their groups, and store each scale in a byte.
    group_size: int | None = None
    scale_type: str | None = None  # a torch dtype's name; otherwise scales have the model's dtype

    @property
    def is_float(self) -> bool:
        return self.exponent_bits > 0

    @property
    def is_fp8(self) -> bool:
        return self.is_float and self.bits == 8

    @property
    def has_global_scale(self) -> bool:
        """E4M3 scales span too little, so a float32 for the whole tensor divides them."""
        return self.scale_type == "float8_e4m3fn"

    @property
    def mantissa_bits(self) -> int:
        return self.bits - 1 - self.exponent_bits

    @property
    def smallest_normal(self) -> float:
        return 2.0 ** (2 - 2 ** (self.exponent_bits - 1))


ELEMENTS = {
    element.name: element
    for element in (
        *(Element(f"int{bits}", bits, -(2 ** (bits - 1)), 2 ** (bits - 1) - 1) for bits in (2, 3, 4, 5, 6, 8)),
        Element("fp8", 8, -448, 448, exponent_bits=4),
        Element("fp8_e5m2", 8, -57344, 57344, exponent_bits=5),
        Element("fp6", 6, -7.5, 7.5, exponent_bits=2),
        Element("nvfp4", 4, -6, 6, exponent_bits=2, group_size=16, scale_type="float8_e4m3fn"),
        Element("mxfp4", 4, -6, 6, exponent_bits=2, group_size=32, scale_type="float8_e8m0fnu"),
        Element("ternary", 2, -1, 1),
        Element("binary", 1, -1, 1),  # has no zero
    )
}


@dataclass(frozen=True)
class Grid:
    """The values a matrix may take: (code - zero point) * scale, and how much one scale covers."""

    element: Element
    granularity: str  # "tensor", "channel" (one row: a token, for activations), "group" or "block"
    group_size: int | None = None  # columns of a group, or the side of a block
    symmetric: bool = True

    def tile(self, rows: int, columns: int) -> tuple[int, int]:
        """How many rows and columns share a scale."""
        if self.granularity == "tensor":
            return rows, columns
        size = self.group_size or columns
        return (size if self.granularity == "block" else 1), size

    def scale_shape(self, rows: int, columns: int) -> tuple[int, int]:
        height, width = self.tile(rows, columns)
        return -(-rows // height), -(-columns // width)


@dataclass(frozen=True)
class Scheme:
    weights: Grid
    activations: Grid | None = None
    static: bool = False  # the activations' scale is calibrated and stored; of NVFP4's, only the global one

    @property
    def signed_scales(self) -> bool:
        """Weight-only kernels multiply by whatever they are given; 8-bit ones may compare scales."""
        element = self.weights.element
        return self.activations is None and self.weights.symmetric and element.lowest != -element.highest

    @property
    def is_eight_bit(self) -> bool:
        """Whether both sides of the product are."""
        return self.activations is not None and self.weights.element.bits == 8

    def __str__(self) -> str:
        weights, size = self.weights, self.weights.group_size
        extent = {"group": f"in groups of {size}", "block": f"in {size}x{size} blocks"}
        text = f"{weights.element.name} weights {extent.get(weights.granularity, 'per ' + weights.granularity)}"
        if not weights.symmetric:
            text += " with zero points"
        if inputs := self.activations:
            per = {"tensor": "tensor", "channel": "token"}.get(inputs.granularity, f"{inputs.group_size} values")
            when = "static" if self.static and inputs.granularity == "tensor" else "dynamic"
            text += f", {when} {inputs.element.name} activations per {per}"
            if not inputs.symmetric:
                text += " with zero points"
        return text
