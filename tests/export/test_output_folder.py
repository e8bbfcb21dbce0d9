"""A run never costs the user a file."""

import errno
import json
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

import ptq
from ptq.cli import main
from ptq.commands.calibrate import collect
from ptq.export import output_folder
from tests.export.gguf.models import save_model
from tests.tiny import contents, save_tiny, stock, tiny_tokenizer

RTN = {"method": "rtn", "validate": False}


def link_to(source, links):
    links.mkdir()
    for path in source.iterdir():
        (links / path.name).symlink_to(path)
    return links


@pytest.mark.parametrize("output", ["model", "first", "alias"])
def test_a_source_that_is_reached_through_links_is_spared(output, tmp_path):
    before = contents(save_tiny(tmp_path / "model"))
    links = link_to(link_to(tmp_path / "model", tmp_path / "first"), tmp_path / "second")
    (tmp_path / "alias").symlink_to(tmp_path / "model")
    with pytest.raises(ptq.PtqError, match="never changes a source"):
        ptq.quantize(links, tmp_path / output, method="rtn", validate=False, overwrite=True)
    assert contents(links) == before


@pytest.mark.parametrize("output", ["model/model.safetensors", "text.txt"])
def test_a_calibration_file_replaces_no_input(output, tmp_path):
    links = link_to(save_tiny(tmp_path / "model"), tmp_path / "links")
    (tmp_path / "text.txt").write_text("w1 w2 w3")
    before = contents(tmp_path)
    with pytest.raises(ptq.PtqError, match="never changes"):
        collect(links, tmp_path / output, dataset=str(tmp_path / "text.txt"), overwrite=True)
    assert contents(tmp_path) == before


def test_a_model_in_memory_does_not_replace_the_folder_that_it_came_from(tmp_path):
    before = contents(save_tiny(tmp_path))
    with pytest.raises(ptq.PtqError, match="is the source model"):
        ptq.quantize(stock(tmp_path), tmp_path, tokenizer=tiny_tokenizer(), overwrite=True, **RTN)
    assert contents(tmp_path) == before


def test_a_second_mix_joins_the_first_and_nothing_else_replaces_them(tmp_path):
    source, out = save_model(tmp_path / "in", num_hidden_layers=1), tmp_path / "out"
    ptq.quantize(source, out, weights="q8_0", **RTN)
    first = (out / "model-Q8_0.gguf").read_bytes()
    with pytest.raises(ptq.PtqError, match="--overwrite to add another mix"):
        ptq.quantize(source, out, weights="q4_0", **RTN)
    for mix in ("q4_0", "q5_0", "q4_0"):
        ptq.quantize(source, out, weights=mix, overwrite=True, **RTN)
    assert sorted(json.loads((out / "ptq.json").read_text())["earlier"]) == ["model-Q5_0.gguf", "model-Q8_0.gguf"]
    assert (out / "model-Q8_0.gguf").read_bytes() == first
    for model, settings in ((source, {}), (shutil.copytree(source, tmp_path / "other"), {"weights": "q4_0"})):
        with pytest.raises(ptq.PtqError, match="no mix of this result's"):
            ptq.quantize(model, out, overwrite=True, **RTN | settings)


def test_overwriting_leaves_nothing_of_the_old_result_and_all_that_is_the_users(llama, tmp_path):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = "{{ messages[0].content }}"
    tokenizer.save_pretrained(save_tiny(tmp_path / "chat", num_hidden_layers=3))
    ptq.quantize(tmp_path / "chat", tmp_path / "out", **RTN)
    (tmp_path / "out" / "notes.txt").write_text("mine")
    ptq.quantize(llama, tmp_path / "out", overwrite=True, **RTN)
    ptq.quantize(llama, tmp_path / "fresh", **RTN)
    assert contents(tmp_path / "out") == contents(tmp_path / "fresh") | {Path("notes.txt"): b"mine"}


