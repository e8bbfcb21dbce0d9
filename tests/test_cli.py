import json
import re
import subprocess
import sys
from functools import partial

import pytest
import torch
from click.testing import CliRunner

import ptq
from ptq.cli import main
from ptq.recipe import bundled_recipes
from tests.tiny import save_tiny, stock, tiny_tokenizer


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
    assert "--bits" in result.stdout
    assert " click" in result.stderr
    assert " torch" not in result.stderr


def test_help_shows_the_main_options_and_leads_to_the_rest():
    short, whole = (re.findall(r"^  (-\S+)", run("quantize", flag).stdout, re.M) for flag in ("--help", "--help-all"))
    assert len(short) <= 15
    assert "--help-all" in short
    assert len(whole) == len(main.commands["quantize"].params)  # with --help, and without MODEL


def test_the_main_job_needs_no_flags(llama):
    result = run("quantize", llama, "--method", "awq")
    assert result.exit_code == 0
    assert all(word in result.stdout for word in (f"Wrote {llama.name}-W4A16", "Size", "Perplexity", "KL", "Backend"))
    assert "Calibrating on 4,608 tokens" in result.stderr


def test_flags_override_a_recipe_and_json_is_one_object(llama, data, text, tmp_path):
    (tmp_path / "mine.yaml").write_text("method: awq\nbits: 3\ngroup-size: 32\nsymmetric: false\n")
    result = json.loads(
        run("quantize", llama, "-o", "out", "--config", "mine.yaml", "--bits", 8, "--json", *data).stdout
    )
    assert (result["output"], result["scheme"]) == ("out", "int8 weights in groups of 32 with zero points")
    assert result["bits_per_weight"] == 8 + (32 + 8) / 32
    scored = json.loads(run("eval", "perplexity", "out", "--dataset", text, "--reference", llama, "--json").stdout)
    assert scored.keys() - {"bos"} == result["validation"].keys() - {"task", "loss"}
    assert scored.keys() >= {"perplexity", "tokens", "backend", "reference_perplexity", "kl"}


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
    assert (packed["backend"], dense["backend"]) == (device, "dense")
    assert "Decoding, tokens/s" in run(*flags).stdout


BUNDLED_SCHEMES = {
    "demo": "int4 weights",
    "fp8": "fp8 activations",
    "int8": "int8 activations",
    "mixed": "mixed",
    "mxfp4": "mxfp4 weights",
    "nvfp4": "nvfp4 weights",
    "nvfp4-w4a4": "nvfp4 activations",
    "w2a16": "int2 weights",
    "w3a16": "int3 weights",
    "w4a16": "int4 weights",
    "w4a16-fast": "int4 weights",
    "w4a8": "fp8 activations",
    "w8a16": "int8 weights",
}


