"""ptq's GGUF files beside llama-quantize's: the same calibration tokens, and both scored by llama-perplexity.

    python benchmarks/gguf_accuracy.py openai-community/gpt2 gpt2-f16.gguf --calibration c4.txt --dataset wiki.txt

The second argument is the model as llama.cpp's converter writes it. llama.cpp's programs must be on the PATH.
A case is a mix, and may have further settings of ptq's: q4_0,method=gptq.
"""

import argparse
import json
import multiprocessing
import re
import subprocess
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import yaml
from transformers import AutoTokenizer

import ptq

SEQ_LEN = 512
CALIBRATION_WINDOWS = 32
SCORED_WINDOWS = 8
MIXES = ["q2_k", "q3_k_m", "iq4_xs", "iq4_nl", "q4_0", "q4_k_m", "q5_k_m", "q6_k", "q8_0"]
MEAN_KL = re.compile(r"Mean\s+KLD:\s+([\d.]+) ±\s+([\d.]+)")


def llama_cpp(program: str, *flags: object) -> str:
    done = subprocess.run([f"llama-{program}", *map(str, flags)], capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise SystemExit(f"llama-{program} failed:\n{done.stderr[-2000:]}")
    return done.stdout + done.stderr


def perplexity(file: Path, arguments: argparse.Namespace, *flags: object) -> str:
    windows = ("--chunks", SCORED_WINDOWS, "-c", SEQ_LEN, "-b", SEQ_LEN, "-t", arguments.threads)
    return llama_cpp("perplexity", "-m", file, *windows, "--kl-divergence-base", arguments.folder / "logits", *flags)


def prepare(arguments: argparse.Namespace) -> None:
    """The original's logits, and the calibration text in each tool's form."""
    folder = arguments.folder
    if not (folder / "logits").exists():
        perplexity(arguments.unquantized, arguments, "-f", arguments.dataset)
    if "llama.cpp" in arguments.tools and not (folder / "imatrix.gguf").exists():
        windows = ("--chunks", CALIBRATION_WINDOWS, "-c", SEQ_LEN, "--no-ppl")
        llama_cpp(
            "imatrix", "-m", arguments.unquantized, "-f", arguments.calibration, *windows, "-o", folder / "imatrix.gguf"
        )
    tokens = AutoTokenizer.from_pretrained(arguments.model)(arguments.calibration.read_text(), verbose=False).input_ids
    starts = range(0, CALIBRATION_WINDOWS * SEQ_LEN, SEQ_LEN)
    lines = [json.dumps({"input_ids": tokens[start : start + SEQ_LEN]}) for start in starts]
    (folder / "calibration.jsonl").write_text("\n".join(lines))


def quantize(tool: str, case: str, arguments: argparse.Namespace) -> Path:
    mix, *pairs = case.split(",")
    folder = arguments.folder
    if tool == "llama.cpp":
        llama_cpp(
            "quantize", "--imatrix", folder / "imatrix.gguf", arguments.unquantized, folder / f"{mix}.gguf", mix.upper()
        )
        return folder / f"{mix}.gguf"
    settings = {name: yaml.safe_load(value) for name, value in (pair.split("=") for pair in pairs)}
    text = {"dataset": str(folder / "calibration.jsonl"), "samples": CALIBRATION_WINDOWS, "seq_len": SEQ_LEN}
    scheme = {"format": "gguf"} if mix == "gguf" else {"weights": mix}  # the former is for a target
    recipe: dict[str, Any] = scheme | text | settings
    result = ptq.quantize(arguments.model, folder / case, overwrite=True, validate=False, **recipe)
    return folder / case / result["file"]


def measure(tool: str, case: str, arguments: argparse.Namespace) -> str:
    file = quantize(tool, case, arguments)
    found = MEAN_KL.search(perplexity(file, arguments, "--kl-divergence"))
    assert found
    return f"{Path(arguments.model).name},{tool},{case.replace(',', ' ')},{file.stat().st_size},{found[1]},{found[2]}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("unquantized", type=Path)
    parser.add_argument("--calibration", type=Path, required=True, help="plain text")
    parser.add_argument("--dataset", type=Path, required=True, help="plain text to score")
    parser.add_argument("--cases", nargs="+", default=MIXES)
    parser.add_argument("--tools", nargs="+", choices=["ptq", "llama.cpp"], default=["ptq", "llama.cpp"])
    parser.add_argument("--folder", type=Path, help="where the files are kept")
    parser.add_argument("--jobs", type=int, default=1, help="cases at once")
    parser.add_argument("--threads", type=int, default=-1, help="of llama-perplexity")
    arguments = parser.parse_args()
    arguments.folder = arguments.folder or Path(tempfile.mkdtemp(prefix="gguf-accuracy-"))
    arguments.folder.mkdir(parents=True, exist_ok=True)
    prepare(arguments)
    print("model,tool,mix,bytes,kl,standard_error")
    with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn")) as pool:
        rows = [pool.submit(measure, tool, case, arguments) for case in arguments.cases for tool in arguments.tools]
        for row in rows:
            print(row.result(), flush=True)


if __name__ == "__main__":
    main()
