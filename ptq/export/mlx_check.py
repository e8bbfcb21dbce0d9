"""Run a small checkpoint in mlx-lm itself, which has code of its own for each architecture."""

from importlib import import_module
from pathlib import Path

import numpy as np
import torch

from ptq.model.architecture import position_limit
from ptq.runtime.runnable import make_runnable
from ptq.runtime.scoring import streamed_logits
from ptq.sources.source import Source
from ptq.util.devices import CPU
from ptq.util.errors import PtqError, first_line

TOKENS = 48
MAX_GAP = 0.02  # of the logits; mlx-lm approximates some activation functions


def has_mlx_lm() -> bool:
    try:
        import_module("mlx_lm")
    except ImportError:
        return False
    return True


def check_in_mlx_lm(folder: Path, written: Source) -> None:
    import mlx.core as mx
    from mlx_lm.utils import load_model

    ours = make_runnable(written, CPU, torch.float32)
    length = min(TOKENS, position_limit(ours.skeleton.model) or TOKENS)
    tokens = torch.randint(ours.skeleton.text_config.vocab_size, (length,), generator=torch.Generator().manual_seed(0))
    expected = streamed_logits(ours, tokens)
    try:
        found = torch.from_numpy(np.array(load_model(folder)[0](mx.array([tokens.tolist()]))[0].astype(mx.float32)))
    except Exception as error:  # each architecture raises its own
        raise PtqError(f"mlx-lm cannot run it: {first_line(error)}.") from error
    gap = ((found - expected).norm(dim=-1) / expected.norm(dim=-1)).quantile(0.9)  # a router's near tie may tip
    if not gap <= MAX_GAP:
        raise PtqError(f"mlx-lm's logits differ from ptq's by {gap:.0%}.")
