"""Several processes as one run, when torchrun or accelerate started them.

With a single process, every collective here returns its input.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ptq.util.messages import PtqError, first_line

LONGEST_WAIT = timedelta(hours=24)  # the others wait while rank 0 downloads, samples or tunes

# A caller may have a process group of its own, so `dist.is_initialized` does not say whether a run is shared.
_is_shared = False


def get_world_size() -> int:
    return dist.get_world_size() if _is_shared else 1


def get_rank() -> int:
    return dist.get_rank() if _is_shared else 0


def rank_slice(size: int) -> slice:
    """This rank's share of `size` items."""
    start = size * get_rank() // get_world_size()
    end = size * (get_rank() + 1) // get_world_size()
    return slice(start, end)


@contextmanager
def _explaining_lost_ranks() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise PtqError(f"Another rank has stopped ({first_line(error)}). Its own output says why.") from error


@contextmanager
def process_group(device: torch.device) -> Iterator[None]:
    """Share the work inside the `with` among all ranks."""
    global _is_shared
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        yield
        return
    if device.type == "cuda":
        torch.cuda.set_device(device)
    owns_group = not dist.is_initialized()
    if owns_group:
        with _explaining_lost_ranks():
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=LONGEST_WAIT)
    _is_shared = True
    try:
        yield
    finally:
        _is_shared = False
        if owns_group:
            dist.destroy_process_group()


def all_reduce(tensor: Tensor, operation: str = "SUM") -> Tensor:
    """The SUM, MIN or MAX over the ranks. `tensor` may be overwritten."""
    if not _is_shared:
        return tensor
    tensor = tensor.contiguous()
    with _explaining_lost_ranks():
        dist.all_reduce(tensor, getattr(dist.ReduceOp, operation))
    return tensor


def _move(value: Any, device: torch.device | str) -> Any:
    # Always a copy: pickling a view would send all of its storage.
    return tree_map_only(Tensor, lambda tensor: tensor.to(device, copy=True), value)


def all_gather(value: Any, device: torch.device) -> list[Any]:
    """Every rank's value, in rank order. A value may nest tensors in tuples, lists and dicts."""
    if not _is_shared:
        return [value]
    values = [None] * get_world_size()
    with _explaining_lost_ranks():
        dist.all_gather_object(values, _move(value, "cpu"))
    return _move(values, device)


def broadcast(value: Any, device: torch.device) -> Any:
    """Rank 0's value: for what only it knows, and for choices that must not differ between processors."""
    if not _is_shared:
        return value
    holder = [_move(value, "cpu")]
    with _explaining_lost_ranks():
        dist.broadcast_object_list(holder, src=0)
    return _move(holder[0], device)
