"""Fused layers and norms against the same model without them."""

import inspect

import pytest
import torch
from transformers import StaticCache

import ptq
from ptq.kernels.linear import KernelLinear, ReferenceLinear
from ptq.model.linears import fuse_norms
from ptq.runtime import fusion
from tests.runtime.without_gpu import load_unfused, use_pretend_kernels
from tests.tiny import gap, logits, save_tiny, some_tokens, tiny_model


def launches(model):
    found = [module for module in model.modules() if isinstance(module, KernelLinear)]
    return len(found), sum(isinstance(module, fusion.FusedMlp) for module in model.modules())


@pytest.mark.parametrize(
    ("family", "overrides", "settings", "expected"),
    [
        ("llama", {"mlp_bias": True}, {}, (8, 2)),
        ("llama", {"hidden_act": "gelu"}, {}, (8, 0)),
        ("llama", {}, {"activations": "int8", "bits": 8, "static": True}, (8, 0)),
        ("llama", {}, {"layers": {"layers.0.mlp": {"bits": 8}}}, (8, 2)),
        ("gemma4_text", {}, {}, None),
        ("phi", {}, {}, (8, 0)),
        ("deepseek_v3", {}, {}, None),
        ("qwen3_moe", {}, {}, (8, 0)),
        ("qwen3_next", {}, {}, None),
    ],
)
def test_fusing_keeps_the_logits(family, overrides, settings, expected, tmp_path, quick, monkeypatch):
    use_pretend_kernels(monkeypatch)
    ptq.quantize(save_tiny(tmp_path / "in", family, **overrides), tmp_path / "out", method="rtn", **settings, **quick)
    model = load_unfused(tmp_path / "out")
    before, layers = logits(model), sum(isinstance(module, ReferenceLinear) for module in model.modules())
    with torch.inference_mode():
        fusion.move_to_kernels(model)
    assert gap(logits(model), before) < 1e-5
    assert launches(model) == expected if expected else 0 < launches(model)[0] < layers
    assert not any(isinstance(module, ReferenceLinear) for module in model.modules())


def test_a_sibling_with_another_input_computes_for_itself(llama, tmp_path, quick, monkeypatch):
    use_pretend_kernels(monkeypatch)
    ptq.quantize(llama, tmp_path, method="rtn", **quick)
    plain, fused = (load_unfused(tmp_path) for _ in range(2))
    fusion.move_to_kernels(fused)
    for model in (plain, fused):
        model.model.layers[0].self_attn.k_proj.register_forward_pre_hook(lambda _, args: (-args[0],))
    assert gap(logits(fused), logits(plain)) < 1e-5


def test_fused_layers_compile_into_one_graph(llama, tmp_path, quick, monkeypatch):
    use_pretend_kernels(monkeypatch)
    ptq.quantize(llama, tmp_path, method="rtn", **quick)
    model = load_unfused(tmp_path)
    before = logits(model)
    fusion.move_to_kernels(model)
    assert gap(logits(torch.compile(model, fullgraph=True, backend="eager")), before) < 1e-5


@pytest.mark.gpu
@pytest.mark.parametrize("method", ["rtn", "fp8"])
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_a_loaded_model_compiles_whole(family, method, tmp_path, quick):
    ptq.quantize(save_tiny(tmp_path / "in", family, dtype=torch.half), tmp_path / "out", method=method, **quick)
    model, plain = (ptq.load(tmp_path / "out", backend=backend) for backend in ("cuda", "reference"))
    assert launches(model)[0] == 8
    assert (logits(model) - logits(plain)).abs().median() < 0.05 * logits(plain).std()
    cache, tokens = StaticCache(model.config, max_cache_len=8), some_tokens(1, 5).cuda()
    keyword = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    model(input_ids=tokens[:, :4], **{keyword: cache})
    step = torch.compile(model, fullgraph=True, backend="aot_eager")
    found = step(input_ids=tokens[:, 4:], position_ids=tokens.new_tensor([[4]]), **{keyword: cache}).logits
    assert gap(found, model(input_ids=tokens).logits[:, 4:]) < 0.1


@pytest.mark.parametrize(("family", "count"), [("llama", 2), ("qwen3", 4), ("gemma", 0), ("phi", 0), ("cohere", 0)])
def test_only_rms_norms_are_fused(family, count):
    model = tiny_model(family)
    before, block = logits(model), fuse_norms(model.model.layers[0])
    assert sum("forward" in vars(module) for module in block.modules()) == count
    assert gap(logits(model), before) < 1e-5
