"""MLX checkpoints, in mlx-lm itself."""

import subprocess
import sys

import pytest
import torch

import ptq
from ptq.export.mlx import TESTED
from tests.export.runtimes import mlx_logits, ptq_logits
from tests.tiny import gap, save_tiny

LLAMA3_ROPE = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 32}
LLAMA3_ROPE |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
# What mlx-lm builds in, where the tiny models differ from real ones.
AS_IN_REAL_MODELS = {
    "gemma2": {"sliding_window": 64},
    "gemma3_text": {"sliding_window_pattern": 2},
    "mistral": {"sliding_window": None},
}


@pytest.mark.parametrize(
    ("family", "overrides", "settings"),
    [
        ("llama", {"rope_parameters": LLAMA3_ROPE}, {}),
        ("llama", {}, {"bits": 3, "symmetric": False, "group_size": 32}),
        ("llama", {}, {"bits": 8, "granularity": "channel"}),
        ("llama", {}, {"bits": 2, "layers": {"mlp": {"bits": 5}, "o_proj": {"bits": 6}, "lm_head": {"bits": 8}}}),
        ("qwen3", {"rope_parameters": {"rope_type": "default", "rope_theta": 77.0}}, {"embeddings": "int4"}),
    ],
    ids=str,
)
def test_mlx_lm_gives_ptqs_logits(family, overrides, settings, checkpoint, export):
    source = checkpoint(family, overrides, **settings)
    folder = export(source, "mlx")
    expected = ptq_logits(ptq.load(source, device="cpu"))
    assert gap(mlx_logits(folder), expected) < 1e-4
    assert gap(ptq_logits(ptq.load(folder, device="cpu")), expected) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("family", TESTED)
def test_each_listed_architecture(family, checkpoint, export):
    source = checkpoint(family, AS_IN_REAL_MODELS.get(family))
    assert gap(mlx_logits(export(source, "mlx")), ptq_logits(ptq.load(source, device="cpu"))) < 2e-3


def test_a_run_validates_the_files_and_plans_their_size(tmp_path, quick):
    source = save_tiny(tmp_path / "in", "qwen3", dtype=torch.bfloat16)
    settings = quick | {"format": "mlx", "symmetric": False, "embeddings": "int4", "validate": True}
    plan = ptq.quantize(source, tmp_path / "out", dry_run=True, **settings)
    result = ptq.quantize(source, tmp_path / "out", **settings)
    assert (result["bytes"], result["runtimes"]) == (plan["bytes"], {"mlx-lm": None})
    assert 0 < result["validation"]["kl"] < 0.2
    assert gap(mlx_logits(tmp_path / "out"), ptq_logits(ptq.load(tmp_path / "out", device="cpu"))) < 0.05
    assert "mlx_lm.generate" in (tmp_path / "out" / "README.md").read_text()


def test_mlx_lms_own_files_are_read(llama, tmp_path):
    command = [sys.executable, "-m", "mlx_lm", "convert", "--hf-path", llama, "--mlx-path", tmp_path / "out", "-q"]
    subprocess.run(command, check=True, capture_output=True)
    assert gap(ptq_logits(ptq.load(tmp_path / "out", device="cpu")), mlx_logits(tmp_path / "out")) < 1e-4
