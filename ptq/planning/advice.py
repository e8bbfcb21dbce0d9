"""Which size of the model would suit the GPU at hand."""

import torch

from ptq.kernels.gpu import FIRST_FP8_CAPABILITY, capability, properties

WEIGHTS_SHARE = 0.8  # of a GPU that weights may take; the rest is for the KV cache and activations


def advice_for_gpu(name: str, memory: int, compute_capability: tuple[int, int], weights: int, other_bytes: int) -> str:
    def fits(bits: float) -> bool:
        return weights * bits / 8 + other_bytes <= WEIGHTS_SHARE * memory

    if fits(16):
        return f"The model fits {name} in 16 bits, with its KV cache. Quantize it only for speed or longer contexts."
    if fits(8) and compute_capability >= FIRST_FP8_CAPABILITY:
        return f"{name} has FP8 hardware, and the model fits it in FP8: use --method fp8."
    if fits(4.25):
        return f"The model fits {name} in 4 bits, which is the default."
    return f"Even in 4 bits the model leaves {name} no room for a KV cache. Use several GPUs, or try --target-size."


def advice_for_device(device: torch.device, weights: int, other_bytes: int) -> str:
    """`weights` is how many can be quantized, and `other_bytes` the size of the rest."""
    if device.type != "cuda":
        return "No GPU is in use. If the model does not fit yours, use --method fp8 (RTX 40, H100 or later) or 4 bits."
    gpu = properties(device)
    return advice_for_gpu(gpu.name, gpu.total_memory, capability(device), weights, other_bytes)
