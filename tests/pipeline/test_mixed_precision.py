"""Layers with schemes of their own: by pattern, or chosen to meet a target."""

import itertools
import json
import random
from unittest import mock

import pytest
import torch

import ptq
from ptq.methods.bit_allocation import allocate
from ptq.pipeline import mixed_precision
from tests.tiny import gap, logits, save_tiny, stock, tensors_in, tiny_model


def types_in(folder):
    return {name: layer["type"] for name, layer in json.loads((folder / "ptq.json").read_text())["layers"].items()}


@pytest.mark.parametrize(
    ("family", "layers"),
    [
        ("llama", {"layers.0.mlp": {"bits": 8}, "down_proj": {"weights": "fp8"}, "lm_head": {"bits": 6}}),
        ("gptj", {"fc_in": {"bits": 5, "group-size": 32}}),
        ("gpt_neox", {"embed_out": {"bits": 8}}),
        ("mixtral", {"experts": {"bits": 8}}),
    ],
    ids=str,
)
def test_patterns_give_schemes_that_stock_transformers_reads(family, layers, tmp_path, quick):
    pytest.importorskip("compressed_tensors")
    source = save_tiny(tmp_path / "in", family)
    result = ptq.quantize(source, tmp_path / "out", layers=layers, **quick)
    assert len(result["layers_by_type"]) == len(layers) + 1
    assert result["runtimes"]["transformers"] is None
    ours = logits(ptq.load(tmp_path / "out", device="cpu"))
    assert gap(logits(stock(tmp_path / "out")), ours) < 1e-4
    assert gap(ours, logits(stock(source))) < 0.4
    if family == "llama":
        assert [types_in(tmp_path / "out")[f"model.layers.{i}.mlp.down_proj"] for i in (0, 1)] == ["int8", "fp8"]
        assert "lm_head.weight" not in tensors_in(tmp_path / "out")


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("llama", {"layers": {"v_proj": {"bits": 8}}}, "vLLM fuses .*q_proj with .*v_proj"),
        ("qwen3_moe", {"layers": {"experts.3": {"bits": 8}}}, "vLLM fuses"),
        ("qwen3", {"layers": {"lm_head": {"bits": 8}}}, "tied to the embeddings"),
        ("llama", {"layers": {"mlp": {"bits": 8}, "down_proj": {"bits": 3}}}, "down_proj .* matches no layer"),
        ("llama", {"layers": {"mlp": {"damp": 1}}}, "cannot have their own damp"),
        ("llama", {"layers": {"mlp": 8}}, "mapping"),
        ("llama", {"target_bits": 2}, "would still take 2.25 bits"),
        ("llama", {"target_bits": 4, "bits": 3}, "Give one of them"),
        ("llama", {"target_size": "lots"}, "such as 5GB"),
    ],
)
def test_what_cannot_be_is_refused_at_the_start(family, settings, message, tmp_path):
    with pytest.raises(ptq.PtqError, match=message):
        ptq.quantize(save_tiny(tmp_path / "in", family), tmp_path / "out", dry_run=True, **settings)


@pytest.mark.parametrize("method", ["rtn", "gptq"])
def test_a_target_spends_on_the_sensitive_layers_and_keeps_fused_ones_alike(method, tmp_path, quick):
    pytest.importorskip("compressed_tensors")
    model = tiny_model()
    model.model.layers[1].self_attn.v_proj.weight *= 50
    source, settings = save_tiny(tmp_path / "in", model=model), quick | {"method": method, "validate": True}
    mixed = ptq.quantize(source, tmp_path / "mixed", target_bits=5.25, **settings)
    even = ptq.quantize(source, tmp_path / "even", bits=5, **settings)
    assert 5.1 < mixed["bits_per_weight"] <= even["bits_per_weight"] == 5.25
    assert mixed["validation"]["kl"] < 0.7 * even["validation"]["kl"]
    types = types_in(tmp_path / "mixed")
    (attention,) = {types[f"model.layers.1.self_attn.{part}_proj"] for part in "qkv"}
    assert attention > "int5" > types["model.layers.1.mlp.up_proj"]
    assert gap(logits(stock(tmp_path / "mixed")), logits(ptq.load(tmp_path / "mixed", device="cpu"))) < 1e-4


@pytest.mark.parametrize("family", ["qwen3_moe", "gemma4_text", "gpt2"])
@pytest.mark.parametrize("method", ["rtn", "gptq"])
@pytest.mark.slow
def test_the_files_stay_within_a_target_size(method, family, tmp_path, quick):
    source = save_tiny(tmp_path / "in", family, dtype=torch.bfloat16)
    target = ptq.quantize(source, tmp_path / "out", bits=5, dry_run=True)["tensor_bytes"]
    result = ptq.quantize(source, tmp_path / "out", method=method, target_size=target, symmetric=False, **quick)
    assert 0.85 * target < sum(path.stat().st_size for path in (tmp_path / "out").glob("*.safetensors")) <= target
    assert len(result["layers_by_type"]) > 1


@pytest.mark.parametrize("seed", range(5))
def test_allotment_is_within_budget_and_near_the_best(seed):
    generator = random.Random(seed)
    costs = [[size / 4**bits for bits in range(4)] for size in (generator.lognormvariate(0, 1) for _ in range(6))]
    prices = [[size * bits for bits in range(2, 6)] for size in generator.choices([2, 3], k=6)]

    def total(table, choice):
        return sum(row[option] for row, option in zip(table, choice, strict=True))

    best = min(total(costs, c) for c in itertools.product(range(4), repeat=6) if total(prices, c) <= 52)
    chosen = allocate(costs, prices, 52)
    assert total(prices, chosen) <= 52
    assert total(costs, chosen) <= 1.2 * best


def test_experts_cost_the_same_when_few_are_measured_at_a_time(tmp_path, quick, monkeypatch):
    source = save_tiny(tmp_path / "source", "qwen3_moe")
    costs, passes = [], []

    def measure(name):
        with (
            mock.patch.object(mixed_precision, "allocate", side_effect=KeyboardInterrupt) as allocating,
            mock.patch.object(mixed_precision, "backpropagate", wraps=mixed_precision.backpropagate) as backward,
            pytest.raises(KeyboardInterrupt),
        ):
            ptq.quantize(source, tmp_path / name, target_bits=5, rotate=False, **quick)
        costs.append(torch.tensor(allocating.call_args.args[0]))
        passes.append(backward.call_count)

    measure("together")
    monkeypatch.setattr("ptq.planning.memory.EXPERT_STATISTICS_SHARE", 0)
    monkeypatch.setattr(mixed_precision, "HESSIAN_VALUES_AT_ONCE", 1)
    measure("apart")
    assert passes[1] > passes[0]
    torch.testing.assert_close(*costs, rtol=1e-3, atol=0)
