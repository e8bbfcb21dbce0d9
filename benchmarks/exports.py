"""Score ONNX and MLX models in their own runtimes, against stock transformers on the original.

python benchmarks/exports.py ORIGINAL FOLDER... --text FILE

A folder is any tool's. One that is neither ONNX nor MLX is run by ptq, for comparison.
"""

import argparse
import json
import math
import os
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import ptq

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
PROMPT_TOKENS = 64
DECODED_TOKENS = 128

Run = Callable[[Tensor], Tensor]  # from one sequence to its logits


def onnx_runner(folder: Path, head_size: int) -> Run:
    from ptq.export.onnx.graph_file import GRAPH, decode, open_session

    session = open_session(folder / GRAPH, for_speed=True)
    return lambda tokens: decode(session, [tokens], head_size)


def mlx_runner(folder: Path) -> Run:
    import mlx.core as mx
    from mlx_lm.utils import load_model

    model, _ = load_model(folder)
    model.set_dtype(mx.float32)  # its CPU kernels sum in the model's dtype, unlike those for Apple's GPUs
    return lambda tokens: torch.from_numpy(np.array(model(mx.array([tokens.tolist()]))[0]))


def runner(folder: Path, head_size: int) -> Run:
    if (folder / "model.onnx").exists():
        return onnx_runner(folder, head_size)
    if "quantization" in json.loads((folder / "config.json").read_bytes()):
        return mlx_runner(folder)
    model = ptq.load(folder, device="cpu")
    return lambda tokens: model(tokens[None]).logits[0]


def genai_tokens_per_second(folder: Path, prompt: Tensor) -> float:
    import onnxruntime_genai as genai

    genai.disable_telemetry_events()
    config = genai.Config(str(folder))
    threads = {"intra_op_num_threads": torch.get_num_threads()}
    config.overlay(json.dumps({"model": {"decoder": {"session_options": threads}}}))
    model = genai.Model(config)
    settings = genai.GeneratorParams(model)
    length = len(prompt) + DECODED_TOKENS + 2
    settings.set_search_options(min_length=length, max_length=length)
    generator = genai.Generator(model, settings)
    generator.append_tokens(prompt.int().numpy())
    generator.generate_next_token()
    started = time.perf_counter()
    for _ in range(DECODED_TOKENS):
        generator.generate_next_token()
    return DECODED_TOKENS / (time.perf_counter() - started)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("original")
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--windows", type=int, default=8)
    parser.add_argument("--seq-len", type=int, default=512)
    arguments = parser.parse_args()
    ids = AutoTokenizer.from_pretrained(arguments.original)(arguments.text.read_text("utf-8"), verbose=False).input_ids
    windows = torch.tensor(ids[: arguments.windows * arguments.seq_len]).view(arguments.windows, -1)
    original = AutoModelForCausalLM.from_pretrained(arguments.original, dtype=torch.float32)
    expected = [original(window[None]).logits[0, :-1].log_softmax(-1) for window in windows]
    for folder in arguments.folders:
        run = runner(folder, original.config.head_dim)
        loss = kl = 0.0
        for window, log_p in zip(windows, expected, strict=True):
            log_q = run(window)[:-1].log_softmax(-1)
            loss -= log_q.gather(1, window[1:, None]).mean().item() / len(windows)
            kl += (log_p.exp() * (log_p - log_q)).sum(-1).mean().item() / len(windows)
        size = sum(path.stat().st_size for pattern in ("*.safetensors", "model.onnx*") for path in folder.glob(pattern))
        line = f"{folder}: {size / 1e6:.1f} MB, KL {kl:.4f}, perplexity {math.exp(loss):.3f}"
        if (folder / "genai_config.json").exists():
            line += f", {genai_tokens_per_second(folder, windows[0, :PROMPT_TOKENS]):.0f} tokens/s"
        print(line, flush=True)


if __name__ == "__main__":
    main()
