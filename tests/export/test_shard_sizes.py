"""--max-shard-size changes how the weights are cut into files, and nothing else."""

import pytest
import torch

import ptq
from ptq.commands.inspect import inspect
from ptq.sources.model_ref import ModelRef
from tests.export.gguf.models import TEXT, llama_cpp_log_probabilities, save_model
from tests.tiny import logits, stock, tensors_in

RTN = {"method": "rtn", "validate": False, "device": "cpu"}


@pytest.mark.parametrize("format", ["compressed-tensors", "gptq", "mlx"])
@pytest.mark.parametrize("limit", [100_000, 10**9])
def test_safetensors_shards_hold_the_same_tensors_within_the_limit(format, limit, llama, tmp_path):
    ptq.quantize(llama, tmp_path / "usual", format=format, **RTN)
    ptq.quantize(llama, tmp_path / "cut", format=format, max_shard_size=limit, **RTN)
    expected = tensors_in(tmp_path / "usual")
    torch.testing.assert_close(tensors_in(tmp_path / "cut"), expected, rtol=0, atol=0)
    sizes = sorted(path.stat().st_size for path in (tmp_path / "cut").glob("*.safetensors"))
    oversized = sum(tensor.nbytes > limit for tensor in expected.values())
    assert sum(size > limit for size in sizes) == oversized
    assert (len(sizes) == 1) == (limit == 10**9)


def test_stock_transformers_loads_regrouped_shards(llama, tmp_path):
    pytest.importorskip("compressed_tensors")
    ptq.quantize(llama, tmp_path, max_shard_size="100KB", **RTN)
    assert not inspect(ModelRef(tmp_path))["damage"]
    torch.testing.assert_close(logits(stock(tmp_path)), logits(ptq.load(tmp_path, device="cpu")), atol=1e-3, rtol=0)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("source"))


def split(source, folder, **settings):
    ptq.quantize(source, folder, **{"weights": "q8_0", "max_shard_size": "500KB"} | RTN | settings)
    return sorted(folder.glob("*.gguf"))


@pytest.mark.llama_cpp
def test_llama_cpp_runs_a_split_file_as_the_whole_one(source, tmp_path):
    (whole,) = split(source, tmp_path / "whole", max_shard_size=None)
    parts = split(source, tmp_path / "parts")
    assert len(parts) > 2
    assert max(part.stat().st_size for part in parts) <= 500_000
    torch.testing.assert_close(llama_cpp_log_probabilities(parts[0]), llama_cpp_log_probabilities(whole))


def test_any_part_or_the_folder_stands_for_the_whole_and_a_missing_one_is_named(source, tmp_path):
    (tmp_path / "text.txt").write_text(TEXT * 2)
    (whole,) = split(source, tmp_path / "whole", max_shard_size=None)
    parts = split(source, tmp_path / "parts")
    scoring = {"reference": source, "dataset": tmp_path / "text.txt", "seq_len": 32, "device": "cpu"}
    assert len({ptq.perplexity(each, **scoring)["kl"] for each in (whole, parts[1], tmp_path / "parts")}) == 1
    assert inspect(ModelRef(parts[0]))["schemes"] == inspect(ModelRef(whole))["schemes"]
    parts[-1].unlink()
    with pytest.raises(ptq.PtqError, match=f"{parts[-1].name} is missing"):
        ptq.perplexity(parts[0], **scoring)


def test_a_mix_replaces_all_of_its_own_parts_and_no_other_mixs(source, tmp_path):
    others = split(source, tmp_path, weights="q4_0")
    split(source, tmp_path, overwrite=True)
    assert split(source, tmp_path, overwrite=True, max_shard_size=None) == [*others, tmp_path / "model-Q8_0.gguf"]


def test_a_format_of_one_file_refuses_it(llama, tmp_path):
    with pytest.raises(ptq.PtqError, match="--max-shard-size does not apply"):
        ptq.quantize(llama, tmp_path, format="onnx-qdq", max_shard_size="1GB", dry_run=True)
