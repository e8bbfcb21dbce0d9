import pytest
import torch

from ptq.formats.packing import pack, unpack


def as_integer(words, word_bits=32):
    return sum((word % 2**word_bits) << (word_bits * index) for index, word in enumerate(words.tolist()))


@pytest.mark.parametrize("bits", range(1, 9))
@pytest.mark.parametrize("count", [1, 10, 11, 31, 32, 33, 100])
def test_a_row_is_one_little_endian_number(bits, count):
    fields = torch.randint(2**bits, (3, count), dtype=torch.uint8)
    fields[0] = 2**bits - 1
    for word_bits in (16, 32):
        words = pack(fields, bits, word_bits)
        assert words.shape == (3, -(-count * bits // word_bits))
        for row, packed in zip(fields.tolist(), words, strict=True):
            assert as_integer(packed, word_bits) == sum(field << (bits * index) for index, field in enumerate(row))
    assert torch.equal(unpack(words, bits, count), fields)