@pytest.mark.parametrize(
    ("name", "message"),
    [("README.md", "was edited"), ("config.json", "was edited"), ("chat_template.jinja", "ptq did not write")],
)
def test_what_the_user_edited_or_added_is_not_overwritten(name, message, llama, tmp_path):
    ptq.quantize(llama, tmp_path, **RTN)
    with (tmp_path / name).open("a") as file:
        file.write(" ")
    before = contents(tmp_path)
    with pytest.raises(ptq.PtqError, match=message):
        ptq.quantize(llama, tmp_path, overwrite=True, **RTN)
    assert contents(tmp_path) == before


def test_a_record_cannot_have_files_elsewhere_deleted(llama, tmp_path):
    ptq.quantize(llama, tmp_path / "out", **RTN)
    (tmp_path / "mine.txt").write_text("mine")
    (tmp_path / "out" / "link").symlink_to(tmp_path)
    record = json.loads((tmp_path / "out" / "ptq.json").read_text())
    record["files"] |= dict.fromkeys(["../mine.txt", "link/mine.txt", str(tmp_path / "mine.txt")])
    (tmp_path / "out" / "ptq.json").write_text(json.dumps(record))
    ptq.quantize(llama, tmp_path / "out", overwrite=True, **RTN)
    assert (tmp_path / "mine.txt").read_text() == "mine"


def test_a_report_replaces_only_an_earlier_one(llama, text, tmp_path):
    settings = {"dataset": text, "seq_len": 32, "windows": 2, "report": tmp_path / "page.html"}
    for _ in range(2):
        ptq.compare([llama], llama, **settings)
    (tmp_path / "page.html").write_text("<p>mine</p>")
    with pytest.raises(ptq.PtqError, match="not a file of this command's"):
        ptq.compare([llama], llama, **settings)


@pytest.mark.parametrize(
    ("format", "blocks", "shortfalls"),
    [("gguf", 4, (100, 2500, 50_000)), pytest.param("onnx-qdq", 1, (100,), marks=pytest.mark.slow)],
)
def test_a_write_that_fails_at_any_size_is_reported(format, blocks, shortfalls, tmp_path):
    """A limit on a file's size fails a write as a full disk does."""
    source = save_model(tmp_path / "in", "qwen3", num_hidden_layers=blocks)
    ptq.quantize(source, tmp_path / "whole", format=format, **RTN)
    largest = max(map(len, contents(tmp_path / "whole").values()))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    for short_by in shortfalls:
        resource.setrlimit(resource.RLIMIT_FSIZE, (largest - short_by, limits[1]))
        try:
            with pytest.raises(OSError, match="too large") as failure:
                ptq.quantize(source, tmp_path / "out", format=format, **RTN)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert failure.value.errno == errno.EFBIG
    ptq.quantize(source, tmp_path / "out", format=format, **RTN)
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")


KILLED_EXPORT = """
import os
from ptq.cli import main
from ptq.commands import export
export.write_export_reports = lambda *_: os._exit(9)
main()
"""


@pytest.mark.slow
def test_a_killed_export_is_simply_repeated(llama, tmp_path):
    ptq.quantize(llama, tmp_path / "in", **RTN)
    arguments = ["export", str(tmp_path / "in"), "--format", "gptq", "-o"]
    assert subprocess.run([sys.executable, "-c", KILLED_EXPORT, *arguments, tmp_path / "out"]).returncode == 9
    for name in ("out", "fresh"):
        assert CliRunner().invoke(main, [*arguments, str(tmp_path / name)]).exit_code == 0
    assert contents(tmp_path / "out") == contents(tmp_path / "fresh")


def test_the_lock_is_not_deleted_while_it_is_held_as_windows_forbids(llama, tmp_path, monkeypatch):
    locks, lock, unlink = [], output_folder._lock, Path.unlink

    def as_on_windows(path, **options):
        if path.name == output_folder.LOCK and locks[0].is_locked:
            raise PermissionError(path)
        unlink(path, **options)

    monkeypatch.setattr(output_folder, "_lock", lambda work: locks.append(lock(work)) or locks[0])
    monkeypatch.setattr(Path, "unlink", as_on_windows)
    ptq.quantize(llama, tmp_path, **RTN)
    assert not list(tmp_path.glob(".*"))
