"""One layer's tensors in the EXL3 layout, in both directions."""

from collections.abc import Container, Mapping

import torch
from torch import Tensor

from ptq.formats.grid import QuantizedLayer
from ptq.formats.scheme import Scheme, trellis_grid
from ptq.formats.trellis import MULTIPLIERS, TILE, TrellisTensor, padded_size, rate_of
from ptq.util.messages import PtqError

METHOD = "exl3"
RINGS, INPUT_SCALES, OUTPUT_SCALES = "trellis", "suh", "svh"
SIGNS = {INPUT_SCALES: "su", OUTPUT_SCALES: "sv"}  # what early files have in their place
MARKED_CODEBOOKS = ("mul1", "mcg")  # a tensor of that name says so; without one, it is "3inst"
EXL3_SUFFIXES = (RINGS, *SIGNS, *SIGNS.values(), *MARKED_CODEBOOKS)
RATES = (1, 1.5, 2, 2.5, 3, 3.5, 4, 5, 6, 7, 8)


def exl3_keys(name: str, stored: Container[str]) -> dict[str, str]:
    """By suffix, those of a layer's keys that are stored."""
    return {suffix: f"{name}.{suffix}" for suffix in EXL3_SUFFIXES if f"{name}.{suffix}" in stored}


def exl3_bits(bits: int, rows: int, columns: int) -> int:
    """The size of a layer's rings, scales and marker."""
    rows, columns = padded_size(rows), padded_size(columns)
    return bits * rows * columns + 16 * (rows + columns) + 32


def _marker(codebook: str) -> Tensor:
    return torch.tensor(MULTIPLIERS[codebook]).int()


def encode_exl3(weight: TrellisTensor) -> dict[str, Tensor]:
    tensors = {RINGS: weight.codes.contiguous(), INPUT_SCALES: weight.input_scales, OUTPUT_SCALES: weight.scales}
    if weight.codebook in MARKED_CODEBOOKS:
        tensors[weight.codebook] = _marker(weight.codebook)
    return tensors


def _checked(name: str, tensors: Mapping[str, Tensor], suffix: str, dtype: torch.dtype, *shape: int) -> Tensor:
    """The kernels trust these shapes."""
    tensor = tensors.get(suffix)
    if tensor is None:
        raise PtqError(f"{name}.{suffix} is missing. The checkpoint is incomplete.")
    if tensor.dtype != dtype or tensor.shape != shape:
        raise PtqError(
            f"{name}.{suffix} is {tensor.dtype} {list(tensor.shape)}, but the model's config asks for "
            f"{dtype} {list(shape)}. The checkpoint does not match its config."
        )
    return tensor


def _scales(name: str, tensors: Mapping[str, Tensor], suffix: str, size: int) -> Tensor:
    if suffix in tensors or SIGNS[suffix] not in tensors:
        return _checked(name, tensors, suffix, torch.float16, size)
    words = _checked(name, tensors, SIGNS[suffix], torch.int16, size // 16)
    is_negative = words[:, None] >> torch.arange(16, device=words.device) & 1
    return (1 - 2 * is_negative).flatten().half()


def _codebook(name: str, tensors: Mapping[str, Tensor]) -> str:
    marked = [codebook for codebook in MARKED_CODEBOOKS if codebook in tensors]
    for codebook in marked:
        marker = tensors[codebook]
        if len(marked) > 1 or marker.numel() != 1 or marker.item() % 2**32 != MULTIPLIERS[codebook]:
            raise PtqError(f"{name}.{codebook} names a codebook that ptq does not know.")
    return marked[0] if marked else "3inst"


def decode_exl3(name: str, tensors: Mapping[str, Tensor], rows: int, columns: int) -> QuantizedLayer:
    """The inverse of `encode_exl3`. `name` is for messages."""
    rate = rate_of(tensors[RINGS]) if RINGS in tensors and tensors[RINGS].dim() else RATES[0]
    if rate not in RATES:
        raise PtqError(f"{name}.{RINGS} has {rate:g} bits per weight, which ptq cannot run.")
    outputs, inputs = padded_size(rows), padded_size(columns)
    weight = TrellisTensor(
        grid=trellis_grid(rate),
        codes=_checked(name, tensors, RINGS, torch.int16, inputs // TILE, outputs // TILE, int(16 * rate)),
        scales=_scales(name, tensors, OUTPUT_SCALES, outputs),
        input_scales=_scales(name, tensors, INPUT_SCALES, inputs),
        unpadded_shape=(rows, columns),
        codebook=_codebook(name, tensors),
    )
    return QuantizedLayer(Scheme(weight.grid), weight)
