"""The kernels between a block's GEMMs, against float64."""

import pytest
import torch

from ptq.kernels import block_ops
from ptq.kernels.block_ops import Norm, Rotary
from tests.kernels import plain_block_ops
from tests.tiny import gap

pytestmark = pytest.mark.gpu
TOLERANCE = {torch.bfloat16: 4e-3, torch.float16: 6e-4}


def random(dtype, *shape):
    return torch.randn(shape, device="cuda").to(dtype)


def random_cache(dtype, *sizes):
    return block_ops.Cache(*random(dtype, 2, *sizes))


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("size", [8, 576, 4096, 5120])
def test_add_norm(size, dtype):
    residual, norm = random(dtype, 2, 3, size), Norm(random(dtype, size), 0.1)
    for update in (None, random(dtype, 2, 3, size)):
        total, normed = block_ops.add_norm(residual, update, norm)
        expected_total, expected = plain_block_ops.add_norm(residual, update, norm)
        assert torch.equal(total, expected_total)
        assert gap(normed, expected) < TOLERANCE[dtype]


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("size", [8, 2048, 4872])
def test_gate(size, dtype):
    x = 30 * random(dtype, 3, 2 * size)  # some gates are past the range of exp
    gates, values = x.double().chunk(2, 1)
    assert gap(block_ops.gate(x), gates * gates.sigmoid() * values) < TOLERANCE[dtype]
    assert block_ops.gate(x[:0]).shape == (0, size)


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("head_size", block_ops.HEAD_SIZES)
def test_rope_fills_only_its_positions(head_size, dtype):
    q, k = random(dtype, 2, 5, 12 * head_size).split(9 * head_size, 2)
    v = random(dtype, 2, 5, 3 * head_size)
    rotary = Rotary(random(dtype, 1, 5, head_size), random(dtype, 1, 5, head_size), torch.arange(4, 9).cuda()[None])
    for norms in ((), (Norm(random(dtype, head_size), 0.1), Norm(random(dtype, head_size), 0.1))):
        cache = random_cache(dtype, 2, 3, 11, head_size)
        expected_cache = block_ops.Cache(*(tensor.clone() for tensor in cache))
        expected = plain_block_ops.rope(q, k, v, norms, rotary, expected_cache)
        assert gap(block_ops.rope(q, k, v, norms, rotary, cache), expected) < TOLERANCE[dtype]
        assert gap(cache.keys, expected_cache.keys) < TOLERANCE[dtype]
        assert torch.equal(cache.values, expected_cache.values)


@pytest.mark.parametrize(
    ("sequences", "heads", "kv_heads", "head_size", "capacity", "dtype"),
    [
        (1, 32, 8, 128, 600, torch.bfloat16),
        (1, 9, 3, 64, 5000, torch.float16),
        (3, 2, 1, 256, 70, torch.bfloat16),
        (2, 4, 4, 16, 9, torch.float16),
        (40, 16, 4, 128, 130, torch.bfloat16),
        (70, 6, 2, 64, 200, torch.float16),
        (150, 7, 1, 32, 65, torch.bfloat16),
    ],
)
def test_attention_reads_nothing_past_its_position(sequences, heads, kv_heads, head_size, capacity, dtype):
    cache = random_cache(dtype, sequences, kv_heads, capacity, head_size)
    queries = random(dtype, sequences, 1, heads * head_size)
    for last in (capacity - 1, capacity // 2, 1, 0):
        cache.keys[:, :, last + 1 :] = torch.nan
        cache.values[:, :, last + 1 :] = torch.nan
        arguments = (queries, cache, torch.tensor([[last]], device="cuda"), 0.3)
        found = block_ops.attend(*arguments)
        assert gap(found, plain_block_ops.attend(*arguments)) < TOLERANCE[dtype]
        assert torch.equal(found, block_ops.attend(*arguments))
