"""Peak memory and time of whole runs, beside what the plan expected, on random weights of a real model's shape.

usage: python benchmarks/memory.py [--shape small] --runs blocks=4 blocks=40 samples=320,max_memory=900MiB ...

A run is any of ptq's settings, and `blocks`. Each has a process of its own. The peak is that process's resident
memory on a CPU; on a GPU, all that PyTorch reserved plus the CUDA context.
"""

import argparse
import multiprocessing
import re
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
import yaml
from shapes import SHAPES, SMALL_VOCABULARY, saved_ids, saved_model
from transformers import AutoTokenizer

import ptq


def peak_bytes() -> int:
    if torch.cuda.is_available():
        free, total = torch.cuda.mem_get_info()
        return torch.cuda.max_memory_reserved() + total - free - torch.cuda.memory_reserved()
    # getrusage would count the parent's peak too.
    return 1024 * int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def measure(model: Path, settings: dict[str, Any]) -> str:
    with tempfile.TemporaryDirectory(dir=model.parent) as output:
        plan = ptq.quantize(model, output, dry_run=True, **settings)
        started = time.monotonic()
        ptq.quantize(model, output, **settings)
        seconds = time.monotonic() - started
    memory = f"{peak_bytes() / 2**30:.2f} GiB (planned {plan['memory_bytes'] / 2**30:.2f})"
    if children := resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss:
        memory += f", and {children / 2**20:.2f} in a program that it ran"
    return f"{memory} | {seconds:.1f} s (planned {plan['seconds']})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--shape", choices=SHAPES, default="small")
    parser.add_argument("--vocabulary", type=int, default=SMALL_VOCABULARY)
    parser.add_argument("--tokenizer", help="of a real model, as llama.cpp's converter takes no other")
    parser.add_argument("--runs", nargs="+", default=["blocks=4", "blocks=40", "samples=160"])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for run in arguments.runs:
            settings: dict[str, Any] = {"blocks": 4, "method": "gptq", "samples": 16, "seq_len": 512, "validate": False}
            settings |= {key: yaml.safe_load(value) for key, value in (part.split("=") for part in run.split(","))}
            settings["dataset"] = saved_ids(Path(scratch), settings["samples"] + 8, settings["seq_len"])
            shape = Path(scratch), arguments.shape, settings.pop("blocks"), arguments.vocabulary
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
                model = pool.submit(saved_model, *shape).result()
                if arguments.tokenizer:
                    AutoTokenizer.from_pretrained(arguments.tokenizer).save_pretrained(model)
                figures = pool.submit(measure, model, settings).result()
            print(f"| {arguments.shape} | {run} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
