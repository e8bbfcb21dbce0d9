"""Attention as plain matrix products. On a CPU with bfloat16, those take under half the time of PyTorch's own."""

import torch
from torch import Tensor

QUERIES_AT_ONCE = 128  # each part leaves out the keys that come after it
MAX_LENGTH = 2048  # a backward pass keeps every score


def gains(query: Tensor) -> bool:
    return query.is_cpu and query.dtype == torch.bfloat16 and query.shape[2] <= MAX_LENGTH


def _by_key(query: Tensor, key: Tensor) -> Tensor:
    """The heads that share a key, as one sequence of queries."""
    return query.reshape(*key.shape[:2], -1, query.shape[-1])


def causal_attention(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """All are [sequences, heads, tokens, channels]."""
    heads, length = query.shape[1:3]
    parts = []
    for start in range(0, length, QUERIES_AT_ONCE):
        end = min(start + QUERIES_AT_ONCE, length)
        future = query.new_full((end - start, end - start), -torch.inf).triu(1)
        scores = _by_key(query[:, :, start:end] * scale, key) @ key[:, :, :end].mT
        scores[..., start:] += future.repeat(heads // key.shape[1], 1)
        part = scores.softmax(-1) @ value[:, :, :end]
        parts.append(part.view(len(query), heads, end - start, -1))
    return torch.cat(parts, 2)


def attend_to_cache(query: Tensor, keys: Tensor, values: Tensor, length: int, scale: float) -> Tensor:
    """For one new token. The cache has zeros past `length`: a product would copy a slice of it first."""
    scores = _by_key(query * scale, keys) @ keys.mT
    scores[..., length:] = -torch.inf
    return (scores.softmax(-1) @ values).view(*query.shape[:3], -1)
