"""Where activations wait between blocks."""

import math
import weakref
from collections.abc import Callable
from itertools import count
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from ptq.util.devices import CPU
from ptq.util.files import save_tensors

Fetch = Callable[[], Any]


class ActivationStore:
    """They stay on the device while there is room, then go to host memory, and then to disk."""

    def __init__(self, device_bytes: float = math.inf, host_bytes: float = 0, folder: Path = Path()) -> None:
        self.free = {"device": device_bytes, "host": host_bytes}
        self.has_overflowed = False  # whether anything has had to leave the device
        self.paths = (folder / str(number) for number in count())

    def keep(self, value: Any, device: torch.device) -> Fetch:
        """Returns a function that gives the value back on the device. Dropping the function frees its room."""
        size = sum(leaf.nbytes for leaf in tree_leaves(value) if isinstance(leaf, Tensor))
        if size <= self.free["device"]:
            return self._reserve("device", size, lambda: value)
        self.has_overflowed = True
        if size <= self.free["host"]:
            on_host = _copy_to(value, CPU)
            return self._reserve("host", size, lambda: _copy_to(on_host, device))
        return _spill(value, next(self.paths), device)

    def _reserve(self, place: str, size: int, fetch: Fetch) -> Fetch:
        self.free[place] -= size
        weakref.finalize(fetch, self._release, place, size)
        return fetch

    def _release(self, place: str, size: int) -> None:
        self.free[place] += size


def _copy_to(value: Any, device: torch.device) -> Any:
    """A non-blocking copy from a GPU goes to pinned memory, which is many times faster. Only the GPU may read it."""
    return tree_map_only(Tensor, lambda tensor: tensor.to(device, non_blocking=True, copy=True), value)


def _spill(value: Any, path: Path, device: torch.device) -> Fetch:
    leaves, structure = tree_flatten(value)
    # Copies, since safetensors refuses tensors that share memory.
    tensors = {str(index): leaf.to(CPU, copy=True) for index, leaf in enumerate(leaves) if isinstance(leaf, Tensor)}
    save_tensors(path, tensors)
    others = [None if isinstance(leaf, Tensor) else leaf for leaf in leaves]

    def fetch() -> Any:
        restored = list(others)
        for index, tensor in load_file(path).items():
            restored[int(index)] = tensor.to(device, copy=True)
        return tree_unflatten(restored, structure)

    weakref.finalize(fetch, path.unlink, missing_ok=True)
    return fetch
