"""Train a LoRA on each model in a process of its own, and print its held-out loss, peak memory and speed.

python benchmarks/lora.py QUANTIZED ORIGINAL --text FILE
"""

import argparse
import multiprocessing
import resource
import time
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoTokenizer

import ptq

HELD_OUT = 8  # sequences
CHARACTERS_PER_TOKEN = 8  # at most


def train(name: str, text: Path, steps: int, seq_len: int) -> None:
    count = (steps + HELD_OUT) * seq_len
    ids = AutoTokenizer.from_pretrained(name)(text.read_text("utf-8")[: CHARACTERS_PER_TOKEN * count]).input_ids
    torch.manual_seed(0)
    model = get_peft_model(ptq.load(name, dtype="bfloat16"), LoraConfig(r=8, target_modules="all-linear"))
    device = next(model.parameters()).device
    sequences = torch.tensor(ids[:count], device=device).view(-1, 1, seq_len)
    optimizer = torch.optim.AdamW([value for value in model.parameters() if value.requires_grad], lr=3e-4)

    @torch.no_grad()
    def held_out_loss() -> float:
        return sum(model(input_ids=tokens, labels=tokens).loss.item() for tokens in sequences[steps:]) / HELD_OUT

    before = held_out_loss()
    started = time.perf_counter()
    for tokens in sequences[:steps]:
        model(input_ids=tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    after = held_out_loss()
    seconds = time.perf_counter() - started
    peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    if device.type == "cuda":
        peak = torch.cuda.max_memory_allocated(device)
    print(f"{name}: loss {before:.3f} -> {after:.3f}, peak {peak / 2**20:.0f} MiB on {device}, {seconds:.0f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--seq-len", type=int, default=128)
    arguments = parser.parse_args()
    for name in arguments.models:
        settings = (name, arguments.text, arguments.steps, arguments.seq_len)
        process = multiprocessing.get_context("spawn").Process(target=train, args=settings)
        process.start()
        process.join()


if __name__ == "__main__":
    main()
