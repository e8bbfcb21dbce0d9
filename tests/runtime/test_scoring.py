import pytest
import torch

import ptq
from ptq.scoring import figures
from tests.tiny import WORDS, save_tiny, stock, tiny_model


@pytest.fixture
def hundred(tmp_path):
    (tmp_path / "text.txt").write_text(" ".join(WORDS[:99]))
    return {"dataset": tmp_path / "text.txt", "seq_len": 32, "device": "cpu"}


def test_a_model_that_knows_nothing_scores_its_vocabulary(hundred, tmp_path):
    model = tiny_model()
    model.lm_head.weight.zero_()
    result = ptq.perplexity(save_tiny(tmp_path / "flat", model=model), **hundred)
    assert result["perplexity"] == pytest.approx(256, rel=1e-5)
    assert (result["tokens"], result["windows"], result["backend"]) == (93, 3, "dense")


@pytest.mark.parametrize("in_pieces", [False, True])
def test_the_figures_are_those_of_stock_transformers(in_pieces, hundred, llama, tmp_path, monkeypatch):
    if in_pieces:
        monkeypatch.setattr("ptq.commands.evaluate.tokens_per_batch", lambda _: 1)
        monkeypatch.setattr(figures, "HIDDEN_STATE_BYTES", 1)
        monkeypatch.setitem(figures.LOGITS_AT_ONCE, "cpu", 256 * 5)
    other = save_tiny(tmp_path / "other", "gemma2")
    result = ptq.perplexity(other, reference=llama, **hundred)
    windows = torch.tensor([1, *range(5, 100)]).view(3, 32)
    mine, reference = (stock(folder)(windows, labels=windows) for folder in (other, llama))
    q, p = (output.logits[:, :-1].log_softmax(-1) for output in (mine, reference))
    kl = torch.nn.functional.kl_div(q, p, log_target=True, reduction="none").sum(-1)
    assert result["perplexity"] == pytest.approx(mine.loss.exp().item(), rel=1e-4)
    assert result["reference_perplexity"] == pytest.approx(reference.loss.exp().item(), rel=1e-4)
    assert result["kl"] == pytest.approx(kl.mean().item(), rel=1e-4)
    assert result["kl_standard_error"] == pytest.approx(kl.mean(1).std().item() / 3**0.5, rel=1e-2)
    assert result["kl_99th_percentile"] == pytest.approx(kl.max().item(), rel=1e-4)
    assert result["top1_agreement"] == pytest.approx((p.argmax(-1) == q.argmax(-1)).float().mean().item())


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"seq_len": 200}, "short of one window"), ({"seq_len": 999}, "limit of 256"), ({"windows": 0}, "from 1 to")],
)
def test_impossible_protocols_are_refused(settings, message, hundred, llama):
    with pytest.raises(ptq.PtqError, match=message):
        ptq.perplexity(llama, **hundred | settings)


def test_the_cuda_backend_never_falls_back(hundred, llama, tmp_path, quick):
    ptq.quantize(llama, tmp_path / "out", method="rtn", **quick)
    for model, message in ((tmp_path / "out", "need an NVIDIA GPU"), (llama, "not quantized")):
        with pytest.raises(ptq.PtqError, match=message):
            ptq.perplexity(model, backend="cuda", **hundred)
