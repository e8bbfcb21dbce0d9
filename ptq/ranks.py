"""Several processes as one run, when torchrun or accelerate started them. With one, all of this does nothing."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ptq.errors import PtqError, first_line

_group: list[Any] = []  # the process group while a run is in it


def count() -> int:
    return dist.get_world_size(_group[0]) if _group else 1


def mine() -> int:
    return dist.get_rank(_group[0]) if _group else 0


@contextmanager
def _talking() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise PtqError(f"Another rank has stopped ({first_line(error)}). Its own output says why.") from error


@contextmanager
def joined(device: torch.device) -> Iterator[None]:
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        yield
        return
    if device.type == "cuda":
        torch.cuda.set_device(device)
    is_ours = not dist.is_initialized()
    with _talking():
        if is_ours:
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    _group.append(dist.group.WORLD)
    try:
        yield
    finally:
        _group.clear()
        if is_ours:
            dist.destroy_process_group()


def combine(tensor: Tensor, how: str = "SUM") -> Tensor:
    """The SUM, MIN or MAX over the ranks. `tensor` may be overwritten."""
    if _group:
        tensor = tensor.contiguous()
        with _talking():
            dist.all_reduce(tensor, getattr(dist.ReduceOp, how))
    return tensor


def from_first(tensor: Tensor) -> Tensor:
    """The first rank's value: for choices that must not differ, even between unlike processors."""
    if _group:
        tensor = tensor.contiguous()
        with _talking():
            dist.broadcast(tensor, 0)
    return tensor


def gather(value: Any, device: torch.device) -> list[Any]:
    """Every rank's value, in order. It may nest tensors in tuples, lists and dicts."""
    if not _group:
        return [value]
    values = [None] * count()
    with _talking():
        dist.all_gather_object(values, tree_map_only(Tensor, lambda x: x.to("cpu", copy=True), value))
    return tree_map_only(Tensor, lambda x: x.to(device), values)


def my_share(size: int) -> slice:
    return slice(size * mine() // count(), size * (mine() + 1) // count())
