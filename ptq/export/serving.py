"""The memory that a runtime takes besides the weights, to serve one text."""

from typing import NamedTuple

from ptq.model.kv_cache import BlockCache, block_caches
from ptq.model.linears import block_linears
from ptq.model.skeleton import Skeleton
from ptq.util.numbers import GIB, MIB, padding_to

STATE_BYTES = 4  # of a recurrent layer's values
# As llama.cpp has them by default.
MICRO_BATCH = 512
CELL_MULTIPLE = 256
MASK_BYTES = 6  # for a pair of tokens: a float32, and its cast
LLAMA_CPP_ITSELF = 192 * MIB
# As servers usually have them.
SERVER_BATCH = 8192
SERVER_SEQUENCES = 256
SERVER_ITSELF = GIB


class Overhead(NamedTuple):
    kv_cache_bytes: int
    working_bytes: int


def _cache_bytes(caches: list[BlockCache], context: int, value_bytes: int) -> int:
    values = sum(each.values_per_token * min(each.window or context, context) for each in caches)
    return value_bytes * values + STATE_BYTES * sum(each.state_values for each in caches)


def _block_values(skeleton: Skeleton) -> int:
    """About as many as are alive within a block, for each token."""
    widest = max(columns for _, columns in block_linears(skeleton).values())
    experts = getattr(skeleton.text_config, "num_experts_per_tok", None)
    return 4 * skeleton.text_config.hidden_size + 3 * widest * (experts if isinstance(experts, int) else 1)


def server_overhead(skeleton: Skeleton, context: int, has_fp8_cache: bool) -> Overhead:
    activations = 2 * min(context, SERVER_BATCH) * _block_values(skeleton)
    logits = 2 * 4 * SERVER_SEQUENCES * skeleton.text_config.vocab_size
    cache = _cache_bytes(block_caches(skeleton), context, 1 if has_fp8_cache else 2)
    return Overhead(cache, SERVER_ITSELF + activations + logits)


def _cells(tokens: int) -> int:
    return tokens + padding_to(tokens, CELL_MULTIPLE)


def llama_cpp_overhead(skeleton: Skeleton, context: int, has_windows: bool) -> Overhead:
    """A sliding layer keeps a batch's tokens beyond its window."""
    config = skeleton.text_config
    caches = [
        each._replace(window=_cells(each.window + MICRO_BATCH) if each.window and has_windows else None)
        for each in block_caches(skeleton)
    ]
    activations = 4 * max(config.vocab_size + 2 * config.hidden_size, _block_values(skeleton))
    working = MICRO_BATCH * (activations + MASK_BYTES * _cells(context))
    return Overhead(_cache_bytes(caches, _cells(context), 2), LLAMA_CPP_ITSELF + working)
