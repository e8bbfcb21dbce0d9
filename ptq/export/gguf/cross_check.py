"""Whether llama.cpp computes from a converted file what transformers does from the model.

The converter passes over settings that it does not expect, and llama.cpp builds others in. Only a run shows that.
"""

import shutil
import struct
import subprocess
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ptq.model.skeleton import Skeleton
from ptq.runtime.runnable import make_runnable
from ptq.scoring.figures import streamed_logits
from ptq.util.devices import CPU

PROGRAM = "llama-perplexity"
WINDOW = 64
HEADER_BYTES = 20
SAVED_RANGE = 16  # of the log-probabilities that llama.cpp keeps
# In 16 bits, llama.cpp rounds each layer's inputs too.
TOLERANCES = {torch.float32: 0.01, torch.float16: 0.05, torch.bfloat16: 0.05}
TEXT = (
    "The ferry left the harbour at seven, with 42 passengers and a crate of oranges. By noon the wind had turned, so "
    "the captain took the long way round the island. Nobody minded much: the children counted seals, a teacher marked "
    "her essays, and two old friends argued about which of them had won a game of chess in 1987. "
)


def saved_predictions(path: Path) -> tuple[Tensor, Tensor]:
    """A window's tokens, and the log-probabilities in its second half, as llama-perplexity saves them."""
    content = path.read_bytes()
    length, vocabulary, _ = struct.unpack_from("<3i", content, 8)
    tokens = np.frombuffer(content, np.int32, length, HEADER_BYTES)
    row = np.dtype([("scale", "f4"), ("lowest", "f4"), ("steps", "u2", vocabulary + vocabulary % 2)])
    rows = np.frombuffer(content, row, offset=HEADER_BYTES + tokens.nbytes)
    values = rows["lowest"][:, None] + rows["scale"][:, None] * rows["steps"][:, :vocabulary]
    return torch.tensor(tokens).long(), torch.tensor(values)


def difference(found: Tensor, logits: Tensor) -> float:
    """As a share of their spread. The median position counts, as a router may tip the other way at a few."""
    expected = logits[WINDOW // 2 : -1, : found.shape[1]].float().log_softmax(-1)
    expected = expected.maximum(expected.amax(-1, keepdim=True) - SAVED_RANGE)
    return ((found[:, : expected.shape[1]] - expected).std(-1) / expected.std(-1)).median().item()


def predicting_flags(file: Path, text: Path, saved: Path) -> list[str]:
    window = ["-c", str(WINDOW), "-b", str(WINDOW), "--chunks", "1"]
    exactly = ["-ctk", "f32", "-ctv", "f32", "-fa", "off", "-ngl", "0", "--no-warmup"]
    return ["-m", str(file), "-f", str(text), "--kl-divergence-base", str(saved), *window, *exactly]


def computes_alike(checkout: Path, file: Path, skeleton: Skeleton) -> bool | None:
    """None without a build of llama.cpp that runs the file. It writes beside `file`."""
    program = shutil.which(PROGRAM, path=checkout / "build" / "bin") or shutil.which(PROGRAM)
    text, saved = file.with_suffix(".txt"), file.with_suffix(".logits")
    text.write_text(4 * TEXT, "utf-8")
    if not program or subprocess.run([program, *predicting_flags(file, text, saved)], capture_output=True).returncode:
        return None
    tokens, found = saved_predictions(saved)
    logits = streamed_logits(make_runnable(skeleton.source, CPU, torch.float32), tokens)
    return difference(found, logits) <= TOLERANCES[skeleton.stored_dtype]