@pytest.mark.parametrize("name", bundled_recipes())
def test_a_bundled_recipe_plans_what_its_name_says(name, llama, tmp_path):
    plan = ptq.quantize(llama, tmp_path, name, dry_run=True)
    assert BUNDLED_SCHEMES[name] in plan["scheme"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--bits 7", "must be one of 2, 3"),
        ("--bits 4 --weights fp8", "contradicts"),
        ("--group-size 48", "do not divide"),
        ("--group-size 0", "group_size: 0 is not in the range"),
        ("--granularity channel --group-size 32", "has no groups"),
        ("--method fp8 --asym", "no zero point"),
        ("--static", "Add --activations"),
        ("--method awq --no-track", "settings of GPTQ"),
        ("--percentile 99", "needs --calibrator percentile"),
        ("--ignore v_proj", "vLLM fuses"),
        ("--ignore nothing_like_it", "matches nothing"),
        ("--ignore re:(", "not a regular expression"),
        ("--ignore layers", "No layer"),
        ("--config twice.yaml", "bits is given twice"),
        ("--max-memory 0.1", "must be a size"),
        (f"--max-memory {'9' * 400}", "must be a size"),
        ("--tune 10000000", "not in the range"),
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
    recipes["twice"] = "bits: 3\nbits: 4"
    for name, content in recipes.items():
        (tmp_path / f"{name}.yaml").write_text(content)
    result = run("quantize", llama, *flags.split())
    assert (result.exit_code, result.stdout) == (1, "")
    assert message in result.stderr.splitlines()[-1]


def test_a_second_validation_dataset_is_not_dropped(llama, text):
    result = run("quantize", llama, "--eval-dataset", text, "--eval-dataset", text)
    assert (result.exit_code, "is given twice" in result.stderr) == (2, True)


def test_a_prompt_reaches_a_template_that_wants_parts(tmp_path):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = "{% for part in messages[0].content %}{{ part.text }}{% endfor %}"
    tokenizer.save_pretrained(save_tiny(tmp_path / "in"))
    templated = run("generate", tmp_path / "in", "--prompt", "w1 w2", "--tokens", 8).stdout
    prompt = torch.tensor([tokenizer("w1 w2", add_special_tokens=False).input_ids])
    expected = stock(tmp_path / "in").generate(prompt, max_new_tokens=8, do_sample=False)[0, 2:]
    assert templated.split() == tokenizer.decode(expected, skip_special_tokens=True).split()


def test_one_of_a_thing_is_not_plural(tmp_path, text):
    source = save_tiny(tmp_path / "in", num_hidden_layers=1)
    flags = ["--method", "rtn", "--ignore", "re:.*(q|k|v|gate|up|down)_proj", "--dataset", text]
    output = run("quantize", source, *flags).output
    output += run("eval", "perplexity", source, "--dataset", text, "--windows", 1, "--reference", source).output
    assert "1 layer" in output
    assert not re.search(r"(?<![\d.,])1 (separate )?(layers|windows|blocks|sequences)", output)


def test_a_repeated_flag_is_not_dropped(llama):
    result = run("quantize", llama, "--method", "gptq", "--method", "awq")
    assert (result.exit_code, "--method" in result.stderr.splitlines()[-1]) == (2, True)


def test_a_result_that_failed_is_not_offered_for_serving(llama, data):
    output = run("quantize", llama, "-o", "out", "--method", "rtn", "--max-kl", 1e-9, *data[:2]).stdout
    assert "Try it" in output
    assert not re.search("Serve it|Upload it", output)


def test_the_size_is_that_of_the_weight_files_and_the_plans_is_no_smaller(llama, tmp_path):
    plan, result = (ptq.quantize(llama, "out", method="rtn", validate=False, dry_run=dry) for dry in (True, False))
    assert result["bytes"] == sum(path.stat().st_size for path in tmp_path.glob("out/*.safetensors"))
    assert result["bytes"] <= plan["bytes"] < 1.1 * result["bytes"]


def test_the_plan_refuses_a_folder_with_no_text(llama, tmp_path):
    (tmp_path / "images").mkdir()
    (tmp_path / "images" / "a.png").write_bytes(b"\x89PNG")
    assert run("quantize", llama, "--dataset", "images/", "--dry-run").exit_code == 1


def test_more_windows_than_the_text_has_cost_nothing(llama, text):
    many, plain = (ptq.perplexity(llama, dataset=text, seq_len=64, windows=count) for count in (10**9, None))
    assert many == plain


def test_python_names_its_api_and_a_wrong_setting(llama):
    assert set(dir(ptq)) >= {"quantize", "load", "compare", "calibrate"}
    for make in (ptq.Recipe, partial(ptq.quantize, llama)):
        for settings, message in (({"asym": True}, "symmetric"), ({"methd": "awq"}, "Did you mean 'method'")):
            with pytest.raises(ptq.PtqError, match=message):
                make(**settings)


def test_a_result_is_printed_even_where_the_encoding_lacks_its_characters(llama, tmp_path):
    arguments = ["quantize", str(llama), "--method", "rtn", "--no-validate", "-o", str(tmp_path / "模型")]
    result = CliRunner(charset="cp1252").invoke(main, arguments, catch_exceptions=False)
    assert r"\u6a21\u578b" in result.stdout
