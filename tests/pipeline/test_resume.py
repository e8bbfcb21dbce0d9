"""A run that is stopped at any point ends, when repeated, with the bytes of one that never was."""

import json
import os
import shutil
import subprocess
import sys
from itertools import count
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import load_file, save_file

import ptq
from ptq.cli import main
from ptq.pipeline import loop, work
from tests.tiny import contents, save_tiny

# Forks spare each run the imports. One thread, since a fork does not inherit a pool of them.
KILLER = """
import json, os, random, signal, sys, threading, time
import ptq, tqdm
# Forks would share tqdm's lock, and one that is killed while holding it would stop all the others.
tqdm.tqdm.set_lock(threading.RLock())
tqdm.tqdm.monitor_interval = 0
model, root, settings = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
ptq.quantize(model, f"{root}/warm", **settings)

def run(name, seconds=None):
    if not (child := os.fork()):
        try:
            ptq.quantize(model, f"{root}/{name}", **settings)
        finally:
            os._exit(0)
    if seconds is not None:
        time.sleep(seconds)
        os.kill(child, signal.SIGKILL)
    os.waitpid(child, 0)
    return os.path.exists(f"{root}/{name}/config.json")

started = time.monotonic()
run("whole")
length, generator, kills, number = time.monotonic() - started, random.Random(0), 0, 0
while kills < 20:
    number += 1
    for _ in range(2):
        if run(f"killed-{number}", generator.uniform(0, length)):
            break
        kills += 1
    else:
        run(f"killed-{number}")
"""


def published(folder):
    return {path: data for path, data in contents(folder).items() if path.parts[0] != ".partial"}


@pytest.fixture
def stop_at(monkeypatch):
    """Interrupts the next run ahead of a block. Returns the list of the blocks that any run solves."""
    solved, solve, stops = [], loop.solve_block, []

    def stopping(job, config):
        index = int(job.prefix.split(".")[-2])
        if index in stops:
            stops.clear()
            raise KeyboardInterrupt
        solved.append(index)
        return solve(job, config)

    monkeypatch.setattr(loop, "solve_block", stopping)
    return lambda index: stops.append(index) or solved.clear() or solved


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.slow
def test_runs_killed_at_twenty_random_moments(tmp_path, quick, request):
    source = save_tiny(tmp_path / "in", num_hidden_layers=4, hidden_size=64, intermediate_size=64)
    settings = quick | {"method": "gptq", "validate": True, "seq_len": 128}
    command = [sys.executable, "-c", KILLER, source, tmp_path, json.dumps(settings)]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
    result = subprocess.run(command, env=environment, cwd=request.config.rootpath, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "Going on from an earlier run" in result.stderr
    for folder in tmp_path.glob("killed-*"):
        assert published(folder) == contents(tmp_path / "whole")


@pytest.mark.parametrize(
    ("family", "dtype", "settings"),
    [
        ("llama", torch.float16, {"dataset": "self", "symmetric": False}),
        ("llama", torch.bfloat16, {"method": "int8", "static": True, "kv_cache": "fp8"}),
        ("llama", torch.float32, {"method": "gptq", "target_bits": 4, "layers": {"lm_head": {"bits": 8}}}),
        ("llama", torch.bfloat16, {"method": "awq", "weights": "nvfp4"}),
        ("llama", torch.bfloat16, {"method": "rtn", "bits": 2, "tune": 4}),
        ("gpt2", torch.float16, {"method": "awq"}),
        ("gemma4_text", torch.float32, {"method": "gptq"}),
        ("qwen3_moe", torch.float16, {"method": "awq"}),
    ],
    ids=str,
)
def test_finished_blocks_are_not_solved_again(family, dtype, settings, tmp_path, quick, stop_at):
    source, settings = save_tiny(tmp_path / "in", family, dtype=dtype), quick | settings
    ptq.quantize(source, tmp_path / "whole", **settings)
    solved = stop_at(1)
    with pytest.raises(KeyboardInterrupt):
        ptq.quantize(source, tmp_path / "out", **settings)
    assert [path.name for path in (tmp_path / "out").iterdir()] == [".partial"]
    with pytest.raises(ptq.PtqError, match="unfinished run"):
        ptq.load(tmp_path / "out")
    ptq.quantize(source, tmp_path / "out", **settings)
    assert solved == sorted(set(solved))
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.slow
def test_a_stop_at_each_rename(overwrite, llama, tmp_path, monkeypatch):
    settings, rename = {"method": "rtn", "calibrator": "minmax", "validate": False, "device": "cpu"}, Path.replace
    ptq.quantize(llama, tmp_path / "whole", **settings)
    ptq.quantize(llama, tmp_path / "old", bits=8, **settings)
    for stop in count():
        folder, calls = tmp_path / str(stop), count()
        if overwrite:
            shutil.copytree(tmp_path / "old", folder)
        with monkeypatch.context() as patch:
            patch.setattr(Path, "replace", lambda *a, s=stop, c=calls: 1 / 0 if next(c) == s else rename(*a))
            try:
                ptq.quantize(llama, folder, overwrite=overwrite, **settings)
                break
            except ZeroDivisionError:
                pass
        assert not (folder / "config.json").exists() or published(folder) == contents(tmp_path / "old")
        ptq.quantize(llama, folder, overwrite=overwrite, **settings)
        assert contents(folder) == contents(tmp_path / "whole")
    assert stop > 20


def test_a_full_disk_says_so_and_loses_no_block(llama, tmp_path, text, stop_at):
    resource = pytest.importorskip("resource")
    flags = f"quantize {llama} --method awq --dataset {text} --samples 8 --seq-len 32 --no-validate -o".split()
    CliRunner().invoke(main, [*flags, str(tmp_path / "whole")])
    solved, limits = stop_at(None), resource.getrlimit(resource.RLIMIT_FSIZE)
    # Room for a block's shard, but not for the embeddings'.
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))
    try:
        result = CliRunner().invoke(main, [*flags, str(tmp_path / "out")], catch_exceptions=False)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert result.exit_code == 1
    assert result.stderr.endswith("Free some space, then repeat the command to go on.\n")
    CliRunner().invoke(main, [*flags, str(tmp_path / "out")])
    assert solved == [0, 1]
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")


