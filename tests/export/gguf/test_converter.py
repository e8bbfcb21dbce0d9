"""llama.cpp's own converter is the oracle for metadata, key by key. $LLAMA_CPP names a checkout."""

import json
import os
import subprocess
import sys
from copy import deepcopy

import gguf
import pytest
import torch
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

import ptq
from ptq.export.gguf.gguf_source import STACKED_ROLES
from tests.export.gguf.models import MODELS, llama_cpp_tokens, save_model, tokenizer_of, write_unquantized
from tests.tiny import stock, tiny_model, update_json

pytestmark = [pytest.mark.converter, pytest.mark.slow]
CARD = """---
license: other
license_name: tiny-terms
license_link: https://example.com/terms
language: [en, fr]
tags: [tiny]
pipeline_tag: text-generation
base_model: some-lab/Tiny-1B-v2
datasets: [some-lab/tiny-text]
---
"""
# The converter knows a tokenizer by a hash of its tokens, and no tiny one's. It is told that answer alone.
DRIVER = """
import runpy, sys
root, pre = sys.argv[1:3]
sys.path[:0] = [root, f"{root}/gguf-py"]
import conversion.base
if pre:
    conversion.base.TextModel.get_vocab_base_pre = lambda *_: pre
sys.argv = sys.argv[2:]
runpy.run_path(f"{root}/convert_hf_to_gguf.py", run_name="__main__")
"""
DRAFTING = ("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text")
OF_THE_QUANTIZATION = ("general.file_type", "general.quantization_version")


def convert(source, path, pre="", flags=()):
    command = [sys.executable, "-c", DRIVER, os.environ["LLAMA_CPP"], pre, source]
    command += ["--outtype", "f32", "--outfile", path, *flags]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    return path


def metadata_of(path):
    fields = gguf.GGUFReader(path).fields
    return {key: (field.types, field.contents()) for key, field in fields.items() if not key.startswith("GGUF.")}


def differences(ours, theirs):
    """ptq may say more than the converter, but nothing less and nothing else."""
    found, expected = metadata_of(ours), metadata_of(theirs)
    compared = expected.keys() - OF_THE_QUANTIZATION
    return {
        key: (str(found.get(key))[:200], str(expected[key])[:200])
        for key in compared
        if found.get(key) != expected[key]
    }


def tensors_of(path):
    """The converter stacks two pairs that older builds of llama.cpp take only apart, as ptq writes them."""
    tensors = {tensor.name: torch.tensor(tensor.data).squeeze() for tensor in gguf.GGUFReader(path).tensors}
    for stacked, (first, second) in STACKED_ROLES.items():
        for name in [name for name in tensors if f".{first}." in name and name.replace(first, second) in tensors]:
            parts = [tensors.pop(name), tensors.pop(name.replace(first, second))]
            tensors[name.replace(first, stacked)] = torch.cat(parts)
    return tensors


@pytest.mark.parametrize("family", MODELS)
def test_each_architecture_has_the_converters_metadata_and_tensors(family, tmp_path):
    tokenizer = deepcopy(tokenizer_of("gemma" if family == "gemma4_text" else "qwen2"))
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|turn|>"]})
    if family == "glm4_moe":  # the converter looks for the released model's tokens by name
        tokenizer.add_special_tokens({"bos_token": "[gMASK]", "unk_token": "<|endoftext|>"})
        tokenizer.add_tokens(["<|user|>", "<|observation|>"], special_tokens=True)
    unpadded = {"vocab_size": len(tokenizer)} if "gemma" in family else {}  # it trims only SentencePiece's
    source = save_model(tmp_path / "Tiny-Chat-v1", family, tokenizer, **unpadded)
    (source / "README.md").write_text(CARD)
    (source / "generation_config.json").write_text('{"do_sample": true, "temperature": 0.6, "top_k": 20}')
    if family == "glm4_moe":
        stops = tokenizer.convert_tokens_to_ids(["<|user|>", "<|observation|>"])
        update_json(source / "generation_config.json", eos_token_id=stops)
        update_json(source / "config.json", num_nextn_predict_layers=0)
    if family in DRAFTING:  # as in the released models, for the converter reads no other
        update_json(source / "config.json", full_attention_interval=2)
    update_json(source / "tokenizer_config.json", pad_token="<unk>")  # or transformers makes one up for Qwen2
    if family == "phi3":  # for which the converter otherwise wants SentencePiece's own file
        update_json(source / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    if family == "gpt2":  # as in the released model, for the converter reads no other
        update_json(source / "config.json", n_ctx=json.loads((source / "config.json").read_text())["n_positions"])
    ours = write_unquantized(source, tmp_path / "ours.gguf")
    theirs = convert(source, tmp_path / "theirs.gguf", "qwen2", ["--no-mtp"] * (family in DRAFTING))
    assert differences(ours, theirs) == {}
    torch.testing.assert_close(tensors_of(ours), tensors_of(theirs))


@pytest.mark.llama_cpp
def test_a_real_tokenizer_is_named_as_the_converter_does_and_splits_as_it_was_trained_to(tmp_path):
    source = tmp_path / "in"
    tiny_model(vocab_size=49152, num_hidden_layers=1).save_pretrained(source)
    files = ["tokenizer*", "special_tokens_map.json", "README.md"]
    snapshot_download("HuggingFaceTB/SmolLM2-360M-Instruct", allow_patterns=files, local_dir=source)
    ours = write_unquantized(source, tmp_path / "ours.gguf")
    assert differences(ours, convert(source, tmp_path / "theirs.gguf")) == {}
    text = "a\n\n1. b"
    assert llama_cpp_tokens(ours, text) == Tokenizer.from_file(str(source / "tokenizer.json")).encode(text).ids


@pytest.mark.parametrize("family", ["deepseek_v3", "qwen3_next"])
def test_a_template_with_transposed_or_converted_tensors_is_taken_only_for_its_own_model(family, tmp_path):
    source = save_model(tmp_path / "in", family)
    template = convert(source, tmp_path / "template.gguf", "gpt-2", ["--no-mtp"] * (family == "qwen3_next"))
    assert ptq.quantize(source, tmp_path / "out", gguf_template=template, dry_run=True)["layers"] > 10
    model = stock(source)
    name = "self_attn.kv_b_proj.weight" if family == "deepseek_v3" else "linear_attn.A_log"
    model.model.layers[0].get_parameter(name)[0] += 0.25
    model.save_pretrained(source)
    with pytest.raises(ptq.PtqError, match=f"does not hold .*{name}"):
        ptq.quantize(source, tmp_path / "out", gguf_template=template, dry_run=True)
