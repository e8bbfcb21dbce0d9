"""--gguf-template finds by value what the listed architectures declare, and serves one that is not listed."""

import gguf
import numpy as np
import pytest
import torch

import ptq
from ptq.export.gguf.architectures import ARCHITECTURES, Architecture
from tests.export.gguf.models import (
    MODELS,
    SIZES,
    TEXT,
    largest_difference,
    save_model,
    tokenizer_of,
    write_unquantized,
)
from tests.export.gguf.test_llama_cpp import QUANTIZED_TOLERANCE, as_ptq_reads_it
from tests.sources.test_adapters import train_adapter
from tests.tiny import gap, tiny_model

RTN = {"method": "rtn", "validate": False}


@pytest.fixture
def awq(tmp_path):
    """It changes norms and biases too."""
    (tmp_path / "text.txt").write_text(TEXT * 9)
    return {"method": "awq", "dataset": str(tmp_path / "text.txt"), "samples": 4, "seq_len": 64, "weights": "q4_k_m"}


def content_of(folder):
    reader = gguf.GGUFReader(next(folder.glob("*.gguf")))
    fields = {key: (field.types, field.contents()) for key, field in reader.fields.items()}
    return fields, {tensor.name: (tensor.tensor_type, tensor.data.tobytes()) for tensor in reader.tensors}


def save(model, folder):
    model.save_pretrained(folder)
    tokenizer_of("gpt-2").save_pretrained(folder)
    return folder


def rewrite(path, name, change):
    tensor = next(tensor for tensor in gguf.GGUFReader(path, "r+").tensors if tensor.name == name)
    tensor.data[:] = change(tensor.data).copy()
    return path


@pytest.mark.parametrize(
    "family",
    ["llama", *(pytest.param(each, marks=pytest.mark.slow) for each in ("qwen3_moe", "gemma3_text", "phi3", "gpt2"))],
)
def test_a_template_gives_the_file_that_the_declaration_does(family, awq, tmp_path):
    source = save_model(tmp_path / "in", family, dtype=torch.bfloat16)
    template = write_unquantized(source, tmp_path / "a.gguf")
    declared = ptq.quantize(source, tmp_path / "declared", **awq)
    matched = ptq.quantize(source, tmp_path / "matched", gguf_template=template, **awq)
    assert content_of(tmp_path / "matched") == content_of(tmp_path / "declared")
    assert matched["validation"] == declared["validation"]


@pytest.mark.llama_cpp
def test_an_architecture_that_is_not_listed(awq, tmp_path, monkeypatch):
    source = save_model(tmp_path / "in", "olmo2")
    with monkeypatch.context() as patch:  # in place of llama.cpp's converter
        patch.setitem(ARCHITECTURES, "olmo2", Architecture("olmo2", lambda _: {}))
        template = write_unquantized(source, tmp_path / "a.gguf")
    result = ptq.quantize(source, tmp_path / "out", gguf_template=template, **awq)
    path = tmp_path / "out" / result["file"]
    assert largest_difference(path, as_ptq_reads_it(path, source, template)) < QUANTIZED_TOLERANCE
    scored = ptq.perplexity(path, reference=source, gguf_template=template, dataset=awq["dataset"], seq_len=64)
    assert scored["kl"] == pytest.approx(result["validation"]["kl"], rel=0.5)


def test_what_matches_nothing_is_rounded_as_it_is_and_nothing_is_scaled_into_it(awq, tmp_path):
    source, name = save_model(tmp_path / "in"), "blk.1.ffn_down.weight"
    template = rewrite(write_unquantized(source, tmp_path / "a.gguf"), name, lambda values: np.roll(values, 1))
    with pytest.raises(ptq.PtqError, match="AWQ cannot scale"):
        ptq.quantize(source, tmp_path / "out", gguf_template=template, **awq)
    notes = ptq.quantize(source, tmp_path / "out", gguf_template=template, **awq | {"method": "auto"})["notes"]
    assert any(f"cannot follow {name} back" in note for note in notes)
    assert any("no AWQ scaling" in note for note in notes)
    (tensor,) = (each for each in gguf.GGUFReader(next(tmp_path.glob("out/*.gguf"))).tensors if each.name == name)
    expected = torch.frombuffer(bytearray(content_of(tmp_path)[1][name][1]), dtype=torch.float32)
    assert 0 < gap(torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type)).flatten(), expected) < 0.1


def test_equal_values_are_settled_by_position_and_name_or_refused(tmp_path):
    model = tiny_model("llama", **SIZES | MODELS["llama"][1])
    model.model.embed_tokens.weight[7] = model.model.embed_tokens.weight[9]
    block = model.model.layers[0]
    block.input_layernorm.weight.copy_(block.post_attention_layernorm.weight)
    source = save(model, tmp_path / "in")
    ptq.quantize(source, tmp_path / "declared", format="gguf", **RTN)
    ptq.quantize(source, tmp_path / "matched", gguf_template=write_unquantized(source, tmp_path / "a.gguf"), **RTN)
    assert content_of(tmp_path / "matched") == content_of(tmp_path / "declared")

    block.self_attn.q_proj.weight[3] = block.self_attn.q_proj.weight[5]  # both of which move
    template = write_unquantized(save(model, source), tmp_path / "a.gguf")
    with pytest.raises(ptq.PtqError, match=r"blk.0.attn_q.weight .* more than one way"):
        ptq.quantize(source, tmp_path / "out", gguf_template=template, dry_run=True)


def test_a_wrong_template_is_refused(tmp_path):
    source = save_model(tmp_path / "in")
    other = tiny_model("llama", **SIZES | MODELS["llama"][1])
    for parameter in other.parameters():
        parameter *= 1.01
    quantized = tmp_path / "q" / ptq.quantize(source, tmp_path / "q", format="gguf", **RTN)["file"]
    for template, message in (
        (write_unquantized(save(other, tmp_path / "other"), tmp_path / "a.gguf"), "this very model"),
        (quantized, "has quantized tensors"),
        (source / "config.json", "no GGUF file"),
        (tmp_path / "missing.gguf", "There is no file"),
    ):
        with pytest.raises(ptq.PtqError, match=message):
            ptq.quantize(source, tmp_path / "out", gguf_template=template, dry_run=True)


@pytest.mark.parametrize("modules", [["q_proj", "down_proj"], ["down_proj"]], ids=str)
def test_the_template_of_an_adapters_base_is_refused(modules, tmp_path):
    base = save_model(tmp_path / "base")
    train_adapter(base, tmp_path / "adapter", target_modules=modules)
    template = write_unquantized(base, tmp_path / "a.gguf")
    with pytest.raises(ptq.PtqError, match=r"does not hold .*_proj"):
        ptq.quantize(tmp_path / "adapter", tmp_path / "out", gguf_template=template, dry_run=True)
