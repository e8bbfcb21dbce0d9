import json
import sys
import types

import pytest
import torch

from ptq import PtqError
from ptq.data.dataset import open_dataset
from ptq.data.drawing import draw_sequences, evaluation_windows
from ptq.data.encoding import Encoder
from ptq.model.opening import open_source
from ptq.model.skeleton import build_skeleton
from ptq.runtime.sampling import SampleRequest, sample_from_model
from ptq.sources.model_ref import ModelRef
from tests.tiny import WORDS, save_tiny, stock, tiny_model, tiny_tokenizer

TEMPLATE = "<s> {% for turn in messages %}<{{ turn.role }}> {{ turn.content }} </s> {% endfor %}"
DOCUMENTS = [" ".join(WORDS[start : start + size]) for start, size in ((0, 200), (200, 40), (240, 7))]


def write_lines(path, rows, **how):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), **how)
    return str(path)


def rows_of(source, tokenizer=None, samples=99, held_out=0, seed=0):
    calibration, validation = draw_sequences(
        open_dataset(source), Encoder(tokenizer or tiny_tokenizer()), samples, held_out, 16, seed
    )
    return [[row.tolist() for row in calibration], [window.tokens.tolist() for window in validation]]


def test_every_token_is_used_in_any_order_with_one_bos_a_row(tmp_path, capsys):
    forward, backward = (rows_of(write_lines(tmp_path / "a.jsonl", DOCUMENTS[::step]))[0] for step in (1, -1))
    assert forward == backward
    assert all(row[0] == 1 for row in forward)
    assert sorted(token for row in forward for token in row[1:]) == list(range(5, 252))
    assert "17 sequences, short of the 99" in capsys.readouterr().err


def test_held_out_rows_are_other_rows_and_the_seed_chooses(text):
    calibration, held_out = rows_of(text, samples=6, held_out=3)
    assert (len(calibration), len(held_out)) == (6, 3)
    assert not any(row in calibration for row in held_out)
    assert rows_of(text, samples=6)[0] == calibration != rows_of(text, samples=6, seed=1)[0]


@pytest.mark.parametrize("how", [{"encoding": "utf-8-sig"}, {"encoding": "utf-16"}, {"newline": "\r\n"}])
def test_files_as_windows_saves_them(how, tmp_path):
    rows = [{"id": "x", "Text": document} for document in DOCUMENTS]
    assert rows_of(write_lines(tmp_path / "a.jsonl", rows, **how)) == rows_of(
        write_lines(tmp_path / "b.jsonl", DOCUMENTS)
    )


def test_chat_is_tokenized_as_in_serving(tmp_path):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = TEMPLATE
    chat = [{"role": "user", "content": "w1 w2"}, {"role": "assistant", "content": "w3"}]
    sharegpt = [{"from": "human", "value": "w1 w2"}, {"from": "gpt", "value": "w3"}]
    source = write_lines(tmp_path / "a.jsonl", [{"messages": chat}, {"conversations": sharegpt}])
    assert rows_of(source, tokenizer)[0] == [tokenizer.apply_chat_template(chat)["input_ids"]] * 2


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (b"", "", "holds no text"),
        (b'{"text": "w1"}\n{oops\n', "", "Line 2 of .* is not JSON"),
        (b'{"question": "w1", "answer": "w2"}', "", "column=NAME .* question, answer"),
        (b'{"text": "w1"}', ",column=body", "no column 'body'"),
        (b'{"text": 3}', "", "neither text"),
        (b'{"text": "w1"}', ",colunm=text", "'colunm' .* not understood"),
        (b'{"text": "caf\xe9"}', "", "Save it as UTF-8"),
        (b'{"text": "w1"}', "l", "no file or folder"),
    ],
)
def test_bad_data_is_named(content, options, message, tmp_path):
    (tmp_path / "a.jsonl").write_bytes(content)
    with pytest.raises(PtqError, match=message):
        rows_of(f"{tmp_path / 'a.jsonl'}{options}")


def test_windows_are_cut_from_the_text_tokenized_whole(tmp_path):
    (tmp_path / "a.txt").write_text("\n".join(DOCUMENTS))
    for source in (str(tmp_path / "a.txt"), write_lines(tmp_path / "a.jsonl", DOCUMENTS)):
        windows = evaluation_windows(open_dataset(source), Encoder(tiny_tokenizer()), 100, None)
        assert torch.cat([window.tokens for window in windows]).tolist() == [1, *range(5, 204)]


def test_a_hub_dataset_is_streamed_by_config_split_and_column(tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    files = {"train": write_lines(tmp_path / "a.jsonl", [{"a": "w0", "b": "w1"}])}
    files["extra"] = write_lines(tmp_path / "b.jsonl", [{"a": "w2", "b": "w3"}])
    real, asked = datasets.load_dataset, []

    def from_files(name, config, streaming):
        asked.append((name, config, streaming))
        return real("json", data_files=files, streaming=streaming)

    monkeypatch.setattr(datasets, "load_dataset", from_files)
    assert rows_of("some/corpus,config=en,split=extra,column=b")[0] == [[1, 8]]
    assert asked == [("some/corpus", "en", True)]
    with pytest.raises(PtqError, match=r"no split 'dev'.*train, extra"):
        rows_of("some/corpus,split=dev")


def test_an_unreachable_hub_says_what_to_pass(monkeypatch):
    def unreachable(*_, **__):
        raise ConnectionError("no route")

    monkeypatch.setitem(sys.modules, "datasets", types.SimpleNamespace(load_dataset=unreachable))
    with pytest.raises(PtqError, match=r"no route.*--dataset FILE"):
        rows_of("some/corpus")


def test_the_model_samples_its_own_distribution_by_the_seed(tmp_path):
    model = tiny_model()
    model.lm_head.weight *= 4
    skeleton, tokenizer = build_skeleton(open_source(ModelRef(save_tiny(tmp_path, model=model)))), tiny_tokenizer()

    def sample(count, length, seed):
        requests = [SampleRequest(count, seed)]
        return torch.stack(sample_from_model(skeleton, Encoder(tokenizer), requests, length, torch.device("cpu")))

    expected = stock(tmp_path)(torch.tensor([[1]])).logits[0, 0].softmax(0)
    found = torch.bincount(sample(4000, 2, 0)[:, 1], minlength=256) / 4000
    assert (found - expected).abs().max() < 0.025 < expected.max() / 2
    tokenizer.chat_template = TEMPLATE
    assert torch.equal(sample(3, 20, 1), sample(3, 20, 1))
    assert not torch.equal(sample(3, 20, 1), sample(3, 20, 2))
    assert sample(3, 20, 1)[:, :2].tolist() == [[1, 3]] * 3
