"""Every kind of scheme, written by ptq and read by stock transformers."""

import json

import pytest
import torch

import ptq
from tests.tiny import gap, logits, save_tiny, stock, tensors_in

WEIGHT_ONLY = [
    *({"method": "awq", "bits": b, "symmetric": s, "group_size": 32} for b in (2, 3, 4, 8) for s in (True, False)),
    {"method": "rtn", "granularity": "channel"},
    {"method": "rtn", "granularity": "channel", "bits": 3, "symmetric": False, "calibrator": "percentile"},
    {"method": "gptq", "track": False, "act_order": False, "calibrator": "minmax"},
    {"method": "gptq", "calibrator": "kl", "ignore": ["mlp", "layers.0.self_attn.o_proj"]},
    {"method": "int8", "activations": "none"},
    {"method": "fp8", "activations": "none"},
    {"method": "rtn", "kv_cache": "fp8"},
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
    bound = {2: 0.9, 3: 0.6, 4: 0.4, 8: 0.2}[settings.get("bits", 8 if settings in EIGHT_BIT else 4)]
    assert 1e-3 < gap(ours, logits(stock(llama))) < bound


@pytest.mark.gpu
@pytest.mark.parametrize("settings", [{}, *WEIGHT_ONLY[3::3], *EIGHT_BIT], ids=label)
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
    ],
    ids=str,
)
def test_experts_load_in_stock_transformers_unless_announced(settings, announced, moe, tmp_path, quick):
    result = ptq.quantize(moe, tmp_path, **settings, **quick)
    ours = logits(ptq.load(tmp_path, device="cpu"))
    assert bool(result["runtimes"]["transformers"]) == announced
    if not announced:
        pytest.importorskip("compressed_tensors")
        assert gap(logits(stock(tmp_path)), ours) < 5e-3  # transformers 5.17 widens FP8 experts to bfloat16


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
    assert "Groups are 64 wide" in grouped["notes"][0]
    assert grouped["bits_per_weight"] == 4 + 32 / 64
    assert "per channel" in blocks["scheme"]
    assert "blocks do not fit" in blocks["notes"][0]
    with pytest.raises(ptq.PtqError, match=r"layers.0.mlp.down_proj \(192\).*--group-size 64 or 32"):
        ptq.quantize(source, tmp_path / "refused", group_size=128, **quick)
    assert not (tmp_path / "refused").exists()
