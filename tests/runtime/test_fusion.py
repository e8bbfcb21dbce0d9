"""Fused layers and norms against the same model without them."""

import inspect

import pytest
import torch
from transformers import StaticCache

import ptq
from ptq.kernels import reference
from ptq.kernels.layout import stack_rows
from ptq.kernels.linear import KernelLinear, ReferenceLinear
from ptq.model.norms import fuse_norms
from ptq.runtime import fusion
from tests.tiny import gap, logits, save_tiny, some_tokens, tiny_model


class WithoutGpu(KernelLinear):
    """Keeps the kernel's contract in plain torch."""

    def __init__(self, stacks, *rest):
        super().__init__(stacks, *rest)
        self.stacks = stacks

    def forward(self, x, ends=None):
        rows = x.flatten(0, -2)
        parts = zip([rows] if ends is None else rows.tensor_split(ends[:-1].tolist()), self.stacks, strict=True)
        out = torch.cat([stack_rows([reference.linear(p, e, None).T for e in s], self.gated).T for p, s in parts])
        out = (out if self.bias is None else out + self.bias).unflatten(0, x.shape[:-1])
        return torch.nn.functional.silu(out[..., ::2]) * out[..., 1::2] if self.gated else out


def launches(model):
    found = [module for module in model.modules() if isinstance(module, KernelLinear)]
    return len(found), sum(module.gated for module in found)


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
    monkeypatch.setattr(fusion, "KernelLinear", WithoutGpu)
    ptq.quantize(save_tiny(tmp_path / "in", family, **overrides), tmp_path / "out", method="rtn", **settings, **quick)
    model = ptq.load(tmp_path / "out", device="cpu")
    before, layers = logits(model), sum(isinstance(module, ReferenceLinear) for module in model.modules())
    with torch.inference_mode():
        fusion.move_to_kernels(model)
    assert gap(logits(model), before) < 1e-5
    assert launches(model) == expected if expected else 0 < launches(model)[0] < layers
    assert not any(isinstance(module, ReferenceLinear) for module in model.modules())


def test_a_sibling_with_another_input_computes_for_itself(llama, tmp_path, quick, monkeypatch):
    monkeypatch.setattr(fusion, "KernelLinear", WithoutGpu)
    ptq.quantize(llama, tmp_path, method="rtn", **quick)
    plain, fused = (ptq.load(tmp_path, device="cpu") for _ in range(2))
    fusion.move_to_kernels(fused)
    for model in (plain, fused):
        model.model.layers[0].self_attn.k_proj.register_forward_pre_hook(lambda _, args: (-args[0],))
    assert gap(logits(fused), logits(plain)) < 1e-5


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
