import pytest
import torch
from torch import nn
from transformers.models.falcon.modeling_falcon import FalconLinear
from transformers.models.llama.modeling_llama import LlamaMLP

import ptq
from ptq.model.linears import is_plain_linear
from tests.tiny import gap, logits, save_tiny, stock, tensors_in


class Clamped(nn.Linear):
    def forward(self, x):
        return super().forward(x).clamp(-100, 100)


class WithScores(nn.Linear):
    def forward(self, x):
        return super().forward(x), None


@pytest.mark.parametrize(("kind", "is_plain"), [(FalconLinear, True), (Clamped, False), (WithScores, False)])
def test_a_subclass_is_plain_only_if_it_computes_the_same(kind, is_plain):
    assert is_plain_linear(kind(48, 16, device="meta")) == is_plain


def test_a_layer_whose_weight_is_used_elsewhere_stays_by_name(llama, tmp_path, quick, monkeypatch):
    def forward(self, x):
        x = x.to(self.up_proj.weight.dtype)  # which a quantized layer can tell
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x)) + x @ self.down_proj.weight[:, :128]

    monkeypatch.setattr(LlamaMLP, "forward", forward)
    result = ptq.quantize(llama, tmp_path, bits=8, **quick)
    assert "2 layers stay as they are, since the model uses their weights outside them" in str(result["notes"])
    assert result["layers"] == 12
    assert gap(logits(ptq.load(tmp_path, device="cpu")), logits(stock(llama))) < 0.03


@pytest.mark.slow
def test_a_few_small_layers_that_fit_no_group_stop_only_a_request(tmp_path, quick):
    sizes = {"q_lora_rank": 8, "first_k_dense_replace": 2}
    source = save_tiny(tmp_path / "in", "deepseek_v3", **sizes)
    result = ptq.quantize(source, tmp_path / "out", **quick)
    assert "2 small layers fit no group" in str(result["notes"])
    assert "model.layers.0.self_attn.q_b_proj.weight" in tensors_in(tmp_path / "out")
    with pytest.raises(ptq.PtqError, match="Groups of 32 do not divide"):
        ptq.quantize(source, tmp_path / "asked", group_size=32, **quick)
    for _ in range(2):  # a record's own record repeats the run too
        again = ptq.quantize(source, tmp_path / "out", tmp_path / "out" / "ptq.json", overwrite=True)
        assert again["layers"] == result["layers"]


@pytest.mark.parametrize("family", ["gemma2", "gpt_oss", "qwen3_next"])
def test_an_fp8_cache_on_soft_capped_and_hybrid_models(family, tmp_path, quick):
    source = save_tiny(tmp_path / "in", family)
    for name, cache in (("plain", None), ("cached", "fp8")):
        ptq.quantize(source, tmp_path / name, method="rtn", bits=8, kv_cache=cache, **quick)
    scales = [key for key in tensors_in(tmp_path / "cached") if key.endswith("self_attn.k_scale")]
    assert len(scales) == (1 if family == "qwen3_next" else 2)
    plain, cached = (logits(ptq.load(tmp_path / name, device="cpu")) for name in ("plain", "cached"))
    assert 1e-4 < ((cached - plain).norm(dim=-1) / plain.norm(dim=-1)).median() < 0.1


def test_latent_attention_rounds_the_latent_and_the_rotary_keys(tmp_path, quick):
    source = save_tiny(tmp_path / "in", "deepseek_v3")
    result = ptq.quantize(source, tmp_path / "out", method="rtn", bits=8, kv_cache="fp8", **quick)
    assert "for the latent" in result["runtimes"]["transformers"]
    scale = tensors_in(tmp_path / "out")["model.layers.0.self_attn.k_proj.k_scale"]
    model = ptq.load(tmp_path / "out", device="cpu")
    latents = []
    model.model.layers[0].self_attn.kv_b_proj.register_forward_pre_hook(lambda _, args: latents.append(args[0] / scale))
    logits(model)
    assert latents[0].equal(latents[0].to(torch.float8_e4m3fn).float())
    assert 448 / 8 < latents[0].abs().max() <= 448
    assert scale.log2() % 1 == 0
