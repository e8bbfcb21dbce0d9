"""Sharing the machine's cores and memory with other programs. No torch here."""

import ctypes
import gc
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager

# An idle OpenMP thread spins before it sleeps. On a busy machine it then holds the core that its partner waits for.
# The first setting is for GNU's OpenMP, in turns of a loop; the second for LLVM's and Intel's.
BRIEF_SPINS = {"GOMP_SPINCOUNT": "3000", "KMP_BLOCKTIME": "0"}


def share_cores() -> None:
    """It has an effect only before torch is imported. A user's own settings stand."""
    # In a program that has torch already, such as vLLM, it would only reach that program's other processes.
    if "torch" not in sys.modules and "OMP_WAIT_POLICY" not in os.environ:
        for name, value in BRIEF_SPINS.items():
            os.environ.setdefault(name, value)


def release_freed_memory() -> None:
    """glibc keeps freed memory that lies between live allocations, so the process would grow with every block."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


@contextmanager
def brief_garbage_collections() -> Iterator[None]:
    """Each full one would go through the million objects of torch and transformers, while a GPU waits."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
