"""How a GEMM is cut into thread blocks, from its shape and the GPU's size."""

from collections.abc import Iterator
from typing import NamedTuple

from ptq.kernels.layout import SIDE, Layout
from ptq.util.numbers import ceil_div, padding_to

MAX_STAGES = 32
MAX_SPLIT_K = 8  # the largest cluster that every Hopper GPU runs
BARRIER_BYTES = 1024  # of shared memory
DRIVER_BYTES = 1024
CLUSTER_PACKING = 0.88  # of a GPU that clusters can fill: one cannot span two groups of multiprocessors
TALL_TILE_SPEEDUP = 1.1  # a tile of 256 tokens does each token's work this much faster than one of 128
MAX_MODELLED_TOKENS = 1024  # with more, the last wave hardly counts

# Microseconds on Hopper, fitted to GEMMs of ten shapes. Only their ratios matter. A pair is (fixed, for each token).
DECODING_STEP = (0.18, 0.0025)
TENSOR_CORE_STEP = 0.0047  # for each token
LONE_STEP = 0.52  # the least that a step takes a block which has its multiprocessor to itself
ADDING_IN_CLUSTER = (0.44, 0.016)
ADDING_STREAMED = (0.72, 0.021)


class Tiling(NamedTuple):
    tokens: int  # in an output tile
    split_k: int  # blocks that share one output tile, each taking some of the input columns
    resident: int  # blocks on a multiprocessor
    sharers: int = 0  # blocks that share the steps of the last wave's tiles; see STREAMED in gemm.cu


def prefers_single_warps(tile_tokens: int, layout: Layout) -> bool:
    """For so few tokens, a warpgroup's wgmma holds decoding up longer than a warp's own mma."""
    return tile_tokens == 8 and layout.x_bits == 16


def has_own_inbox(tiling: Tiling) -> bool:
    """Whether split-K partial sums get shared memory of their own, and need not wait for the pipeline's."""
    return tiling.tokens <= 64


def _tile_tokens(tokens: int, layout: Layout, hopper: bool) -> int:
    largest = 128 if hopper or layout.x_bits == 8 else 64
    next_power_of_two = 1 << (tokens - 1).bit_length()
    return min(largest, max(8, next_power_of_two))


def _resident_choices(tile_tokens: int, layout: Layout, hopper: bool) -> tuple[int, ...]:
    """Decoding needs many warps to hide its waits. Registers set the limit."""
    if tile_tokens > 32 or (not hopper and tile_tokens > 16):
        return (1,)
    if tile_tokens == 32 or not hopper:
        return (2,)
    if prefers_single_warps(tile_tokens, layout):
        return (2, 3, 4)
    return (2, 3)


