import pytest
import torch

from ptq.kernels.weighing import input_gap, weigh_tokens
from tests.tiny import gap


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("columns", [8, 100, 2056])
@pytest.mark.parametrize("stack", [(), (3,)])
def test_against_float64(stack, columns, device):
    x, original = torch.randn(*stack, 5, 2, columns, device=device).bfloat16().unbind(-2)
    weights, scales = torch.rand(*stack, 5, 1, device=device), torch.rand(*stack, columns, device=device) + 0.5
    assert gap(weigh_tokens(x, weights, x.new_empty(x.shape, dtype=torch.bfloat16)), x.double() * weights) < 5e-3
    assert gap(input_gap(x, original, scales), original.double() / scales[..., None, :] - x) < 5e-3


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_small_gap_is_not_lost_to_the_scales(device):
    original, scales = torch.randn(64, 256, device=device).bfloat16(), torch.rand(256, device=device) + 0.5
    x = (original / scales + 0.01 * torch.randn_like(original)).bfloat16()
    assert gap(input_gap(x, original, scales), original.double() / scales - x) < 0.01
