"""Each kernel against a dense float64 GEMM, on shapes either side of every tile's edge."""

from dataclasses import replace

import pytest
import torch

from ptq.formats.scheme import ELEMENTS, Grid, Scheme
from ptq.formats.w4a8 import served_weight
from ptq.kernels import cast, gemm, reference
from ptq.kernels.linear import KernelLinear
from ptq.kernels.tiling import Tiling
from tests.kernels.layers import random_layer
from tests.tiny import gap

pytestmark = pytest.mark.gpu
INT4, INT8, FP8, E5M2 = (ELEMENTS[name] for name in ("int4", "int8", "fp8", "fp8_e5m2"))
TERNARY, BINARY = ELEMENTS["ternary"], ELEMENTS["binary"]
W1A1 = Scheme(Grid(BINARY, "channel"), Grid(BINARY, "channel"))
TOLERANCE = {torch.bfloat16: 4e-3, torch.float16: 6e-4}  # about twice the rounding of the output


def dense_gemm(x, layer):
    inputs, rounded = layer.scheme.activations, x
    if inputs and len(x):
        stored = (None if t is None else t.cpu() for t in (layer.input_scale, layer.input_zero))
        rounded = reference.cast(x.cpu(), inputs, *stored).dequantize().cuda()
    return rounded.double() @ served_weight(layer, torch.float32 if inputs else x.dtype).double().T


def compare(module, arguments, expected, slack):
    tolerance, place = slack * TOLERANCE[module.dtype], (module, arguments[0].shape)
    torch.full(expected.shape, torch.nan, dtype=module.dtype, device="cuda")  # poisons what the output will reuse
    found = module(*arguments)
    assert gap(found, expected) < tolerance, place
    assert (found - expected).abs().max() < 10 * tolerance * expected.abs().max(), place
    assert torch.equal(found, module(*arguments)), place


def check(scheme, dtype, shapes, token_counts):
    for index, (rows, columns) in enumerate(shapes):
        layer = random_layer(scheme, rows, columns, dtype)
        bias = torch.nn.Parameter(torch.randn(rows, dtype=dtype, device="cuda")) if index % 2 == 0 else None
        module = KernelLinear([[layer]], bias, dtype)
        for tokens in token_counts:
            x = torch.randn(tokens, columns, device="cuda").add(0.3).to(dtype)
            expected = dense_gemm(x, layer) + (0 if bias is None else bias.double())
            compare(module, [x], expected, 2 if scheme.activations and scheme.activations.element.is_float else 1)


@pytest.fixture(params=["this GPU", "older GPUs"])
def paths(request, monkeypatch):
    if request.param == "older GPUs":
        monkeypatch.setattr(gemm, "lacks_fp8", lambda _: True)
        monkeypatch.setattr(gemm, "is_hopper", lambda _: False)
        monkeypatch.setattr(gemm, "plan_run", gemm.plan_run.__wrapped__)


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("group", [32, 64, 128, None])
def test_four_bits(group, symmetric, dtype):
    shapes = [(192, 576), (576, 192), (1, 64), (77, 1536)] if group != 128 else [(192, 640), (1, 128), (77, 1536)]
    shapes += [] if group else [(33, 100), (16, 72)]
    grid = Grid(INT4, "group" if group else "channel", group, symmetric)
    check(Scheme(grid), dtype, shapes, [1, 8, 33, 129, 2100])


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize(
    "grid",
    [
        Grid(ELEMENTS["int2"], "group", 32, False),
        Grid(ELEMENTS["int3"], "group", 64),
        Grid(ELEMENTS["int5"], "group", 32, False),
        *(Grid(ELEMENTS[name], "group", 32) for name in ("int6", "fp6", "mxfp4", "ternary", "binary")),
        Grid(ELEMENTS["nvfp4"], "group", 16),
        Grid(ELEMENTS["int3"], "group", 16, False),
        Grid(INT8, "channel"),
        Grid(INT8, "group", 96, False),
        Grid(FP8, "block", 128),
        Grid(E5M2, "tensor"),
    ],
    ids=lambda grid: str(Scheme(grid)),
)
def test_other_bit_widths(grid, dtype, paths):
    check(Scheme(grid), dtype, [(200, 576), (48, 96)], [3, 200])


