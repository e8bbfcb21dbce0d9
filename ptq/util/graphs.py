"""CUDA graphs, for work whose many small launches would leave a GPU waiting for Python."""

import warnings
from collections.abc import Callable

import torch

# PyTorch has no error type for code that needs the host in mid-graph. These are its words.
NEEDS_HOST_SIGNS = ("synchronizing CUDA operation", "during CUDA graph capture")


def capture_graph(work: Callable[[], object], device: torch.device) -> torch.cuda.CUDAGraph | None:
    """Records `work` without running it. None if it waits for a value from the GPU.

    It must have run once before, so that its kernels are loaded.
    """
    graph = torch.cuda.CUDAGraph()
    with warnings.catch_warnings(action="ignore"):  # of an empty graph, and that the debug mode is a prototype
        try:
            with torch.cuda.device(device), torch.cuda.graph(graph, capture_error_mode="thread_local"):
                torch.cuda.set_sync_debug_mode("error")  # which raises before the capture is spoilt
                try:
                    work()
                finally:
                    torch.cuda.set_sync_debug_mode("default")
        except RuntimeError as error:
            if not any(sign in str(error) for sign in NEEDS_HOST_SIGNS):
                raise
            return None
    return graph
