import json

import pytest
import torch

import ptq
from ptq.planning.method import calibration_samples
from ptq.tasks.next_token import NextToken


def plan_of(llama, tmp_path, **settings):
    return ptq.quantize(llama, tmp_path / "out", dry_run=True, device="cpu", **settings)


def test_more_effort_takes_more_text_steps_and_time(llama, tmp_path):
    low, default, most = (plan_of(llama, tmp_path, effort=effort) for effort in ("low", "default", "max"))
    assert low["calibration_tokens"] < default["calibration_tokens"] < 10**6 < most["calibration_tokens"]
    assert ["tracking" in plan["method"] for plan in (low, default, most)] == [False, True, True]
    assert ["tuning" in plan["method"] for plan in (low, default, most)] == [False, False, True]
    seconds = most["seconds_by_effort"]
    assert seconds["low"] <= seconds["default"] < seconds["max"] == most["seconds"]


def test_max_says_why_it_does_not_tune(llama, tmp_path):
    plan = plan_of(llama, tmp_path, effort="max", method="int8")
    assert "tuning" not in plan["method"]
    assert "--effort max leaves tuning out, since its gradient cannot pass rounded activations." in plan["notes"]


@pytest.mark.parametrize(("device", "tokens"), [("cuda", 2**18), ("cpu", 18 * 1536)])
def test_a_gpu_gives_a_small_model_more_text(device, tokens):
    task = NextToken(None, {})
    assert 512 * calibration_samples(ptq.Recipe(), task, {"down": (576, 1536)}, 512, torch.device(device)) == tokens


@pytest.mark.parametrize("settings", [{"effort": "low"}, {"effort": "max", "tune": 2}], ids=str)
@pytest.mark.slow
def test_the_record_repeats_the_run(settings, llama, tmp_path, quick):
    ptq.quantize(llama, tmp_path / "a", **quick | settings | {"dataset": "self"})
    ptq.quantize(llama, tmp_path / "b", tmp_path / "a" / "ptq.json")
    first, second = (json.loads((tmp_path / name / "ptq.json").read_text()) for name in "ab")
    assert first["files"] == second["files"]
    ptq.quantize(llama, tmp_path / "c", tmp_path / "a" / "ptq.json", dataset=quick["dataset"], dry_run=True)
