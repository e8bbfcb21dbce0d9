"""Where a model differs from its original: at which positions, and in which passages."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ptq.runtime.figures import Scored
from ptq.runtime.scoring import KL

FIRST_RANGE = 16  # positions; each later range is as long as all before it
PASSAGES = 3
PASSAGE_TOKENS = 16
CONTEXT_TOKENS = 24


class PositionRange(NamedTuple):
    end: int
    kl: float


class Passage(NamedTuple):
    context: str
    pieces: list[tuple[str, float]]  # each token's text, and the KL of its prediction
    kl: float


class Evidence(NamedTuple):
    by_position: list[PositionRange]
    passages: list[Passage]
    answers: list[dict[str, Any]]  # empty if the whole model does not fit


def kl_by_position(scored: Sequence[Scored]) -> list[PositionRange]:
    longest = max(len(each.window.tokens) for each in scored)
    ranges = []
    start = 1
    while start < longest:
        end = min(max(FIRST_RANGE, 2 * start), longest)
        values = torch.cat([each.scores[KL, start - 1 : end - 1] for each in scored])
        ranges.append(PositionRange(end, values.mean().item()))
        start = end
    return ranges


def token_texts(tokenizer: Any, context: Sequence[int], tokens: Sequence[int]) -> list[str]:
    """What each token adds to the text. One that ends inside a character adds nothing."""
    pieces = []
    shown = len(tokenizer.decode(context).rstrip("\ufffd"))
    for count in range(1, len(tokens) + 1):
        text = tokenizer.decode([*context, *tokens[:count]]).rstrip("\ufffd")
        pieces.append(text[shown:])
        shown = max(shown, len(text))
    return pieces


def _worst_start(scored: Scored) -> tuple[float, int]:
    """The mean KL of a window's worst run of tokens, and its first token."""
    kl = scored.scores[KL]
    means = kl.unfold(0, min(PASSAGE_TOKENS, len(kl)), 1).mean(1)
    return means.max().item(), int(means.argmax()) + 1


def worst_passages(scored: Sequence[Scored], tokenizer: Any) -> list[Passage]:
    """At most one from each window."""
    passages = []
    for each in sorted(scored, key=_worst_start, reverse=True)[:PASSAGES]:
        mean, start = _worst_start(each)
        tokens = each.window.tokens.tolist()
        context = tokens[max(0, start - CONTEXT_TOKENS) : start]
        texts = token_texts(tokenizer, context, tokens[start : start + PASSAGE_TOKENS])
        pieces = list(zip(texts, each.scores[KL, start - 1 :].tolist(), strict=False))
        passages.append(Passage(tokenizer.decode(context).rstrip("\ufffd"), pieces, mean))
    return passages
