"""Whole runs to EXL3, read by GPTQModel's decoder under stock transformers."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import ptq
from ptq.commands.inspect import inspect
from ptq.pipeline import loop
from ptq.runtime.decoding import graph_decoder
from ptq.sources.model_ref import ModelRef
from tests.export.exl3_oracle import oracle_model
from tests.tiny import contents, gap, logits, save_tiny, some_tokens, stock, tensors_in

ONE_BLOCK = {"num_hidden_layers": 1}


@pytest.fixture(scope="module")
def padded(tmp_path_factory):
    """With biases and a tied head, and no size that 128 divides."""
    sizes = {"hidden_size": 96, "intermediate_size": 160, "num_key_value_heads": 4, "vocab_size": 260}
    return save_tiny(tmp_path_factory.mktemp("padded"), tie_word_embeddings=True, **sizes | ONE_BLOCK)


@pytest.fixture(scope="module")
def run(padded, quick, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exl3")
    return folder, ptq.quantize(padded, folder, format="exl3", bits=3, **quick | {"validate": True})


def settings_in(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


@pytest.mark.gptqmodel
def test_an_independent_reader_gives_ptqs_logits(run, padded, tmp_path):
    folder, _ = run
    expected = logits(oracle_model(folder, tmp_path / "dense"))
    for backend in ("cpu", "reference"):
        assert gap(logits(ptq.load(folder, device="cpu", backend=backend)), expected) < 1e-3
    assert gap(expected, logits(stock(padded))) < 0.25


@pytest.mark.gptqmodel
def test_it_does_so_for_experts(quick, tmp_path):
    original = save_tiny(tmp_path / "moe", "qwen3_moe", num_experts=3, **ONE_BLOCK)
    result = ptq.quantize(original, tmp_path / "out", format="exl3", bits=3, effort="low", ignore="lm_head", **quick)
    assert result["layers_by_type"] == {"trellis3": 11}
    expected = logits(oracle_model(tmp_path / "out", tmp_path / "dense"))
    assert gap(logits(ptq.load(tmp_path / "out", device="cpu")), expected) < 1e-3
    assert gap(expected, logits(stock(original))) < 0.25


def test_the_head_is_untied_at_six_bits_and_the_plan_knew_the_size(run, padded, quick, tmp_path):
    folder, result = run
    assert result["layers_by_type"] == {"trellis3": 7, "trellis6": 1}
    assert (
        settings_in(folder).items() >= {"quant_method": "exl3", "bits": 3, "head_bits": 6, "codebook": "mul1"}.items()
    )
    assert json.loads((folder / "config.json").read_text())["tie_word_embeddings"] is False
    planned = ptq.quantize(padded, tmp_path, format="exl3", bits=3, dry_run=True, **quick)
    assert result["bytes"] <= planned["bytes"] < 1.05 * result["bytes"]


def test_a_tied_head_that_is_ignored_stays_tied(padded, quick, tmp_path):
    ptq.quantize(padded, tmp_path, weights="trellis1", method="rtn", ignore="lm_head", **quick)
    assert not any(key.startswith("lm_head") for key in tensors_in(tmp_path))
    assert settings_in(tmp_path)["head_bits"] == 16
    assert logits(ptq.load(tmp_path, device="cpu")).isfinite().all()


def test_the_other_commands_take_it(run, padded, text):
    folder, result = run
    found = inspect(ModelRef(folder))
    assert {scheme: totals["layers"] for scheme, totals in found["schemes"].items()} == {
        "3-bit trellis weights": 7,
        "6-bit trellis weights": 1,
    }
    assert not found["damage"]
    scored = ptq.perplexity(folder, dataset=text, reference=padded, seq_len=32, windows=16, device="cpu")
    assert scored["kl"] == pytest.approx(result["validation"]["kl"], rel=0.3)


def test_inspect_finds_a_lost_tensor(run, tmp_path):
    for path, data in contents(run[0]).items():
        (tmp_path / path).write_bytes(data)
    shard = min(tmp_path.glob("*.safetensors"))
    tensors = {key: value.clone() for key, value in load_file(shard).items() if not key.endswith("up_proj.svh")}
    save_file(tensors, shard)
    assert any("up_proj.svh is missing" in damage for damage in inspect(ModelRef(tmp_path))["damage"])


def test_its_record_repeats_it_after_an_interruption(run, padded, tmp_path, monkeypatch):
    folder, _ = run
    with monkeypatch.context() as patch:
        patch.setattr(loop, "solve_outside_blocks", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            ptq.quantize(padded, tmp_path, folder / "ptq.json")
    monkeypatch.delattr(loop, "solve_block")
    ptq.quantize(padded, tmp_path, folder / "ptq.json")
    torch.testing.assert_close(tensors_in(tmp_path), tensors_in(folder), rtol=0, atol=0)


@pytest.mark.slow
def test_a_target_is_met_with_several_rates(llama, quick, tmp_path):
    result = ptq.quantize(llama, tmp_path, format="exl3", target_bits=3.2, effort="low", **quick)
    assert 3.0 < result["bits_per_weight"] <= 3.2
    assert len(result["layers_by_type"]) > 1


@pytest.mark.slow
def test_tuning_moves_only_the_scales_and_norms_and_gains(padded, quick, tmp_path):
    settings = quick | {"format": "exl3", "bits": 2, "effort": "low", "validate": True, "ignore": "lm_head"}
    plain, tuned = (ptq.quantize(padded, tmp_path / str(steps), tune=steps, **settings) for steps in (0, 30))
    before, after = tensors_in(tmp_path / "0"), tensors_in(tmp_path / "30")
    changed = {key.rpartition(".")[2] for key in before if not torch.equal(before[key], after[key])}
    assert changed == {"suh", "svh", "weight"}
    assert tuned["validation"]["kl"] < 0.97 * plain["validation"]["kl"]


def test_bits_go_from_one_to_eight_and_by_pattern(llama, quick, tmp_path):
    layers = {"down_proj": {"bits": 7}, "lm_head": {"bits": 8}}
    plan = ptq.quantize(llama, tmp_path, format="exl3", bits=1, layers=layers, dry_run=True, **quick)
    actions = {kind["layers"].rpartition(".")[2]: kind["action"] for kind in plan["kinds"]}
    assert [actions[name][:5] for name in ("q_proj", "down_proj", "lm_head")] == ["1-bit", "7-bit", "8-bit"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"group_size": 64}, "--group-size does not apply to a trellis"),
        ({"kv_cache": "fp8"}, "--kv-cache does not apply"),
        ({"calibrator": "minmax"}, "which has no ranges"),
        ({"method": "awq"}, "a scale of its own for each channel"),
        ({"weights": "nvfp4"}, "EXL3 has no nvfp4 weights"),
        ({"bits": 9}, "bits must be one of 1, 2, 3, 4, 5, 6, 7, 8"),
        ({"layers": {"experts.0.up_proj": {"bits": 5}}}, "the same bits in all of its block's experts"),
        ({"layers": {"q_proj": {"group_size": 32}}}, "can only be given `bits`"),
        ({"format": "mlx", "weights": "trellis3"}, "needs --format exl3"),
    ],
)
def test_what_it_cannot_hold_is_refused(moe, quick, tmp_path, settings, message):
    with pytest.raises(ptq.PtqError, match=message):
        ptq.quantize(moe, tmp_path, **{"format": "exl3"} | quick | settings)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_a_run_on_a_gpu_decodes_in_a_graph(family, quick, tmp_path):
    original = save_tiny(tmp_path / "original", family, num_key_value_heads=4)
    ptq.quantize(original, tmp_path / "out", format="exl3", bits=6, **quick | {"device": "cuda"})
    model = ptq.load(tmp_path / "out", device="cuda", dtype="float16")
    expected = logits(ptq.load(tmp_path / "out", device="cpu"))
    assert gap(expected, logits(stock(original))) < 0.15
    assert gap(logits(model), expected) < 0.02
    decoder = graph_decoder(model, 2, 32)
    decoder.prefill(some_tokens()[:, :-1].cuda())
    assert gap(decoder.step(some_tokens()[:, -1:].cuda()).cpu(), expected[:, -1]) < 0.02
