"""Whatever the shape, a tiling is one that the kernel can run."""

import random

import pytest

from ptq.kernels.layout import SIDE, Layout
from ptq.kernels.tiling import MAX_SPLIT_K, choose_tiling, pipeline_size
from ptq.util.numbers import ceil_div

HOPPER_SHARED_BYTES = 228 * 1024


@pytest.mark.parametrize("hopper", [True, False])
@pytest.mark.parametrize(
    "layout", [Layout(4, 0, 128, 0, 16, 0, 0), Layout(6, 0, 32, 1, 16, 0, 0), Layout(8, 0, 0, 0, 8, 0, 0)]
)
def test_every_block_has_work_and_room(layout, hopper):
    generator = random.Random(0)
    for _ in range(3000):
        tokens, panels, steps = (int(2 ** generator.uniform(0, top)) for top in (12, 9, 8))
        multiprocessors = generator.choice([78, 114, 132])
        tiling = choose_tiling(tokens, panels, steps * SIDE, layout, multiprocessors, hopper)
        slots = multiprocessors * tiling.resident
        tiles = ceil_div(tokens, tiling.tokens) * panels
        assert tiling.split_k <= min(steps, MAX_SPLIT_K if hopper else 1)
        if tiling.sharers:  # each takes at least one step, and reaches into at most two tiles
            assert tiling.split_k == 1
            assert 0 < tiles % slots <= tiling.sharers <= min(slots, tiles % slots * steps)
        tile_bytes = SIDE * SIDE * layout.bits // 8 + 2048
        _, shared_bytes = pipeline_size(tiling, layout, tile_bytes, steps, HOPPER_SHARED_BYTES)
        assert (shared_bytes + 1024) * tiling.resident <= HOPPER_SHARED_BYTES
