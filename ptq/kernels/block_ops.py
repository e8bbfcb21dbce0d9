"""What a decoder block does between its GEMMs, in one launch each."""

from typing import NamedTuple

import torch
from torch import Tensor

from ptq.kernels.gpu import is_hopper, properties
from ptq.kernels.launch import launch
from ptq.util.numbers import ceil_div

HEAD_SIZES = (16, 32, 64, 128, 256)
VALUES_PER_CHUNK = 8  # what a thread loads at once
NORM_THREADS = 256
GATE_THREADS = 256
ROPE_WARPS = 4
MAX_GROUP = 4  # query heads in a thread block; registers set the limit
MAX_SPLITS = 8  # the largest cluster that every Hopper GPU runs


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


def add_norm(residual: Tensor, update: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
    """The sum, and its RMS norm. Both terms are contiguous."""
    size = residual.shape[-1]
    total = torch.empty_like(residual)
    normed = torch.empty_like(residual)
    chunks = ceil_div(size, VALUES_PER_CHUNK * NORM_THREADS)
    constants = {"BF16": residual.dtype == torch.bfloat16, "THREADS": NORM_THREADS, "CHUNKS": chunks}
    arguments = (residual, update, norm.gain, total, normed, size, norm.epsilon)
    blocks = (residual.numel() // size, 1)
    if residual.numel():
        launch("add_norm", constants, residual.device, blocks, NORM_THREADS, arguments, early_start=True)
    return total, normed


def gate(x: Tensor) -> Tensor:
    """silu(gates) * values, of a contiguous x [tokens, gates and then values]."""
    tokens, size = len(x), x.shape[1] // 2
    out = x.new_empty(tokens, size)
    constants = {"BF16": x.dtype == torch.bfloat16, "THREADS": GATE_THREADS}
    blocks = (tokens, ceil_div(size, VALUES_PER_CHUNK * GATE_THREADS))
    if tokens:
        launch("gate", constants, x.device, blocks, GATE_THREADS, (x, out, size), early_start=True)
    return out


def rope(q: Tensor, k: Tensor, v: Tensor, head_norms: tuple[Norm, ...], rotary: Rotary, cache: Cache) -> Tensor:
    """Stores k and v, and returns the queries. All are [sequences, tokens, channels], or some of such channels.

    `head_norms` is empty, or has q's and k's, with one epsilon.
    """
    sequences, kv_heads, capacity, head_size = cache.keys.shape
    tokens = q.shape[1]
    heads = q.shape[2] // head_size
    queries = q.new_empty(q.shape)
    gains = [norm.gain for norm in head_norms] if head_norms else [None, None]
    epsilon = head_norms[0].epsilon if head_norms else 0.0
    pitches = [x.stride(1 if tokens > 1 else 0) for x in (q, k, v)]
    arguments = (q, k, v, *gains, *rotary, queries, *cache, *pitches, tokens, heads, kv_heads, capacity, epsilon)
    blocks = (sequences * tokens, ceil_div(heads + 2 * kv_heads, ROPE_WARPS))
    constants = {"BF16": q.dtype == torch.bfloat16, "HEAD": head_size}
    launch("rope", constants, q.device, blocks, 32 * ROPE_WARPS, arguments, early_start=True)
    return queries


def attend(queries: Tensor, cache: Cache, position: Tensor, scale: float) -> Tensor:
    """For one token of each sequence, whose key and value are in the cache at `position`.

    The position and all older keys and values are read without waiting for ptq's kernels ahead.
    """
    sequences, kv_heads, capacity, head_size = cache.keys.shape
    device = queries.device
    heads = queries.numel() // head_size
    heads_per_key = heads // (sequences * kv_heads)
    multiprocessors = properties(device).multi_processor_count
    if sequences * kv_heads >= multiprocessors:  # the GPU is full, so it pays to read each key once
        group = max(size for size in range(1, MAX_GROUP + 1) if heads_per_key % size == 0)
        threads = 128
        at_once = 4
    else:
        group = 1
        threads = 256
        at_once = 8
    splits = 1
    if is_hopper(device):  # which has clusters
        positions_per_turn = at_once * threads * VALUES_PER_CHUNK // head_size
        splits = min(MAX_SPLITS, ceil_div(2 * multiprocessors, heads), ceil_div(capacity, positions_per_turn))
    constants = {"BF16": queries.dtype == torch.bfloat16, "HEAD": head_size, "GROUP": group, "THREADS": threads}
    constants |= {"AT_ONCE": at_once, "SPLIT": splits > 1}
    out = torch.empty_like(queries)
    arguments = (queries, *cache, position, out, heads_per_key, capacity, splits, scale)
    blocks = (heads // group * splits, 1)
    launch("attention", constants, device, blocks, threads, arguments, early_start=True, cluster=splits)
    return out
