import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import ptq
from ptq.commands.inspect import inspect
from ptq.model.opening import open_unquantized
from ptq.sources.model_ref import ModelRef
from tests.test_cli import run
from tests.tiny import gap, logits, save_tiny, stock, tensors_in

STACKED = ("granitemoe", "gpt_oss", "llama4_text")


@pytest.mark.parametrize("family", STACKED)
def test_every_expert_is_solved_and_the_plan_knows_the_size(family, tmp_path, quick):
    source = save_tiny(tmp_path / "in", family, num_experts_per_tok=4)  # so that no routing can flip
    settings = quick | {"bits": 8, "effort": "low", "validate": True}
    plan = ptq.quantize(source, tmp_path / "out", dry_run=True, **settings)
    result = ptq.quantize(source, tmp_path / "out", **settings)
    assert all(tensor.dim() < 3 for tensor in tensors_in(tmp_path / "out").values())
    assert len(result["expert_tokens"]) == 2
    assert result["tensor_bytes"] == plan["tensor_bytes"]
    assert sum(kind["original_bytes"] for kind in plan["kinds"]) == plan["original_bytes"]
    assert 0 < gap(logits(ptq.load(tmp_path / "out", device="cpu")), logits(stock(source))) < 0.06
    assert inspect(ModelRef(tmp_path / "out"))["damage"] == []
    if family == "llama4_text":
        assert "groups of 256" in result["runtimes"]["vllm"]
    else:
        assert result["runtimes"]["vllm"] is None


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("granitemoe", ["block_sparse_moe.experts.3.up_proj.weight_packed", "block_sparse_moe.router.layer.weight"]),
        ("llama4_text", ["feed_forward.experts.3.gate_proj.weight_packed", "feed_forward.router.weight"]),
        ("gpt_oss", ["mlp.experts.3.w13_weight_packed", "mlp.experts.3.down_proj.bias"]),
    ],
)
def test_the_keys_are_those_that_vllm_reads(family, expected, tmp_path):
    ptq.quantize(save_tiny(tmp_path / "in", family), tmp_path / "out", method="rtn", validate=False)
    assert {f"model.layers.1.{key}" for key in expected} <= tensors_in(tmp_path / "out").keys()


def test_ignored_experts_stay_stacked_and_the_run_says_so_first_and_last(tmp_path):
    source = save_tiny(tmp_path / "in", "granitemoe")
    done = run("quantize", source, "-o", tmp_path / "out", "--method", "rtn", "--no-validate", "--ignore", "experts")
    assert "Most weights stay unquantized" in done.stderr.splitlines()[0]
    assert "Most weights stay unquantized" in done.stdout.splitlines()[-1]
    result = json.loads((tmp_path / "out" / "ptq.json").read_text())["result"]
    assert result["model_bits_per_weight"] == 8 * result["tensor_bytes"] / stock(source).num_parameters() > 25
    assert gap(logits(stock(tmp_path / "out")), logits(ptq.load(tmp_path / "out", device="cpu"))) < 1e-4


def test_mxfp4_experts_are_read_as_transformers_dequantizes_them(tmp_path, quick):
    source = save_tiny(tmp_path / "in", "gpt_oss", dtype=torch.bfloat16)
    tensors = {key: x.clone() for key, x in load_file(source / "model.safetensors").items()}
    expected = {}
    for key in [key for key, x in tensors.items() if x.dim() == 3]:
        experts, columns, rows = tensors.pop(key).shape
        blocks = torch.randint(256, (experts, rows, columns // 32, 16), dtype=torch.uint8)
        scales = torch.randint(118, 122, blocks.shape[:-1], dtype=torch.uint8)
        tensors |= {f"{key}_blocks": blocks, f"{key}_scales": scales}
        expected[key] = convert_moe_packed_tensors(blocks, scales)
    save_file(tensors, source / "model.safetensors")
    config = json.loads((source / "config.json").read_text()) | {"quantization_config": {"quant_method": "mxfp4"}}
    (source / "config.json").write_text(json.dumps(config))
    assert all(x.equal(expected[key]) for key, x in open_unquantized(ModelRef(source)).read(expected).items())
    result = ptq.quantize(source, tmp_path / "out", bits=8, **quick | {"validate": True})
    assert result["original_bytes"] == sum(x.nbytes for x in tensors.values())
    assert result["validation"]["kl"] < 0.01


@pytest.mark.gpu
@pytest.mark.parametrize("family", STACKED)
def test_the_grouped_kernel_agrees_with_the_reference(family, tmp_path):
    source = save_tiny(tmp_path / "in", family, dtype=torch.bfloat16, num_experts_per_tok=4)
    ptq.quantize(source, tmp_path / "out", method="rtn", validate=False)
    packed = ptq.load(tmp_path / "out", backend="cuda")
    assert "PackedExperts" in str(packed)
    assert gap(logits(packed), logits(ptq.load(tmp_path / "out", device="cpu"))) < 0.04
