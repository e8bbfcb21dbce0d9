"""exllamav3's converter, loader and kernels. It is not a dependency of ptq: pip install exllamav3

As a program, it runs ptq's EXL3 checkpoints in exllamav3, and compares the predictions with ptq's:

    python benchmarks/exl3_peer.py TEXT CHECKPOINT ...
"""

import argparse
import tempfile
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import AutoTokenizer

import ptq

SEQ_LEN = 1024
WINDOWS = 8
SHORT_LENGTH = 8  # it has other kernels for few tokens


def convert(folder: str, ids: Tensor, bits: int, head_bits: int, output: Path | None) -> None:
    """With 16 `head_bits`, the head stays in floats. All else is at the converter's defaults."""
    from exllamav3.conversion import convert_model

    with tempfile.TemporaryDirectory() as work:
        tokens = f"{work}/tokens.safetensors"
        save_file({"input_ids": ids}, tokens)
        flags = {
            "--in_dir": folder,
            "--out_dir": output or f"{work}/result",
            "--work_dir": work,
            "--bits": bits,
            "--head_bits": head_bits,
            "--cal_data": tokens,
            "--cal_rows": len(ids),
            "--cal_cols": ids.shape[1],
        }
        words = [str(word) for pair in flags.items() for word in pair]
        settings, state, is_valid, error = convert_model.prepare(convert_model.parser.parse_args(words))
        if not is_valid:
            raise SystemExit(error)
        convert_model.main(settings, state)


class Exl3Linear(torch.nn.Module):
    """Of the tensors that a checkpoint has for one layer. It takes float16."""

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        super().__init__()
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor)

    @cached_property
    def layer(self) -> Any:
        """Made at first use, as it cannot be copied."""
        from exllamav3.modules.quant import LinearEXL3

        tensors = dict(self.named_buffers())
        return LinearEXL3(None, len(tensors["suh"]), len(tensors["svh"]), **tensors)

    def forward(self, x: Tensor) -> Tensor:
        return self.layer.forward(x, {})


def log_probabilities_in_exllamav3(checkpoint: Path, rows: list[Tensor]) -> list[Tensor]:
    from exllamav3 import Config, Model

    config = Config.from_directory(str(checkpoint))
    model = Model.from_config(config)
    model.load(device="cuda:0")
    found = [model.forward(row[None], {"attn_mode": "flash_attn_nc"})[0, :, : config.vocab_size] for row in rows]
    model.unload()
    return [logits.float().log_softmax(-1) for logits in found]


def compare(checkpoint: Path, text: str) -> str:
    tokens = AutoTokenizer.from_pretrained(checkpoint)(text, return_tensors="pt", verbose=False).input_ids[0]
    windows = list(tokens.split(SEQ_LEN)[:WINDOWS])
    model = ptq.load(checkpoint, dtype="float16")
    cells = [checkpoint.name]
    for rows in (windows, [window[:SHORT_LENGTH] for window in windows]):
        ours = torch.cat([model(input_ids=row[None].cuda()).logits[0].float().log_softmax(-1) for row in rows])
        theirs = torch.cat(log_probabilities_in_exllamav3(checkpoint, rows))
        cells.append(f"{(ours.exp() * (ours - theirs)).sum(-1).mean():.5f}")
    return f"| {' | '.join(cells)} |"


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("checkpoints", type=Path, nargs="+")
    arguments = parser.parse_args()
    print(f"| Checkpoint | KL between the two, in windows of {SEQ_LEN} tokens | of {SHORT_LENGTH} |")
    for checkpoint in arguments.checkpoints:
        print(compare(checkpoint, arguments.text.read_text("utf-8")), flush=True)


if __name__ == "__main__":
    main()
