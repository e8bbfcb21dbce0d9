"""Which dtype a model computes in."""

import torch

from ptq.util.errors import PtqError

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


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
