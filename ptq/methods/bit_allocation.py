"""Spend a size budget where it lowers the loss most."""

from collections.abc import Sequence


def allocate(losses: Sequence[Sequence[float]], sizes: Sequence[Sequence[int]], budget: int) -> list[int]:
    """For each item, which of its options to take. An item's options are in order of size.

    Every item starts at its smallest. The upgrade that saves most loss for its size is taken until none fits.
    """
    chosen = [0] * len(losses)
    remaining = budget - sum(options[0] for options in sizes)
    while True:
        upgrades = []
        for item, current in enumerate(chosen):
            for option in range(current + 1, len(sizes[item])):
                extra_size = sizes[item][option] - sizes[item][current]
                if extra_size <= remaining:
                    saving = losses[item][current] - losses[item][option]
                    upgrades.append((saving / extra_size, item, option))
        if not upgrades:
            return chosen
        _, item, option = max(upgrades)
        remaining -= sizes[item][option] - sizes[item][chosen[item]]
        chosen[item] = option
