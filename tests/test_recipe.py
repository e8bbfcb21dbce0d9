"""A record asks for the settings of its run, whatever the defaults have since become."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import ptq
from ptq import Recipe
from ptq import recipe as recipe_module
from tests.tiny import tensors_in

V1 = Path(__file__).parent / "released" / "v1"
OTHER_DEFAULTS = recipe_module.Defaults(
    weights="int3",
    group_sizes=(16,),
    block_side=64,
    block_scales="free",
    static_fp8_with_experts="channel",
    weight_only_fp8="block",
    calibrator="kl",
    kv_calibrator="mse",
    percentile=90.0,
    damp=0.5,
    seq_len=16,
    tokens_per_column=1,
    fewest_tokens_on_gpu=1,
    self_text="varied",
    rotate=True,
)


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
    for name in ("DEFAULTS", "DEFAULTS_V1"):
        monkeypatch.setattr(recipe_module, name, OTHER_DEFAULTS)
    ptq.quantize(llama, tmp_path / "again", Recipe.from_yaml(tmp_path / "first" / "ptq.json"))
    torch.testing.assert_close(tensors_in(tmp_path / "again"), tensors_in(tmp_path / "first"), rtol=0, atol=0)
    assert record_of(tmp_path / "again")["recipe"] == record_of(tmp_path / "first")["recipe"]


def test_a_version_1_record_keeps_the_released_defaults(tmp_path, monkeypatch):
    monkeypatch.chdir(V1)
    monkeypatch.setattr(recipe_module, "DEFAULTS", OTHER_DEFAULTS)
    released = record_of(V1 / "integer")
    assert released["recipe"]["samples"] is None
    recipe = Recipe.from_yaml(V1 / "integer" / "ptq.json")
    pinned = ptq.quantize("source", tmp_path, recipe, dry_run=True)
    unpinned = ptq.quantize("source", tmp_path, replace(recipe, defaults_version=None), dry_run=True)
    for key in ("scheme", "method", "calibration_tokens"):
        assert pinned[key] == released["result"][key] != unpinned[key]


def test_flags_that_change_a_records_method_reopen_what_ptq_chose(llama, quick, tmp_path):
    ptq.quantize(llama, tmp_path / "first", method="gptq", **quick)
    recipe = Recipe.from_yaml(tmp_path / "first" / "ptq.json")
    assert (recipe.weights, recipe.group_size, recipe.damp) == ("int4", 128, 0.08)
    for flags in ({"method": "fp8"}, {"method": "awq"}, {"weights": "nvfp4"}):
        overridden = ptq.quantize(llama, tmp_path / "out", recipe, dry_run=True, **flags)
        fresh = ptq.quantize(llama, tmp_path / "out", dry_run=True, **{"method": "gptq"} | quick | flags)
        assert (overridden["scheme"], overridden["method"]) == (fresh["scheme"], fresh["method"])


def test_a_newer_record_is_refused(tmp_path):
    (tmp_path / "ptq.json").write_text('{"version": 3, "recipe": {}}')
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
