"""Sequences that a model can predict only by copying from earlier in them.

Prose seldom repeats itself and keeps to common tokens, so a solver that is short of bits gives up what copies and what
reads rare tokens. Code, lists and names depend on both.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

SEQUENCES_PER_COPY_TEXT = 6
SPAN_LENGTHS = (2, 10)
FRESH_OPENING = 16  # tokens, ahead of the first repeat
REPEATED_SHARE = 0.5
COMMON_TOKENS = 300  # which are about equally likely; the rest follow Zipf's law, as most tokenizers number by rank


def _repeating_sequence(length: int, vocabulary: int, generator: torch.Generator) -> Tensor:
    frequencies = 1 / (torch.arange(vocabulary) + COMMON_TOKENS)
    tokens = torch.multinomial(frequencies, length, replacement=True, generator=generator)
    position = 0
    while position < length:
        span = min(int(torch.randint(*SPAN_LENGTHS, (), generator=generator)), length - position)
        if position > FRESH_OPENING and torch.rand((), generator=generator) < REPEATED_SHARE:
            earlier = int(torch.randint(position - span, (), generator=generator))
            tokens[position : position + span] = tokens[earlier : earlier + span]
        position += span
    return tokens


def with_copy_text(sequences: Sequence[Tensor], vocabulary: int, seed: int) -> list[Tensor]:
    """One more among every few. They keep a token that opens all of the text, as a model may depend on it."""
    generator = torch.Generator().manual_seed(seed)
    has_opening = len({int(sequence[0]) for sequence in sequences}) == 1
    mixed = []
    for number, sequence in enumerate(sequences, 1):
        mixed.append(sequence)
        if number % SEQUENCES_PER_COPY_TEXT == 0:
            added = _repeating_sequence(len(sequence), vocabulary, generator).to(sequence)
            if has_opening:
                added[0] = sequence[0]
            mixed.append(added)
    return mixed
