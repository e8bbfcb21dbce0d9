"""Sources that are FP8 already, that cannot be reached, or that bring code."""

import json
import pickle
import types

import pytest
import torch
from click.testing import CliRunner
from huggingface_hub import errors
from safetensors.torch import save_file

import ptq
from ptq.cli import main
from tests.tiny import save_tiny, tensors_in

CODE = """
from pathlib import Path
from transformers import LlamaConfig, LlamaForCausalLM
Path({mark!r}).touch()
class OwnConfig(LlamaConfig):
    model_type = "own"
class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


def test_an_fp8_source_gives_what_its_dequantized_copy_does(tmp_path, quick):
    narrow, wide = (save_tiny(tmp_path / name, dtype=torch.bfloat16, intermediate_size=192) for name in "nw")
    stored, dequantized = tensors_in(narrow), tensors_in(wide)
    for key in [key for key in stored if key.endswith("proj.weight")]:
        rows, columns = stored[key].shape
        scales = (torch.rand(-(-rows // 128), -(-columns // 128)) + 1) / 1000
        spread = torch.kron(scales, torch.ones(128, 128))[:rows, :columns]
        stored |= {key: (stored[key] / spread).to(torch.float8_e4m3fn), f"{key}_scale_inv": scales}
        dequantized[key] = (stored[key].float() * spread).bfloat16()
    for folder, tensors in ((narrow, stored), (wide, dequantized)):
        save_file({key: tensor.clone() for key, tensor in tensors.items()}, folder / "model.safetensors")
    edit_config(narrow, quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]})
    settings = quick | {"method": "awq", "ignore": ["layers.0.mlp.down_proj"], "validate": True}
    first, second = (ptq.quantize(folder, folder / "out", **settings) for folder in (narrow, wide))
    torch.testing.assert_close(tensors_in(narrow / "out"), tensors_in(wide / "out"), rtol=0, atol=0)
    assert first["validation"] == second["validation"]
    assert ptq.perplexity(narrow, dataset=quick["dataset"], reference=wide, windows=1)["kl"] == 0

    del stored[f"{key}_scale_inv"]
    save_file({key: tensor.clone() for key, tensor in stored.items()}, narrow / "model.safetensors")
    with pytest.raises(ptq.PtqError, match=f"{key} is FP8, but"):
        ptq.quantize(narrow, tmp_path / "refused", **settings)


@pytest.mark.parametrize("granularity", ["tensor", "channel", "block"])
def test_our_own_fp8_output_is_a_source(granularity, llama, tmp_path, quick):
    ptq.quantize(llama, tmp_path / "fp8", method="fp8", granularity=granularity, static=True, **quick)
    ptq.quantize(tmp_path / "fp8", tmp_path / "out", method="rtn", bits=8, ignore=["o_proj"], **quick)
    key = "model.layers.0.self_attn.o_proj.weight"
    torch.testing.assert_close(tensors_in(tmp_path / "out")[key], tensors_in(llama)[key], rtol=0.07, atol=1e-4)
    assert not any("input_scale" in key for key in tensors_in(tmp_path / "out"))


def hub_error(kind):
    return kind("refused", response=types.SimpleNamespace(headers={}, request=None))


@pytest.mark.parametrize(
    ("place", "error", "message"),
    [
        ("snapshot_download", hub_error(errors.GatedRepoError), "is gated. Accept its terms"),
        ("snapshot_download", hub_error(errors.RepositoryNotFoundError), "Check the spelling"),
        ("snapshot_download", errors.LocalEntryNotFoundError("no route"), "the network, or pass a local folder"),
        ("snapshot_download", ConnectionResetError("reset"), "the network, or pass a local folder"),
        ("make_plan", torch.OutOfMemoryError("CUDA out of memory. Tried to allocate"), "--max-memory"),
        ("make_plan", MemoryError(), "--max-memory"),
        ("make_plan", KeyboardInterrupt(), "Interrupted."),
    ],
    ids=lambda value: type(value).__name__,
)
def test_trouble_gets_one_line_with_a_remedy(place, error, message, monkeypatch):
    def fail(*_, **__):
        raise error

    module = "ptq.commands.run" if place == "make_plan" else "ptq.sources.hub"
    monkeypatch.setattr(f"{module}.{place}", fail)
    result = CliRunner().invoke(main, ["quantize", "some/model"], catch_exceptions=False)
    assert result.exit_code
    assert len(result.stderr.strip().splitlines()) == 1
    assert message in result.stderr


def test_a_disk_that_is_too_small_or_read_only_is_refused_first(llama, tmp_path, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda _: types.SimpleNamespace(free=10**5))
    with pytest.raises(ptq.PtqError, match=r"needs 0.4 MB .* 0.1 MB free"):
        ptq.quantize(llama, tmp_path / "out")
    monkeypatch.setattr("os.access", lambda *_: False)
    with pytest.raises(ptq.PtqError, match="not a writable folder"):
        ptq.quantize(llama, tmp_path / "out")


def test_a_models_code_runs_only_when_trusted(tmp_path, quick, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    source, mark = save_tiny(tmp_path / "own"), tmp_path / "ran"
    (source / "own.py").write_text(CODE.format(mark=str(mark)))
    edit_config(
        source, model_type="own", auto_map={"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    )
    with pytest.raises(ptq.PtqError, match="--trust-remote-code"):
        ptq.quantize(source, tmp_path / "out", **quick)
    assert not mark.exists()
    settings = quick | {"method": "awq", "validate": True, "bits": 8}
    assert ptq.quantize(source, tmp_path / "out", trust_remote_code=True, **settings)["validation"]["kl"] < 0.01
    assert (tmp_path / "out" / "own.py").exists()


def test_a_pickle_cannot_run_code(tmp_path):
    class Touches:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    (save_tiny(tmp_path / "in") / "model.safetensors").unlink()
    (tmp_path / "in" / "pytorch_model.bin").write_bytes(pickle.dumps({"weight": Touches()}, 2))
    with pytest.raises(ptq.PtqError, match="more than weights"):
        ptq.quantize(tmp_path / "in", tmp_path / "out")
    assert not (tmp_path / "ran").exists()
