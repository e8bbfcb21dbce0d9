"""Round, as they are written, the matrices that the solver does not: tables, transposes, and layers never run."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ptq.formats.gguf_blocks import pack_blocks
from ptq.formats.gguf_types import GGUF_TYPES
from ptq.formats.grid import QuantizedTensor, QuantSpec, code_dtype, round_to_element_
from ptq.formats.packing import to_fields
from ptq.formats.scales import scale_codec
from ptq.formats.scheme import MXFP4
from ptq.methods.rounding import quantizer_for

WEIGHTS_AT_ONCE = 2**20
E8M0_BIAS = 127
LARGEST_FP4_EXPONENT = 2


def _mxfp4_blocks(rows: Tensor) -> Tensor:
    """Values that were in MXFP4 come back exactly. A block is a scale, then its two halves' codes side by side."""
    groups = rows.unflatten(1, (-1, MXFP4.group_size))
    exponents = (groups.abs().amax(2, keepdim=True).frexp().exponent - 1 - LARGEST_FP4_EXPONENT).clamp(
        min=1 - E8M0_BIAS
    )
    low, high = to_fields(round_to_element_(groups / exponents.float().exp2(), MXFP4), MXFP4).chunk(2, 2)
    return torch.cat([(exponents + E8M0_BIAS).to(torch.uint8), low | high << 4], 2).flatten(1)


def _blocks(rows: Tensor, kind: str) -> Tensor:
    if kind == MXFP4.name:
        return _mxfp4_blocks(rows)
    grid = GGUF_TYPES[kind].grid
    has_longer_side = grid.symmetric and grid.element.lowest != -grid.element.highest
    spec = QuantSpec(grid, scale_codec(grid.element), signed_scales=has_longer_side)
    codes, qparams = quantizer_for(spec).nearest(rows[None], [len(rows)], torch.ones_like(rows[:1]))
    scales, zeros, *units = qparams.map(lambda table: table[0])
    return pack_blocks(QuantizedTensor(grid, codes[0].to(code_dtype(grid.element)), scales, zeros, None, *units))


def rounded_blocks(matrix: Tensor, kind: str, device: torch.device) -> Iterator[Tensor]:
    """Of some rows at a time."""
    for rows in matrix.flatten(0, -2).split(max(1, WEIGHTS_AT_ONCE // matrix.shape[-1])):
        yield _blocks(rows.to(device, torch.float32), kind).cpu()
