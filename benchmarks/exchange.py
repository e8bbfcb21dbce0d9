"""Checkpoints across tools, on a GPU: ptq's through Humming's own loader, and llm-compressor's on ptq's kernels.

usage: python benchmarks/exchange.py

Prints how far the outputs are apart, relative to their size. bfloat16's own rounding is about 0.003.
It needs: pip install humming-kernels llmcompressor
"""

import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import torch
from peers import run_peer
from shapes import plain_tokenizer, random_ids, saved_model
from torch import Tensor
from transformers import AutoModelForCausalLM

import ptq

LAYER = "model.layers.1.mlp.down_proj"
OURS: list[dict[str, Any]] = [{}, {"symmetric": False}, {"activations": "int8", "bits": 8}, {"method": "fp8"}]


def gap(found: Tensor, expected: Tensor) -> str:
    return f"{(found.float() - expected.float()).norm() / expected.float().norm():.4f}"


def through_humming(source: Path, output: Path, settings: dict[str, Any]) -> str:
    from humming.layer import HummingLayer

    scheme = ptq.quantize(source, output, ptq.Recipe(method="rtn", validate=False), overwrite=True, **settings)[
        "scheme"
    ]
    ours = ptq.load(output, backend="cuda").get_submodule(LAYER)
    theirs = HummingLayer.from_safetensors(str(output), LAYER, torch_dtype=torch.bfloat16).cuda()
    theirs.transform()
    x = torch.randn(16, ours.in_features, device="cuda", dtype=torch.bfloat16)
    return f"| ptq's {scheme} | a layer on Humming against ptq's kernels | {gap(theirs(x), ours(x))} |"


def from_llm_compressor(source: Path, output: Path) -> str:
    model: Any = AutoModelForCausalLM.from_pretrained(source)
    run_peer("llm-compressor-gptq", model.cuda(), plain_tokenizer(), random_ids(16, 256), output=output)
    stock: Any = AutoModelForCausalLM.from_pretrained(output)
    ids = random_ids(1, 16).cuda()
    found, expected = (each(input_ids=ids).logits for each in (ptq.load(output, backend="cuda"), stock.cuda()))
    return f"| llm-compressor's GPTQ | logits on ptq's kernels against transformers | {gap(found, expected)} |"


@torch.no_grad()
def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        source = saved_model(root, "small", 2)
        for settings in OURS:
            print(through_humming(source, root / "ours", settings), flush=True)
        with redirect_stdout(sys.stderr):  # the peer logs to stdout
            line = from_llm_compressor(source, root / "theirs")
        print(line)


if __name__ == "__main__":
    main()
