"""What a GPU can do."""

import functools
from typing import Any

import torch

OLDEST_CAPABILITY = (8, 0)
FIRST_FP8_CAPABILITY = (8, 9)


@functools.cache
def properties(device: torch.device) -> Any:
    return torch.cuda.get_device_properties(device)


def capability(device: torch.device) -> tuple[int, int]:
    return properties(device).major, properties(device).minor


def has_kernels(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.version.hip and capability(device) >= OLDEST_CAPABILITY


def is_hopper(device: torch.device) -> bool:
    return bool(properties(device).major == 9)


def lacks_fp8(device: torch.device) -> bool:
    return capability(device) < FIRST_FP8_CAPABILITY


def architecture(device: torch.device) -> str:
    """NVRTC's name for the GPU. The "a" unlocks Hopper's own instructions."""
    major, minor = capability(device)
    suffix = "a" if is_hopper(device) else ""
    return f"sm_{major}{minor}{suffix}"
