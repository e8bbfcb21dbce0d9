"""No matrix stays in 16 bits because llama.cpp wants it moved, and what came in MXFP4 stays exact."""

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import ptq
from tests.export.gguf.models import TEXT, largest_difference, run_llama_cpp, save_model, write_unquantized
from tests.export.gguf.test_converter import convert, tensors_of
from tests.export.gguf.test_llama_cpp import QUANTIZED_TOLERANCE, RTN, as_ptq_reads_it, save_without_routing, types_in
from tests.tiny import gap, logits, stock, update_json

FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


@pytest.mark.llama_cpp
@pytest.mark.slow
@pytest.mark.parametrize(("family", "moved"), [("qwen3_5_text", "ssm_out"), ("deepseek_v3", "attn_k_b")])
def test_a_moved_matrix_is_quantized_and_the_file_is_no_larger(family, moved, tmp_path):
    source = save_without_routing(tmp_path / "in", family)
    (tmp_path / "text.txt").write_text(TEXT * 4)
    settings = {"dataset": tmp_path / "text.txt", "samples": 4, "seq_len": 64, "device": "cpu", "tune": 2}
    result = ptq.quantize(source, tmp_path / "out", weights="q5_k_m", **settings)
    ours, theirs = tmp_path / "out" / result["file"], tmp_path / "theirs.gguf"
    run_llama_cpp("quantize", write_unquantized(source, tmp_path / "a.gguf"), theirs, "q5_k_m", 1)
    assert types_in(ours)[f"blk.0.{moved}.weight"].name.startswith("Q")
    assert ours.stat().st_size <= theirs.stat().st_size
    as_validated = as_ptq_reads_it(ours, source)
    assert largest_difference(ours, as_validated) < QUANTIZED_TOLERANCE
    original = logits(stock(source))
    assert gap(logits(as_validated), original) < 1.2 * gap(logits(as_ptq_reads_it(theirs, source)), original)


def store_experts_in_mxfp4(source):
    """Returns their values, as [experts, out, in]."""
    tensors, values = load_file(source / "model.safetensors"), {}
    for key in [key for key in tensors if key.endswith(("gate_up_proj", "down_proj"))]:
        experts, columns, rows = tensors.pop(key).shape
        blocks = torch.randint(256, (experts, rows, columns // 32, 16), dtype=torch.uint8)
        scales = torch.randint(119, 123, blocks.shape[:-1], dtype=torch.uint8)
        tensors |= {f"{key}_blocks": blocks, f"{key}_scales": scales}
        codes = torch.stack([blocks & 15, blocks >> 4], -1).flatten(-2).long()
        values[key] = (FP4[codes] * 2.0 ** (scales.float()[..., None] - 127)).flatten(-2)
    save_file(tensors, source / "model.safetensors", {"format": "pt"})
    update_json(source / "config.json", quantization_config={"quant_method": "mxfp4"})
    return values


@pytest.mark.llama_cpp
def test_mxfp4_experts_stay_exact_unless_the_mix_is_smaller(tmp_path):
    source = save_model(tmp_path / "in", "gpt_oss", num_experts_per_tok=4, dtype=torch.bfloat16)
    values = store_experts_in_mxfp4(source)
    path = tmp_path / "a" / ptq.quantize(source, tmp_path / "a", weights="q8_0", **RTN)["file"]
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    for role, key, rows in (("down", "down_proj", slice(None)), ("up", "gate_up_proj", slice(1, None, 2))):
        tensor = stored[f"blk.1.ffn_{role}_exps.weight"]
        assert tensor.tensor_type.name == "MXFP4"
        expected = values[f"model.layers.1.mlp.experts.{key}"][:, rows]
        np.testing.assert_array_equal(gguf.dequantize(tensor.data, tensor.tensor_type), expected)
    run_llama_cpp("bench", "-m", path, "-p", 4, "-n", 0, "-r", 1, "-t", 1)
    path = tmp_path / "b" / ptq.quantize(source, tmp_path / "b", weights="q2_k", **RTN)["file"]
    assert types_in(path)["blk.1.ffn_up_exps.weight"].name == "Q2_K"


def add_draft_layer(source):
    """A copy of the last block, with other values."""
    tensors = load_file(source / "model.safetensors")
    last = {key.replace("model.layers.1.", "mtp.layers.0."): value for key, value in tensors.items()}
    tensors |= {key: value * 0.9 for key, value in last.items() if key.startswith("mtp.")}
    tensors["mtp.fc.weight"] = 0.05 * torch.randn(256, 512)
    for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        tensors[f"mtp.{name}.weight"] = 0.1 * torch.randn(256)
    save_file(tensors, source / "model.safetensors", {"format": "pt"})
    update_json(source / "config.json", mtp_num_hidden_layers=1, full_attention_interval=2)


@pytest.mark.llama_cpp
@pytest.mark.converter
@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_5_moe_text"])
def test_a_draft_layer_is_kept_as_the_converter_keeps_it_and_is_quantized(family, tmp_path):
    source = save_without_routing(tmp_path / "in", family)
    add_draft_layer(source)
    theirs = convert(source, tmp_path / "theirs.gguf", "qwen35")
    torch.testing.assert_close(tensors_of(write_unquantized(source, tmp_path / "a.gguf")), tensors_of(theirs))
    result = ptq.quantize(source, tmp_path / "out", weights="q8_0", **RTN | {"validate": True, "seq_len": 16})
    path = tmp_path / "out" / result["file"]
    assert types_in(path)["blk.2.nextn.eh_proj.weight"].name == "Q8_0"
    assert largest_difference(path, as_ptq_reads_it(path, source)) < QUANTIZED_TOLERANCE
    drafting = ("--spec-type", "draft-mtp", "-p", "The owner", "-n", 8, "-t", 1, "--single-turn")
    run_llama_cpp("cli", "-m", path, *drafting, "--grammar", "root ::= [a-z]+")  # it stops at broken UTF-8