EIGHT_BIT = [
    Scheme(Grid(INT8, "channel"), Grid(INT8, "channel")),
    Scheme(Grid(INT8, "channel"), Grid(INT8, "channel", None, False)),
    Scheme(Grid(INT8, "tensor"), Grid(INT8, "tensor", None, False), static=True),
    Scheme(Grid(INT8, "group", 32), Grid(INT8, "channel")),
    Scheme(Grid(FP8, "channel"), Grid(FP8, "channel")),
    Scheme(Grid(FP8, "tensor"), Grid(FP8, "tensor"), static=True),
    Scheme(Grid(FP8, "block", 128), Grid(FP8, "group", 128)),
    Scheme(Grid(FP8, "block", 128), Grid(FP8, "channel")),
    Scheme(Grid(FP8, "block", 64), Grid(FP8, "group", 64)),
    Scheme(Grid(E5M2, "channel"), Grid(FP8, "channel")),
    Scheme(Grid(INT4, "group", 128), Grid(INT8, "channel")),
    Scheme(Grid(INT4, "group", 64), Grid(FP8, "channel")),
    Scheme(Grid(INT4, "channel"), Grid(INT8, "channel", None, False)),
    Scheme(Grid(ELEMENTS["int2"], "group", 64), Grid(INT8, "channel")),
    Scheme(Grid(TERNARY, "tensor"), Grid(INT8, "channel", None, False)),
    Scheme(Grid(INT4, "group", 128), Grid(FP8, "channel")),
    Scheme(Grid(INT4, "group", 256), Grid(FP8, "channel")),
]
W4A16 = Scheme(Grid(INT4, "group", 128))
SOME = [W4A16, Scheme(Grid(ELEMENTS["nvfp4"], "group", 16)), EIGHT_BIT[1], EIGHT_BIT[6], EIGHT_BIT[10]]


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("scheme", EIGHT_BIT, ids=str)
def test_eight_bits(scheme, dtype):
    shapes = [(192, 576), (264, 1280), (7, 96)] + ([] if scheme.weights.group_size else [(40, 100)])
    check(scheme, dtype, shapes, [1, 257])


@pytest.mark.parametrize("scheme", [*SOME, EIGHT_BIT[4], EIGHT_BIT[9], EIGHT_BIT[11], EIGHT_BIT[15]], ids=str)
def test_every_tiling(scheme, paths):
    check(scheme, torch.bfloat16, [(4100, 4224), (40000, 256)], [1, 16, 20, 64, 100])
    check(scheme, torch.bfloat16, [(2440, 640)], [600, 1100, 2000])


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize(
    "tiling",
    [
        Tiling(8, 1, 2, 100),
        Tiling(32, 1, 2, 264),
        Tiling(128, 1, 1, 131),
        Tiling(256, 1, 1, 77),
        Tiling(64, 5, 2),
        Tiling(128, 3, 1),
    ],
    ids=str,
)
def test_shared_tiles_keep_small_tokens_exact_beside_huge_ones(tiling, dtype, monkeypatch):
    if not gemm.is_hopper(torch.device("cuda", 0)):
        pytest.skip("these tilings are Hopper's")
    monkeypatch.setattr(gemm, "plan_run", lambda problem: gemm._gemm_run(problem, tiling))
    for rows in (3000, 19000 if tiling.tokens > 32 else 2200):  # with 19,000 a whole wave comes first
        layer = random_layer(W4A16, rows, 2304, dtype)
        x = torch.randn(tiling.tokens - 1, 2304, device="cuda").to(dtype)
        x[0] *= 2000
        assert gap(KernelLinear([[layer]], None, dtype)(x)[1:], dense_gemm(x, layer)[1:]) < TOLERANCE[dtype]


@pytest.mark.parametrize("scheme", SOME, ids=str)
def test_experts(scheme, paths):
    stacks = [[random_layer(scheme, 72, 384, torch.half) for _ in range(2)] for _ in range(37)]
    module = KernelLinear(stacks, None, torch.half)
    for counts in (torch.eye(37)[35], torch.rand(37) * 1.5, torch.rand(37) ** 4 * 400):
        counts = counts.int()
        x = torch.randn(counts.sum(), 384, device="cuda").half()
        parts = zip(x.split(counts.tolist()), stacks, strict=True)
        expected = torch.cat([torch.cat([dense_gemm(part, each) for each in stack], 1) for part, stack in parts])
        compare(module, [x, counts.cumsum(0).int().cuda()], expected, 2)


@pytest.mark.parametrize("dtype", TOLERANCE)
def test_binary(dtype):
    check(W1A1, dtype, [(192, 576), (7, 100), (264, 1280)], [1, 16, 257])


@pytest.mark.parametrize("weights", ["binary", "ternary", "int2"])
@pytest.mark.parametrize(("tokens", "rows", "columns"), [(1, 300, 1000), (40, 77, 2048), (700, 1000, 520)])
def test_the_lowest_formats_give_exact_integers(weights, tokens, rows, columns):
    """Every scale is one, and float16 holds each sum."""
    if weights == "binary":
        scheme = W1A1
        x = torch.randint(2, (tokens, columns)) * 2 - 1
    else:
        scheme = Scheme(Grid(ELEMENTS[weights], "channel"), Grid(INT8, "tensor"), static=True)
        x = torch.randint(-5, 6, (tokens, columns))
        x[:, :2] = torch.tensor([-128, 127])
    layer = random_layer(scheme, rows, columns, torch.half)
    weight = replace(layer.weight, scales=torch.ones_like(layer.weight.scales))
    layer = replace(layer, weight=weight, input_scale=torch.ones(1).cuda() if scheme.static else None)
    expected = x @ weight.codes.cpu().long().T
    assert expected.abs().max() <= 2048
    assert torch.equal(KernelLinear([[layer]], None, torch.half)(x.half().cuda()).cpu().long(), expected)


