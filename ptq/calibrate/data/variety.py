"""Sampled sequences all open alike and have one length. Real text does not, so they are cut and joined anew."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ptq.calibrate.data.encoding import Encoder

LONG_SHARE = 8  # one part in so many of the tokens is in long sequences
COMMON_TOKENS = 8192  # vocabularies list their commonest tokens first


def with_plain_documents(prompts: Sequence[list[int]], encoder: Encoder, seed: int) -> list[list[int]]:
    """Half of a chat's prompts give way to a document's first word. Left to itself, a chat model writes only chats."""
    tokenizer = encoder.tokenizer
    texts = tokenizer.batch_decode(torch.arange(min(COMMON_TOKENS, tokenizer.vocab_size))[:, None])
    words = [token for token, text in enumerate(texts) if text.strip().isalnum()]
    choices = torch.randint(len(words), (len(prompts),), generator=torch.Generator().manual_seed(seed))
    documents = [[*encoder.opening, words[choice]] for choice in choices]
    # In pairs, as `vary_starts` moves every second sequence.
    return [documents[index] if index // 2 % 2 else prompt for index, prompt in enumerate(prompts)]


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
