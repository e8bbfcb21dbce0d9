"""What makes a CPU quicker, against PyTorch's plain operations."""

import pytest
import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention

from ptq.kernels.cpu import reorder_linears
from ptq.kernels.cpu_attention import attend_to_cache, causal_attention
from ptq.util.torch_modes import quick_backends
from tests.tiny import gap


@pytest.mark.parametrize(("length", "key_heads"), [(1, 2), (130, 2), (300, 6)])
def test_causal_attention_and_its_gradient(length, key_heads):
    inputs = [torch.randn(2, heads, length, 8, requires_grad=True) for heads in (6, key_heads, key_heads)]
    with torch.enable_grad():
        found = causal_attention(*inputs, 0.3)
        expected = scaled_dot_product_attention(*inputs, is_causal=True, scale=0.3, enable_gqa=True)
        gradients = [torch.autograd.grad(output.square().sum(), inputs) for output in (found, expected)]
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_a_new_token_attends_only_to_the_filled_part_of_a_cache():
    query, keys, values = torch.randn(2, 6, 1, 8), torch.randn(2, 2, 16, 8), torch.randn(2, 2, 16, 8)
    expected = scaled_dot_product_attention(query, keys[:, :, :5], values[:, :, :5], scale=0.3, enable_gqa=True)
    torch.testing.assert_close(attend_to_cache(query, keys, values, 5, 0.3), expected)


def test_a_reordered_linear_gives_the_same_outputs():
    model, x = nn.Sequential(nn.Linear(48, 40)), torch.randn(3, 5, 48)
    expected = model(x)
    reorder_linears(model, ["0"])
    torch.testing.assert_close(model(x), expected)


def test_float32_products_stay_exact_under_the_quick_backends():
    a, b = torch.randn(2, 300, 300)
    before = torch.backends.mkldnn.matmul.fp32_precision
    with quick_backends():
        assert gap(a @ b, a.double() @ b.double()) < 2e-6
    assert torch.backends.mkldnn.matmul.fp32_precision == before
