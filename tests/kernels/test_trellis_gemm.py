"""The kernels that run a trellis, against a dense product."""

import pytest
import torch

from ptq.formats.exl3_layer import RATES
from ptq.formats.trellis import MULTIPLIERS
from ptq.kernels.trellis_linear import KernelTrellis
from tests.kernels.layers import random_trellis
from tests.tiny import gap

pytestmark = pytest.mark.gpu
TOLERANCE = {torch.float16: 1.5e-3, torch.bfloat16: 6e-3}


def layer_on_gpu(rate, rows, columns, codebook="mul1"):
    return random_trellis(rate, rows, columns, codebook, "cuda")


def dense(x, layer):
    return x.double() @ layer.weight.dequantize().double().T


@pytest.mark.parametrize(
    ("rate", "codebook"), [*((rate, "mul1") for rate in RATES), *((3, codebook) for codebook in list(MULTIPLIERS)[:2])]
)
def test_each_rate_and_codebook(rate, codebook):
    layer = layer_on_gpu(rate, 256, 1152, codebook)
    module = KernelTrellis([[layer]], None, torch.half)
    for tokens in (1, 3, 5):
        x = torch.randn(tokens, 1152, device="cuda").half()
        assert gap(module(x), dense(x, layer)) < TOLERANCE[torch.half]
    assert gap(module.dequantize(torch.float32), layer.weight.dequantize()) < TOLERANCE[torch.half]


@pytest.mark.parametrize("dtype", TOLERANCE)
def test_padded_layers_side_by_side_at_any_batch(dtype):
    layers = [layer_on_gpu(3, rows, 2600) for rows in (300, 65, 128)]
    bias = torch.randn(493, device="cuda").to(dtype)
    module = KernelTrellis([layers], bias, dtype)
    assert module(bias.new_empty(0, 2600)).shape == (0, 493)
    for tokens in (1, 2, 4, 8, 9, 17, 33, 128, 129):
        x = torch.randn(tokens, 2600, device="cuda").to(dtype)
        assert gap(module(x), torch.cat([dense(x, layer) for layer in layers], 1) + bias) < TOLERANCE[dtype]


def test_a_token_of_any_size_leaves_the_others_alone():
    layer = layer_on_gpu(3, 256, 1024)
    x = torch.randn(4, 1024, device="cuda").bfloat16()
    x[0] = 0
    x[1, 5] = torch.nan
    x[2, 700] = 1e6
    x[3] *= 1e-12
    found = KernelTrellis([[layer]], None, x.dtype)(x)
    assert not found[0].any()
    assert found[1].isnan().all()
    for token in (2, 3):
        assert gap(found[token], dense(x[token], layer)) < TOLERANCE[x.dtype]


@pytest.mark.parametrize("tokens", [1, 40, 200])
def test_a_gate_and_its_values_in_one_launch(tokens):
    gate, value = (layer_on_gpu(3, 200, 640) for _ in range(2))
    bias = torch.randn(400, device="cuda").half()
    module = KernelTrellis([[gate, value]], bias, torch.half, interleave=True)
    x = torch.randn(tokens, 640, device="cuda").half()
    gates, values = dense(x, gate) + bias[::2], dense(x, value) + bias[1::2]
    assert gap(module(x), torch.stack([gates, values], 2).flatten(1)) < TOLERANCE[torch.half]
    assert gap(module.gated(x), torch.nn.functional.silu(gates) * values) < 2 * TOLERANCE[torch.half]


@pytest.mark.parametrize("most", [1, 4, 30, 90])
def test_experts_and_their_gradient(most):
    stacks = [[layer_on_gpu(3, 96, 700) for _ in range(2)] for _ in range(35)]
    counts = torch.randint(most + 1, (35,))
    counts[[0, 33]] = 0
    x = torch.randn(int(counts.sum()), 700, device="cuda").half().requires_grad_()
    with torch.enable_grad():
        found = KernelTrellis(stacks, None, torch.half)(x, counts.cumsum(0).int().cuda())
        parts = zip(x.split(counts.tolist()), stacks, strict=True)
        expected = torch.cat([torch.cat([dense(part, layer) for layer in stack], 1) for part, stack in parts])
        gradients = [torch.autograd.grad(out.float().sin().sum(), x)[0] for out in (found, expected)]
    assert gap(found, expected) < TOLERANCE[torch.half]
    assert gap(*gradients) < 5 * TOLERANCE[torch.half]


def test_a_chain_in_a_graph_repeats_to_the_bit():
    chain = torch.nn.Sequential(*(KernelTrellis([[layer_on_gpu(3, 2048, 2048)]], None, torch.half) for _ in range(4)))
    x = torch.randn(1, 2048, device="cuda").half()
    chain(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = chain(x)
    for _ in range(20):
        x.normal_()
        graph.replay()
        assert torch.equal(out, chain(x))
