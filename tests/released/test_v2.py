"""Files stored with the second release still open."""

import json
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner

import ptq
from ptq.cli import main
from tests.tiny import tensors_in

V2 = Path(__file__).parent / "v2"
RESULTS = ["checkpoint", "gguf", "mlx"]


@pytest.fixture(autouse=True)
def beside_the_inputs(monkeypatch):
    monkeypatch.chdir(V2)


def result_of(name):
    return json.loads((V2 / name / "ptq.json").read_text())["result"]


@pytest.mark.parametrize("name", RESULTS)
def test_a_result_scores_as_it_did(name):
    found = ptq.perplexity(name, reference="source", dataset="text.txt", seq_len=32, windows=4, device="cpu")
    assert found["kl"] == pytest.approx(json.loads((V2 / "scores.json").read_text())[name], rel=1e-3)


@pytest.mark.parametrize("name", ["checkpoint", "gguf"])
def test_a_result_is_inspected_whole(name):
    found = json.loads(CliRunner().invoke(main, ["inspect", name, "--json"]).stdout)
    assert (found["damage"], found["unchecked"], found["validation"]) == ([], [], result_of(name)["validation"])


@pytest.mark.parametrize("name", RESULTS)
def test_a_record_asks_for_the_released_settings(name, tmp_path):
    plan = ptq.quantize("source", tmp_path, f"{name}/ptq.json", dry_run=True)
    released = result_of(name)
    for key in ("format", "scheme", "method", "bits_per_weight", "calibration_tokens"):
        assert plan[key] == released[key]
    assert plan["tensor_bytes"] == released["bytes"]


def test_a_checkpoint_is_exported_and_a_result_overwritten(tmp_path):
    folder = shutil.copytree("mlx", tmp_path / "out")
    result = CliRunner().invoke(main, ["export", "checkpoint", "--format", "gptq", "-o", str(folder), "--overwrite"])
    assert result.exit_code == 0, result.stderr
    assert not any(key.endswith(".biases") for key in tensors_in(folder))
