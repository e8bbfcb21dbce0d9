"""Every kind of scheme, written by ptq and read by stock transformers."""

import json
import re

import pytest
import torch
from transformers import AutoModelForCausalLM

import ptq
from ptq.formats.scheme import ELEMENTS, Grid
from ptq.kernels.reference import cast
from tests.tiny import gap, logits, save_tiny, stock, tensors_in, tiny_model

WEIGHT_ONLY = [
    *(
        {"method": "awq", "bits": b, "symmetric": s, "group_size": 32}
        for b in (2, 3, 4, 5, 6, 8)
        for s in (True, False)
    ),
    {"method": "rtn", "granularity": "channel"},
    {"method": "rtn", "granularity": "channel", "bits": 3, "symmetric": False, "calibrator": "percentile"},
    {"method": "gptq", "track": False, "act_order": False, "calibrator": "minmax"},
    {"method": "gptq", "calibrator": "kl", "ignore": ["mlp", "layers.0.self_attn.o_proj"]},
    {"method": "int8", "activations": "none"},
    {"method": "fp8", "activations": "none"},
    {"method": "rtn", "kv_cache": "fp8"},
    {"bits": 4, "activations": "int8"},
    {"bits": 4, "method": "fp8"},
]
EIGHT_BIT = [
    {"method": "int8"},
    {"method": "int8", "symmetric": False},
    {"method": "int8", "static": True},
    {"method": "int8", "static": True, "symmetric": False, "granularity": "tensor", "calibrator": "kl"},
    {"method": "int8", "group_size": 32},
    {"method": "fp8"},
    {"method": "fp8", "group_size": 64},
    {"method": "fp8", "group_size": 96},
    {"method": "fp8", "granularity": "tensor", "static": True, "kv_cache": "fp8"},
    {"method": "gptq", "activations": "fp8", "granularity": "block"},
    {"activations": "fp8", "granularity": "channel"},
]

FP4 = [
    *({"weights": name, "method": method} for name in ("nvfp4", "mxfp4") for method in ("auto", "awq")),
    {"weights": "mxfp4", "method": "rtn", "calibrator": "minmax"},
    {"activations": "nvfp4", "method": "gptq"},
]


def label(settings):
    return ",".join(f"{key}={value}" for key, value in settings.items())


def typical_gap(found, expected):
    """Rounded activations turn a last-place difference into a whole step, for a few tokens."""
    return ((found - expected).norm(dim=-1) / expected.norm(dim=-1)).quantile(0.25)


@pytest.mark.parametrize("settings", WEIGHT_ONLY + EIGHT_BIT, ids=label)
def test_stock_transformers_gives_our_logits(settings, llama, tmp_path, quick):
    pytest.importorskip("compressed_tensors")
    ptq.quantize(llama, tmp_path, **settings, **quick)
    ours = logits(ptq.load(tmp_path, device="cpu"))
    assert typical_gap(logits(stock(tmp_path)), ours) < 1e-4
    bound = {2: 0.9, 3: 0.6, 4: 0.4, 5: 0.2, 6: 0.1, 8: 0.2}[settings.get("bits", 8 if settings in EIGHT_BIT else 4)]
    assert 1e-3 < gap(ours, logits(stock(llama))) < bound


@pytest.mark.parametrize("settings", FP4, ids=label)
def test_stock_transformers_reads_fp4(settings, tmp_path, quick):
    pytest.importorskip("compressed_tensors")
    source = save_tiny(tmp_path / "in", dtype=torch.bfloat16)
    ptq.quantize(source, tmp_path / "out", **settings, **quick)
    ours = logits(ptq.load(tmp_path / "out", device="cpu", dtype="bfloat16"))
    lost = gap(ours, logits(stock(source)))
    assert 0.05 < lost < 0.5
    # It rounds activations in bfloat16, where values near a tie fall the other way.
    assert gap(logits(stock(tmp_path / "out", torch.bfloat16)), ours) <= (lost if "activations" in settings else 0)
    if settings.get("weights") != "mxfp4":
        tensors = tensors_in(tmp_path / "out")
        assert len({tensors[f"model.layers.0.self_attn.{x}_proj.weight_global_scale"].item() for x in "qkv"}) == 1


