"""Rows of small unsigned fields as little-endian bit streams in int32 words."""

import math

import torch
from torch import Tensor


def pack(fields: Tensor, bits: int, word_bits: int = 32) -> Tensor:
    """[..., n] fields as [..., ceil(n * bits / word_bits)] int32. A field may straddle two words."""
    count = fields.shape[-1]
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
