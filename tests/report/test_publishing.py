"""An output folder is fit to publish: no byte of it gives away the author's text, folders or tokens."""

import json
import random
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner

import ptq
from ptq.cli import main
from ptq.formats import registry
from tests.export.gguf.models import save_model
from tests.sources.test_adapters import train_adapter
from tests.tiny import contents, save_tiny, update_json

TOKEN = "hf_" + "Qz7" * 12
# Neither ptq's pages nor the vocabulary have these, and each is a token of its own, so any passage shows several.
MARKS = "ΞΨΩ"
SLOW_FORMATS = ("onnx", "onnx-qdq")
FORMATS = [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW_FORMATS)) for name in registry.FORMATS]


@pytest.fixture
def home(tmp_path, monkeypatch):
    folder = tmp_path / "users" / "marked-owner"
    (folder / "marked-project").mkdir(parents=True)
    monkeypatch.setenv("HOME", str(folder))
    monkeypatch.chdir(tmp_path)
    return folder


@pytest.fixture
def notes(home):
    generator = random.Random(0)
    words = ("".join(generator.choices(MARKS, k=generator.randint(2, 5))) for _ in range(600))
    path = home / "marked-project" / "notes.txt"
    path.write_text(" ".join(words), "utf-8")
    return path


@pytest.fixture
def fine_tune(home, notes):
    """With what a trainer leaves beside the weights, and in their settings."""
    folder = save_model(home / "marked-project" / "tuned", "qwen3", num_hidden_layers=1)
    shutil.copy(notes, folder / "train.jsonl")
    shutil.copy(notes, folder / "license_eval.json")
    (folder / "train.sh").write_text(f"HF_TOKEN={TOKEN} python train.py")
    (folder / "train.py").write_text(f"login('{TOKEN}')")
    (folder / "wandb").mkdir()
    (folder / "wandb" / "config.json").write_text(json.dumps({"root": str(home)}))
    (folder / "README.md").write_text(f"---\nlicense: mit\nbase_model: {home}/base\n---\nA fine-tune of {home}/base.")
    update_json(folder / "config.json", _name_or_path=str(folder), cache_dir=str(folder.parent), token=TOKEN)
    update_json(folder / "tokenizer_config.json", vocab_file=str(folder / "vocab.json"), use_auth_token=TOKEN)
    return folder


def leaks(folder):
    secrets = ["marked-owner", "marked-project", TOKEN, *(first + second for first in MARKS for second in MARKS)]
    found = set()
    for name, content in contents(folder).items():
        is_text = name.suffix in (".json", ".html", ".md")
        for secret in [*secrets, *MARKS * is_text]:  # two bytes could be among the weights by chance
            spellings = [secret, json.dumps(secret)[1:-1]]
            is_chance = len(secret) == 2 and not is_text and content.count(secret.encode()) < 3
            if any(spelling.encode() in content for spelling in spellings) and not is_chance:
                found.add((str(name), secret))
    return found


def run(*arguments):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.stderr
    return result


@pytest.mark.parametrize("format", FORMATS)
def test_no_format_holds_the_authors_text_folders_or_tokens(format, fine_tune, notes):
    assert {secret for _, secret in leaks(fine_tune)} >= {"marked-owner", TOKEN, MARKS[0]}
    text = ["--dataset", notes, "--samples", 4, "--seq-len", 32]
    shown = run("quantize", fine_tune, "-o", "out", "--format", format, "--method", "gptq", *text).stdout
    assert set(MARKS) & set(shown.partition("Where it differs most")[2])
    assert leaks(Path("out")) == set()
    left_out = json.loads(Path("out/ptq.json").read_text())["left_out"]["files"]
    assert left_out == ["license_eval.json", "train.jsonl", "train.py", "train.sh", "wandb/"]


@pytest.mark.parametrize("format", [each for each in FORMATS[1:] if each.values != ("exl3",)])  # which repacks nothing
def test_nor_does_an_export_of_a_checkpoint_that_held_them(format, fine_tune, notes, home):
    scheme = {"weights": "fp8", "activations": "fp8", "static": True} if format == "onnx-qdq" else {}
    ptq.quantize(fine_tune, home / "old", method="gptq", dataset=str(notes), samples=4, seq_len=32, **scheme)
    record = json.loads((home / "old" / "ptq.json").read_text())
    record["result"]["validation"]["dataset"] = str(notes)
    record["result"]["answers"] = [{"prompt": notes.read_text("utf-8")}]
    update_json(home / "old" / "ptq.json", **record | {"model": str(fine_tune)})
    shutil.copy(notes, home / "old" / "report.html")
    shutil.copy(fine_tune / "train.sh", home / "old")
    run("export", home / "old", "--format", format, "-o", "out")
    assert leaks(Path("out")) == set()


def test_nor_do_records_chat_options_or_an_adapter(fine_tune, notes, home):
    train_adapter(fine_tune, home / "marked-project" / "adapter")
    (fine_tune / "chat_template.jinja").write_text(
        "{{ system }} {% for turn in messages %}{{ turn.content }}{% endfor %}"
    )
    words = notes.read_text("utf-8").split()
    chats = [[{"role": "user", "content": " ".join(words[start : start + 9])}] for start in range(0, 500, 9)]
    settings = {"dataset": chats, "samples": 4, "seq_len": 64, "chat_options": {"system": words[0]}}
    ptq.quantize(home / "marked-project" / "adapter", "out", base=fine_tune, method="gptq", **settings)
    assert leaks(Path("out")) == set()


def test_a_record_repeats_the_run_here_and_asks_for_its_paths_elsewhere(home, text, monkeypatch):
    source, data = save_tiny(home / "in"), shutil.copy(text, home / "marked-project")
    ptq.quantize(source, "out", method="gptq", dataset=data, samples=4, seq_len=32)
    ptq.quantize(source, "again", "out/ptq.json")
    assert contents(Path("again")) == contents(Path("out"))
    monkeypatch.setenv("XDG_STATE_HOME", str(home / "another machine"))
    with pytest.raises(ptq.PtqError, match=r"text\.jsonl"):
        ptq.quantize(source, "elsewhere", "out/ptq.json")
    ptq.quantize(source, "elsewhere", "out/ptq.json", dataset=data)
    assert contents(Path("elsewhere")) == contents(Path("out"))
