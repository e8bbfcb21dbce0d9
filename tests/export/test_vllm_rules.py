"""What the plan says of vLLM, and the grids that vLLM keeps. benchmarks/vllm_check.py asks vLLM itself."""

import json
import re

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForImageTextToText

import ptq
from tests.tiny import BASE, gap, save_tiny, tensors_in

RTN = {"method": "rtn", "validate": False, "device": "cpu"}
HEAD = {"layers": {"lm_head": {"bits": 4}}}


def quantization_config(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


@pytest.mark.parametrize(
    ("family", "settings", "obstacle"),
    [
        ("qwen3_moe", {}, None),
        ("qwen3_moe", {"method": "fp8", "static": True}, None),
        ("qwen3_moe", {"method": "fp8", "static": True, "granularity": "channel"}, "static with one scale"),
        ("qwen3_moe", {"method": "fp8", "granularity": "tensor"}, "static with one scale"),
        ("qwen3_moe", {"weights": "fp8"}, "only with FP8 activations"),
        ("qwen3_moe", {"method": "int8", "granularity": "tensor"}, "only per channel"),
        ("qwen3_moe", {"bits": 4, "activations": "int8"}, "W4A8 experts with INT8"),
        ("qwen3_moe", {"group_size": 16}, None),
        ("qwen3_moe", {"granularity": "channel"}, "--moe-backend marlin"),
        ("qwen3_next", HEAD, "no quantized head"),
        ("bloom", {}, "reorders Bloom's attention"),
        ("deepseek_v3", {"kv_cache": "fp8"}, None),
        ("gpt2", {}, None),
    ],
    ids=str,
)
def test_what_vllm_cannot_serve_gets_a_warning_and_no_command(family, settings, obstacle, tmp_path):
    plan = ptq.quantize(save_tiny(tmp_path / "in", family), tmp_path / "out", dry_run=True, **settings)
    assert any(command["words"][:2] == ["vllm", "serve"] for command in plan["commands"]) == (obstacle is None)
    if obstacle:
        assert obstacle in plan["runtimes"]["vllm"]
        assert f"vLLM cannot serve it: {plan['runtimes']['vllm']}." in plan["notes"]


@pytest.mark.parametrize(
    ("settings", "condition"),
    [
        ({"bits": 3}, "Humming"),
        ({"weights": "fp8"}, "needs an NVIDIA GPU for FP8 weights"),
        ({"bits": 4, "activations": "fp8"}, "needs a Hopper GPU"),
        ({"bits": 4, "activations": "int8"}, "INT8 activations unrounded"),
        ({"weights": "mxfp4"}, "MXFP4 too on Blackwell"),
    ],
    ids=str,
)
def test_hardware_conditions_are_in_the_plan_and_the_card(settings, condition, tmp_path):
    source = save_tiny(tmp_path / "in", dtype=torch.bfloat16, num_key_value_heads=4)
    assert condition in str(ptq.quantize(source, tmp_path / "out", dry_run=True, **RTN | settings)["conditions"])
    ptq.quantize(source, tmp_path / "out", **RTN | settings)
    assert condition in (tmp_path / "out" / "README.md").read_text()


def test_layers_that_share_an_input_share_their_width(tmp_path, quick):
    source = save_tiny(tmp_path / "in", "qwen3_next")
    ptq.quantize(source, tmp_path / "out", target_bits=4.5, **quick | RTN)
    tensors = tensors_in(tmp_path / "out")
    words = {key: tensor.shape[1] for key, tensor in tensors.items() if key.endswith("_packed") and "down" not in key}
    assert len(set(words.values())) > 1
    assert len({count for key, count in words.items() if ".in_proj_" in key}) == 1


def test_a_copied_matrix_is_ignored(tmp_path):
    source = save_tiny(tmp_path / "in")
    extra = {"mtp.fc.weight": torch.ones(128, 256), "mtp.layers.0.mlp.up_proj.weight": torch.ones(256, 128)}
    save_file(tensors_in(source) | extra, source / "model.safetensors", {"format": "pt"})
    ptq.quantize(source, tmp_path / "out", **RTN)
    assert {"mtp.fc", "mtp.layers.0.mlp.up_proj"} <= set(quantization_config(tmp_path / "out")["ignore"])


def test_a_multimodal_models_packed_head_is_found_under_any_prefix(tmp_path):
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = AutoConfig.for_model("llava", text_config=dict(BASE), vision_config=vision, tie_word_embeddings=False)
    source = save_tiny(tmp_path / "in", model=AutoModelForImageTextToText.from_config(config))
    ptq.quantize(source, tmp_path / "out", **RTN | HEAD)
    targets = [
        target
        for group in quantization_config(tmp_path / "out")["config_groups"].values()
        for target in group["targets"]
    ]
    assert any(target.startswith("re:") and re.match(target[3:], "language_model.lm_head") for target in targets)


@pytest.mark.parametrize("method", ["rtn", "auto"])
def test_w4a8_scales_survive_rounding_to_e4m3_under_a_channel_scale(method, tmp_path, quick):
    source = save_tiny(tmp_path / "in", dtype=torch.bfloat16, intermediate_size=1024, num_hidden_layers=1)
    ptq.quantize(source, tmp_path / "out", bits=4, activations="fp8", **quick | {"method": method})
    scales = tensors_in(tmp_path / "out")["model.layers.0.mlp.down_proj.weight_scale"].float()
    channel_scales = scales.amax(1, keepdim=True) / 448
    served = ((scales / channel_scales).to(torch.float8_e4m3fn).float() / 8).to(torch.float8_e4m3fn)
    assert (scales != scales[:, :1]).any()
    torch.testing.assert_close(served.float() * 8 * channel_scales, scales, rtol=1e-6, atol=0)


@pytest.mark.parametrize(("setting", "are_powers"), [(None, True), ("free", False)])
def test_fp8_blocks_have_the_scales_that_deepgemm_keeps(setting, are_powers, llama, tmp_path):
    ptq.quantize(llama, tmp_path, **RTN | {"method": "fp8", "granularity": "block", "block_scales": setting})
    scales = torch.cat([value.flatten() for key, value in tensors_in(tmp_path).items() if key.endswith("_scale")])
    assert (scales.frexp().mantissa == 0.5).all() == are_powers


def test_w4a8_runs_with_each_product_rounded_to_fp8_as_in_vllm(tmp_path):
    source = save_tiny(tmp_path / "in", dtype=torch.bfloat16, intermediate_size=1024, num_hidden_layers=1)
    result = ptq.quantize(source, tmp_path / "out", bits=4, activations="fp8", **RTN)
    tensors = {key.rpartition(".")[2]: value for key, value in tensors_in(tmp_path / "out").items() if "down" in key}
    codes = (tensors["weight_packed"][..., None] >> torch.arange(0, 32, 4) & 15).flatten(1) - 8
    scales = tensors["weight_scale"].float().repeat_interleave(128, 1)
    units = scales.amax(1, keepdim=True) / 56
    expected = (codes * (scales / units)).to(torch.float8_e4m3fn).float() * units
    assert gap(codes * scales, expected) > 0.01
    for backend in ("cpu", "reference"):
        layer = ptq.load(tmp_path / "out", device="cpu", backend=backend).model.layers[0].mlp.down_proj
        assert gap(layer(torch.eye(1024)).T, expected) < 1e-6
    assert "leaves out one rounding" in str(result["conditions"])


@pytest.mark.parametrize(
    ("settings", "scheme", "fault"),
    [
        ({}, "groups of 256", None),
        ({"method": "fp8"}, "per channel", None),
        ({"group_size": 128}, "groups of 128", "router weights twice"),
        ({"format": "gptq"}, "groups of 128", "router weights twice"),
        ({"weights": "nvfp4"}, "nvfp4", "router weights twice"),
        ({"symmetric": False}, "zero points", "not their zero points"),
    ],
    ids=str,
)
def test_llama_4_avoids_what_vllm_gets_wrong_or_stops_it(settings, scheme, fault, tmp_path):
    source = save_tiny(tmp_path / "in", "llama4_text", hidden_size=256, head_dim=64, num_key_value_heads=4)
    result = ptq.quantize(source, tmp_path / "out", **RTN | settings)
    assert scheme in result["scheme"]
    stopper = json.loads((tmp_path / "out" / "config.json").read_text()).get("head_dtype")
    if fault:
        assert fault in stopper
        assert fault in result["runtimes"]["vllm"]
    else:
        assert (stopper, result["runtimes"]["vllm"]) == (None, None)
    assert ("--moe-backend triton" in (tmp_path / "out" / "README.md").read_text()) == (not settings)


@pytest.mark.parametrize(
    ("settings", "place"),
    [({"weights": "mxfp4"}, "On Blackwell"), ({"method": "fp8", "block_scales": "free"}, "DeepGEMM")],
    ids=str,
)
def test_what_vllm_rounds_again_on_some_gpus_is_validated_too(settings, place, tmp_path, quick):
    source = save_tiny(tmp_path / "in", num_key_value_heads=4)
    result = ptq.quantize(source, tmp_path / "out", **quick | RTN | settings | {"validate": True})
    (caveat,) = (line for line in result["caveats"] if place in line)
    assert 1.1 < float(caveat.rpartition(" ")[2].rstrip(".")) / result["validation"]["kl"] < 4
