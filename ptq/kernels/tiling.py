"""How a product is cut into blocks, from its shape and the card's size."""

from typing import Any, NamedTuple

from ptq.kernels.layout import SIDE, Layout

MOST_STAGES = 32
MOST_SHARES = 8  # the largest cluster that every Hopper card runs
RESERVED = 2 * 1024  # shared memory for the driver and for the barriers


class Tiling(NamedTuple):
    tokens: int  # in a tile
    shares: int  # blocks that split a tile's columns
    room: int  # shared memory that a block may take, in bytes
    warpgroups: bool = True


def tile_tokens(tokens: int, layout: Layout, hopper: bool) -> int:
    most = 128 if hopper or layout.x_bits == 8 else 64
    return min(most, max(8, 1 << (tokens - 1).bit_length()))


def choose_tiling(tokens: int, panels: int, columns: int, layout: Layout, card: Any, hopper: bool) -> Tiling:
    multiprocessors, memory = card.multi_processor_count, card.shared_memory_per_multiprocessor
    tile = tile_tokens(tokens, layout, hopper)
    if hopper and tokens > 128 and not layout.x_group and -(-tokens // 256) * panels >= multiprocessors * 3 // 4:
        tile = 256
    tiles = -(-tokens // tile) * panels
    shares = max(1, min(MOST_SHARES, multiprocessors // tiles, columns // SIDE // 4))
    # With few tokens, half of the memory is left for the next kernel, which can then start to fetch its weights.
    blocks = min(2, -(-tiles // multiprocessors)) * 2 if tile <= 32 else 1
    return Tiling(tile, shares, memory // blocks)


def routed_tiling(tokens: int, experts: int, layout: Layout, card: Any, hopper: bool) -> Tiling:
    """A tile has room for twice an even share of the tokens, since routing is uneven."""
    tile = tile_tokens(2 * tokens // experts, layout, hopper)
    return Tiling(tile, 1, card.shared_memory_per_multiprocessor // (2 if tile <= 32 else 1))


def has_own_inbox(tiling: Tiling) -> bool:
    return tiling.tokens <= 32


def ring(tiling: Tiling, layout: Layout, piece_bytes: int, steps: int, hopper: bool) -> tuple[int, int]:
    """The number of stages, and the shared memory to ask for."""
    scales = 4 * SIDE // layout.run if layout.x_group else 0
    stage = piece_bytes + tiling.tokens * (SIDE * layout.x_bits // 8 + scales)
    inbox = 512 * (tiling.tokens + -tiling.tokens % tiling.shares) if hopper and tiling.shares > 1 else 0
    own = inbox * has_own_inbox(tiling)
    stages = max(2, min(MOST_STAGES, steps, (tiling.room - RESERVED - own) // stage))
    return stages, 1024 + max(stages * stage + own, inbox)