def test_a_gate_in_the_epilogue(paths):
    gate, value = (random_layer(W4A16, 201, 1152, torch.half) for _ in range(2))
    bias = torch.nn.Parameter(torch.randn(402, device="cuda").half())
    module = KernelLinear([[gate, value]], bias, torch.half, interleave=True)
    for tokens in (1, 100, 2000):
        x = torch.randn(tokens, 1152, device="cuda").half()
        opening = torch.nn.functional.silu(dense_gemm(x, gate) + bias[::2])
        assert gap(module.gated(x), opening * (dense_gemm(x, value) + bias[1::2])) < 2 * TOLERANCE[torch.half]
        compare(module, [x], torch.stack([dense_gemm(x, gate), dense_gemm(x, value)], 2).flatten(1) + bias, 2)


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("scheme", [*SOME[:2], *EIGHT_BIT, W1A1], ids=str)
def test_input_gradients_are_a_dense_layers(scheme, dtype):
    layers = [random_layer(scheme, 200, 384, dtype) for _ in range(3)]
    weights = [served_weight(layer) for layer in layers]
    x = torch.randn(9, 384, device="cuda", dtype=dtype, requires_grad=True)
    upstream = torch.randn(9, 200, device="cuda", dtype=dtype)
    ends = torch.tensor([4, 4, 9], dtype=torch.int32, device="cuda")
    with torch.enable_grad():
        (plain,) = torch.autograd.grad(KernelLinear([layers[:1]], None, dtype)(x), x, upstream)
        (routed,) = torch.autograd.grad(KernelLinear([[layer] for layer in layers], None, dtype)(x, ends), x, upstream)
    assert gap(plain, upstream.float() @ weights[0]) < 4 * TOLERANCE[dtype]
    expected = torch.cat([upstream[:4].float() @ weights[0], upstream[4:].float() @ weights[2]])
    assert gap(routed, expected) < 4 * TOLERANCE[dtype]


@pytest.mark.parametrize("emulated", [False, True])
@pytest.mark.parametrize("grid", [Grid(INT8, "channel"), Grid(FP8, "channel"), Grid(FP8, "group", 128)])
def test_cast_gives_the_reference_codes(grid, emulated, monkeypatch):
    monkeypatch.setattr(cast, "lacks_fp8", lambda _: emulated)
    x = (torch.randn(9, 14336) * torch.randn(9, 14336).mul(3).exp()).bfloat16()
    x[3] = 0
    codes, scales, _ = cast.cast(x.cuda(), None, None, grid.element.is_float, grid.group_size or 0, True)
    expected = reference.cast(x, grid)
    assert torch.equal(scales.T.cpu(), expected.scales)
    assert torch.equal(codes.cpu().view(expected.codes.dtype).float(), expected.codes.float())


@pytest.mark.parametrize("scheme", [Scheme(Grid(INT4, "group", 32)), EIGHT_BIT[0]], ids=str)
def test_awkward_inputs(scheme):
    module = KernelLinear([[random_layer(scheme, 64, 128, torch.float16)]], None, torch.float16)
    x = torch.randn(2, 3, 260, device="cuda").half()
    for view in (x[..., 1:129], x[..., :256:2], x.flatten()[1:129]):
        assert torch.equal(module(view), module(view.clone(memory_format=torch.contiguous_format)))
    assert module(x[:0, :, :128]).shape == (0, 3, 64)
    with pytest.raises(ValueError, match="float32"):
        module(x[..., :128].float())


@pytest.mark.parametrize("scheme", [Scheme(Grid(INT4, "group", 32)), EIGHT_BIT[6]], ids=str)
def test_chained_in_a_graph_and_compiled(scheme):
    layers = (KernelLinear([[random_layer(scheme, 1024, 1024, torch.half)]], None, torch.half) for _ in range(4))
    chain, x = torch.nn.Sequential(*layers), torch.randn(2, 1024, device="cuda").half()
    chain(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = chain(x)
    x.normal_()
    graph.replay()
    expected = x
    for layer in chain:
        expected = layer(expected)
        torch.cuda.synchronize()
    assert torch.equal(replayed, expected)
    assert torch.equal(torch.compile(chain, fullgraph=True, backend="aot_eager")(x), expected)
