"""Where, in which dtype and on which back end a model runs."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import psutil
import torch

from ptq.errors import PtqError
from ptq.kernels.launch import has_kernels

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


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
        raise PtqError(f"PyTorch sees {torch.cuda.device_count()} CUDA devices, so not {device}. Use --device cpu.")
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)


def requested_dtype(request: str | torch.dtype) -> torch.dtype | None:
    if request == "auto":
        return None
    if (dtype := DTYPES.get(str(request).removeprefix("torch."))) is None:
        raise PtqError(f"The dtype must be auto or one of {', '.join(DTYPES)}, not {request!r}.")
    return dtype


def fastest_dtype(stored: torch.dtype, device: torch.device) -> torch.dtype:
    """The model's own dtype, unless the processor would only emulate it."""
    native = device.type == "cuda" or (stored == torch.bfloat16 and torch.cpu._is_avx512_bf16_supported())
    return stored if native else torch.float32


def inference_dtype(stored: torch.dtype, device: torch.device, on_kernels: bool) -> torch.dtype:
    if device.type == "cpu":
        return torch.float32
    # The kernels take 16-bit inputs, and float16 is the closer to float32.
    return torch.float16 if on_kernels and stored == torch.float32 else stored


def choose_backend(request: str, device: torch.device, dtype: torch.dtype | None) -> str:
    if request not in ("auto", "cuda", "reference"):
        raise PtqError(f"The back end must be auto, cuda or reference, not {request!r}.")
    obstacle = None
    if not has_kernels(device):
        obstacle = f"an NVIDIA card of compute capability 8.0 or later, and the device is {device}"
    elif dtype == torch.float32:
        obstacle = "float16 or bfloat16, and the dtype is float32"
    if request == "cuda" and obstacle:
        raise PtqError(f"The cuda back end needs {obstacle}. Use --backend reference.")
    return "reference" if obstacle or request == "reference" else "cuda"


@contextmanager
def float32_products(precision: str) -> Iterator[None]:
    """On a card, "ieee", or "tf32": ten bits of mantissa, far finer than the noise in any statistic here."""
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, precision
    try:
        yield
    finally:
        matmul.fp32_precision = before


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """It builds a plan for each new length, in 50 ms or more: for each row of ragged text, and each token sampled."""
    before = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(before)


def tokens_per_batch(device: torch.device) -> int:
    """Enough to fill a card; on a CPU, few enough to stay near the cache."""
    return 16384 if device.type == "cuda" else 2048


def seconds_for(work: Callable[[], object], device: torch.device) -> float:
    def now() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter()

    started = now()
    work()
    return now() - started


def total_memory(device: torch.device) -> int:
    return (
        torch.cuda.get_device_properties(device).total_memory
        if device.type == "cuda"
        else psutil.virtual_memory().total
    )


def free_memory(device: torch.device) -> int:
    if device.type != "cuda":
        return psutil.virtual_memory().available
    unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + unused


@contextmanager
def capped(device: torch.device, limit: int | None) -> Iterator[None]:
    """Have a card's allocator empty its cache, and then fail, rather than take more than `limit` bytes."""
    if limit is None or device.type != "cuda":
        yield
        return
    before = torch.cuda.get_per_process_memory_fraction(device)
    torch.cuda.set_per_process_memory_fraction(min(before, limit / total_memory(device)), device)
    # Fixed segments leave gaps that no Gram matrix fits into. A user's own settings stand.
    expands = not os.environ.keys() & {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"}
    if expands:
        torch.cuda.empty_cache()
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(before, device)
        if expands:
            torch._C._accelerator_setAllocatorSettings("expandable_segments:False")
