"""Codes as small unsigned fields, and rows of fields as little-endian bit streams in int32 words."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from ptq.formats.grid import code_dtype
from ptq.formats.scheme import Element
from ptq.util.numbers import ceil_div, padding_to


def _small_float_bytes(element: Element, device: torch.device) -> Tensor:
    """For each field (sign, exponent, mantissa) of FP4 or FP6, the byte that holds its value in memory."""
    steps = 2**element.mantissa_bits
    magnitudes = []
    for field in range(2 ** (element.bits - 1)):
        exponent, mantissa = divmod(field, steps)
        if exponent == 0:
            magnitudes.append(mantissa / steps)
        else:
            magnitudes.append((1 + mantissa / steps) * 2 ** (exponent - 1))
    positive = torch.tensor(magnitudes) * element.smallest_normal
    values = torch.cat([positive, -positive])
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
    field_of_byte = raw.new_zeros(256)
    field_of_byte[_small_float_bytes(element, raw.device).int()] = fields
    return field_of_byte[raw.int()]


def from_fields(fields: Tensor, element: Element) -> Tensor:
    if element.bits == 1:
        return fields.to(torch.int8) * 2 - 1
    if not element.is_float:
        return (fields - 2 ** (element.bits - 1)).view(torch.int8)
    if element.is_fp8:
        return fields.view(code_dtype(element))
    return _small_float_bytes(element, fields.device)[fields.int()].view(code_dtype(element))


def _pack_within_bytes(fields: Tensor, bits: int) -> Tensor:
    """Where no field straddles a byte, bytes can do the work in fewer passes."""
    fields = pad(fields, (0, padding_to(fields.shape[-1], 32 // bits)))
    packed, *others = fields.unflatten(-1, (-1, 8 // bits)).unbind(-1)
    for position, field in enumerate(others, 1):
        packed = packed | (field << (bits * position))
    return packed.contiguous().view(torch.int32)


def pack(fields: Tensor, bits: int, word_bits: int = 32) -> Tensor:
    """[..., n] fields as [..., ceil(n * bits / word_bits)] int32. A field may straddle two words."""
    if word_bits == 32 and 8 % bits == 0:
        return _pack_within_bytes(fields, bits)
    count = fields.shape[-1]
    period = word_bits // math.gcd(bits, word_bits)  # after this many fields the pattern repeats
    fields = pad(fields, (0, padding_to(count, period))).unflatten(-1, (-1, period))
    words = fields.new_zeros((*fields.shape[:-1], period * bits // word_bits), dtype=torch.int32)
    for index in range(period):
        word, shift = divmod(index * bits, word_bits)
        field = fields[..., index].int()
        words[..., word] |= field << shift
        if shift + bits > word_bits:
            words[..., word + 1] |= field >> (word_bits - shift)
    if word_bits < 32:
        words &= (1 << word_bits) - 1
    return words.flatten(-2)[..., : ceil_div(count * bits, word_bits)].contiguous()


def pack_bytes(fields: Tensor, bits: int) -> Tensor:
    """As `pack`, in as few uint8 as hold a row."""
    return pack(fields, bits).view(torch.uint8)[..., : ceil_div(fields.shape[-1] * bits, 8)].contiguous()


def unpack(words: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` fields of each row of 32-bit words, as uint8."""
    period = 32 // math.gcd(bits, 32)
    words_per_period = period * bits // 32
    words = pad(words, (0, padding_to(words.shape[-1], words_per_period))).unflatten(-1, (-1, words_per_period))
    fields = words.new_empty((*words.shape[:-1], period), dtype=torch.uint8)
    for index in range(period):
        word, shift = divmod(index * bits, 32)
        low_bits = min(bits, 32 - shift)
        field = (words[..., word] >> shift) & ((1 << low_bits) - 1)
        if low_bits < bits:
            field |= (words[..., word + 1] & ((1 << (bits - low_bits)) - 1)) << low_bits
        fields[..., index] = field
    return fields.flatten(-2)[..., :count]
