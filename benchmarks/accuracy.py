"""KL divergence and perplexity after quantization, for ptq and its peers on the same tokens.

usage: python benchmarks/accuracy.py CALIBRATION TEXT [--code FILE] [--model ID] [--runs RUN ...]

A run is a peer's name or one of ptq's methods, then any settings: auto-round,bits=3 or gptq,track=false.
config=FILE adds a recipe.
Each is calibrated on 64 rows of 512 tokens of CALIBRATION; or, if that is "self", on as much of the model's own text as
ptq takes. It is saved, and scored in float32 on the first 16 windows of 1,024 tokens of TEXT, and the first 8 of
any code. With --judge SCRIPT, that script scores instead of `ptq eval perplexity`.
"""

import argparse
import json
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
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import ptq
from ptq.data.dataset import open_dataset
from ptq.data.drawing import draw_sequences
from ptq.data.encoding import Encoder

SEQ_LEN = 512
WIDTHS = ("", ",bits=3", ",bits=2,symmetric=false")
RUNS = ["rtn", "awq", "gptq,track=false", "gptq", "llm-compressor-awq"]
RUNS += [tool + width for width in WIDTHS for tool in ("auto", "llm-compressor-gptq", "auto-round")]


def quantize(run: str, arguments: argparse.Namespace, output: Path) -> None:
    tool, *parts = run.split(",")
    settings: dict[str, Any] = {key: yaml.safe_load(value) for key, value in (part.split("=") for part in parts)}
    if tool in PEERS and "fp4" not in run:  # as ptq chooses
        settings = {
            "group_size": 64 if AutoConfig.from_pretrained(arguments.model).hidden_size % 128 else 128
        } | settings
    if tool not in PEERS:
        data = {"dataset": arguments.calibration, "samples": arguments.samples, "seq_len": SEQ_LEN}
        data = {} if arguments.calibration == "self" else data
        recipe = ptq.Recipe.from_yaml(settings.pop("config")) if "config" in settings else None
        ptq.quantize(arguments.model, output, recipe, method=tool, validate=False, **data | settings)
        return
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    sequences, _ = draw_sequences(
        open_dataset(arguments.calibration), Encoder(tokenizer), arguments.samples, 0, SEQ_LEN, seed=0
    )
    ids = torch.stack(sequences)
    model: Any = AutoModelForCausalLM.from_pretrained(arguments.model)
    run_peer(tool, model.to("cuda" if torch.cuda.is_available() else "cpu"), tokenizer, ids, **settings, output=output)


def score(run: str, output: Path, text: str, windows: int, arguments: argparse.Namespace) -> Any:
    if arguments.judge:
        command = [
            sys.executable,
            arguments.judge,
            str(output),
            arguments.model,
            "--text",
            text,
            "--windows",
            str(windows),
        ]
        command += ["--dtype", "bfloat16"] * ("fp4" in run)  # stock transformers runs FP4 in no other
        return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.splitlines()[-1])
    protocol: dict[str, Any] = {"seq_len": 1024, "windows": windows, "dtype": "float32"}
    return ptq.perplexity(output, dataset=[Path(text).read_text("utf-8")], reference=arguments.model, **protocol)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("calibration")
    parser.add_argument("text")
    parser.add_argument("--code")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--runs", nargs="+", default=RUNS)
    parser.add_argument("--samples", type=int, default=64)
    parser.add_argument("--judge")
    arguments = parser.parse_args()
    for run in arguments.runs:
        with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):  # the peers log to stdout
            started = time.monotonic()
            quantize(run, arguments, Path(folder))
            seconds = time.monotonic() - started
            result = score(run, Path(folder), arguments.text, 16, arguments)
            on_code = score(run, Path(folder), arguments.code, 8, arguments) if arguments.code else None
        figures = (
            f"KL {result['kl']:.4f} | perplexity {result['perplexity']:.2f} of {result['reference_perplexity']:.2f}"
        )
        figures += f" | KL on code {on_code['kl']:.4f}" if on_code else ""
        print(f"| {Path(arguments.model).name} | {run} | {figures} | {seconds:.0f} s |", flush=True)


if __name__ == "__main__":
    main()
