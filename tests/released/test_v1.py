"""Files stored with the first release still open, and programs written against it still run."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import load_file

import ptq
from ptq.cli import main
from tests.tiny import gap, tensors_in

V1 = Path(__file__).parent / "v1"
CHECKPOINTS = ["integer", "asymmetric", "fp8-kv", "static-int8", "nvfp4", "fp6", "mixed"]
RELEASED = json.loads((V1 / "surface.json").read_text())


@pytest.fixture(autouse=True)
def beside_the_inputs(tmp_path, monkeypatch):
    """Records and recipes name their inputs by relative paths."""
    for name in ("text.jsonl", "calibration.safetensors"):
        shutil.copy(V1 / name, tmp_path)
    monkeypatch.chdir(tmp_path)


def record_of(folder):
    return json.loads((folder / "ptq.json").read_text())


def quantization_config(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_checkpoint_gives_the_released_logits(name):
    stored = load_file(V1 / "logits.safetensors")
    model = ptq.load(V1 / name, device="cpu", backend="reference")
    # On another processor, a rounded activation near a tie may fall the other way.
    tolerance = 2e-2 if name in ("fp8-kv", "static-int8") else 1e-4
    assert gap(model(input_ids=stored["tokens"]).logits, stored[name]) < tolerance


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_checkpoint_is_inspected_whole(name):
    found = json.loads(CliRunner().invoke(main, ["inspect", str(V1 / name), "--json"]).stdout)
    assert (found["damage"], found["unchecked"]) == ([], [])
    assert found["validation"] == record_of(V1 / name)["result"]["validation"]


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_record_asks_for_the_released_settings(name, tmp_path):
    released = record_of(V1 / name)["result"]
    result = ptq.quantize(V1 / "source", tmp_path / "out", ptq.Recipe.from_yaml(V1 / name / "ptq.json"))
    for key in ("layers_by_type", "bits_per_weight", "calibration_tokens"):
        assert result[key] == released[key]
    assert result["tensor_bytes"] == released["bytes"]
    assert quantization_config(tmp_path / "out") == quantization_config(V1 / name)


def test_the_recipe_gives_the_released_schemes(tmp_path):
    ptq.quantize(V1 / "source", tmp_path / "out", ptq.Recipe.from_yaml(V1 / "recipe.yaml"), device="cpu")
    assert quantization_config(tmp_path / "out") == quantization_config(V1 / "mixed")


def test_the_calibration_file_gives_the_released_input_scales(tmp_path):
    settings = {"method": "int8", "static": True, "validate": False, "device": "cpu"}
    ptq.quantize(V1 / "source", tmp_path / "out", calibration=V1 / "calibration.safetensors", **settings)
    found, released = (
        {key: value for key, value in tensors_in(folder).items() if key.endswith("input_scale")}
        for folder in (tmp_path / "out", V1 / "static-int8")
    )
    assert len(released) == 14
    torch.testing.assert_close(found, released)


@pytest.mark.parametrize("name", RELEASED["recipes"])
def test_every_bundled_recipe_still_gives_a_plan(name, llama, tmp_path):
    assert ptq.quantize(llama, tmp_path / "out", ptq.Recipe.from_yaml(name), dry_run=True)["layers"] == 14
