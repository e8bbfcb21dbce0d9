"""Seconds per block and peak memory, for ptq and its peers, on random weights of a real model's shape.

usage: python benchmarks/speed.py [--shape llama-3-8b] [--blocks 4] [--runs RUN ...]

A run is one of ptq's methods with any settings (gptq,track=false), or a peer (llm-compressor-gptq,batch=16).
By default all use 4 bits in groups of 128. ptq's time includes reading and writing the files; but for
exllamav3, a peer's model is already on the device and nothing is saved. Each tool first runs once on a tiny model, so
that imports and compilation are left out. With --whole, time the real command instead, from process start to exit, and
beside it a plain reading of its input and writing of as many bytes as its output.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import torch
import yaml
from peers import PEERS, run_peer
from shapes import SHAPES, SMALL_VOCABULARY, plain_tokenizer, random_ids, saved_ids, saved_model
from transformers import AutoModelForCausalLM

import ptq


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.monotonic()


def seconds_for(run: str, root: Path, shape: str, blocks: int, samples: int, seq_len: int) -> float:
    tool, *parts = run.split(",")
    settings: dict[str, Any] = {key: yaml.safe_load(value) for key, value in (part.split("=") for part in parts)}
    model: Any = saved_model(root, shape, blocks)
    if tool in PEERS:
        model = AutoModelForCausalLM.from_pretrained(model).to("cuda" if torch.cuda.is_available() else "cpu")
    data: dict[str, Any] = {
        "dataset": saved_ids(root, samples, seq_len),
        "samples": samples,
        "seq_len": seq_len,
        "validate": False,
    }
    if torch.cuda.is_available():
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    with tempfile.TemporaryDirectory(dir=root) as output, redirect_stdout(sys.stderr):  # the peers log to stdout
        started = now()
        if tool in PEERS:
            run_peer(tool, model, plain_tokenizer(), random_ids(samples, seq_len), **settings)
        else:
            ptq.quantize(model, output, method=tool, **data | settings)
        return now() - started


def plain_copy_seconds(model: Path, output: Path) -> float:
    size, chunk, started = sum(path.stat().st_size for path in output.iterdir()), bytearray(2**24), now()
    for path in model.iterdir():
        with path.open("rb", buffering=0) as source:
            while source.readinto(chunk):
                pass
    chunk[:] = os.urandom(len(chunk))
    with tempfile.TemporaryFile(dir=output) as file:
        for _ in range(size // len(chunk)):
            file.write(chunk)
        file.flush()
        os.fsync(file.fileno())
    return now() - started


def whole_command(run: str, root: Path, arguments: argparse.Namespace) -> str:
    model = saved_model(root, arguments.shape, arguments.blocks, arguments.vocabulary)
    data = ["--dataset", saved_ids(root, arguments.samples, arguments.seq_len), "--samples", arguments.samples]
    with tempfile.TemporaryDirectory(dir=root) as output:
        flags: list[object] = ["-o", output]
        if run != "no-flags":
            flags += ["--method", *run.split(), *data, "--seq-len", arguments.seq_len, "--no-validate"]
        command, started = [sys.executable, "-m", "ptq", "quantize", str(model), *map(str, flags), "--json"], now()
        inside = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)["seconds"]
        seconds, plain = now() - started, plain_copy_seconds(model, Path(output))
    resident = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20
    return f"{seconds:.1f} s, {inside} of them after imports | plain copy {plain:.1f} s | {resident:.1f} GiB resident"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--shape", choices=SHAPES, default="llama-3-8b")
    parser.add_argument("--blocks", type=int, default=4)
    parser.add_argument("--samples", type=int, default=128)
    parser.add_argument("--seq-len", type=int, default=2048)
    parser.add_argument("--runs", nargs="+", default=["gptq", "gptq,track=false", "awq", "auto", *PEERS])
    parser.add_argument("--whole", action="store_true", help="a run is then what follows --method, or no-flags")
    parser.add_argument("--vocabulary", type=int, default=SMALL_VOCABULARY, help="for --whole")
    parser.add_argument("--folder", type=Path, help="keep the random models here")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        root = arguments.folder or Path(scratch)
        root.mkdir(exist_ok=True)
        for run in arguments.runs:
            if arguments.whole:
                figures = whole_command(run, root, arguments)
            else:
                seconds_for(run, root, "small", 1, 16, 64)
                seconds = seconds_for(
                    run, root, arguments.shape, arguments.blocks, arguments.samples, arguments.seq_len
                )
                figures = f"{seconds / arguments.blocks:.2f} s a block"
                if torch.cuda.is_available():
                    figures += f" | {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB on the GPU"
            print(f"| {arguments.shape} x {arguments.blocks} | {run} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
