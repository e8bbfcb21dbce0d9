"""Models that are not in ptq's table, and towers, go through the converter in $LLAMA_CPP."""

import json

import pytest
import torch
from huggingface_hub import snapshot_download
from transformers import AutoConfig, AutoModelForImageTextToText

import ptq
from tests.export.gguf.models import SIZES, largest_difference, run_llama_cpp, save_model
from tests.export.gguf.test_llama_cpp import QUANTIZED_TOLERANCE, RTN
from tests.sources.test_adapters import train_adapter
from tests.tiny import stock, tiny_model, update_json


def save_unlisted(folder):
    """The converter knows a tokenizer by its tokens, so this has a real one."""
    tiny_model("olmo2", **SIZES | {"vocab_size": 49152, "num_hidden_layers": 1}).save_pretrained(folder)
    snapshot_download("HuggingFaceTB/SmolLM2-360M-Instruct", allow_patterns=["tokenizer*"], local_dir=folder)
    return folder


def test_without_a_checkout_the_refusal_says_how_to_get_one(tmp_path, monkeypatch):
    monkeypatch.delenv("LLAMA_CPP", raising=False)
    source = save_model(tmp_path / "in", "olmo2")
    with pytest.raises(ptq.PtqError, match=r"olmo2.*\n  git clone .*\n  export LLAMA_CPP="):
        ptq.quantize(source, tmp_path / "out", format="gguf", dry_run=True)
    with pytest.raises(ptq.PtqError, match="--llama-cpp should name a checkout"):
        ptq.quantize(source, tmp_path / "out", llama_cpp=tmp_path, format="gguf", dry_run=True)


def test_the_converter_gets_no_code_of_the_models_and_its_failure_is_told(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    source = save_model(tmp_path / "in", "olmo2")
    (source / "own.py").write_text("raise SystemExit")
    update_json(source / "tokenizer_config.json", auto_map={"AutoTokenizer": ["own.Tokenizer", None]})
    (tmp_path / "convert_hf_to_gguf.py").write_text(
        "import sys, pathlib\n"
        "files = list(pathlib.Path(sys.argv[1]).iterdir())\n"
        "has_code = any(file.suffix == '.py' or b'auto_map' in file.read_bytes() for file in files)\n"
        "sys.exit(f'{len(files) > 3=}, {has_code=}')"
    )
    with pytest.raises(ptq.PtqError, match=r"converter failed: len.files. > 3=True, has_code=False"):
        ptq.quantize(source, tmp_path / "out", llama_cpp=tmp_path, format="gguf", dry_run=True)


@pytest.mark.converter
@pytest.mark.llama_cpp
@pytest.mark.slow
def test_an_adapter_of_an_unlisted_model_is_merged_first(tmp_path):
    base = save_unlisted(tmp_path / "base")
    merged = train_adapter(base, tmp_path / "adapter", target_modules=["q_proj", "down_proj"])
    result = ptq.quantize(tmp_path / "adapter", tmp_path / "out", weights="q8_0", **RTN)
    path = tmp_path / "out" / result["file"]
    assert largest_difference(path, merged) < 2 * QUANTIZED_TOLERANCE < largest_difference(path, stock(base))


@pytest.mark.converter
@pytest.mark.llama_cpp
@pytest.mark.slow
def test_a_vision_model_gets_its_tower_and_sees_in_llama_cpp(tmp_path):
    source = tmp_path / "in"
    snapshot_download("HuggingFaceTB/SmolVLM-256M-Instruct", allow_patterns=["*.json", "*.txt"], local_dir=source)
    config = AutoConfig.from_pretrained(source)
    config.text_config.num_hidden_layers = config.vision_config.num_hidden_layers = 1
    AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16).save_pretrained(source)
    update_json(source / "preprocessor_config.json", size={"longest_edge": 512})
    result = ptq.quantize(source, tmp_path / "out", weights="q8_0", **RTN)
    files = ("-m", tmp_path / "out" / result["file"], "--mmproj", tmp_path / "out" / "mmproj-F16.gguf")
    (tmp_path / "grey.ppm").write_bytes(b"P6 32 32 255 " + bytes([128] * 3 * 32 * 32))
    run_llama_cpp("mtmd-cli", *files, "--image", tmp_path / "grey.ppm", "-p", "What is it?", "-n", 2, "-t", 1)
    assert "--mmproj" in (tmp_path / "out" / "README.md").read_text()
    assert "mmproj-F16.gguf" in json.loads((tmp_path / "out" / "ptq.json").read_text())["files"]


@pytest.mark.converter
@pytest.mark.llama_cpp
@pytest.mark.slow
def test_a_setting_that_llama_cpp_ignores_is_refused_in_the_plan(tmp_path):
    source = save_unlisted(tmp_path / "in")
    update_json(source / "config.json", hidden_act="relu")
    with pytest.raises(ptq.PtqError, match=r"llama\.cpp computes other logits"):
        ptq.quantize(source, tmp_path / "out", format="gguf", dry_run=True)
