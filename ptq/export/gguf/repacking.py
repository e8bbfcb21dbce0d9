"""Integer weights as the GGUF types that hold their codes unchanged."""

from collections.abc import Iterable

import torch
from torch import Tensor

from ptq.export.repacking import MisfitError, cast_scales
from ptq.formats.gguf_blocks import pack_blocks
from ptq.formats.gguf_types import GGUF_TYPES
from ptq.formats.grid import QuantizedLayer, QuantizedTensor, expand_to_groups
from ptq.formats.scheme import Scheme

BLOCK_SIZE = 32
# By the element, and whether it is symmetric.
SAME_CODES = {
    ("int4", True): "q4_0",
    ("int4", False): "q4_1",
    ("int5", True): "q5_0",
    ("int5", False): "q5_1",
    ("int8", True): "q8_0",
}
NEAREST_MIX = {1: "q2_k", 2: "q2_k", 3: "q3_k_m", 4: "q4_k_m", 5: "q5_k_m", 6: "q6_k", 8: "q8_0"}


def _same_codes(scheme: Scheme) -> str | None:
    return SAME_CODES.get((scheme.weights.element.name, scheme.weights.symmetric))


def only_type(schemes: Iterable[Scheme]) -> str | None:
    """None unless one type holds the codes of them all."""
    names = set(map(_same_codes, schemes))
    return names.pop() if len(names) == 1 else None


def gguf_scheme(scheme: Scheme, columns: int) -> Scheme:
    grid = scheme.weights
    if grid.element.is_gguf:
        return scheme
    name = _same_codes(scheme)
    if name is None or scheme.activations or grid.columns_per_scale(columns) % BLOCK_SIZE:
        reason = f"No GGUF type has the codes of {scheme}"
        raise MisfitError(reason, f"--weights {NEAREST_MIX[grid.element.bits]}")
    return GGUF_TYPES[name].scheme


def as_blocks(name: str, layer: QuantizedLayer) -> Tensor:
    """A larger group goes as several blocks with one scale."""
    weight = layer.weight
    rows, columns = weight.codes.shape

    def by_block(table: Tensor) -> Tensor:
        return expand_to_groups(table.float(), weight.grid, rows, columns, BLOCK_SIZE)

    scales = by_block(cast_scales(name, weight.scales, torch.float16))
    zeros = None if weight.zeros is None else by_block(weight.zeros)
    return pack_blocks(QuantizedTensor(gguf_scheme(layer.scheme, columns).weights, weight.codes, scales, zeros))
