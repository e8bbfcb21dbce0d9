import pytest
import torch

import ptq
from ptq.data.dataset import open_dataset
from ptq.data.drawing import draw_sequences
from ptq.data.encoding import Encoder
from ptq.pipeline import tuning
from tests.tiny import contents, save_tiny, stock, tensors_in, tiny_tokenizer

COARSE = {"method": "rtn", "bits": 2, "calibrator": "minmax", "dtype": "float32"}


def divergence(source, model, rows):
    p, q = (each(input_ids=torch.stack(rows)).logits.log_softmax(-1) for each in (stock(source), model))
    return (p.exp() * (p - q)).sum()


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"symmetric": False}),
        ("gpt2", {}),
        ("gemma4_text", {"granularity": "channel"}),
        ("qwen3_moe", {}),
        ("llama", {"bits": 3, "layers": {"lm_head": {"bits": 8}, "down_proj": {"weights": "nvfp4"}}}),
    ],
    ids=str,
)
def test_only_scales_and_norms_change_and_unseen_text_gains(family, settings, tmp_path, quick):
    source, settings = save_tiny(tmp_path / "in", family, dtype=torch.bfloat16), quick | COARSE | settings
    ptq.quantize(source, tmp_path / "plain", **settings)
    assert "Tuning lowered" in str(ptq.quantize(source, tmp_path / "tuned", tune=12, **settings)["notes"])
    plain, tuned = tensors_in(tmp_path / "plain"), tensors_in(tmp_path / "tuned")
    assert {key: (x.dtype, x.shape) for key, x in plain.items()} == {
        key: (x.dtype, x.shape) for key, x in tuned.items()
    }
    changed = {(key.rpartition(".")[2], x.dim()) for key, x in plain.items() if not x.equal(tuned[key])}
    assert changed == {("weight_scale", 2), ("weight", 1)}
    rows = draw_sequences(open_dataset(quick["dataset"]), Encoder(tiny_tokenizer()), 48, 16, 32, seed=0)[1]
    rows = [row.tokens for row in rows if len(row.tokens) == 32]
    before, after = (divergence(source, ptq.load(tmp_path / name, device="cpu"), rows) for name in ("plain", "tuned"))
    assert after < before


def test_the_gradient_is_that_of_the_whole_model(llama, tmp_path, quick, monkeypatch):
    found = []
    monkeypatch.setattr(
        torch.optim.Adam, "step", lambda self: found.extend(x.grad.clone() for x in self.param_groups[0]["params"])
    )
    monkeypatch.setattr(torch.optim.lr_scheduler.LambdaLR, "step", lambda _: None)
    ptq.quantize(llama, tmp_path, tune=1, group_size=32, **quick | COARSE)
    model, rows = (
        stock(tmp_path),
        draw_sequences(open_dataset(quick["dataset"]), Encoder(tiny_tokenizer()), 8, 0, 32, seed=0)[0],
    )
    model(input_ids=rows[0][None])  # which dequantizes its weights
    weights = [module.weight.requires_grad_() for name, module in model.named_modules() if name.endswith("_proj")]
    with torch.enable_grad():
        gradients = torch.autograd.grad(divergence(llama, model, rows[:4]), weights)
    for ours, weight, gradient in zip([x for x in found if x.dim() == 2], weights, gradients, strict=True):
        torch.testing.assert_close(ours, (weight * gradient).unflatten(1, (-1, 32)).sum(2), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("rate", [16.0, 1e9])
def test_tuning_that_harms_is_dropped(rate, llama, tmp_path, quick, monkeypatch):
    monkeypatch.setattr(tuning, "LEARNING_RATE", rate)
    ptq.quantize(llama, tmp_path / "plain", **quick | COARSE | {"bits": 4})
    result = ptq.quantize(llama, tmp_path / "tuned", tune=4, **quick | COARSE | {"bits": 4})
    assert "Tuning was dropped" in result["notes"][-1]
    plain, tuned = tensors_in(tmp_path / "plain"), tensors_in(tmp_path / "tuned")
    assert all(tuned[key].equal(value) for key, value in plain.items())


@pytest.mark.parametrize("stop", range(3))
def test_a_stop_while_the_scales_are_rewritten(stop, llama, tmp_path, quick, monkeypatch):
    settings = quick | COARSE | {"method": "gptq", "track": False, "tune": 4, "layers": {"lm_head": {"bits": 4}}}
    settings |= {"dataset": "self"} if stop == 0 else {}  # whose rows, more than the samples, are kept on disk
    ptq.quantize(llama, tmp_path / "whole", **settings)
    write, allowed = tuning.write_tensors, iter(range(stop))
    with monkeypatch.context() as patch:
        patch.setattr(tuning, "write_tensors", lambda *arguments: (next(allowed), write(*arguments)))
        with pytest.raises(StopIteration):
            ptq.quantize(llama, tmp_path / "out", **settings)
    assert any("Tuning lowered" in note for note in ptq.quantize(llama, tmp_path / "out", **settings)["notes"])
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")


@pytest.mark.parametrize(
    "settings",
    [{"method": "int8"}, {"kv_cache": "fp8"}, {"layers": {"mlp": {"activations": "int8"}}}],
)
def test_what_cannot_be_tuned_is_refused(settings, llama, tmp_path):
    with pytest.raises(ptq.PtqError, match="--tune needs"):
        ptq.quantize(llama, tmp_path, tune=1, **settings)


@pytest.mark.gpu
def test_a_graph_changes_no_byte(llama, quick, tmp_path, monkeypatch):
    settings = quick | {"method": "rtn", "bits": 3, "tune": 12, "samples": 64, "device": "cuda", "dtype": "bfloat16"}
    capture, graphs = tuning.capture_graph, []
    monkeypatch.setattr(tuning, "capture_graph", lambda *args: graphs.append(capture(*args)) or graphs[-1])
    result = ptq.quantize(llama, tmp_path / "graph", **settings)
    assert graphs[0] is not None
    assert any("Tuning lowered" in note for note in result["notes"])
    monkeypatch.setattr(tuning, "capture_graph", lambda *_: None)
    ptq.quantize(llama, tmp_path / "eager", **settings)
    torch.testing.assert_close(tensors_in(tmp_path / "graph"), tensors_in(tmp_path / "eager"), rtol=0, atol=0)
