"""How a product is cut into blocks, from its shape and the card's size."""

from functools import lru_cache
from typing import NamedTuple

from ptq.kernels.layout import SIDE, Layout

MOST_STAGES = 32
MOST_SHARES = 8  # the largest cluster that every Hopper card runs
RESERVED = 2 * 1024  # shared memory for the driver and for the barriers
PACKING = 0.88  # of a card that clusters can fill: one cannot span two groups of multiprocessors


class Tiling(NamedTuple):
    tokens: int  # in a tile
    shares: int  # blocks that split a tile's columns
    resident: int  # blocks on a multiprocessor


def prefers_single_warps(tile: int, layout: Layout) -> bool:
    """For so few tokens, a warpgroup's product holds decoding up longer than a warp's own."""
    return tile == 8 and layout.x_bits == 16


def has_own_inbox(tiling: Tiling) -> bool:
    return tiling.tokens <= 32


def _tile_tokens(tokens: int, layout: Layout, hopper: bool) -> int:
    most = 128 if hopper or layout.x_bits == 8 else 64
    return min(most, max(8, 1 << (tokens - 1).bit_length()))


def _residents(tile: int, layout: Layout, hopper: bool) -> range:
    """Decoding needs many warps to hide its waits. Registers set the limit."""
    if tile > 32 or (not hopper and tile > 16):
        return range(1, 2)
    return range(2, 3 if tile == 32 or not hopper else 5 if prefers_single_warps(tile, layout) else 4)


@lru_cache(1024)
def choose_tiling(tokens: int, panels: int, columns: int, layout: Layout, multiprocessors: int, hopper: bool) -> Tiling:
    """Fills the card as fully as it can in one wave, so that no multiprocessor gets more than its share."""
    steps, tile = -(-columns // SIDE), _tile_tokens(tokens, layout, hopper)
    if hopper and tokens > 128 and not layout.x_group:
        short, tall = (-(-panels * -(-tokens // height) // multiprocessors) for height in (128, 256))
        tile = 256 if 2 * tall <= 1.1 * short else 128  # the taller does each token's work a tenth faster
    tiles, best, fullest = -(-tokens // tile) * panels, Tiling(tile, 1, 1), 0.0
    for resident in _residents(tile, layout, hopper):
        places = resident * multiprocessors
        shares = max(int(PACKING * places) // tiles, min(2, places // tiles))
        shares = max(1, min(shares, MOST_SHARES, steps // 3))
        fullness = shares * tiles / (places * -(-shares * tiles // places))
        if fullness > fullest and (not fullest or steps >= 8 * shares):  # more blocks pay only if each has enough to do
            best, fullest = Tiling(tile, shares, resident), fullness
    return best


def routed_tiling(tokens: int, experts: int, layout: Layout, hopper: bool) -> Tiling:
    """A tile has room for twice an even share of the tokens, since routing is uneven."""
    tile = _tile_tokens(2 * tokens // experts, layout, hopper)
    return Tiling(tile, 1, _residents(tile, layout, hopper)[0])


def ring(tiling: Tiling, layout: Layout, piece_bytes: int, turns: int, memory: int, hopper: bool) -> tuple[int, int]:
    """The number of stages, and the shared memory to ask for. What is left lets the next kernel start early."""
    scales = 4 * SIDE // layout.run if layout.x_group else 0
    stage = piece_bytes + tiling.tokens * (SIDE * layout.x_bits // 8 + scales)
    inbox = 512 * (tiling.tokens + -tiling.tokens % tiling.shares) if hopper and tiling.shares > 1 else 0
    own = inbox * has_own_inbox(tiling)
    stages = max(2, min(MOST_STAGES, turns, (memory // tiling.resident - RESERVED - own) // stage))
    return stages, 1024 + max(stages * stage + own, inbox)
