"""Sampled sequences all open alike and have one length. Real text does not, so they are cut and joined anew."""

from collections.abc import Sequence

import torch
from torch import Tensor

LONG_SHARE = 8  # one part in so many of the tokens is in long sequences


def vary_starts(sequences: Sequence[Tensor], opening: Sequence[int], seed: int) -> list[Tensor]:
    """Every second one starts in mid-document, and runs on into the start of another, as text does in training.

    `opening` is what the tokenizer puts ahead of any text.
    """
    varied = list(sequences)
    generator = torch.Generator().manual_seed(seed)
    moved = range(1, len(sequences), 2)
    for index, following in zip(moved, [*moved[1:], *moved[:1]], strict=True):
        length = len(sequences[index])
        cut = len(opening) + int(torch.randint(1, max(2, length // 2), (), generator=generator))
        parts = [torch.tensor(opening, dtype=torch.long), sequences[index][cut:], sequences[following]]
        varied[index] = torch.cat(parts)[:length]
    return varied


def with_long_sequences(sequences: Sequence[Tensor], joined: int) -> list[Tensor]:
    """The same tokens, with the last few sequences joined, so many to each. Far positions are then seen too."""
    start = len(sequences) - len(sequences) // LONG_SHARE // joined * joined
    long = [torch.cat(list(sequences[index : index + joined])) for index in range(start, len(sequences), joined)]
    return [*sequences[:start], *long]
