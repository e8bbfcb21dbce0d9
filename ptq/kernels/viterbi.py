"""Launch the kernel that finds the nearest ring on a trellis. Its plain-torch stand-in is in viterbi_reference.py."""

import torch
from torch import Tensor

from ptq.kernels.gpu import has_kernels, properties
from ptq.kernels.launch import launch

MAX_THREADS = 512  # each then holds 128 states' values in its registers
SEAM = 48  # positions on each side, from which the ring's closing is chosen; the whole ring would err 1% less
STAGED_BYTES = 2**16  # of the choices, which come back to shared memory to be traced


def viterbi_constants(bits: int, state_bits: int, length: int) -> dict[str, int]:
    edges = 2 ** (state_bits - bits)
    threads = min(MAX_THREADS, edges // 2)
    pairs_to_a_word = 2 ** (16 // bits).bit_length() // 2
    return {
        "BITS": bits,
        "STATE_BITS": state_bits,
        "LENGTH": length,
        "SEAM": min(SEAM, length // 2),
        "THREADS": threads,
        "CHUNK": min(edges // threads, 2 * pairs_to_a_word, 8),
        "STAGED_BYTES": STAGED_BYTES,
    }


def _shared_bytes(bits: int, state_bits: int) -> int:
    return max(STAGED_BYTES, 2 * 2 * 2 ** (state_bits - bits))  # the costs before and after a step


def can_search(device: torch.device, bits: int, state_bits: int) -> bool:
    """At one bit, the costs need more shared memory than some GPUs have."""
    return has_kernels(device) and _shared_bytes(bits, state_bits) < properties(device).shared_memory_per_block_optin


def nearest_rings(targets: Tensor, values: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """For float32 targets [rings, length] and each state's float16 value: the symbols, and what they stand for."""
    rings, length = targets.shape
    state_bits = len(values).bit_length() - 1
    constants = viterbi_constants(bits, state_bits, length)
    blocks = min(rings, properties(targets.device).multi_processor_count)
    choices = targets.new_empty(blocks, length, (len(values) >> bits) // constants["CHUNK"], dtype=torch.int32)
    symbols = targets.new_empty(rings, length, dtype=torch.uint8)
    found = targets.new_empty(rings, length)
    arguments = (targets.contiguous(), values, choices, symbols, found, rings)
    shared_bytes = _shared_bytes(bits, state_bits)
    launch("viterbi", constants, targets.device, (blocks, 1), constants["THREADS"], arguments, shared_bytes)
    return symbols, found