def test_nvfp4_activations_are_rounded_as_compressed_tensors_does():
    library = pytest.importorskip("compressed_tensors.quantization")
    x, holder = torch.randn(1, 50, 64) * torch.randn(64).exp(), torch.nn.Module()
    holder.input_global_scale, holder.quantization_status = (
        2688 / x.abs().max()[None],
        library.QuantizationStatus.FROZEN,
    )
    arguments = library.preset_name_to_scheme("NVFP4", []).input_activations
    expected = library.lifecycle.forward.forward_quantize(holder, x, "input", arguments)[0]
    torch.testing.assert_close(
        cast(x[0], Grid(ELEMENTS["nvfp4"], "group", 16), holder.input_global_scale).dequantize(), expected
    )


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_groups_of_one_sign_do_not_wrap(bits, symmetric, tmp_path, quick):
    pytest.importorskip("compressed_tensors")
    model = tiny_model(num_hidden_layers=1)
    weight = model.model.layers[0].mlp.up_proj.weight
    weight[:, :32], weight[:, 32:64] = weight[:, :32].abs() + 0.05, -weight[:, 32:64].abs() - 0.05
    settings = {"method": "rtn", "bits": bits, "group_size": 32, "symmetric": symmetric}
    ptq.quantize(save_tiny(tmp_path / "in", model=model), tmp_path / "out", **settings, **quick)
    loaded = stock(tmp_path / "out")
    assert gap(logits(loaded), logits(ptq.load(tmp_path / "out", device="cpu"))) < 1e-4
    assert gap(loaded.model.layers[0].mlp.up_proj.weight, weight) < 2 / 2**bits


@pytest.mark.parametrize("method", ["auto", "rtn"])
@pytest.mark.parametrize(("weights", "levels"), [("ternary", [-1, 0, 1]), ("binary", [-1, 1])])
def test_weights_that_are_on_the_grid_pack_without_loss(weights, levels, method, tmp_path, quick):
    model = tiny_model(dtype=torch.bfloat16)
    for weight in (p for name, p in model.named_parameters() if name.endswith("proj.weight")):
        weight.copy_(torch.tensor(levels)[torch.randint(len(levels), weight.shape)] * (0.03 + 0.03 * torch.rand(())))
    source = save_tiny(tmp_path / "in", model=model)
    result = ptq.quantize(source, tmp_path / "out", method=method, weights=weights, **quick)
    assert result["bits_per_weight"] == len(levels) - 1 + 16 / 128
    assert any("ruin a model" in note for note in result["notes"])
    assert bool(result["runtimes"]["transformers"]) == (weights == "binary")
    assert gap(logits(ptq.load(tmp_path / "out", device="cpu")), logits(stock(source))) < 1e-5


@pytest.mark.gpu
@pytest.mark.parametrize("settings", [{}, *WEIGHT_ONLY[3::3], *EIGHT_BIT, *FP4, {"weights": "binary"}], ids=label)
def test_the_kernels_score_as_the_reference_does(settings, tmp_path, quick, text):
    source = save_tiny(tmp_path / "in", dtype=torch.bfloat16)
    result = ptq.quantize(source, tmp_path / "out", **settings, **quick | {"device": "cuda", "validate": True})
    assert result["validation"]["backend"] == "cuda"
    ours, plain = (ptq.perplexity(tmp_path / "out", dataset=text, backend=b) for b in ("cuda", "reference"))
    assert ours["perplexity"] == pytest.approx(plain["perplexity"], rel=5e-3)
    assert ptq.load(tmp_path / "out").generate(
        torch.tensor([[1, 9]]).cuda(), min_new_tokens=4, max_new_tokens=4
    ).shape == (1, 6)


