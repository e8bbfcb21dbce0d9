"""Each path through the GEMM kernels once, on shapes so small that compute-sanitizer finishes."""

import pytest
import torch

from ptq.kernels import gemm
from ptq.kernels.linear import KernelLinear
from ptq.kernels.tiling import Tiling
from tests.kernels.layers import random_layer
from tests.kernels.test_gemm import EIGHT_BIT, SOME, W1A1, W4A16, check, compare, dense_gemm

pytestmark = pytest.mark.gpu
INT8, FP8_BLOCKS, W4A8, TERNARY = (EIGHT_BIT[index] for index in (1, 6, 11, 14))


@pytest.fixture(autouse=True)
def on_hopper():
    if not gemm.is_hopper(torch.device("cuda", 0)):
        pytest.skip("these paths are Hopper's")


@pytest.mark.parametrize(
    ("scheme", "tiling"),
    [
        (W4A16, Tiling(8, 3, 3)),
        (W4A16, Tiling(16, 1, 2)),
        (W4A16, Tiling(32, 1, 2, 5)),
        (W4A16, Tiling(64, 3, 2)),
        (W4A16, Tiling(128, 2, 1)),
        (W4A16, Tiling(128, 1, 1, 3)),
        (SOME[1], Tiling(256, 1, 1)),
        (INT8, Tiling(16, 2, 2)),
        (FP8_BLOCKS, Tiling(32, 2, 2)),
        (W4A8, Tiling(128, 1, 1)),
        (TERNARY, Tiling(8, 1, 2)),
    ],
    ids=str,
)
def test_tilings(scheme, tiling, monkeypatch):
    monkeypatch.setattr(gemm, "plan_run", lambda problem: gemm._gemm_run(problem, tiling))
    check(scheme, torch.bfloat16, [(201, 1536)], [tiling.tokens - 1])


@pytest.mark.parametrize("scheme", [INT8, FP8_BLOCKS], ids=str)
def test_large_gemm(scheme, monkeypatch):
    monkeypatch.setattr(gemm, "plan_run", gemm._large_gemm_run)
    check(scheme, torch.bfloat16, [(200, 1024)], [130])


def test_older_gpus(monkeypatch):
    monkeypatch.setattr(gemm, "is_hopper", lambda _: False)
    monkeypatch.setattr(gemm, "plan_run", gemm.plan_run.__wrapped__)
    check(W4A16, torch.float16, [(201, 1536)], [3, 130])


def test_binary():
    check(W1A1, torch.bfloat16, [(201, 700)], [3, 70])


def test_experts():
    layers = [random_layer(W4A16, 72, 384, torch.half) for _ in range(3)]
    x = torch.randn(9, 384, device="cuda").half()
    expected = torch.cat([dense_gemm(x[:4], layers[0]), dense_gemm(x[4:], layers[2])])
    ends = torch.tensor([4, 4, 9], dtype=torch.int32, device="cuda")
    compare(KernelLinear([[layer] for layer in layers], None, torch.half), [x, ends], expected, 1)
