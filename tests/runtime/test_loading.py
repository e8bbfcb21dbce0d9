"""What `ptq.load` returns: its backends, its attention, and PEFT on top of it."""

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model

import ptq
from ptq.runtime import fusion
from tests.runtime.without_gpu import load_unfused, use_pretend_kernels
from tests.tiny import gap, logits, save_tiny, some_tokens, stock, tiny_model

PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


@pytest.fixture(scope="module")
def checkpoint(llama, quick, tmp_path_factory):
    folder = tmp_path_factory.mktemp("w4a16")
    ptq.quantize(llama, folder, method="rtn", **quick)
    return folder


def dense_copy(checkpoint):
    """A plain transformers model, with the weights that stock transformers dequantizes."""
    loaded, model = stock(checkpoint), tiny_model()
    logits(loaded)
    model.load_state_dict(loaded.state_dict(), strict=False)
    return model


def load_on(backend, checkpoint, monkeypatch):
    if backend == "cuda":
        return ptq.load(checkpoint, backend=backend, dtype="float16")
    if backend != "fused":
        return ptq.load(checkpoint, device="cpu", backend=backend)
    use_pretend_kernels(monkeypatch)
    model = load_unfused(checkpoint)
    fusion.move_to_kernels(model)
    return model


def adapter_gradients(model):
    tokens = some_tokens().to(model.device)
    with torch.enable_grad():
        model(input_ids=tokens, labels=tokens).loss.backward()
    return {name: value.grad.cpu() for name, value in model.named_parameters() if value.requires_grad}


@pytest.mark.parametrize("targets", [PROJECTIONS, ["v_proj"], ["up_proj"], "all-linear"], ids=str)
@pytest.mark.parametrize("backend", ["cpu", "reference", "fused", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_lora_is_served_and_trained_as_on_a_dense_model(backend, targets, checkpoint, tmp_path, monkeypatch):
    dense = get_peft_model(dense_copy(checkpoint), LoraConfig(r=4, target_modules=targets, init_lora_weights=False))
    dense.save_pretrained(tmp_path)
    tolerance = 0.02 if backend == "cuda" else 1e-4
    packed = PeftModel.from_pretrained(load_on(backend, checkpoint, monkeypatch), tmp_path, is_trainable=True)
    assert gap(logits(packed), logits(dense)) < tolerance
    expected, found = adapter_gradients(dense), adapter_gradients(packed)
    assert found.keys() == expected.keys()
    assert max(gap(found[name], expected[name]) for name in expected) < tolerance

    fresh = get_peft_model(load_on(backend, checkpoint, monkeypatch), LoraConfig(r=4, target_modules=targets))
    assert adapter_gradients(fresh).keys() == expected.keys()


def test_gradients_pass_through_packed_experts(moe, tmp_path, quick, monkeypatch):
    ptq.quantize(moe, tmp_path, method="rtn", **quick)
    gradients = []
    for backend in ("reference", "fused"):
        model = load_on(backend, tmp_path, monkeypatch)
        torch.manual_seed(0)
        config = LoraConfig(r=4, target_modules=["q_proj"], init_lora_weights=False)
        gradients.append(
            torch.cat([each.flatten() for each in adapter_gradients(get_peft_model(model, config)).values()])
        )
    assert any(isinstance(module, fusion.PackedExperts) for module in model.modules())
    assert gap(*gradients) < 1e-4


def test_merging_into_packed_weights_fails_and_keeps_the_adapter(checkpoint):
    model = get_peft_model(
        ptq.load(checkpoint, device="cpu"), LoraConfig(r=4, target_modules=["v_proj"], init_lora_weights=False)
    )
    with_adapter = logits(model)
    with pytest.raises(RuntimeError):
        model.merge_and_unload()
    assert torch.equal(logits(model), with_adapter)
    assert gap(with_adapter, logits(ptq.load(checkpoint, device="cpu"))) > 0.01


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 0.05)])
def test_the_cpu_decodes_as_stock_transformers_does_with_weights_packed(dtype, tolerance, checkpoint):
    model, tokens = ptq.load(checkpoint, device="cpu", dtype=dtype), some_tokens(1, 5)
    cache = model(tokens[:, :4]).past_key_values
    assert gap(model(tokens[:, 4:], past_key_values=cache).logits, stock(checkpoint)(tokens).logits[:, 4:]) < tolerance
    weights = sum(value.numel() for value in tiny_model().model.layers.parameters())
    assert sum(value.nbytes for value in model.model.layers.buffers()) < 0.6 * weights


def test_without_room_to_dequantize_once_it_says_so(llama, tmp_path, quick, monkeypatch, capsys):
    ptq.quantize(llama, tmp_path, method="fp8", **quick)
    roomy = ptq.load(tmp_path, device="cpu")
    assert "at every call" not in capsys.readouterr().err
    monkeypatch.setattr(fusion, "free_memory", lambda _: 1000)
    assert gap(logits(ptq.load(tmp_path, device="cpu")), logits(roomy)) < 1e-6
    assert "Dequantizing 14 layers at every call" in capsys.readouterr().err


def test_the_attention_can_be_chosen(checkpoint):
    model = ptq.load(checkpoint, device="cpu", attn_implementation="eager")
    assert len(model(some_tokens(), output_attentions=True).attentions) == 2
    with pytest.raises(ptq.PtqError, match="cannot use nonsense attention"):
        ptq.load(checkpoint, device="cpu", attn_implementation="nonsense")


def test_an_fp8_cache_is_kept_under_another_attention(tmp_path, quick):
    ptq.quantize(save_tiny(tmp_path / "in"), tmp_path / "out", method="rtn", kv_cache="fp8", **quick)
    default, eager = (ptq.load(tmp_path / "out", device="cpu", attn_implementation=name) for name in (None, "eager"))
    assert gap(logits(eager), logits(default)) < 2e-3
    with pytest.raises(ptq.PtqError, match="FP8 KV cache runs only with"):
        ptq.load(tmp_path / "out", device="cpu", attn_implementation="flex_attention")
