"""A vision-language model's chats with images."""

import json
import socket

import pytest
import torch
import transformers
from PIL import Image
from task_judge import kl_of

import ptq
from tests.pretend_gpu import pretend_gpu
from tests.tasks.tiny_tasks import write_rows
from tests.tiny import tensors_in

QUICK = {"samples": 8, "seq_len": 64}


def stock_kl_with_images(folder, original, dataset):
    """Over the text that follows each chat's image."""
    processor = transformers.AutoProcessor.from_pretrained(original)
    models = [transformers.AutoModelForImageTextToText.from_pretrained(each) for each in (folder, original)]
    logits = []
    for line in dataset.read_text().splitlines():
        messages = json.loads(line)["messages"]
        part = messages[0]["content"][0]
        part["image"] = Image.open(dataset.parent / part["image"])
        inputs = processor.apply_chat_template(messages, tokenize=True, return_dict=True, return_tensors="pt")
        start = (inputs["input_ids"][0] == models[0].config.image_token_id).nonzero().max()
        logits.append(torch.stack([model(**inputs).logits[0, start:-1] for model in models]))
    return kl_of(*torch.cat(logits, 1))


@pytest.mark.parametrize("layers", [{}, {"vision_tower": {"bits": 4, "group_size": 64}}], ids=["float tower", "int4"])
def test_the_kl_with_images_is_stock_transformers(layers, llava, data, tmp_path):
    settings = data("chats.jsonl")
    result = ptq.quantize(llava, tmp_path / "out", layers=layers, **settings, **QUICK)
    figures = result["validation"]
    expected = stock_kl_with_images(tmp_path / "out", llava, settings["eval_dataset"])
    assert figures["kl_with_images"] == pytest.approx(expected, rel=2e-3)
    assert figures["kl_without_images"] != pytest.approx(expected, rel=2e-3)
    assert not any("text alone" in caveat for caveat in result["caveats"])
    assert any("vision" in key and "packed" in key for key in tensors_in(tmp_path / "out")) == bool(layers)


def test_images_reach_the_solver(llava, data, tmp_path):
    settings = data("chats.jsonl") | {"validate": False, "eval_dataset": None, "method": "gptq"} | QUICK
    (tmp_path / "images").mkdir()
    for path in (settings["dataset"].parent / "images").iterdir():
        Image.new("RGB", (8, 8)).save(tmp_path / "images" / path.name)
    (tmp_path / "chats.jsonl").write_text(settings["dataset"].read_text())
    ptq.quantize(llava, tmp_path / "own", **settings)
    ptq.quantize(llava, tmp_path / "black", **settings | {"dataset": tmp_path / "chats.jsonl"})
    own, black = tensors_in(tmp_path / "own"), tensors_in(tmp_path / "black")
    assert not any(torch.equal(own[key], black[key]) for key in own if key.endswith("weight_packed"))


def test_a_folder_of_images_is_described_by_the_model_itself(llava, data, tmp_path):
    result = ptq.quantize(llava, tmp_path / "out", method="gptq", **data("images"), samples=2, seq_len=64)
    assert result["validation"]["kl_with_images"] > 0


def test_an_address_is_never_fetched(llava, data, tmp_path):
    rows = [json.loads(line) for line in data("chats.jsonl")["dataset"].read_text().splitlines()]
    with socket.create_server(("127.0.0.1", 0)) as server:
        for row in rows:
            row["messages"][0]["content"][0]["image"] = f"http://127.0.0.1:{server.getsockname()[1]}/a.png"
        write_rows(tmp_path / "chats.jsonl", rows)
        result = ptq.quantize(llava, tmp_path / "out", method="gptq", dataset=tmp_path / "chats.jsonl", **QUICK)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert any("text alone" in caveat for caveat in result["caveats"])


def test_a_missing_image_is_refused_in_the_plan(llava, data, tmp_path):
    (tmp_path / "chats.jsonl").write_text(data("chats.jsonl")["dataset"].read_text())
    with pytest.raises(ptq.PtqError, match=r"0\.png, and there is no such file"):
        ptq.quantize(llava, tmp_path / "out", dataset=tmp_path / "chats.jsonl", dry_run=True)


@pytest.mark.slow
def test_no_image_is_left_on_the_host(llava, data, tmp_path):
    with pretend_gpu() as device:
        settings = data("chats.jsonl") | {"device": device, "samples": 2, "seq_len": 32}
        assert ptq.quantize(llava, tmp_path / "out", **settings)["validation"]["kl_with_images"] > 0
