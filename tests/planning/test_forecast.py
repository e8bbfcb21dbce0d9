"""The plan: it reads no weights, and what it says comes true."""

import types

import pytest
import torch
from click.testing import CliRunner

import ptq
from ptq.cli import main
from ptq.planning import forecast
from ptq.planning.forecast import advice_for_gpu
from ptq.sources import hub
from ptq.sources.folder import FolderSource
from tests.tiny import save_tiny, tensors_in


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3", {"bits": 3, "symmetric": False, "granularity": "channel"}),
        ("qwen3_moe", {"weights": "mxfp4"}),
        ("gpt2", {"ignore": ["c_fc"]}),
        ("llama", {"method": "int8", "static": True, "symmetric": False}),
        ("llama", {"activations": "nvfp4", "layers": {"lm_head": {"weights": "fp8"}}}),
    ],
    ids=str,
)
def test_the_plan_reads_no_weight_and_gives_the_exact_size(family, settings, tmp_path, quick, monkeypatch):
    source, settings = save_tiny(tmp_path / "in", family), quick | {"method": "rtn"} | settings
    with monkeypatch.context() as patch:
        patch.delattr(FolderSource, "read")
        plan = ptq.quantize(source, tmp_path / "out", dry_run=True, **settings)
    assert not (tmp_path / "out").exists()
    result = ptq.quantize(source, tmp_path / "out", **settings)
    assert plan["tensor_bytes"] == sum(tensor.nbytes for tensor in tensors_in(tmp_path / "out").values())
    assert sum(kind["original_bytes"] for kind in plan["kinds"]) == plan["original_bytes"]
    assert all(plan[key] == result[key] for key in ("layers", "bits_per_weight", "runtimes", "calibration_tokens"))


def test_a_hub_model_is_planned_and_refused_without_its_weights(llama, tmp_path, monkeypatch):
    snapshot, asked = tmp_path / "0123abc", []
    save_tiny(snapshot).joinpath("model.safetensors").rename(tmp_path / "on-the-hub")
    listed = {k: types.SimpleNamespace(shape=list(x.shape), dtype="F32") for k, x in tensors_in(llama).items()}

    def download(_, allow_patterns=(), **choice):
        if "model.safetensors" in allow_patterns:
            asked.append(("model.safetensors", choice["revision"]))
            (tmp_path / "on-the-hub").rename(snapshot / "model.safetensors")
        return snapshot

    monkeypatch.setattr(hub, "snapshot_download", download)
    monkeypatch.setattr(hub, "parse_safetensors_file_metadata", lambda *_, **__: types.SimpleNamespace(tensors=listed))
    assert ptq.quantize("some/model", tmp_path / "out", dry_run=True)["layers"] == 14
    with pytest.raises(ptq.PtqError, match="do not divide"):
        ptq.quantize("some/model", tmp_path / "out", group_size=48)
    assert not asked
    ptq.quantize("some/model", tmp_path / "out", method="rtn", validate=False)
    assert asked == [("model.safetensors", "0123abc")]
    assert "base_model: some/model" in (tmp_path / "out" / "README.md").read_text()


def test_the_printed_plan(moe, tmp_path):
    flags = ["quantize", str(moe), "-o", str(tmp_path / "out"), "--dry-run", "--asym"]
    text = CliRunner().invoke(main, flags, catch_exceptions=False).stdout
    lines = [" ".join(line.split()) for line in text.splitlines()]
    assert (
        "model.layers.*.mlp.experts.*.up_proj int4 weights in groups of 64 with zero points 16 0.5 MB 0.1 MB" in lines
    )
    assert any(line.startswith("model.layers.*.mlp.gate kept") for line in lines)
    assert any(line.startswith("Stock transformers cannot serve it: it fails on experts") for line in lines)


def test_the_planned_time_follows_the_work(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(forecast, "_measure_rates", lambda *_: (1e-9, 1e-9))

    def work(**settings):
        plan = ptq.quantize(llama, tmp_path, dry_run=True, validate=False, seq_len=256, **settings)
        return plan["seconds"] - forecast.STARTUP_SECONDS

    assert work(samples=8000) == pytest.approx(2 * work(samples=4000), rel=0.01)
    assert work(samples=4000) > work(samples=4000, method="gptq") > work(samples=4000, method="gptq", track=False)


def test_large_matrices_that_stay_are_flagged_before_the_run(tmp_path):
    plan = ptq.quantize(save_tiny(tmp_path / "in", "gpt_oss"), tmp_path / "out", dry_run=True, ignore="experts")
    assert any("stay as they are: model.layers.0.mlp.experts.gate_up_proj" in note for note in plan["notes"])


@pytest.mark.parametrize(
    ("width", "settings", "sizes"),
    [
        (384, {"method": "fp8"}, [1]),
        (512, {"method": "fp8"}, [1, 2, 4]),
        (384, {"method": "fp8", "granularity": "channel"}, [1, 2, 4]),
        (384, {"group_size": 64}, [1, 2]),
    ],
)
def test_the_parallel_sizes_that_fit(width, settings, sizes, tmp_path):
    source = save_tiny(tmp_path / "in", intermediate_size=width, head_dim=128, num_hidden_layers=1)
    plan = ptq.quantize(source, tmp_path / "out", dry_run=True, tensor_parallel=2, **settings)
    assert plan["tensor_parallel"] == sizes
    assert any("2 GPUs: each GPU would get 192" in note for note in plan["notes"]) == (sizes == [1])


@pytest.mark.parametrize(
    ("settings", "obstacle"),
    [
        ({}, None),
        ({"method": "fp8"}, None),
        ({"method": "fp8", "group_size": 64}, None),
        ({"weights": "fp8"}, None),
        ({"weights": "fp8", "granularity": "block"}, "need dynamic FP8 activations"),
        ({"group_size": 16}, None),
        ({"group_size": 8}, "groups of 16"),
    ],
)
def test_schemes_that_vllm_lacks_are_announced(settings, obstacle, llama, tmp_path):
    found = ptq.quantize(llama, tmp_path, dry_run=True, **settings)["runtimes"]["vllm"]
    assert obstacle in found if obstacle else found is None


@pytest.mark.parametrize(
    ("gigabytes", "capability", "advice"),
    [(80, (9, 0), "16 bits"), (16, (8, 9), "--method fp8"), (16, (8, 6), "in 4 bits"), (6, (8, 9), "several GPUs")],
)
def test_the_advice_for_an_8b_model(gigabytes, capability, advice):
    assert advice in advice_for_gpu("the GPU", gigabytes * 10**9, capability, 7 * 10**9, 2 * 10**9)


def test_widths_that_no_group_divides(tmp_path, quick):
    source = save_tiny(tmp_path / "in", intermediate_size=200, dtype=torch.bfloat16)
    with pytest.raises(ptq.PtqError, match=r"down_proj \(200\).*--group-size 8, --granularity channel"):
        ptq.quantize(source, tmp_path / "out", group_size=128, **quick)
    result = ptq.quantize(source, tmp_path / "out", method="fp8", granularity="block", **quick)
    assert "per token, since groups of 128 do not divide" in result["notes"][0]


@pytest.mark.parametrize("pattern", ["mlp", "re:.*mlp$"])
def test_ignoring_a_module_ignores_its_layers(pattern, llama, tmp_path):
    assert ptq.quantize(llama, tmp_path, dry_run=True, ignore=[pattern])["layers"] == 2 * 4
