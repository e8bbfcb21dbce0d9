"""Where activations wait between blocks: on the device while there is room, then in host memory, then on disk."""

import math
import weakref
from collections.abc import Callable
from itertools import count
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten


class Store:
    def __init__(self, device_room: float = math.inf, host_room: float = 0, folder: Path = Path()) -> None:
        self.room = {"device": device_room, "host": host_room, "disk": math.inf}
        self.paths = (folder / str(number) for number in count())

    def _release(self, place: str, size: int) -> None:
        self.room[place] += size

    def keep(self, value: Any, device: torch.device) -> Callable[[], Any]:
        """Returns a function that gives the value back on the device. Dropping the function frees the room."""
        size = sum(leaf.nbytes for leaf in tree_flatten(value)[0] if isinstance(leaf, Tensor))
        place = next(place for place, room in self.room.items() if room >= size)
        if place == "disk":
            return _on_disk(value, next(self.paths), device)
        kept = value if place == "device" else _copied(value, torch.device("cpu"))

        def fetch() -> Any:
            return kept if place == "device" else _copied(kept, device)

        self.room[place] -= size
        weakref.finalize(fetch, self._release, place, size)
        return fetch


def _copied(value: Any, device: torch.device) -> Any:
    """Without blocking, a card goes through pinned memory, which is many times faster. Only the card may read it."""
    return tree_map_only(Tensor, lambda x: x.to(device, non_blocking=True, copy=True), value)


def _on_disk(value: Any, path: Path, device: torch.device) -> Callable[[], Any]:
    leaves, layout = tree_flatten(value)
    with path.open("wb") as file:
        for leaf in (leaf for leaf in leaves if isinstance(leaf, Tensor)):
            file.write(leaf.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    hollow = [leaf.to("meta") if isinstance(leaf, Tensor) else leaf for leaf in leaves]

    def fetch() -> Any:
        def read(like: Tensor) -> Tensor:
            tensor = torch.empty(like.shape, dtype=like.dtype)
            if file.readinto(tensor.flatten().view(torch.uint8).numpy().data) != tensor.nbytes:
                raise OSError(f"{path} was cut short while the run was using it")
            return tensor.to(device)

        with path.open("rb") as file:
            return tree_unflatten([read(leaf) if isinstance(leaf, Tensor) else leaf for leaf in hollow], layout)

    weakref.finalize(fetch, path.unlink, missing_ok=True)
    return fetch
