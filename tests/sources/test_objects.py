"""Models and records that are passed from Python."""

import json
from pathlib import Path

import datasets
import pytest
import torch

import ptq
from tests.tiny import save_tiny, some_tokens, stock, tensors_in, tiny_model, tiny_tokenizer


def assert_same_tensors(first, second):
    found, expected = tensors_in(first), tensors_in(second)
    assert found.keys() == expected.keys()
    assert all(found[key].equal(tensor) for key, tensor in expected.items())


@pytest.mark.parametrize("family", ["llama", "qwen3", "gpt2", "mixtral", "granitemoe"])
def test_a_model_in_memory_gives_the_tensors_of_its_folder_and_is_unchanged(family, tmp_path, quick):
    model = tiny_model(family, torch.bfloat16).train()
    before = {name: value.clone() for name, value in model.state_dict().items()}
    config = model.config.to_dict()
    settings = quick | {"dataset": some_tokens(8, 32), "effort": "low"}
    ptq.quantize(model, tmp_path / "object", tokenizer=tiny_tokenizer(), **settings)
    assert all(value.equal(before[name]) for name, value in model.state_dict().items())
    assert (model.training, model.config.to_dict()) == (True, config)
    ptq.quantize(save_tiny(tmp_path / "in", model=model), tmp_path / "folder", **settings)
    assert_same_tensors(tmp_path / "object", tmp_path / "folder")
    assert (tmp_path / "object" / "tokenizer.json").exists()


def test_perplexity_takes_the_same_objects(llama, text, tmp_path):
    ptq.quantize(llama, tmp_path, method="rtn", validate=False)
    common = {"seq_len": 32, "windows": 4, "device": "cpu"}
    records = [json.loads(line)["text"] for line in Path(text).read_text().splitlines()]
    expected = ptq.perplexity(tmp_path, reference=llama, dataset=text, **common)
    found = ptq.perplexity(ptq.load(tmp_path, device="cpu"), reference=stock(llama), dataset=records, **common)
    assert found["kl"] == expected["kl"]
    original = ptq.perplexity(stock(llama), tokenizer=tiny_tokenizer(), dataset=records, **common)
    assert original["perplexity"] == expected["reference_perplexity"]


@pytest.mark.parametrize("form", ["strings", "rows", "dataset"])
def test_records_give_what_their_file_does_and_the_record_keeps_their_digest(form, llama, tmp_path, quick):
    rows = [json.loads(line) for line in Path(quick["dataset"]).read_text().splitlines()]
    records = {"strings": [row["text"] for row in rows], "rows": rows, "dataset": datasets.Dataset.from_list(rows)}
    ptq.quantize(llama, tmp_path / "file", method="awq", **quick)
    ptq.quantize(llama, tmp_path / "given", method="awq", **quick | {"dataset": records[form]})
    assert_same_tensors(tmp_path / "given", tmp_path / "file")
    record = tmp_path / "given" / "ptq.json"
    assert json.loads(record.read_text())["recipe"]["dataset"].startswith("records-sha256-")
    with pytest.raises(ptq.PtqError, match="Pass them again"):
        ptq.quantize(llama, tmp_path / "again", record)


def test_chats_go_through_the_template(tmp_path, capsys):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = "{% for turn in messages %}<{{ turn.role }}> {{ turn.content }} {% endfor %}"
    chats = [[{"role": "user", "content": f"w{n}"}, {"role": "assistant", "content": "w2"}] for n in range(4)]
    result = ptq.quantize(tiny_model(), tmp_path, tokenizer=tokenizer, dataset=chats, method="awq", validate=False)
    assert result["calibration_tokens"] == 4 * 4
    assert "chats, through the template" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"dataset": ["a.jsonl", "allenai/c4"]}, r"Several sources go in datasets="),
        ({"dataset": iter(["w1"])}, "records with a length"),
        ({"dataset": {"train": ["w1"], "test": ["w2"]}}, "several parts: train, test"),
        ({"tokenizer": None}, "as tokenizer="),
        ({"model": torch.nn.Linear(2, 2)}, "not a Linear"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_object_gets_a_hint(arguments, message, tmp_path):
    with pytest.raises(ptq.PtqError, match=message):
        ptq.quantize(**{"model": tiny_model(), "output": tmp_path, "tokenizer": tiny_tokenizer()} | arguments)