@pytest.mark.parametrize(
    ("settings", "announced"),
    [
        ({"method": "rtn"}, False),
        ({"method": "fp8", "activations": "none"}, False),
        ({"method": "rtn", "symmetric": False}, True),
        ({"method": "rtn", "ignore": ["experts"]}, True),
        ({"method": "fp8"}, True),
        ({"method": "int8"}, True),
        ({"method": "rtn", "weights": "nvfp4"}, True),
        ({"method": "rtn", "layers": {"layers.0.mlp": {"bits": 8}}}, True),
    ],
    ids=str,
)
def test_stock_transformers_loads_experts_rightly_or_stops_with_the_reason(settings, announced, moe, tmp_path, quick):
    result = ptq.quantize(moe, tmp_path, **settings, **quick)
    ours = logits(ptq.load(tmp_path, device="cpu"))
    assert bool(result["runtimes"]["transformers"]) == announced
    if announced:
        with pytest.raises(ValueError, match=re.escape(result["runtimes"]["transformers"])):
            stock(tmp_path)
    else:
        pytest.importorskip("compressed_tensors")
        bound = 5e-3 if settings["method"] == "fp8" else 1e-4  # transformers 5.17 dequantizes FP8 experts to bfloat16
        assert gap(logits(stock(tmp_path)), ours) < bound


@pytest.mark.parametrize("family", ["gpt2", "granitemoe", "gpt_oss"])
def test_stock_transformers_stops_where_it_would_make_up_random_weights(family, checkpoint, export):
    folder = checkpoint(family)
    with pytest.raises(ValueError, match="not for stock transformers"):
        AutoModelForCausalLM.from_pretrained(folder)
    assert logits(ptq.load(folder, device="cpu")).isfinite().all()
    assert "transformers_weights" not in (export(folder, "gptq") / "config.json").read_text()


def test_e5m2_is_announced_and_not_mistaken_for_e4m3(llama, tmp_path, quick):
    result = ptq.quantize(llama, tmp_path, method="fp8", weights="fp8_e5m2", **quick)
    assert [name for name, obstacle in result["runtimes"].items() if not obstacle] == ["ptq"]
    assert tensors_in(tmp_path)["model.layers.0.mlp.up_proj.weight"].dtype == torch.float8_e5m2
    assert json.loads((tmp_path / "config.json").read_text())["quantization_config"]["quant_method"] == "ptq"
    assert gap(logits(ptq.load(tmp_path, device="cpu")), logits(stock(llama))) < 0.3


def test_fused_layers_share_their_tensor_scales(llama, tmp_path, quick):
    ptq.quantize(llama, tmp_path, method="fp8", granularity="tensor", static=True, **quick)
    tensors = tensors_in(tmp_path)
    for members in (("self_attn.q", "self_attn.k", "self_attn.v"), ("mlp.gate", "mlp.up")):
        for leaf in ("weight_scale", "input_scale"):
            assert len({tensors[f"model.layers.1.{member}_proj.{leaf}"].item() for member in members}) == 1


def test_the_cache_scales_cover_the_values_and_are_applied(llama, tmp_path, quick):
    for name, cache in (("with", "fp8"), ("without", None)):
        ptq.quantize(llama, tmp_path / name, method="rtn", bits=8, kv_cache=cache, **quick)
    assert 1 < 448 * tensors_in(tmp_path / "with")["model.layers.0.self_attn.v_scale"] < 10
    with_cache, without = (logits(ptq.load(tmp_path / name, device="cpu")) for name in ("with", "without"))
    assert 0.003 < gap(with_cache, without) < 0.1


def test_default_sizes_adapt_and_say_so(tmp_path, quick):
    source = save_tiny(tmp_path / "in", intermediate_size=192)
    grouped, blocks = (ptq.quantize(source, tmp_path / method, method=method, **quick) for method in ("rtn", "fp8"))
    assert "groups of 64" in grouped["scheme"]
    assert "The group size is 64" in grouped["notes"][0]
    assert grouped["bits_per_weight"] == 4 + 32 / 64
    assert "per channel" in blocks["scheme"]
    assert "blocks do not fit" in blocks["notes"][0]
    with pytest.raises(ptq.PtqError, match=r"layers.0.mlp.down_proj \(192\).*--group-size 64 or 32"):
        ptq.quantize(source, tmp_path / "refused", group_size=128, **quick)
    assert not (tmp_path / "refused").exists()


def test_fp4_in_groups_of_another_size_is_refused(llama, tmp_path, quick):
    ptq.quantize(llama, tmp_path, method="rtn", weights="mxfp4", **quick)
    config = tmp_path / "config.json"
    config.write_text(config.read_text().replace('"group_size": 32', '"group_size": 16'))
    with pytest.raises(ptq.PtqError, match="mxfp4 only in groups of 32"):
        ptq.load(tmp_path, device="cpu")
