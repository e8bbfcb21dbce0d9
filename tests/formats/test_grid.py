from dataclasses import replace

import pytest
import torch

from ptq.formats.compressed_config import encode_config, find_scheme
from ptq.formats.compressed_layer import decode_layer, encode_layer, layer_bits, layer_bytes
from ptq.formats.grid import QuantizedLayer, code_dtype, minmax_qparams, quantize_matrix, round_to_element_
from ptq.formats.packing import from_fields, to_fields
from ptq.formats.scales import ScaleCodec, scale_codec
from ptq.formats.scheme import ELEMENTS, Grid, Scheme
from ptq.util.messages import PtqError


def minmax(weight, grid, dtype=torch.bfloat16, signed=False):
    return quantize_matrix(weight, grid, *minmax_qparams(weight, grid, scale_codec(grid.element, dtype), signed))


@pytest.mark.parametrize("name", ["fp8", "fp8_e5m2"])
def test_floats_round_as_torch_does(name):
    element, dtype = ELEMENTS[name], code_dtype(ELEMENTS[name])
    levels = torch.arange(256, dtype=torch.uint8).view(dtype).float()
    levels = levels[levels.isfinite()].unique()
    values = torch.cat([levels, (levels[1:] + levels[:-1]) / 2, torch.randn(9999) * torch.randn(9999).mul(5).exp()])
    expected = values.clamp(element.lowest, element.highest).to(dtype).float()
    assert torch.equal(round_to_element_(values, element), expected)


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("nvfp4", [0, 0.5, 1, 1.5, 2, 3, 4, 6]),
        ("fp6", [n / 8 for n in (*range(16), *range(16, 32, 2), *range(32, 64, 4))]),
        ("ternary", [0, 1]),
        ("binary", [1]),
    ],
)
def test_small_grids_round_to_the_nearest_level_and_keep_it_as_a_field(name, sizes):
    element, levels, values = ELEMENTS[name], torch.tensor([*sizes, *(-size for size in sizes)]), torch.randn(9999) * 3
    codes = round_to_element_(values.clone(), element)
    assert torch.equal(codes, levels[(values[:, None] - levels).abs().argmin(1)].float())
    fields = to_fields(codes, element)
    assert fields.max() < 2**element.bits
    assert torch.equal(from_fields(fields, element).float(), codes)
    if element.is_float:
        assert to_fields(torch.tensor(sizes), element).tolist() == list(range(len(sizes)))


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize("symmetric", [True, False])
def test_minmax_errs_by_half_a_step_and_keeps_zero(bits, symmetric):
    weight = torch.randn(6, 96)
    weight[0], weight[1], weight[2], weight[:, 5] = weight[0].abs() + 1, -weight[1].abs() - 1, 0, 0
    quantized = minmax(weight, Grid(ELEMENTS[f"int{bits}"], "group", 32, symmetric), torch.float32)
    assert ((quantized.dequantize() - weight).abs() <= 0.5001 * quantized.scales.repeat_interleave(32, 1)).all()
    assert not quantized.dequantize()[weight == 0].any()


def test_a_signed_scale_makes_the_largest_magnitude_exact():
    weight = torch.tensor([[2.0, -1.0], [-2.0, 1.0]])
    assert torch.equal(minmax(weight, Grid(ELEMENTS["int4"], "channel"), signed=True).dequantize(), weight)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_scales_survive_storage(dtype):
    scales = ScaleCodec(dtype).snap(torch.tensor([0.0, 1e-12, -0.123456, 1e9]))
    assert torch.equal(scales.to(dtype).float(), scales)
    assert (scales != 0).all() & scales.isfinite().all() & (scales[2] < 0)


GRIDS = [
    *(Grid(ELEMENTS[f"int{b}"], "group", 32, symmetric) for b in (2, 3, 4, 5, 6, 8) for symmetric in (True, False)),
    Grid(ELEMENTS["int3"], "channel", None, False),
    Grid(ELEMENTS["fp8"], "block", 64),
    Grid(ELEMENTS["fp8_e5m2"], "tensor"),
    *(Grid(ELEMENTS[name], "group", 32) for name in ("fp6", "binary", "mxfp4")),
    Grid(ELEMENTS["nvfp4"], "group", 16),
]


@pytest.mark.parametrize("scheme", [Scheme(grid) for grid in GRIDS], ids=str)
def test_layers_and_configs_round_trip(scheme):
    element = scheme.weights.element
    weight = minmax(torch.randn(77, 96) + torch.randn(77, 1) * 3, scheme.weights)
    if scale_codec(element).has_global_scale:
        weight = replace(weight, scales=weight.scales / 3, global_scale=torch.tensor(3.0))
    tensors = encode_layer(QuantizedLayer(scheme, weight), torch.bfloat16)
    config = encode_config({scheme: ["Linear"]}, ["lm_head"], kv_cache=False)
    assert (find_scheme(config, ["a.b"]), find_scheme(config, ["lm_head"])) == (scheme, None)
    assert torch.equal(decode_layer("a.b", tensors, scheme, 77, 96).weight.dequantize(), weight.dequantize())
    size = 8 * sum(tensor.nbytes for key, tensor in tensors.items() if key != "weight_shape")
    assert 0 <= size - layer_bits(scheme, 77, 96, torch.bfloat16) < 3 * 32  # zero points fill up their last words
    assert layer_bytes(scheme, 77, 96, torch.bfloat16) == sum(tensor.nbytes for tensor in tensors.values())


@pytest.mark.parametrize("key", ["weight_packed", "weight_scale", "weight_zero_point"])
def test_a_wrong_shape_is_named_before_a_kernel_could_see_it(key):
    scheme = Scheme(GRIDS[1])
    tensors = encode_layer(QuantizedLayer(scheme, minmax(torch.randn(64, 96), scheme.weights)), torch.bfloat16)
    with pytest.raises(PtqError, match=f"a.b.{key} is"):
        decode_layer("a.b", tensors | {key: tensors[key][:-1]}, scheme, 64, 96)