@pytest.mark.parametrize("change", ["damp", "the calibration text", "the model's files"])
def test_a_change_is_noticed_and_the_work_is_kept(change, tmp_path, quick, text, stop_at):
    source, data = save_tiny(tmp_path / "in"), Path(shutil.copy(text, tmp_path))
    settings, solved = quick | {"method": "gptq", "dataset": data}, stop_at(1)
    with pytest.raises(KeyboardInterrupt):
        ptq.quantize(source, tmp_path / "out", **settings)
    if change == "damp":
        settings["damp"] = 0.5
    elif change == "the calibration text":
        data.write_text(data.read_text().replace("w1 ", "w2 "))
    else:
        tensors = load_file(source / "model.safetensors")
        tensors["model.layers.0.mlp.up_proj.weight"][1, 1] += 1
        save_file(tensors, source / "model.safetensors", {"format": "pt"})
    before = contents(tmp_path / "out")
    with pytest.raises(ptq.PtqError, match=f"{change}.* changed since.*--overwrite"):
        ptq.quantize(source, tmp_path / "out", **settings)
    assert contents(tmp_path / "out") == before
    ptq.quantize(source, tmp_path / "out", overwrite=True, **settings)
    assert solved == [0, 0, 1]


@pytest.mark.parametrize("pattern", ["model-00001-*", ".findings-0.json"])
def test_damaged_work_is_done_again(pattern, llama, tmp_path, quick, stop_at):
    ptq.quantize(llama, tmp_path / "whole", method="gptq", **quick)
    solved = stop_at(1)
    with pytest.raises(KeyboardInterrupt):
        ptq.quantize(llama, tmp_path / "out", method="gptq", **quick)
    next((tmp_path / "out" / ".partial").glob(pattern)).write_bytes(b"")
    ptq.quantize(llama, tmp_path / "out", method="gptq", **quick)
    assert solved == [0, 0, 1]
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")


def test_lost_settings_are_no_dead_end(llama, tmp_path, quick, stop_at):
    stop_at(1)
    with pytest.raises(KeyboardInterrupt):
        ptq.quantize(llama, tmp_path, method="gptq", **quick)
    (tmp_path / ".partial" / work.STATE).write_bytes(b"")
    with pytest.raises(ptq.PtqError, match=r"settings are lost.*--overwrite"):
        ptq.quantize(llama, tmp_path, method="gptq", **quick)
    assert ptq.quantize(llama, tmp_path, method="gptq", overwrite=True, **quick)["layers"] == 14


def test_going_on_is_promised_only_when_work_was_kept(llama, tmp_path, quick, stop_at, monkeypatch, capsys):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(work, "plan_sequences", interrupt)
        ptq.quantize(llama, tmp_path, method="gptq", **quick)
    assert "go on" not in capsys.readouterr().err
    stop_at(1)
    with pytest.raises(KeyboardInterrupt):
        ptq.quantize(llama, tmp_path, method="gptq", **quick)
    assert "Repeat the command to go on" in capsys.readouterr().err
