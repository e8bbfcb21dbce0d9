import json
import subprocess
import sys

import pytest
import torch
from click.testing import CliRunner

from ptq import Recipe
from ptq.cli import main
from ptq.recipe import bundled_recipes
from tests.tiny import stock, tiny_tokenizer


def run(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def data(text):
    return ["--dataset", text, "--samples", 8, "--seq-len", 32, "--device", "cpu"]


def test_help_does_not_import_torch(request):
    command = [sys.executable, "-X", "importtime", "-m", "ptq", "quantize", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True, cwd=request.config.rootpath)
    assert "--group-size" in result.stdout
    assert " click" in result.stderr
    assert " torch" not in result.stderr


def test_the_main_job_needs_no_flags(llama):
    result = run("quantize", llama, "--method", "awq")
    assert result.exit_code == 0
    assert all(word in result.stdout for word in (f"Wrote {llama.name}-W4A16", "Size", "Perplexity", "KL", "Backend"))
    assert "Calibrating on 5,120 tokens" in result.stderr


def test_flags_override_a_recipe_and_json_is_one_object(llama, data, text, tmp_path):
    (tmp_path / "mine.yaml").write_text("method: awq\nbits: 3\ngroup-size: 32\nsymmetric: false\n")
    result = json.loads(
        run("quantize", llama, "-o", "out", "--config", "mine.yaml", "--bits", 8, "--json", *data).stdout
    )
    assert (result["output"], result["scheme"]) == ("out", "int8 weights in groups of 32 with zero points")
    assert result["bits_per_weight"] == 8 + (32 + 8) / 32
    scored = json.loads(run("eval", "perplexity", "out", "--dataset", text, "--reference", llama, "--json").stdout)
    assert (
        scored.keys()
        == result["validation"].keys()
        >= {"perplexity", "tokens", "backend", "reference_perplexity", "kl"}
    )


def test_max_kl_fails_the_command_and_keeps_the_files(llama, data, tmp_path):
    result = run("quantize", llama, "-o", "out", "--config", "w4a16-fast", "--max-kl", 1e-6, *data)
    assert result.exit_code == 1
    assert "over --max-kl" in result.stderr
    assert (tmp_path / "out" / "config.json").exists()


def test_calibrate_prints_the_worst_layers(llama, data):
    lines = run("calibrate", llama, "--method", "kl", "--top", 3, *data).stdout.splitlines()
    assert "outlier ratio" in lines[0]
    assert lines[4].startswith("... and 5 more")


def test_generate_streams_what_stock_transformers_would_write(llama):
    tokenizer = tiny_tokenizer()
    tokens = stock(llama).generate(torch.tensor([tokenizer("w1 w2").input_ids]), max_new_tokens=6)[0, 3:]
    result = run("generate", llama, "--prompt", "w1 w2", "--tokens", 6, "--device", "cpu")
    assert result.stdout.split() == tokenizer.decode(tokens, skip_special_tokens=True).split()
    assert f"{len(tokens)} tokens: the first in" in result.stderr
    assert "limit of 256" in run("generate", llama, "--prompt", "w1", "--tokens", 999).stderr


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_bench_sets_two_models_side_by_side(device, llama):
    run("quantize", llama, "-o", "out", "--method", "rtn", "--no-validate")
    flags = ["bench", "out", "--reference", llama, "--prompt-tokens", 8, "--tokens", 3, "--device", device]
    packed, dense = json.loads(run(*flags, "--json", *["--compile"] * (device == "cuda")).stdout)["models"]
    assert packed["weight_bytes"] < 0.6 * dense["weight_bytes"]
    assert (packed["backend"], dense["backend"]) == ("cuda" if device == "cuda" else "reference", "dense")
    assert "Decoding, tokens/s" in run(*flags).stdout


@pytest.mark.parametrize("name", bundled_recipes())
def test_bundled_recipes_are_valid(name):
    assert Recipe.from_yaml(name) == Recipe.from_yaml(bundled_recipes()[name]) != Recipe()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--bits 7", "must be one of int2"),
        ("--bits 4 --weights fp8", "contradicts"),
        ("--group-size 48", "do not divide"),
        ("--group-size 0", "at least 1"),
        ("--granularity channel --group-size 32", "has no groups"),
        ("--method fp8 --asym", "no zero point"),
        ("--static", "Add --activations"),
        ("--method awq --no-track", "settings of GPTQ"),
        ("--percentile 99", "needs --calibrator percentile"),
        ("--ignore v_proj", "vLLM fuses"),
        ("--ignore nothing_like_it", "matches nothing"),
        ("--ignore re:(", "not a regular expression"),
        ("--ignore layers", "No layer"),
        ("--config nope", "one of: demo"),
        ("--config typo.yaml", "Did you mean 'method'"),
        ("--config future.yaml", "Upgrade ptq"),
        ("--config code.yaml", "not valid YAML"),
        ("--dataset missing.jsonl", "no file"),
        ("--device gpu", "not a device"),
        ("--no-validate --max-kl 1", "need validation"),
        ("-o typo.yaml/out", "Cannot write"),
    ],
)
def test_a_mistake_gets_a_short_message(flags, message, llama, tmp_path):
    recipes = {"typo": "methd: awq", "future": "version: 2", "code": "method: !!python/name:os.getcwd"}
    for name, content in recipes.items():
        (tmp_path / f"{name}.yaml").write_text(content)
    result = run("quantize", llama, *flags.split())
    assert (result.exit_code, result.stdout) == (1, "")
    assert message in result.stderr.splitlines()[-1]
