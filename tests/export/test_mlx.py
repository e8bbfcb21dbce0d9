"""MLX checkpoints, in mlx-lm itself."""

import json
import subprocess
import sys

import pytest
import torch
from click.testing import CliRunner

import ptq
from ptq.cli import main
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
    assert (result["tensor_bytes"], result["runtimes"]) == (plan["tensor_bytes"], {"mlx-lm": None})
    assert 0 < result["validation"]["kl"] < 0.2
    assert gap(mlx_logits(tmp_path / "out"), ptq_logits(ptq.load(tmp_path / "out", device="cpu"))) < 0.05
    assert "mlx_lm.generate" in (tmp_path / "out" / "README.md").read_text()


def test_mlx_lms_own_files_are_read(llama, tmp_path):
    command = [sys.executable, "-m", "mlx_lm", "convert", "--hf-path", llama, "--mlx-path", tmp_path / "out", "-q"]
    subprocess.run(command, check=True, capture_output=True)
    assert gap(ptq_logits(ptq.load(tmp_path / "out", device="cpu")), mlx_logits(tmp_path / "out")) < 1e-4


YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 64}
LONG_ROPE = {"rope_type": "longrope", "rope_theta": 500.0, "short_factor": [1.5] * 16, "long_factor": [4.0] * 16}
RTN = {"format": "mlx", "method": "rtn", "validate": False}


def test_scaled_rope_that_mlx_lm_would_ignore_is_refused(tmp_path):
    with pytest.raises(ptq.PtqError, match="would ignore this qwen3_moe model's yarn"):
        ptq.quantize(save_tiny(tmp_path / "in", "qwen3_moe", rope_parameters=YARN), tmp_path / "out", **RTN)


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("qwen3", {"rope_parameters": YARN}),
        ("phi3", {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 64}),
    ],
    ids=["yarn", "long"],
)
def test_other_scaled_rope_is_validated_as_mlx_lm_computes_it(family, overrides, tmp_path):
    ptq.quantize(save_tiny(tmp_path / "in", family, **overrides), tmp_path / "out", **RTN)
    assert gap(mlx_logits(tmp_path / "out"), ptq_logits(ptq.load(tmp_path / "out", device="cpu"))) < 1e-3


@pytest.mark.parametrize("family", ["mistral", "gemma2", "starcoder2"])
def test_the_file_claims_no_context_beyond_a_window_that_mlx_lm_ignores(family, tmp_path):
    ptq.quantize(save_tiny(tmp_path / "in", family, sliding_window=32), tmp_path / "out", **RTN)
    assert json.loads((tmp_path / "out" / "config.json").read_text())["max_position_embeddings"] == 32


def test_layers_that_only_vllm_fuses_may_differ(llama, tmp_path):
    assert ptq.quantize(llama, tmp_path, ignore=["v_proj"], **RTN)["layers"] == 12
    assert gap(mlx_logits(tmp_path), ptq_logits(ptq.load(tmp_path, device="cpu"))) < 1e-4


def test_inspect_names_the_layout_and_a_config_without_bits_is_refused(llama, tmp_path):
    ptq.quantize(llama, tmp_path, **RTN)
    assert "not quantized" not in CliRunner().invoke(main, ["inspect", str(tmp_path)]).output
    config = json.loads((tmp_path / "config.json").read_text())
    del config["quantization"]["bits"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ptq.PtqError, match="bits"):
        ptq.load(tmp_path)
