"""--target-kl, --fit, and what serving takes."""

import re
import subprocess
from unittest import mock

import pytest

import ptq
from ptq.commands import kl_target, run
from ptq.commands.kl_target import TRIES, Frontier, next_size
from ptq.pipeline.mixed_precision import Choices
from ptq.report.phrases import failure_line
from tests.commands.test_ladder import weights_in
from tests.export.gguf.models import save_model, write_unquantized

LAYERS = 40
BITS = (2, 3, 4, 5, 6, 8)
COSTS = [[(1 + layer) * 4.0**-bits / LAYERS for bits in BITS] for layer in range(LAYERS)]
FRONTIER = Frontier(Choices([], COSTS, [[1000 * bits for bits in BITS]] * LAYERS), 0, 2000 * LAYERS, 8000 * LAYERS)


def search(true_kl, limit):
    tries = []
    while size := next_size(FRONTIER, limit, tries):
        tries.append({"bytes": size, "kl": true_kl(size)})
    return tries


@pytest.mark.parametrize("factor", [0.3, 0.8, 1, 1.3, 3])
@pytest.mark.parametrize("limit", [0.01, 0.05, 0.2])
def test_a_prediction_that_is_off_by_a_factor_takes_at_most_two_solves(factor, limit):
    tries = search(lambda size: factor * FRONTIER.kl_at(size), limit)
    best = next(size for size in range(80_000, 320_001, 1000) if factor * FRONTIER.kl_at(size) <= limit)
    assert len(tries) <= 2
    assert min(each["bytes"] for each in tries if each["kl"] <= limit) <= 1.04 * best


def test_a_limit_beyond_the_format_ends_near_its_largest_size_and_a_loose_one_at_its_smallest():
    assert search(lambda size: 0.01 + FRONTIER.kl_at(size), 0.005)[-1]["bytes"] > 0.95 * FRONTIER.largest
    assert [each["bytes"] for each in search(FRONTIER.kl_at, 100)] == [FRONTIER.smallest]


@pytest.fixture
def goal(quick):
    return quick | {"validate": True, "method": "gptq", "effort": "low"}


def test_each_try_is_validated_on_new_text_and_the_record_repeats_the_search(llama, goal, tmp_path):
    with mock.patch.object(run, "validate", wraps=run.validate) as validating:
        result = ptq.quantize(llama, tmp_path / "out", target_kl=0.004, **goal)
    assert result["passed"]
    assert 0.002 < result["validation"]["kl"] <= 0.004
    texts = [call.args[3][goal["dataset"]] for call in validating.call_args_list]
    windows = [tuple(window.tokens.tolist()) for text in texts for window in text]
    assert len(set(windows)) == len(windows)
    assert len(texts) == len(result["tries"]) <= TRIES
    ptq.quantize(llama, tmp_path / "again", tmp_path / "out" / "ptq.json")
    assert weights_in(tmp_path / "again") == weights_in(tmp_path / "out")


def test_a_limit_that_cannot_be_met_keeps_the_closest(llama, goal, tmp_path):
    result = ptq.quantize(llama, tmp_path, target_kl=1e-9, **goal)
    assert (result["passed"], list(result["layers_by_type"])) == (False, ["int8"])
    assert "The closest" in failure_line(result)
    assert ptq.load(tmp_path, device="cpu")


def test_a_worse_try_is_dropped_and_a_stopped_search_goes_on(llama, goal, tmp_path):
    stopping = mock.patch.object(kl_target, "next_size", side_effect=[400_000, KeyboardInterrupt])
    with stopping, pytest.raises(KeyboardInterrupt):
        ptq.quantize(llama, tmp_path, target_kl=10, **goal)
    first = weights_in(tmp_path)
    with mock.patch.object(kl_target, "next_size", side_effect=[500_000, None]):
        result = ptq.quantize(llama, tmp_path, target_kl=10, **goal)
    assert [each["bytes"] for each in result["tries"]] == [400_000, 500_000]
    assert result["bytes"] <= 400_000
    assert weights_in(tmp_path) == first
    assert not [path for path in tmp_path.iterdir() if path.name.startswith(".")]


def test_a_failed_limit_suggests_a_size_that_passes(llama, goal, tmp_path):
    failed = ptq.quantize(llama, tmp_path / "a", bits=3, max_kl=0.01, **goal)
    assert "would pass" in failure_line(failed)
    size = failed["passing_bytes"] + 30_000  # for the headers, which a target counts generously
    assert ptq.quantize(llama, tmp_path / "b", target_size=size, max_kl=0.01, **goal)["passed"]


def test_the_weights_get_what_is_left_or_the_longest_context_is_named(quick, tmp_path):
    source = save_model(tmp_path / "in", max_position_embeddings=4096)
    plan = {"format": "gguf", "dry_run": True}
    memory = ptq.quantize(source, tmp_path / "out", weights="q4_k_m", context=1024, **plan)["serving"]["total_bytes"]
    (tmp_path / "ids.jsonl").write_text(f"{list(range(300))}\n")
    settings = quick | {"dataset": tmp_path / "ids.jsonl", "effort": "low"}
    result = ptq.quantize(source, tmp_path / "out", format="gguf", fit=memory, context=1024, **settings)
    assert 0 <= memory - result["serving"]["total_bytes"] < 0.05 * result["bytes"]
    assert "-c 1024" in (tmp_path / "out" / "README.md").read_text()
    with pytest.raises(ptq.PtqError, match="--context 1024 would just fit"):
        ptq.quantize(source, tmp_path / "other", fit=memory, context=4096, **plan)
    with pytest.raises(ptq.PtqError, match="No context fits"):
        ptq.quantize(source, tmp_path / "other", fit="1MB", **plan)
    with pytest.raises(ptq.PtqError, match="at most 4,096 tokens"):
        ptq.quantize(source, tmp_path / "other", context=5000, **plan)


@pytest.mark.llama_cpp
@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma3_text", "gemma4_text", "qwen3_5_text", "deepseek_v3"])
def test_the_kv_cache_is_as_large_as_llama_cpps(family, tmp_path):
    heads = {"num_key_value_heads": 4} if family == "gpt2" else {}
    source = save_model(tmp_path / "in", family, max_position_embeddings=4096, **heads)
    command = ["llama-completion", "-m", write_unquantized(source, tmp_path / "a.gguf"), "-c", "3000", "-lv", "4"]
    command += ["-p", "a", "-n", "1", "-no-cnv", "-fit", "off"]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    reported = sum(map(float, re.findall(r"(?:KV|RS) buffer size = +([\d.]+) MiB", done.stderr)))
    serving = ptq.quantize(source, tmp_path / "out", format="gguf", context=3000, dry_run=True)["serving"]
    assert serving["kv_cache_bytes"] / 2**20 == pytest.approx(reported, abs=0.011)
