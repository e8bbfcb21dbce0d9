"""The Hub's real client, offline, on a cache that the test lays out."""

import pytest
import torch
from huggingface_hub import constants
from huggingface_hub.utils import SafetensorsFileMetadata, TensorInfo

import ptq
from ptq.model.opening import open_source
from ptq.sources import hub
from ptq.sources.model_ref import ModelRef
from tests.tiny import save_tiny

OLD, NEW = "a" * 40, "b" * 40
QUICK = {"method": "rtn", "validate": False}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    repository = tmp_path / "cache" / "models--some--model"
    save_tiny(repository / "snapshots" / OLD, num_hidden_layers=1)
    save_tiny(repository / "snapshots" / NEW, num_hidden_layers=2)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(NEW)
    (repository / "refs" / "v1").write_text(OLD)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


@pytest.mark.parametrize(("revision", "commit", "layers"), [(None, NEW, 14), ("v1", OLD, 7), (OLD, OLD, 7)])
def test_a_revision_is_taken_and_the_card_can_ask_for_it_again(revision, commit, layers, tmp_path):
    assert ptq.quantize("some/model", tmp_path / "out", revision=revision, **QUICK)["layers"] == layers
    assert f"--revision {commit}" in (tmp_path / "out" / "README.md").read_text()


def test_a_folder_has_no_revisions(llama, tmp_path):
    with pytest.raises(ptq.PtqError, match="--revision is for models on the Hub"):
        ptq.quantize(llama, tmp_path / "out", revision="v1", **QUICK)


def test_headers_that_come_from_the_hub_keep_every_dtype(monkeypatch):
    source = open_source(ModelRef("some/model"))
    dtypes = {"U32": torch.uint32, "U16": torch.uint16, "U8": torch.uint8, "BF16": torch.bfloat16}
    entries = {name: TensorInfo(name, [2], (0, 2 * dtype.itemsize)) for name, dtype in dtypes.items()}
    monkeypatch.setattr(hub, "parse_safetensors_file_metadata", lambda *_, **__: SafetensorsFileMetadata({}, entries))
    assert {name: header.dtype for name, header in source._shard_headers("absent.safetensors").items()} == dtypes
