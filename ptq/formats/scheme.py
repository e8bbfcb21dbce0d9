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

    @property
    def is_float(self) -> bool:
        return self.exponent_bits > 0

    @property
    def mantissa_bits(self) -> int:
        return self.bits - 1 - self.exponent_bits

    @property
    def smallest_normal(self) -> float:
        return 2.0 ** (2 - 2 ** (self.exponent_bits - 1))


ELEMENTS = {
    element.name: element
    for element in (
        *(Element(f"int{bits}", bits, -(2 ** (bits - 1)), 2 ** (bits - 1) - 1) for bits in (2, 3, 4, 8)),
        Element("fp8", 8, -448, 448, exponent_bits=4),
        Element("fp8_e5m2", 8, -57344, 57344, exponent_bits=5),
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
    static: bool = False  # the activation scale is calibrated and stored, not measured per call

    @property
    def signed_scales(self) -> bool:
        """Weight-only kernels multiply by whatever they are given; 8-bit ones may compare scales."""
        return self.activations is None and self.weights.symmetric and not self.weights.element.is_float

    def __str__(self) -> str:
        weights, size = self.weights, self.weights.group_size
        extent = {"group": f"in groups of {size}", "block": f"in {size}x{size} blocks"}
        text = f"{weights.element.name} weights {extent.get(weights.granularity, 'per ' + weights.granularity)}"
        if not weights.symmetric:
            text += " with zero points"
        if inputs := self.activations:
            per = {"tensor": "tensor", "channel": "token"}.get(inputs.granularity, f"{inputs.group_size} values")
            text += f", {'static' if self.static else 'dynamic'} {inputs.element.name} activations per {per}"
            if not inputs.symmetric:
                text += " with zero points"
        return text
