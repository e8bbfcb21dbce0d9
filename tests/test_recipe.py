"""A record asks for the settings of its run, whatever the defaults have since become."""

import json
from pathlib import Path

import pytest
import torch

import ptq
from ptq import Recipe
from tests.tiny import tensors_in

V1 = Path(__file__).parent / "released" / "v1"
OTHER_DEFAULTS = {
    "layers.scheme_choice.DEFAULT_WEIGHTS": "int3",
    "layers.scheme_choice.GROUP_SIZES": (16,),
    "layers.scheme_choice.BLOCK_SIDE": 64,
    "planning.method.CALIBRATOR": "kl",
    "planning.method.KV_CALIBRATOR": "mse",
    "planning.method.PERCENTILE": 90.0,
    "tasks.task.SEQ_LEN": 16,
    "planning.method.TOKENS_PER_COLUMN": 1,
}


def record_of(folder):
    return json.loads((folder / "ptq.json").read_text())


@pytest.mark.parametrize(
    "settings",
    [
        {"method": "gptq", "kv_cache": "fp8"},
        {"method": "fp8", "static": True, "calibrator": "percentile"},
        {"method": "rtn", "target_bits": 5, "layers": {"down_proj": {"weights": "nvfp4"}, "lm_head": {"bits": 8}}},
        {"method": "rtn", "activations": "int8", "symmetric": False, "layers": {"mlp": {"activations": "none"}}},
    ],
    ids=str,
)
def test_a_record_holds_what_was_used(settings, llama, text, tmp_path, monkeypatch):
    ptq.quantize(llama, tmp_path / "first", dataset=text, validate=False, device="cpu", **settings)
    for name, value in OTHER_DEFAULTS.items():
        monkeypatch.setattr(f"ptq.{name}", value)
    ptq.quantize(llama, tmp_path / "again", Recipe.from_yaml(tmp_path / "first" / "ptq.json"))
    torch.testing.assert_close(tensors_in(tmp_path / "again"), tensors_in(tmp_path / "first"), rtol=0, atol=0)
    assert record_of(tmp_path / "again")["recipe"] == record_of(tmp_path / "first")["recipe"]


def test_a_version_1_record_keeps_what_its_defaults_chose(tmp_path, monkeypatch):
    monkeypatch.chdir(V1)
    monkeypatch.setattr("ptq.planning.method.TOKENS_PER_COLUMN", 100)
    released = record_of(V1 / "integer")
    assert released["recipe"]["samples"] is None
    pinned = ptq.quantize("source", tmp_path, V1 / "integer" / "ptq.json", dry_run=True)
    unpinned = ptq.quantize("source", tmp_path, dry_run=True, **released["recipe"])
    assert pinned["method"] == released["result"]["method"]
    assert pinned["calibration_tokens"] == released["result"]["calibration_tokens"] != unpinned["calibration_tokens"]


def test_a_version_1_record_keeps_its_fp8_blocks(tmp_path):
    record = {"version": 1, "recipe": {"weights": "fp8"}, "result": {"scheme": "fp8 weights in 128x128 blocks"}}
    (tmp_path / "ptq.json").write_text(json.dumps(record))
    recipe = Recipe.from_yaml(tmp_path / "ptq.json")
    assert (recipe.granularity, recipe.block_scales) == ("block", "free")


def test_a_recipe_with_retired_settings_opens_and_says_so(tmp_path, capsys):
    (tmp_path / "mine.yaml").write_text("bits: 3\nself-text: plain\ndefaults_version: 1")
    assert Recipe.from_yaml(tmp_path / "mine.yaml") == Recipe(weights="int3", rotate=False)
    assert capsys.readouterr().err.count("no longer exists") == 2


@pytest.mark.parametrize(
    "settings",
    [{"samples": 4.5}, {"samples": True}, {"damp": float("nan")}, {"static": None}, {"dataset": 4}, {"ignore": [1]}],
    ids=str,
)
def test_a_value_of_the_wrong_kind_is_named(settings):
    with pytest.raises(ptq.PtqError, match=next(iter(settings))):
        Recipe(**settings)


def test_flags_that_change_a_records_method_reopen_what_ptq_chose(llama, quick, tmp_path):
    ptq.quantize(llama, tmp_path / "first", method="gptq", **quick)
    recipe = Recipe.from_yaml(tmp_path / "first" / "ptq.json")
    assert (recipe.weights, recipe.group_size, recipe.calibrator) == ("int4", 128, "mse")
    for flags in ({"method": "fp8"}, {"method": "awq"}, {"weights": "nvfp4"}):
        overridden = ptq.quantize(llama, tmp_path / "out", recipe, dry_run=True, **flags)
        fresh = ptq.quantize(llama, tmp_path / "out", dry_run=True, **{"method": "gptq"} | quick | flags)
        assert (overridden["scheme"], overridden["method"]) == (fresh["scheme"], fresh["method"])


def test_a_newer_record_is_refused(tmp_path):
    (tmp_path / "ptq.json").write_text('{"version": 4, "recipe": {}}')
    with pytest.raises(ptq.PtqError, match="Upgrade ptq"):
        Recipe.from_yaml(tmp_path / "ptq.json")


def test_a_recipe_is_read_as_it_was_meant(tmp_path):
    (tmp_path / "mine.yaml").write_text("version: '1'\nmax_kl: 1e-2")
    assert Recipe.from_yaml(tmp_path / "mine.yaml") == Recipe(max_kl=0.01)
    assert Recipe.from_yaml("W3A16").weights == "int3"


def test_arguments_of_the_wrong_kind_are_named(llama, tmp_path):
    with pytest.raises(ptq.PtqError, match="recipe must be"):
        ptq.quantize(llama, tmp_path, recipe=4)
    with pytest.raises(ptq.PtqError, match="A dataset must be a name"):
        ptq.perplexity(llama, dataset=4)
