"""Weights on a bit-shift trellis, as EXL3 stores them.

Each 16 x 16 tile is a ring of bits, to which each weight adds a *symbol* of a few bits. The 16 bits that end with it
are its *state*, and its value is a pseudo-random Gaussian function of that. With Q for those values, the weight is
diag(output scales) · H · Q · H · diag(input scales), where H mixes each run of 128 channels.
"""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import pad

from ptq.formats.grid import QuantizedTensor
from ptq.formats.packing import pack
from ptq.util.numbers import padding_to

STATE_BITS = 16
TILE = 16
RING = TILE * TILE
HADAMARD = 128
MULTIPLIERS = {"3inst": 89226354, "mcg": 0xCBAC1FED, "mul1": 0x83DCD12D}  # of each codebook's hash
CODEBOOK = "mul1"  # the one that ptq writes
WEIGHTS_AT_ONCE = 2**24  # decoding holds several copies of them


def padded_size(size: int) -> int:
    return size + padding_to(size, HADAMARD)


def padded(values: Tensor, dimensions: int = 1, fill: float = 0) -> Tensor:
    """With its last dimensions filled up to whole runs of channels."""
    sizes = reversed(values.shape[-dimensions:])
    return pad(values, [side for size in sizes for side in (0, padding_to(size, HADAMARD))], value=fill)


def _halves(patterns: Tensor | int) -> Tensor:
    """The float16 numbers that have these low 16 bits, in float64."""
    return torch.as_tensor(patterns).to(torch.int16).view(torch.float16).double()


@cache
def state_values(codebook: str, device: torch.device) -> Tensor:
    """The value of each state, in float16."""
    with torch.device("cpu"), torch.inference_mode(False):
        hashes = torch.arange(2**STATE_BITS) * MULTIPLIERS[codebook]
        if codebook == "mul1":
            byte_sums = sum((hashes >> shift) & 0xFF for shift in (0, 8, 16, 24))
            values = (1024 + byte_sums) * _halves(0x1EEE) + _halves(0xC931)
        else:
            hashes += 64248484 if codebook == "3inst" else 0
            pairs = (hashes & 0x8FFF8FFF) ^ 0x3B603B60
            values = _halves(pairs) + _halves(pairs >> 16)
        return values.to(device, torch.float16)


@cache
def ring_places(device: torch.device) -> Tensor:
    """Where each position of a ring lies in its flattened [out, in] tile. It is the order that tensor cores take."""
    with torch.inference_mode(False):
        positions = torch.arange(RING, device=device)
        lane, index = positions // 8, positions % 8
        return TILE * (lane // 4 + 8 * (index // 4)) + 2 * (lane % 4) + index % 2 + 8 * (index // 2 % 2)


@cache
def _hadamard(device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        matrix = torch.ones(1, 1, device=device)
        while len(matrix) < HADAMARD:
            matrix = torch.cat([torch.cat([matrix, matrix], 1), torch.cat([matrix, -matrix], 1)])
        return matrix


def mix(matrix: Tensor) -> Tensor:
    """H · matrix · H, which is its own inverse."""
    hadamard = _hadamard(matrix.device).to(matrix.dtype)
    by_columns = (matrix.unflatten(-1, (-1, HADAMARD)) @ hadamard).flatten(-2)
    return (hadamard @ by_columns.unflatten(-2, (-1, HADAMARD))).flatten(-3, -2).div_(HADAMARD)


def pack_rings(symbols: Tensor, bits: int) -> Tensor:
    """From uint8 [..., out, in] to int16 [..., in / 16, out / 16, 16 · bits]."""
    tiles = symbols.unflatten(-1, (-1, TILE)).unflatten(-3, (-1, TILE)).movedim(-2, -4).flatten(-2)
    # A ring's first bit is its first word's highest, which is the usual packing backwards.
    backwards = tiles[..., ring_places(symbols.device).flip(0)]
    words = pack(backwards.flatten(0, -2), bits).flip(-1)
    return words.view(*tiles.shape[:-1], -1).view(torch.int16)


def rate_of(rings: Tensor) -> float:
    """Bits per weight. At a half rate, symbols of two sizes take turns."""
    return 16 * rings.shape[-1] / RING


def unpack_states(rings: Tensor) -> Tensor:
    """From int16 [in / 16, out / 16, 16 · rate] to int32 [out, in]."""
    stream = rings.contiguous().view(torch.uint8).unflatten(-1, (-1, 4)).flip(-1).flatten(-2).int()
    three_bytes = stream << 16 | stream.roll(-1, -1) << 8 | stream.roll(-2, -1)
    ends = ((ring_places(rings.device).argsort() + 1) * rate_of(rings)).int()
    starts = (ends - STATE_BITS) % (8 * stream.shape[-1])
    states = three_bytes[..., starts // 8] >> (8 - starts % 8) & 0xFFFF
    return states.unflatten(-1, (TILE, TILE)).permute(1, 2, 0, 3).flatten(2).flatten(0, 1)


@dataclass(frozen=True, kw_only=True)
class TrellisTensor(QuantizedTensor):
    """Its `codes` are the rings, and its `scales` those of the outputs. All are padded."""

    input_scales: Tensor
    unpadded_shape: tuple[int, int]
    codebook: str = CODEBOOK

    @property
    def shape(self) -> tuple[int, int]:
        return self.unpadded_shape

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        values = state_values(self.codebook, self.codes.device)
        rows_at_once = padded_size(max(1, WEIGHTS_AT_ONCE // len(self.input_scales)))
        parts = []
        for rings, scales in zip(
            self.codes.split(rows_at_once // TILE, 1), self.scales.split(rows_at_once), strict=True
        ):
            weight = mix(values[unpack_states(rings)].float()).mul_(scales[:, None]).mul_(self.input_scales)
            parts.append(weight[:, : self.shape[1]].to(dtype))
        return torch.cat(parts)[: self.shape[0]]
