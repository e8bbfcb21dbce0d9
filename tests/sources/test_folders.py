"""A folder means to ptq what it means to transformers."""

import json
import os
import sys

import psutil
import pytest
import torch
import transformers
from safetensors.torch import save_file
from transformers import AutoConfig

import ptq
from ptq.sources.weight_files import read_headers, read_tensors
from tests.test_cli import run
from tests.tiny import (
    BASE,
    gap,
    logits,
    save_tiny,
    some_tokens,
    stock,
    tensors_in,
    tiny_model,
    tiny_tokenizer,
    update_json,
)

EXACT = {"method": "rtn", "bits": 8, "validate": False, "device": "cpu"}


def save_with_head(folder, auto_class, family="qwen3", **settings):
    config = AutoConfig.for_model(family, **BASE | settings)
    return save_tiny(folder, model=auto_class.from_config(config).eval())


@pytest.mark.parametrize("old_shards_remain", [True, False])
def test_a_whole_file_wins_over_a_stale_index(old_shards_remain, llama, tmp_path):
    old = tiny_model()
    old.model.layers[0].mlp.up_proj.weight.normal_()
    old.save_pretrained(tmp_path / "in", max_shard_size="500KB")
    for shard in () if old_shards_remain else (tmp_path / "in").glob("*.safetensors"):
        shard.unlink()
    save_file(tensors_in(llama), tmp_path / "in" / "model.safetensors", {"format": "pt"})
    tiny_tokenizer().save_pretrained(tmp_path / "in")
    ptq.quantize(tmp_path / "in", tmp_path / "out", **EXACT)
    assert gap(logits(stock(tmp_path / "out")), logits(stock(tmp_path / "in"))) < 0.05


