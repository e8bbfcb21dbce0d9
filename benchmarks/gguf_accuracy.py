"""ptq's GGUF files beside llama-quantize's, from the same calibration tokens.

    python benchmarks/gguf_accuracy.py MODEL MODEL-f16.gguf --calibration c4.txt --dataset wiki.txt --code argparse.py

The second argument is the unquantized model. llama.cpp's programs must be on the PATH.
A case is a mix, and may have further settings of ptq's: q4_0,method=gptq or iq2_xs,dataset=self,effort=max.
Each file is scored as in accuracy.py. With --in-llama-cpp, llama-perplexity scores it too, on 8 windows of 512 tokens.
"""

import argparse
import json
import multiprocessing
import re
import subprocess
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import yaml
from transformers import AutoTokenizer

import ptq

SEQ_LEN = 512
MIXES = ["iq1_m", "iq2_xxs", "iq2_xs", "iq2_m", "iq3_xxs", "iq3_m", "q3_k_m", "iq4_xs", "q4_k_m"]
MEAN_KL = re.compile(r"Mean\s+KLD:\s+([\d.]+)")


def llama_cpp(program: str, *flags: object) -> str:
    done = subprocess.run([f"llama-{program}", *map(str, flags)], capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise SystemExit(f"llama-{program} failed:\n{done.stderr[-2000:]}")
    return done.stdout + done.stderr


def llama_perplexity(file: Path, arguments: argparse.Namespace, *flags: object) -> str:
    windows = ("--chunks", 8, "-c", SEQ_LEN, "-b", SEQ_LEN, "-t", arguments.threads)
    return llama_cpp("perplexity", "-m", file, *windows, "--kl-divergence-base", arguments.folder / "logits", *flags)


def prepare(arguments: argparse.Namespace) -> None:
    """The calibration text in each tool's form."""
    folder = arguments.folder
    if arguments.in_llama_cpp and not (folder / "logits").exists():
        llama_perplexity(arguments.unquantized, arguments, "-f", arguments.dataset)
    if "llama.cpp" in arguments.tools and not (folder / "imatrix.gguf").exists():
        windows = ("--chunks", arguments.samples, "-c", SEQ_LEN, "--no-ppl", "-t", arguments.threads)
        output = folder / "imatrix.gguf"
        llama_cpp("imatrix", "-m", arguments.unquantized, "-f", arguments.calibration, *windows, "-o", output)
    tokens = AutoTokenizer.from_pretrained(arguments.model)(arguments.calibration.read_text(), verbose=False).input_ids
    starts = range(0, arguments.samples * SEQ_LEN, SEQ_LEN)
    lines = [json.dumps({"input_ids": tokens[start : start + SEQ_LEN]}) for start in starts]
    (folder / "calibration.jsonl").write_text("\n".join(lines))


def quantize(tool: str, case: str, arguments: argparse.Namespace) -> Path:
    mix, *pairs = case.split(",")
    folder = arguments.folder
    if tool == "llama.cpp":
        output = folder / f"{mix}.gguf"
        files = ("--imatrix", folder / "imatrix.gguf", arguments.unquantized, output)
        llama_cpp("quantize", *files, mix.upper(), arguments.threads)
        return output
    settings = {name: yaml.safe_load(value) for name, value in (pair.split("=") for pair in pairs)}
    text = {"dataset": str(folder / "calibration.jsonl"), "samples": arguments.samples, "seq_len": SEQ_LEN}
    scheme = {"format": "gguf"} if mix == "gguf" else {"weights": mix}  # the former is for a target
    recipe: dict[str, Any] = scheme | ({} if "dataset" in settings else text) | settings
    result = ptq.quantize(arguments.model, folder / case, overwrite=True, validate=False, **recipe)
    return folder / case / result["file"]


def kl_on(file: Path, text: Path, windows: int, model: str) -> float:
    protocol: dict[str, Any] = {"seq_len": 1024, "windows": windows, "dtype": "float32"}
    return ptq.perplexity(file, dataset=[text.read_text("utf-8")], reference=model, **protocol)["kl"]


def measure(tool: str, case: str, arguments: argparse.Namespace) -> str:
    started = time.monotonic()
    file = quantize(tool, case, arguments)
    cells = [Path(arguments.model).name, tool, case, f"{time.monotonic() - started:.0f}", str(file.stat().st_size)]
    for text, windows in ((arguments.dataset, 16), (arguments.code, 8)):
        cells.append(f"{kl_on(file, text, windows, arguments.model):.4f}")
    if arguments.in_llama_cpp:
        cells += MEAN_KL.findall(llama_perplexity(file, arguments, "--kl-divergence"))
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("unquantized", type=Path)
    parser.add_argument("--calibration", type=Path, required=True, help="plain text")
    parser.add_argument("--samples", type=int, default=64, help="windows of it")
    parser.add_argument("--dataset", type=Path, required=True, help="plain text to score")
    parser.add_argument("--code", type=Path, required=True, help="likewise")
    parser.add_argument("--cases", nargs="+", default=MIXES)
    parser.add_argument("--tools", nargs="+", choices=["ptq", "llama.cpp"], default=["ptq", "llama.cpp"])
    parser.add_argument("--in-llama-cpp", action="store_true")
    parser.add_argument("--folder", type=Path, help="where the files are kept")
    parser.add_argument("--jobs", type=int, default=1, help="cases at once")
    parser.add_argument("--threads", type=int, default=multiprocessing.cpu_count(), help="of llama.cpp's programs")
    arguments = parser.parse_args()
    arguments.folder = arguments.folder or Path(tempfile.mkdtemp(prefix="gguf-accuracy-"))
    arguments.folder.mkdir(parents=True, exist_ok=True)
    prepare(arguments)
    print("| Model | Tool | Mix | Seconds | Bytes | KL | KL on code |" + " KL in llama.cpp |" * arguments.in_llama_cpp)
    with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn")) as pool:
        rows = [pool.submit(measure, tool, case, arguments) for case in arguments.cases for tool in arguments.tools]
        for row in rows:
            print(row.result(), flush=True)


if __name__ == "__main__":
    main()
