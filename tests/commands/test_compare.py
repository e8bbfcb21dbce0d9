import json
import shutil
from html.parser import HTMLParser

import pytest
import torch
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

import ptq
from ptq.data.encoding import to_window
from ptq.scoring.evidence import kl_by_position, worst_passages
from ptq.scoring.figures import KL, Scored, paired_p_value
from tests.data.test_draw import write_lines
from tests.test_cli import run
from tests.tiny import save_tiny, some_tokens, stock, tiny_tokenizer

NAME = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def candidates(llama, tmp_path_factory):
    root = tmp_path_factory.mktemp("candidates")
    for name, bits in ((NAME, 3), ("six", 6)):
        ptq.quantize(llama, root / name, method="rtn", bits=bits, validate=False, device="cpu")
    shutil.copytree(root / "six", root / "copy")
    return [str(root / name) for name in (NAME, "six", "copy")]


def parsed(path):
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag = lambda tag, _: tags.append(tag)
    parser.handle_data = texts.append
    parser.feed(path.read_text("utf-8"))
    return tags, "".join(texts)


def test_the_ranking_has_stock_transformers_kl_and_copies_tie(candidates, llama):
    tokens = some_tokens(40, 32)
    result = ptq.compare(candidates, llama, dataset=tokens, seq_len=32, device="cpu")
    coarse, six, copy = candidates
    assert [each["model"] for each in result["candidates"]] == [six, copy, coarse]
    p = stock(llama)(tokens).logits[:, :-1].log_softmax(-1)
    for each in result["candidates"]:
        q = stock(each["model"])(tokens).logits[:, :-1].log_softmax(-1)
        assert each["kl"] == pytest.approx((p.exp() * (p - q)).sum(-1).mean().item(), rel=1e-3)
    real = {(pair["better"], pair["worse"]): pair["is_real"] for pair in result["differences"]}
    assert real == {(six, copy): False, (six, coarse): True, (copy, coarse): True}


def test_the_original_runs_once(candidates, llama, monkeypatch):
    counts = []
    forward = LlamaDecoderLayer.forward
    monkeypatch.setattr(
        LlamaDecoderLayer, "forward", lambda self, x, **more: counts.append(x.shape[:2]) or forward(self, x, **more)
    )
    ptq.compare(candidates, llama, dataset=some_tokens(8, 32), seq_len=32, device="cpu")
    assert counts.count((8, 32)) == (3 + 1) * 2


def test_the_command_prints_each_dataset_and_writes_a_page_of_text(candidates, llama, text, tmp_path):
    other = write_lines(tmp_path / "ids.jsonl", some_tokens(8, 32).tolist())
    datasets = ["--dataset", text, "--dataset", other, "--seq-len", 32, "--windows", 40]
    page = tmp_path / "page.html"
    done = run("compare", *candidates, "--reference", llama, *datasets, "--report", page, "--prompt", "w1 w2")
    assert all(words in done.stdout for words in ("On text.jsonl", "On ids.jsonl", "are tied", "really closer"))
    tags, words = parsed(page)
    assert (tags.count("svg"), tags.count("details")) == (2, 3)
    assert "mark" in tags
    assert not {"img", "script", "link"} & set(tags)
    assert NAME in words
    assert "w1 w2" in words


def scored(*kl_by_window):
    windows = []
    for values in kl_by_window:
        scores = torch.zeros(4, len(values))
        scores[KL] = torch.tensor(values, dtype=torch.float32)
        windows.append(Scored(to_window(list(range(5, 6 + len(values)))), scores))
    return windows


def test_the_paired_test_keeps_its_level_and_sees_past_the_windows_own_spread():
    hardness = 10 * torch.rand(16, 1)

    def p_value(shift):
        first, second = (scored(*(hardness + torch.randn(16, 1) / 10 + each).tolist()) for each in (0, shift))
        return paired_p_value(first, second)

    assert 2 <= sum(p_value(0) < 0.05 for _ in range(200)) <= 20
    assert p_value(0.3) < 0.001


def test_the_evidence_points_at_the_damage():
    quiet = [0.0] * 99
    windows = scored(quiet, [*quiet[:69], 9.0, *quiet[70:]])  # in the prediction of position 70, the word w70
    assert [(each.end, each.kl > 0) for each in kl_by_position(windows)] == [(16, 0), (32, 0), (64, 0), (100, 1)]
    worst = worst_passages(windows, tiny_tokenizer())[0]
    assert [piece.strip() for piece, kl in worst.pieces if kl] == ["w70"]


@pytest.mark.parametrize("command", ["eval", "quantize"])
def test_the_assistants_turns_are_scored_alone(command, tmp_path):
    source = save_tiny(tmp_path / "in")
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = "{% for turn in messages %}<{{ turn.role }}> {{ turn.content }}</s> {% endfor %}"
    tokenizer.save_pretrained(source)
    chats = [[{"role": "user", "content": f"w{n} w2 w3"}, {"role": "assistant", "content": "w2 w3"}] for n in range(16)]
    if command == "quantize":
        scores = ptq.quantize(source, tmp_path / "out", method="rtn", dataset=chats, seq_len=9)["validation"]
        assert scores["assistant"]["tokens"] == 3 * scores["windows"]
        return
    scores = ptq.perplexity(source, dataset=chats, seq_len=9)["assistant"]
    tokens = torch.tensor([tokenizer.apply_chat_template(chat, return_dict=False) for chat in chats])
    loss = torch.nn.functional.cross_entropy(stock(source)(tokens).logits[:, 5:8].mT, tokens[:, 6:])
    assert (scores["tokens"], scores["perplexity"]) == (48, pytest.approx(loss.exp().item(), rel=1e-4))


def test_several_datasets_share_the_calibration_and_are_scored_apart(llama, text, tmp_path):
    other = write_lines(tmp_path / "ids.jsonl", some_tokens(32, 16).tolist())
    flags = ["--dataset", text, "--dataset", other, "--samples", 8, "--seq-len", 32, "--method", "awq", "--json"]
    result = json.loads(run("quantize", llama, "-o", tmp_path / "a", *flags).stdout)
    assert result["calibration_tokens"] == 4 * 32 + 4 * 16
    first, second = result["validation"]["datasets"]
    assert (first["dataset"], second["dataset"]) == (text, other)
    assert first["tokens"] + second["tokens"] == result["validation"]["tokens"]
    record = tmp_path / "a" / "ptq.json"
    assert ptq.quantize(llama, tmp_path / "b", record)["validation"] == result["validation"]
    assert ptq.quantize(llama, tmp_path / "c", record, dataset=text)["validation"]["dataset"] == text
    assert ptq.perplexity(llama, datasets=[text, other], seq_len=32, windows=2)["windows"] == 4


def test_no_difference_is_called_real_on_too_little_text(candidates, llama):
    result = ptq.compare(candidates[:2], llama, dataset=some_tokens(8, 32), seq_len=32, device="cpu")
    (pair,) = result["differences"]
    assert (pair["p_value"] < 0.05, pair["is_real"]) == (True, False)
    assert any("too few" in note for note in result["notes"])
