"""The shapes of layers. No torch here."""

import math
from collections.abc import Iterable, Mapping

Shapes = Mapping[str, tuple[int, int]]  # layer -> (out_features, in_features)


def weight_count(shapes: Shapes, layers: Iterable[str] | None = None) -> int:
    return sum(math.prod(shapes[name]) for name in (shapes if layers is None else layers))


def largest_input_size(shapes: Shapes) -> int:
    return max(in_features for _, in_features in shapes.values())
