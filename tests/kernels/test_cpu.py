"""The CPU's layers against a dense float64 GEMM."""

import os
import subprocess
import sys

import pytest
import torch

from ptq.formats.scheme import ELEMENTS, Grid, Scheme
from ptq.kernels import cpu
from ptq.kernels.linear import DenseLinear, ReferenceLinear
from tests.kernels.layers import random_layer
from tests.tiny import gap

TOLERANCE = {torch.float32: 2e-6, torch.bfloat16: 8e-3, torch.float16: 1e-3}
INT4, INT8 = ELEMENTS["int4"], ELEMENTS["int8"]
GRIDS = [
    Grid(INT4, "group", 64),
    Grid(INT4, "group", 96, False),
    Grid(INT4, "group", 16),
    Grid(INT4, "channel", None, False),
    Grid(INT8, "channel"),
    Grid(INT8, "group", 32, False),
    *(Grid(ELEMENTS[name], "group", 32) for name in ("int2", "int3", "int6", "ternary", "binary")),
]


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize("grid", GRIDS, ids=lambda grid: str(Scheme(grid)))
def test_outputs_and_gradients_are_a_dense_layers(grid, dtype):
    for rows, columns in ((128, 192), (77, 576), (1, 384)):
        layer = random_layer(Scheme(grid), rows, columns, dtype, "cpu")
        weight = layer.weight.dequantize(torch.float64)
        bias = torch.nn.Parameter(torch.randn(rows, dtype=dtype))
        module = cpu.packed_class(layer.scheme, columns, dtype)(layer, bias, dtype)
        assert module(torch.empty(0, columns, dtype=dtype)).shape == (0, rows)
        for tokens in (1, 16, 17, 129):
            x = torch.randn(1, tokens, columns, dtype=dtype, requires_grad=True)
            upstream = torch.randn(1, tokens, rows, dtype=dtype)
            with torch.enable_grad():
                out = module(x)
                x_gradient, bias_gradient = torch.autograd.grad(out, (x, bias), upstream)
            assert torch.equal(out, module(x))
            assert (out - (x.double() @ weight.T + bias)).square().mean().sqrt() < 2 * TOLERANCE[dtype]
            assert gap(x_gradient, upstream.double() @ weight) < TOLERANCE[dtype]
            assert gap(bias_gradient, upstream.double().sum((0, 1))) < TOLERANCE[dtype]


@pytest.mark.slow
@pytest.mark.skipif(cpu.INT4_BLOCK_ROWS != 64, reason="needs a CPU with AVX-512")
def test_the_layout_of_older_cpus():
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", "dense_layers and int4 and bfloat16"]
    result = subprocess.run(command, env=os.environ | {"ATEN_CPU_CAPABILITY": "avx2"}, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize(
    "scheme",
    [
        Scheme(Grid(ELEMENTS["nvfp4"], "group", 16)),
        Scheme(Grid(ELEMENTS["fp8"], "block", 128), Grid(ELEMENTS["fp8"], "group", 128)),
        Scheme(Grid(INT8, "tensor"), Grid(INT8, "tensor", None, False), static=True),
    ],
    ids=str,
)
def test_other_formats_are_dequantized_once_to_the_same_result(scheme):
    layer = random_layer(scheme, 72, 256, torch.float32, "cpu")
    x = torch.randn(5, 256)
    assert cpu.packed_class(scheme, 256, torch.float32) is None
    assert gap(DenseLinear(layer, None, x.dtype)(x), ReferenceLinear(layer, None, x.dtype)(x)) < 1e-6
