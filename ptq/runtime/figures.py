"""From each token's scores to the figures of a result."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ptq.calibrate.data.turns import Window
from ptq.runtime.runnable import Runnable
from ptq.runtime.scoring import KL, LOSS, REFERENCE_LOSS, TOP_TOKEN_AGREES, score_windows
from ptq.util.dtypes import dtype_name
from ptq.util.errors import PtqError

SIGN_FLIPS = 2**14


class Scored(NamedTuple):
    window: Window
    scores: Tensor

    @property
    def kl_sum(self) -> float:
        return self.scores[KL].double().sum().item()


Texts = Mapping[str, Sequence[Window]]  # by dataset
Scores = dict[str, list[Scored]]  # likewise, for one model


def score_texts(
    models: Sequence[Runnable], reference: Runnable | None, texts: Texts, batch_tokens: int
) -> list[Scores]:
    """All datasets share each pass over the weights."""
    usable = {name: [window for window in windows if len(window.tokens) > 1] for name, windows in texts.items()}
    for name in (name for name, windows in usable.items() if not windows):
        raise PtqError(f"No held-out sequence of {name} has two tokens, so there is nothing to score.")
    tokens = [window.tokens for windows in usable.values() for window in windows]
    return [
        {name: [Scored(window, next(scores)) for window in windows] for name, windows in usable.items()}
        for scores in map(iter, score_windows(models, reference, tokens, batch_tokens))
    ]


def _means(by_token: Tensor) -> dict[str, Any]:
    figures: dict[str, Any] = {"perplexity": math.exp(by_token[LOSS].mean()), "tokens": by_token.shape[1]}
    if len(by_token) > 1:
        figures["reference_perplexity"] = math.exp(by_token[REFERENCE_LOSS].mean())
        figures["kl"] = by_token[KL].mean().item()
        figures["top1_agreement"] = by_token[TOP_TOKEN_AGREES].mean().item()
    return figures


def _figures(name: str, scored: Sequence[Scored]) -> dict[str, Any]:
    by_token = torch.cat([each.scores for each in scored], 1).double()
    by_assistant = torch.cat([each.window.by_assistant[1:] for each in scored])
    figures = {"dataset": name, **_means(by_token), "windows": len(scored)}
    figures["seq_len"] = max(len(each.window.tokens) for each in scored)
    if len(by_token) > 1:
        # Tokens of one window are not independent, so the error is taken over windows.
        means = torch.stack([each.scores[KL].double().mean() for each in scored])
        figures["kl_standard_error"] = means.std().item() / math.sqrt(len(means)) if len(means) > 1 else None
        figures["kl_99th_percentile"] = by_token[KL].kthvalue(math.ceil(0.99 * by_token.shape[1])).values.item()
    return figures | {"assistant": _means(by_token[:, by_assistant]) if by_assistant.any() else None}


def all_windows(scores: Scores) -> list[Scored]:
    return [each for scored in scores.values() for each in scored]


def summarize_scores(model: Runnable, scores: Scores) -> dict[str, Any]:
    """The figures over all tokens, and under `datasets` those of each."""
    return _figures(" and ".join(scores), all_windows(scores)) | {
        "backend": model.backend,
        "device": str(model.device),
        "dtype": dtype_name(model.skeleton.dtype),
        "datasets": [_figures(name, scored) for name, scored in scores.items()],
    }


def paired_p_value(first: Sequence[Scored], second: Sequence[Scored]) -> float:
    """How often chance would part two equally good models' KL this far, on these windows.

    If they were equal, each window's difference could as well have the other sign. That assumes no distribution.
    """
    pairs = zip(first, second, strict=True)
    differences = torch.tensor([one.kl_sum - other.kl_sum for one, other in pairs], dtype=torch.float64)
    generator = torch.Generator().manual_seed(0)
    totals = torch.zeros(SIGN_FLIPS, dtype=torch.float64)
    for difference in differences:
        totals += difference * (2 * torch.randint(2, totals.shape, generator=generator) - 1)
    as_far = totals.abs() >= differences.sum().abs() * (1 - 1e-9)
    return (1 + int(as_far.sum())) / (1 + SIGN_FLIPS)
