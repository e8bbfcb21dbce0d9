"""Choosing a device and a dtype, and asking a device for its memory and its time."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache

import psutil
import torch
from torch import Tensor

from ptq.util.messages import PtqError

CPU = torch.device("cpu")
PINNED_BYTES_AT_ONCE = 2**25
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def choose_device(request: str | torch.device) -> torch.device:
    if request == "auto":
        request = "cuda" if torch.cuda.is_available() else "cpu"
    if request == "cuda" and "LOCAL_RANK" in os.environ:
        request = f"cuda:{os.environ['LOCAL_RANK']}"
    try:
        device = torch.device(request)
    except RuntimeError as error:
        raise PtqError(f"{request!r} is not a device. Use auto, cpu, cuda or cuda:N.") from error
    if device.type == "cpu":
        return device
    if device.type != "cuda":
        raise PtqError(f"ptq does not run on {device.type}. Use --device cpu or --device cuda.")
    if (device.index or 0) >= torch.cuda.device_count():
        raise PtqError(f"There is no {device}: PyTorch sees {torch.cuda.device_count()} GPUs. Use --device cpu.")
    if device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return device


def tokens_per_batch(device: torch.device) -> int:
    """Enough to fill a GPU; on a CPU, few enough to stay near the cache."""
    return 16384 if device.type == "cuda" else 2048


def copy_into(target: Tensor, values: Tensor) -> Tensor:
    """`target` is contiguous. CUDA would read a file's pages on one core, so for a GPU all cores stage them."""
    if not (target.is_cuda and values.is_cpu):
        return target.copy_(values)
    size = PINNED_BYTES_AT_ONCE // values.element_size()
    with torch.cuda.device(target.device):
        for destination, piece in zip(target.view(-1).split(size), values.reshape(-1).split(size), strict=True):
            destination.copy_(piece.pin_memory(), non_blocking=True)
    return target


def copy_to(values: Tensor, device: torch.device) -> Tensor:
    return copy_into(torch.empty(values.shape, dtype=values.dtype, device=device), values)


def stacked(tensors: list[Tensor]) -> Tensor:
    return torch.stack(tensors) if len(tensors) > 1 else tensors[0][None]  # the latter spares a copy


def stack_on(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    """A copy of one large tensor, or of several small ones that are alike."""
    first = tensors[0]
    if len(tensors) == 1:
        return copy_to(first, device)[None]
    is_staged = first.is_cpu and device.type == "cuda"
    stack = torch.empty(len(tensors), *first.shape, dtype=first.dtype, device=first.device, pin_memory=is_staged)
    return torch.stack(list(tensors), out=stack).to(device, non_blocking=is_staged)


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def measure_seconds(work: Callable[[], object], device: torch.device) -> float:
    synchronize(device)
    started = time.perf_counter()
    work()
    synchronize(device)
    return time.perf_counter() - started


@cache
def total_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return psutil.virtual_memory().total


def free_memory(device: torch.device) -> int:
    if device.type != "cuda":
        return psutil.virtual_memory().available
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


@contextmanager
def memory_cap(device: torch.device, limit: int | None) -> Iterator[None]:
    """Have a GPU's allocator empty its cache, and then fail, rather than take more than `limit` bytes."""
    if limit is None or device.type != "cuda":
        yield
        return
    previous = torch.cuda.get_per_process_memory_fraction(device)
    torch.cuda.set_per_process_memory_fraction(min(previous, limit / total_memory(device)), device)
    # Fixed segments leave gaps that no Hessian fits into. A user's own allocator settings stand.
    has_user_settings = "PYTORCH_ALLOC_CONF" in os.environ or "PYTORCH_CUDA_ALLOC_CONF" in os.environ
    if not has_user_settings:
        torch.cuda.empty_cache()
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(previous, device)
        if not has_user_settings:
            torch._C._accelerator_setAllocatorSettings("expandable_segments:False")


def dtype_name(dtype: torch.dtype | str) -> str:
    return str(dtype).removeprefix("torch.")


def requested_dtype(request: str | torch.dtype) -> torch.dtype | None:
    """None for "auto"."""
    if request == "auto":
        return None
    if dtype_name(request) not in DTYPES:
        raise PtqError(f"The dtype must be auto or one of {', '.join(DTYPES)}, not {request!r}.")
    return DTYPES[dtype_name(request)]


def fastest_dtype(stored: torch.dtype, device: torch.device) -> torch.dtype:
    """For quantizing: the model's own dtype, unless the CPU would only emulate it."""
    if device.type == "cuda":
        return stored
    if stored == torch.bfloat16 and torch.cpu._is_avx512_bf16_supported():
        return stored
    return torch.float32


def inference_dtype(stored: torch.dtype, device: torch.device, on_kernels: bool) -> torch.dtype:
    """For scoring and generating."""
    if device.type == "cpu":
        return torch.float32
    if on_kernels and stored == torch.float32:
        return torch.float16  # the kernels take 16-bit inputs, and this is the closer to float32
    return stored