def _fullest_wave(tokens: int, panels: int, steps: int, layout: Layout, multiprocessors: int, hopper: bool) -> Tiling:
    """Where reading the weights sets the pace, the GPU is filled as fully as it can be in one wave."""
    tile_tokens = _tile_tokens(tokens, layout, hopper)
    if hopper and tokens > 128 and not layout.x_group:
        short_waves = ceil_div(panels * ceil_div(tokens, 128), multiprocessors)
        tall_waves = ceil_div(panels * ceil_div(tokens, 256), multiprocessors)
        tile_tokens = 256 if 2 * tall_waves <= TALL_TILE_SPEEDUP * short_waves else 128
    tiles = ceil_div(tokens, tile_tokens) * panels

    best = None
    best_occupancy = 0.0
    for resident in _resident_choices(tile_tokens, layout, hopper):
        slots = resident * multiprocessors
        split_k = max(int(CLUSTER_PACKING * slots) // tiles, min(2, slots // tiles))
        split_k = max(1, min(split_k, MAX_SPLIT_K, steps // 3))
        blocks = split_k * tiles
        occupancy = blocks / (slots * ceil_div(blocks, slots))
        has_enough_work = steps >= 8 * split_k  # or else more blocks do not pay
        if best is None or (occupancy > best_occupancy and has_enough_work):
            best = Tiling(tile_tokens, split_k, resident)
            best_occupancy = occupancy
    assert best is not None
    if not hopper and best.split_k > 1:
        return Tiling(tile_tokens, 1, best.resident, best.split_k * tiles)
    if hopper and _is_narrow(layout) and tile_tokens <= 16 and best.resident == 2 and best.split_k > 2:
        # With room for a third block, clusters pack well enough to give every multiprocessor two.
        split_k = min(2 * multiprocessors // tiles, MAX_SPLIT_K, steps // 3)
        if split_k > best.split_k:
            return Tiling(tile_tokens, split_k, 3)
    return best


def _is_narrow(layout: Layout) -> bool:
    """Whether decoding the weights takes about as long as reading them, and their GEMM is in 16 bits."""
    return layout.bits < 8 and layout.x_bits == 16


def _candidates(tokens: int, panels: int, steps: int, multiprocessors: int) -> Iterator[Tiling]:
    tallest = min(256, 1 << (tokens - 1).bit_length())
    for tile_tokens in (tallest, tallest // 2) if tallest > 32 else (tallest,):
        tiles = ceil_div(tokens, tile_tokens) * panels
        for resident in {32: (2,), 64: (2, 1)}.get(tile_tokens, (1,)):
            slots = resident * multiprocessors
            yield Tiling(tile_tokens, 1, resident)
            for split_k in range(2, min(MAX_SPLIT_K, steps // 3) + 1):
                if split_k * tiles <= (slots if split_k == 2 else CLUSTER_PACKING * slots):
                    yield Tiling(tile_tokens, split_k, resident)
            if left := tiles % slots:
                for sharers in (slots // left * left, slots):
                    if left < sharers <= left * steps // 3:
                        yield Tiling(tile_tokens, 1, resident, sharers)


def _microseconds(tiling: Tiling, tokens: int, panels: int, steps: int, multiprocessors: int) -> float:
    tiles = ceil_div(tokens, tiling.tokens) * panels
    step = max(DECODING_STEP[0] + DECODING_STEP[1] * tiling.tokens, TENSOR_CORE_STEP * tiling.tokens)
    if tiling.sharers:
        waves, left = divmod(tiles, tiling.resident * multiprocessors)
        whole = waves * tiling.resident * steps * step
        shared = left * steps / tiling.sharers * max(LONE_STEP, ceil_div(tiling.sharers, multiprocessors) * step)
        shares = tiling.sharers + (left if tiling.sharers % left else 0)
        return whole + shared + ADDING_STREAMED[0] + ADDING_STREAMED[1] * tiling.tokens * shares / multiprocessors
    blocks_on_busiest = ceil_div(tiles * tiling.split_k, multiprocessors)
    multiplying = steps / tiling.split_k * max(LONE_STEP, blocks_on_busiest * step)
    if tiling.split_k == 1:
        return multiplying
    return multiplying + ADDING_IN_CLUSTER[0] + ADDING_IN_CLUSTER[1] * tiling.tokens * blocks_on_busiest


def choose_tiling(tokens: int, panels: int, columns: int, layout: Layout, multiprocessors: int, hopper: bool) -> Tiling:
    steps = ceil_div(columns, SIDE)
    if not (hopper and _is_narrow(layout) and 16 < tokens <= MAX_MODELLED_TOKENS):
        return _fullest_wave(tokens, panels, steps, layout, multiprocessors, hopper)
    candidates = _candidates(tokens, panels, steps, multiprocessors)
    return min(candidates, key=lambda tiling: _microseconds(tiling, tokens, panels, steps, multiprocessors))


def expert_tiling(tokens: int, experts: int, layout: Layout, hopper: bool) -> Tiling:
    """A tile has room for twice an even share of the tokens, since routing is uneven."""
    tile_tokens = _tile_tokens(2 * tokens // experts, layout, hopper)
    return Tiling(tile_tokens, 1, _resident_choices(tile_tokens, layout, hopper)[0])


def pipeline_size(tiling: Tiling, layout: Layout, tile_bytes: int, steps: int, memory: int) -> tuple[int, int]:
    """The number of stages, and the shared memory to ask for. What is left lets the next kernel start early."""
    scale_bytes = 4 * SIDE // layout.run if layout.x_group else 0
    stage_bytes = tile_bytes + tiling.tokens * (SIDE * layout.x_bits // 8 + scale_bytes)
    inbox_bytes = 0
    if tiling.split_k > 1:
        inbox_bytes = 4 * SIDE * (tiling.tokens + padding_to(tiling.tokens, tiling.split_k))
    own_inbox_bytes = inbox_bytes if has_own_inbox(tiling) else 0
    available = memory // tiling.resident - BARRIER_BYTES - DRIVER_BYTES - own_inbox_bytes
    stages = max(2, min(MAX_STAGES, steps, available // stage_bytes))
    return stages, BARRIER_BYTES + max(stages * stage_bytes + own_inbox_bytes, inbox_bytes)
