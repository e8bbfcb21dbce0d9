"""What a GPU can do."""

import functools
from typing import Any

import torch

from ptq.kernels.compiler import compiler_obstacle

OLDEST_CAPABILITY = (8, 0)
FIRST_BFLOAT16_CAPABILITY = (8, 0)
FIRST_FP8_CAPABILITY = (8, 9)


@functools.cache
def properties(device: torch.device) -> Any:
    return torch.cuda.get_device_properties(device)


def capability(device: torch.device) -> tuple[int, int]:
    return properties(device).major, properties(device).minor


@functools.cache
def kernel_obstacle(device: torch.device) -> str | None:
    """Why ptq's kernels cannot run on this device."""
    if device.type != "cuda" or torch.version.hip or capability(device) < OLDEST_CAPABILITY:
        return f"The CUDA kernels need an NVIDIA GPU of compute capability 8.0 or later, and the device is {device}."
    return compiler_obstacle(*capability(device))


def has_kernels(device: torch.device) -> bool:
    return kernel_obstacle(device) is None


def slow_gpu_notes(device: torch.device) -> list[str]:
    if device.type != "cuda" or has_kernels(device):
        return []
    return [f"ptq runs in plain torch here, which is several times slower. {kernel_obstacle(device)}"]


def is_hopper(device: torch.device) -> bool:
    return bool(properties(device).major == 9)


def lacks_fp8(device: torch.device) -> bool:
    return capability(device) < FIRST_FP8_CAPABILITY


def architecture(device: torch.device) -> str:
    """NVRTC's name for the GPU. The "a" unlocks Hopper's own instructions."""
    major, minor = capability(device)
    suffix = "a" if is_hopper(device) else ""
    return f"sm_{major}{minor}{suffix}"