def test_an_adapter_beside_the_weights_is_never_dropped(tmp_path):
    (save_tiny(tmp_path / "in") / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    with pytest.raises(ptq.PtqError, match="holds an adapter"):
        ptq.quantize(tmp_path / "in", tmp_path / "out", **EXACT)


@pytest.mark.parametrize(
    ("kind", "task"), [("ForSequenceClassification", "labels"), ("ForTokenClassification", "labels"), ("", "embedding")]
)
def test_another_head_keeps_working_and_gets_a_verdict(kind, task, tmp_path, quick):
    auto_class = getattr(transformers, f"AutoModel{kind}")
    source = save_with_head(tmp_path / "in", auto_class, head_dim=32, tie_word_embeddings=True)
    result = ptq.quantize(source, tmp_path / "out", bits=8, **quick | {"validate": True})
    assert result["validation"]["task"] == task
    assert 0 < result["validation"]["loss"] < 1e-3
    quantized, report = auto_class.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(report.values())
    assert gap(quantized(some_tokens())[0], auto_class.from_pretrained(source)(some_tokens())[0]) < 0.03
    with pytest.raises(ptq.PtqError, match="no language-model head"):
        ptq.perplexity(tmp_path / "out", dataset=quick["dataset"])


@pytest.mark.parametrize("auto_class", [transformers.AutoModelForMaskedLM, transformers.AutoModel])
def test_an_encoder_has_no_perplexity(auto_class, tmp_path, text):
    source = save_with_head(tmp_path / "in", auto_class, "bert")
    with pytest.raises(ptq.PtqError, match="no decoder-only language model"):
        ptq.perplexity(source, dataset=text)


def test_the_modules_of_a_sentence_transformer_are_copied(tmp_path):
    source = save_with_head(tmp_path / "in", transformers.AutoModel, head_dim=32)
    (source / "modules.json").write_text(json.dumps([{"path": path} for path in ("", "1_Pooling", "2_Dense")]))
    modules = ["1_Pooling/config.json", "2_Dense/config.json", "2_Dense/model.safetensors"]
    for name in modules:
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(json.dumps({"name": name}))
    ptq.quantize(source, tmp_path / "out", **EXACT)
    assert all((tmp_path / "out" / name).read_bytes() == (source / name).read_bytes() for name in modules)


@pytest.mark.parametrize(
    "setting", [{"attn_implementation": "flash_attention_2"}, {"return_dict": False}, {"output_hidden_states": True}]
)
def test_settings_for_running_a_model_change_nothing_and_are_kept(setting, llama, tmp_path, quick):
    update_json(save_tiny(tmp_path / "in") / "config.json", **setting)
    settings = quick | {"method": "gptq", "validate": True}
    found = ptq.quantize(tmp_path / "in", tmp_path / "out", **settings)
    assert found["validation"] == ptq.quantize(llama, tmp_path / "plain", **settings)["validation"]
    assert json.loads((tmp_path / "out" / "config.json").read_text()).items() >= setting.items()


def test_a_config_that_transformers_cannot_build_is_named(tmp_path):
    update_json(save_tiny(tmp_path / "in") / "config.json", hidden_act="unheard_of")
    with pytest.raises(ptq.PtqError, match="unheard_of"):
        ptq.quantize(tmp_path / "in", tmp_path / "out")


@pytest.mark.parametrize("setting", [{"num_beams": 3}, {"repetition_penalty": 50.0}, {"no_repeat_ngram_size": 1}])
def test_generate_is_greedy_whatever_the_generation_config(setting, llama, tmp_path):
    update_json(save_tiny(tmp_path) / "generation_config.json", **setting)
    found, expected = (
        run("generate", model, "--prompt", "w1 w2", "--tokens", 40).stdout for model in (tmp_path, llama)
    )
    assert len(set(expected.split())) < len(expected.split())  # so a penalty would show
    assert found == expected


def test_a_source_without_a_tokenizer_is_announced(tmp_path):
    tiny_model().save_pretrained(tmp_path / "in")
    assert any("no tokenizer" in note for note in ptq.quantize(tmp_path / "in", tmp_path / "out", **EXACT)["notes"])


def test_weights_in_other_formats_are_not_copied(tmp_path):
    source = save_tiny(tmp_path / "in")
    others = {"a.nemo": 9, "a.mlmodel": 9, "a.npz": 9, "a.onnx.data": 9, "a.unheard-of": 10**6}
    for name, size in (others | {"NOTICE": 9}).items():
        (source / name).write_bytes(bytes(size))
    ptq.quantize(source, tmp_path / "out", **EXACT)
    assert [name for name in [*others, "NOTICE"] if (tmp_path / "out" / name).exists()] == ["NOTICE"]


def test_bos_opens_every_window(llama, tmp_path, capsys):
    words = [f"w{number}" for number in range(30)]
    (tmp_path / "a.txt").write_text(" ".join(words))
    ptq.perplexity(llama, dataset=tmp_path / "a.txt", seq_len=11)
    assert "--bos opens every window" in capsys.readouterr().err
    rows = torch.tensor([tiny_tokenizer()(" ".join(words[start : start + 10])).input_ids for start in (0, 10, 20)])
    found = ptq.perplexity(llama, dataset=tmp_path / "a.txt", seq_len=11, bos=True)["perplexity"]
    assert found == pytest.approx(stock(llama)(rows, labels=rows).loss.exp().item(), rel=1e-4)


@pytest.mark.skipif(sys.platform != "linux", reason="needs sparse files")
def test_a_file_larger_than_memory_is_read(tmp_path):
    size = 4 * (psutil.virtual_memory().total + psutil.swap_memory().total)
    header = {
        "small": {"dtype": "BF16", "shape": [2, 2], "data_offsets": [0, 8]},
        "huge": {"dtype": "BF16", "shape": [size // 2], "data_offsets": [8, 8 + size]},
    }
    text = json.dumps(header).encode().ljust(1024)
    path = tmp_path / "model.safetensors"
    path.write_bytes(
        len(text).to_bytes(8, "little") + text + torch.ones(4).bfloat16().view(torch.uint8).numpy().tobytes()
    )
    os.truncate(path, path.stat().st_size + size)
    try:
        assert read_headers(path)["huge"].nbytes == size
        assert read_tensors({"small": path}, ["small"])["small"].tolist() == [[1, 1], [1, 1]]
    finally:
        path.unlink()


def test_files_that_are_not_mapped_give_the_same_result(moe, tmp_path, quick, monkeypatch):
    ptq.quantize(moe, tmp_path / "mapped", **quick)
    monkeypatch.setattr("ptq.sources.weight_files.MAPPED_SHARE", 0)
    ptq.quantize(moe, tmp_path / "read", **quick)
    mapped, read = (tensors_in(tmp_path / name) for name in ("mapped", "read"))
    assert mapped.keys() == read.keys()
    assert all(tensor.equal(read[key]) for key, tensor in mapped.items())


def test_headers_are_as_the_tensors_that_are_read(tmp_path):
    dtypes = (torch.float4_e2m1fn_x2, torch.float8_e8m0fnu, torch.bool, torch.bfloat16, torch.int32)
    tensors = {str(dtype): torch.zeros(4, 8, dtype=torch.uint8).view(dtype) for dtype in dtypes}
    tensors |= {"scalar": torch.tensor(1.0), "empty": torch.zeros(0, 3)}
    save_file(tensors, tmp_path / "kinds.safetensors")
    headers = read_headers(tmp_path / "kinds.safetensors")
    for key, tensor in tensors.items():
        assert (headers[key].shape, headers[key].dtype) == (tensor.shape, tensor.dtype)
