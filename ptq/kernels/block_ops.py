"""What a decoder block does between its GEMMs, in one launch each. All tensors are contiguous."""

from typing import NamedTuple

import torch
from torch import Tensor

from ptq.kernels.gpu import properties
from ptq.kernels.launch import launch
from ptq.util.arithmetic import ceil_div

HEAD_SIZES = (16, 32, 64, 128, 256)
VALUES_PER_CHUNK = 8  # what a thread loads at once
NORM_THREADS = 256
ROPE_WARPS = 4
POSITIONS_PER_READER = 4  # in one turn
MAX_GROUP = 4  # query heads in a thread block; registers set the limit
MAX_SPLITS = 16


class Norm(NamedTuple):
    gain: Tensor
    epsilon: float


class Rotary(NamedTuple):
    """For each token of a call. The sequences of a batch share them."""

    cosines: Tensor
    sines: Tensor
    positions: Tensor  # int64


class Cache(NamedTuple):
    """One block's."""

    keys: Tensor  # [sequences, KV heads, capacity, head size]
    values: Tensor
    arrivals: Tensor  # int32 zeros, one for each query head of each sequence


def empty_cache(sequences: int, heads: int, kv_heads: int, capacity: int, head_size: int, like: Tensor) -> Cache:
    keys, values = like.new_empty(2, sequences, kv_heads, capacity, head_size)
    return Cache(keys, values, like.new_zeros(sequences * heads, dtype=torch.int32))


def add_norm(residual: Tensor, update: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
    """The sum, and its RMS norm."""
    size = residual.shape[-1]
    total = torch.empty_like(residual)
    normed = torch.empty_like(residual)
    chunks = ceil_div(size, VALUES_PER_CHUNK * NORM_THREADS)
    constants = {"BF16": residual.dtype == torch.bfloat16, "THREADS": NORM_THREADS, "CHUNKS": chunks}
    arguments = (residual, update, norm.gain, total, normed, size, norm.epsilon)
    blocks = (residual.numel() // size, 1)
    launch("add_norm", constants, residual.device, blocks, NORM_THREADS, arguments, early_start=True)
    return total, normed


def rope(q: Tensor, k: Tensor, v: Tensor, head_norms: tuple[Norm, ...], rotary: Rotary, cache: Cache) -> Tensor:
    """Stores k and v, and returns the queries. All are [sequences, tokens, channels].

    `head_norms` is empty, or has q's and k's, with one epsilon.
    """
    sequences, kv_heads, capacity, head_size = cache.keys.shape
    tokens = q.shape[1]
    heads = q.shape[2] // head_size
    queries = torch.empty_like(q)
    gains = [norm.gain for norm in head_norms] if head_norms else [None, None]
    epsilon = head_norms[0].epsilon if head_norms else 0.0
    arguments = (
        q,
        k,
        v,
        *gains,
        *rotary,
        queries,
        cache.keys,
        cache.values,
        tokens,
        heads,
        kv_heads,
        capacity,
        epsilon,
    )
    blocks = (sequences * tokens, ceil_div(heads + 2 * kv_heads, ROPE_WARPS))
    constants = {"BF16": q.dtype == torch.bfloat16, "HEAD": head_size}
    launch("rope", constants, q.device, blocks, 32 * ROPE_WARPS, arguments, early_start=True)
    return queries


def attend(queries: Tensor, cache: Cache, position: Tensor, scale: float) -> Tensor:
    """For one token of each sequence, whose key and value are in the cache at `position`."""
    sequences, kv_heads, capacity, head_size = cache.keys.shape
    heads = queries.numel() // head_size
    heads_per_key = heads // (sequences * kv_heads)
    multiprocessors = properties(queries.device).multi_processor_count
    if sequences * kv_heads >= multiprocessors:  # the GPU is full, so it pays to read each key once
        group = max(size for size in range(1, MAX_GROUP + 1) if heads_per_key % size == 0)
        threads = 128
    else:
        group = 1
        threads = 512
    positions_per_turn = POSITIONS_PER_READER * threads * VALUES_PER_CHUNK // head_size
    splits = min(MAX_SPLITS, ceil_div(2 * multiprocessors, heads), ceil_div(capacity, positions_per_turn))
    shares = queries.new_empty(heads, splits, 2 + head_size, dtype=torch.float32) if splits > 1 else None
    out = torch.empty_like(queries)
    arguments = (
        queries,
        cache.keys,
        cache.values,
        position,
        shares,
        cache.arrivals,
        out,
        heads_per_key,
        capacity,
        scale,
    )
    constants = {"BF16": queries.dtype == torch.bfloat16, "HEAD": head_size, "GROUP": group, "THREADS": threads}
    launch("attention", constants, queries.device, (heads // group, splits), threads, arguments, early_start=True)
    return out
