import json
import shlex
import subprocess
import sys

import pytest
import yaml

import ptq
from ptq.model.opening import open_source
from ptq.model.skeleton import build_skeleton
from ptq.recipe import bundled_recipes
from ptq.report.summary import caveats
from ptq.sources.model_ref import ModelRef
from ptq.tasks.next_token import NextToken
from tests.test_cli import run
from tests.tiny import save_tiny, tiny_model


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, []),
        ({"kl_standard_error": 0.006}, ['from "small loss" to "noticeable loss"']),
        ({"tokens": 45}, ["Only 45 tokens"]),
        ({"reference_perplexity": 9000}, ["perplexity of 9,000"]),
        ({"kl_standard_error": None}, ["no error bar"]),
    ],
    ids=str,
)
def test_a_verdict_knows_its_limits(change, expected, llama):
    figures = {"dataset": "a.txt", "kl": 0.04, "kl_standard_error": 0.001, "tokens": 4000, "reference_perplexity": 20}
    task = NextToken(build_skeleton(open_source(ModelRef(llama))), {})
    found = caveats(task, figures | change | {"datasets": [figures | change]})
    assert all(words in line for words, line in zip(expected, found, strict=True))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--method", "awq", "--samples", 1], "little text"),
        (["--method", "rtn"], "a weaker method"),
        (["--effort", "low"], "low effort"),
        (["--granularity", "channel", "--calibrator", "minmax"], "too few bits"),
    ],
    ids=str,
)
@pytest.mark.slow
def test_the_advice_is_a_command_that_mends_its_cause(flags, cause, tmp_path):
    model = tiny_model()
    model.lm_head.weight *= 3  # so that two bits lose heavily
    source = save_tiny(tmp_path / "in", model=model)
    first = run("quantize", source, "-o", tmp_path / "my out", "--bits", 2, "--seq-len", 128, *flags).stdout
    assert f"The likeliest cause is {cause}" in first
    command = shlex.split(first.partition("Try:\n")[2].splitlines()[0])
    second = run(*command[1:])
    assert second.exit_code == 0
    assert "Wrote " + str(tmp_path / "my out-better") in second.stdout
    before, after = (json.loads((tmp_path / name / "ptq.json").read_text()) for name in ("my out", "my out-better"))
    assert after["result"]["validation"]["kl"] < 0.95 * before["result"]["validation"]["kl"]


def test_the_cards_commands_and_recipe_work(llama, tmp_path, quick):
    settings = quick | {"dataset": "self", "validate": True, "kv_cache": "fp8", "method": "awq", "ignore": ["layers.0"]}
    result = ptq.quantize(llama, tmp_path / "out", **settings)
    card = (tmp_path / "out" / "README.md").read_text().replace("THIS_MODEL", str(tmp_path / "out"))
    assert f"vllm serve {tmp_path / 'out'} --kv-cache-dtype fp8" in card
    assert f"| {result['validation']['tokens']:,} |" in card
    names = {}
    exec(card.partition("```python")[2].partition("```")[0], names)
    assert names["model"].config.model_type == "llama"
    recipe = yaml.safe_load(card.partition("## Recipe")[2].partition("\n\n[")[0].partition("## Notes")[0])
    assert ptq.quantize(llama, tmp_path / "again", **recipe)["validation"] == result["validation"]


def test_each_recipe_is_listed_with_its_purpose():
    lines = run("recipes").stdout.splitlines()
    assert [line.split()[0] for line in lines] == list(bundled_recipes())
    assert all(len(line.split()) > 5 for line in lines)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("quantize ./none", "no file or folder"),
        ("quantize a/b --bits 7", "bits must be one of"),
        ("quantize a/b --static", "Add --activations"),
        ("quantize a/b --dataset none.jsonl", "no file or folder"),
        ("quantize a/b -o tests", "is not empty"),
        ("compare ./none --reference a/b", "no file or folder"),
    ],
)
def test_a_plain_mistake_does_not_wait_for_torch(arguments, message, request):
    command = [sys.executable, "-X", "importtime", "-m", "ptq", *arguments.split()]
    result = subprocess.run(command, capture_output=True, text=True, cwd=request.config.rootpath)
    assert message in result.stderr
    assert " torch" not in result.stderr
