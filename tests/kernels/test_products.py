"""Each kernel against a dense float64 product, on shapes either side of every tile's edge."""

import pytest
import torch

from ptq.formats.compressed import Layer
from ptq.formats.grid import Quantized, code_dtype, nearest_
from ptq.formats.scheme import ELEMENTS, Grid, Scheme
from ptq.kernels import eight_bit, reference
from ptq.kernels.linear import QuantizedLinear
from tests.tiny import gap

pytestmark = pytest.mark.gpu
INT8, FP8, E5M2 = ELEMENTS["int8"], ELEMENTS["fp8"], ELEMENTS["fp8_e5m2"]
TOLERANCE = {torch.bfloat16: 4e-3, torch.float16: 6e-4}  # about twice the rounding of the output


def random_layer(scheme, rows, columns, dtype):
    grid, element = scheme.weights, scheme.weights.element

    def integers(shape):
        return torch.randint(element.lowest, element.highest + 1, shape).float()

    codes = torch.randn(rows, columns) * min(90, element.highest) if element.is_float else integers((rows, columns))
    codes = nearest_(codes, element)
    scales = (torch.rand(grid.scale_shape(rows, columns)) + 0.5) / codes.std() / columns**0.5
    if not scheme.activations:
        scales *= torch.randn_like(scales).sign()
    zeros = None if grid.symmetric else integers(scales.shape).cuda()
    weight = Quantized(grid, codes.to(code_dtype(element)).cuda(), scales.to(dtype).cuda(), zeros)
    if not scheme.static:
        return Layer(scheme, weight)
    zero = None if scheme.activations.symmetric else torch.tensor([-9], dtype=torch.int8).cuda()
    return Layer(scheme, weight, torch.tensor([3 / scheme.activations.element.highest]).to(dtype).cuda(), zero)


def check(scheme, dtype, shapes, token_counts, slack=1):
    for index, (rows, columns) in enumerate(shapes):
        layer = random_layer(scheme, rows, columns, dtype)
        bias = torch.nn.Parameter(torch.randn(rows, dtype=dtype, device="cuda")) if index % 2 == 0 else None
        module = QuantizedLinear(layer, bias, dtype, "cuda")
        weight = layer.weight.dense(torch.float32 if scheme.activations else dtype).double()
        for tokens in token_counts:
            x = torch.randn(tokens, columns, device="cuda").add(0.3).to(dtype)
            rounded = x
            if scheme.activations:
                stored = (None if t is None else t.cpu() for t in (layer.input_scale, layer.input_zero))
                rounded = reference.cast(x.cpu(), scheme.activations, *stored).dense().cuda()
            expected = rounded.double() @ weight.T + (0 if bias is None else bias.double())
            torch.full((tokens, rows), torch.nan, dtype=dtype, device="cuda")  # poisons what the output will reuse
            found = module(x)
            assert gap(found, expected) < slack * TOLERANCE[dtype], (rows, columns, tokens)
            assert (found - expected).abs().max() < 10 * slack * TOLERANCE[dtype] * expected.abs().max()
            assert torch.equal(found, module(x))


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("group", [32, 64, 128, None])
def test_four_bits(group, symmetric, dtype):
    shapes = [(192, 576), (576, 192), (1, 64), (77, 1536)] if group != 128 else [(192, 640), (1, 128), (77, 1536)]
    shapes += [] if group else [(33, 100), (16, 72)]
    grid = Grid(ELEMENTS["int4"], "group" if group else "channel", group, symmetric)
    check(Scheme(grid), dtype, shapes, [1, 8, 9, 17, 33, 128, 129])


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
def test_other_widths(grid, dtype):
    check(Scheme(grid), dtype, [(200, 576), (48, 96)], [1, 33, 129])


@pytest.mark.parametrize("shape", [(4100, 4224), (9000, 2176), (20000, 256)])
def test_tilings_of_large_layers(shape):
    check(Scheme(Grid(ELEMENTS["int4"], "group", 128)), torch.bfloat16, [shape], [1, 16, 40])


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
]


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("scheme", EIGHT_BIT, ids=str)
def test_eight_bits(scheme, dtype):
    shapes = [(192, 576), (264, 1280), (7, 96)] + ([] if scheme.weights.group_size else [(40, 100)])
    check(scheme, dtype, shapes, [1, 9, 64, 65, 257], slack=2 if scheme.weights.element.is_float else 1)


@pytest.mark.parametrize("scheme", [EIGHT_BIT[1], EIGHT_BIT[4], EIGHT_BIT[6]], ids=str)
def test_more_tiles_than_multiprocessors(scheme):
    check(scheme, torch.bfloat16, [(2440, 640)], [2200])


@pytest.mark.parametrize("scheme", [EIGHT_BIT[1], EIGHT_BIT[5], EIGHT_BIT[6], EIGHT_BIT[9]], ids=str)
def test_the_paths_of_older_cards(scheme, monkeypatch):
    monkeypatch.setattr(eight_bit, "lacks_fp8", lambda _: True)
    monkeypatch.setattr(eight_bit, "is_hopper", lambda _: False)
    check(scheme, torch.float16, [(200, 640)], [3, 100, 257])


@pytest.mark.parametrize("emulated", [False, True])
@pytest.mark.parametrize("grid", [Grid(INT8, "channel"), Grid(FP8, "channel"), Grid(FP8, "group", 128)])
def test_cast_gives_the_reference_codes(grid, emulated, monkeypatch):
    monkeypatch.setattr(eight_bit, "lacks_fp8", lambda _: emulated)
    x = (torch.randn(9, 14336) * torch.randn(9, 14336).mul(3).exp()).bfloat16()
    x[3] = 0
    codes, scales, _ = eight_bit.cast(x.cuda(), None, grid.element.is_float, grid.group_size or 0, True)
    expected = reference.cast(x, grid)
    assert torch.equal(scales.T.cpu(), expected.scales)
    assert torch.equal(codes.cpu().view(expected.codes.dtype).float(), expected.codes.float())


@pytest.mark.parametrize("scheme", [Scheme(Grid(ELEMENTS["int4"], "group", 32)), EIGHT_BIT[0]], ids=str)
def test_awkward_inputs(scheme):
    module = QuantizedLinear(random_layer(scheme, 64, 128, torch.float16), None, torch.float16, "cuda")
    x = torch.randn(2, 3, 260, device="cuda").half()
    for view in (x[..., 1:129], x[..., :256:2], x.flatten()[1:129]):
        assert torch.equal(module(view), module(view.clone(memory_format=torch.contiguous_format)))
    assert module(x[:0, :, :128]).shape == (0, 3, 64)
    with pytest.raises(ValueError, match="float32"):
        module(x[..., :128].float())


@pytest.mark.parametrize("scheme", [Scheme(Grid(ELEMENTS["int4"], "group", 32)), EIGHT_BIT[6]], ids=str)
def test_chained_in_a_graph_and_compiled(scheme):
    layers = (QuantizedLinear(random_layer(scheme, 256, 256, torch.half), None, torch.half, "cuda") for _ in range(4))
    chain, x = torch.nn.Sequential(*layers), torch.randn(2, 256, device="cuda").half()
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
