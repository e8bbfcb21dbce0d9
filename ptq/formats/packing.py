"""Codes as small unsigned fields, and rows of fields as little-endian bit streams in int32 words."""

import math

import torch
from torch import Tensor

from ptq.formats.grid import code_dtype
from ptq.formats.scheme import Element


def _small_floats(element: Element, device: torch.device) -> Tensor:
    """For each field (sign, exponent, mantissa), the byte that holds its value in memory."""
    steps = 2**element.mantissa_bits
    pairs = (divmod(field, steps) for field in range(2 ** (element.bits - 1)))
    sizes = [(1 + m / steps) * 2 ** (e - 1) if e else m / steps for e, m in pairs]
    values = torch.tensor([*sizes, *(-size for size in sizes)]) * element.smallest_normal
    return values.to(code_dtype(element)).view(torch.uint8).to(device)


def to_fields(codes: Tensor, element: Element) -> Tensor:
    """Integers have 2^(bits-1) added, floats keep their bits, and binary is 1 for +1."""
    if element.bits == 1:
        return (codes > 0).to(torch.uint8)
    raw = codes.to(code_dtype(element)).view(torch.uint8)
    if not element.is_float:
        return raw + 2 ** (element.bits - 1)
    if element.is_fp8:
        return raw
    fields = torch.arange(2**element.bits, dtype=torch.uint8, device=raw.device)
    return raw.new_zeros(256).index_put_((_small_floats(element, raw.device).int(),), fields)[raw.int()]


def from_fields(fields: Tensor, element: Element) -> Tensor:
    if element.bits == 1:
        return fields.to(torch.int8) * 2 - 1
    if not element.is_float:
        return (fields - 2 ** (element.bits - 1)).view(torch.int8)
    raw = fields if element.is_fp8 else _small_floats(element, fields.device)[fields.int()]
    return raw.view(code_dtype(element))


def pack(fields: Tensor, bits: int, word_bits: int = 32) -> Tensor:
    """[..., n] fields as [..., ceil(n * bits / word_bits)] int32. A field may straddle two words."""
    count = fields.shape[-1]
    if word_bits == 32 and 8 % bits == 0:  # no field straddles a byte, so bytes can do the work in fewer passes
        first, *rest = (
            torch.nn.functional.pad(fields, (0, -count % (32 // bits))).unflatten(-1, (-1, 8 // bits)).unbind(-1)
        )
        for place, field in enumerate(rest, 1):
            first = first | field << bits * place
        return first.contiguous().view(torch.int32)
    period = word_bits // math.gcd(bits, word_bits)  # after this many fields the pattern repeats
    fields = torch.nn.functional.pad(fields, (0, -count % period)).unflatten(-1, (-1, period))
    words = fields.new_zeros((*fields.shape[:-1], period * bits // word_bits), dtype=torch.int32)
    for index in range(period):
        word, shift = divmod(index * bits, word_bits)
        field = fields[..., index].int()
        words[..., word] |= field << shift
        if shift + bits > word_bits:
            words[..., word + 1] |= field >> (word_bits - shift)
    if word_bits < 32:
        words &= (1 << word_bits) - 1
    return words.flatten(-2)[..., : -(-count * bits // word_bits)].contiguous()


def unpack(words: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` fields of each row of 32-bit words, as uint8."""
    period = 32 // math.gcd(bits, 32)
    span = period * bits // 32
    words = torch.nn.functional.pad(words, (0, -words.shape[-1] % span)).unflatten(-1, (-1, span))
    fields = words.new_empty((*words.shape[:-1], period), dtype=torch.uint8)
    for index in range(period):
        word, shift = divmod(index * bits, 32)
        here = min(bits, 32 - shift)
        field = (words[..., word] >> shift) & ((1 << here) - 1)
        if here < bits:
            field |= (words[..., word + 1] & ((1 << (bits - here)) - 1)) << here
        fields[..., index] = field
    return fields.flatten(-2)[..., :count]
