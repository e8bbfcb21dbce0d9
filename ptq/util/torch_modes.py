"""Ways to run PyTorch: under its global switches, each set for the length of a `with`, and in a CUDA graph."""

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

# autograd has no error type of its own. These are its words for an operation that it cannot go back through.
NO_GRADIENT_SIGNS = (
    *("derivative for", "no autograd formula", "does not have a deterministic implementation", "does not require grad"),
    *("inplace operation", "modified inplace", "in-place operation", "not have been used in the graph"),
)
# PyTorch has no error type for code that needs the host in mid-graph. These are its words.
NEEDS_HOST_SIGNS = ("synchronizing CUDA operation", "during CUDA graph capture")
# One switch sets the precision for all threads. A thread that multiplies in the background holds this meanwhile.
PRECISION_LOCK = threading.RLock()


class NotDifferentiableError(RuntimeError):
    """A model has an operation without a gradient. Any other error is a fault, and must not lead to a fallback."""


@contextmanager
def float32_matmul_precision(precision: str) -> Iterator[None]:
    """On a GPU, "ieee" or "tf32". tf32 has ten bits of mantissa, far finer than the noise in any statistic here."""
    matmul = torch.backends.cuda.matmul
    previous = matmul.fp32_precision
    matmul.fp32_precision = precision
    try:
        yield
    finally:
        matmul.fp32_precision = previous


@contextmanager
def exact_matmuls() -> Iterator[None]:
    with PRECISION_LOCK, float32_matmul_precision("ieee"):
        yield


@contextmanager
def _matmuls_on_onednn() -> Iterator[None]:
    """On AMD's CPUs with AVX-512, MKL's float32 products take 2.5 times as long as oneDNN's.

    PyTorch chooses oneDNN if that may round to bfloat16, which it does only with AMX. So these stay exact.
    """
    matmul = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    previous = matmul.fp32_precision
    if torch.cpu._is_avx512_bf16_supported() and not torch.cpu._is_amx_tile_supported():
        matmul.fp32_precision = "bf16"
    try:
        yield
    finally:
        matmul.fp32_precision = previous


@contextmanager
def quick_backends() -> Iterator[None]:
    """For a whole command."""
    with _without_cudnn_attention(), _matmuls_on_onednn():
        yield


@contextmanager
def _without_cudnn_attention() -> Iterator[None]:
    """cuDNN takes 50 ms or more to plan each new length: for every ragged sequence, and every sampled token."""
    previous = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(previous)


@contextmanager
def deterministic_gradients() -> Iterator[None]:
    """Enables gradients. Attention's backward pass would otherwise add in a different order each time."""
    was_deterministic = torch.are_deterministic_algorithms_enabled()
    was_warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    was_filling = torch._C._get_deterministic_fill_uninitialized_memory()
    torch._C._set_deterministic_algorithms(True)
    torch._C._set_deterministic_fill_uninitialized_memory(False)  # a pass over every new tensor, only for debugging
    try:
        # Autograd's own thread would start without a CUDA context, and warn of it.
        with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
            yield
    except RuntimeError as error:
        if any(sign in str(error) for sign in NO_GRADIENT_SIGNS):
            raise NotDifferentiableError(str(error)) from error
        raise
    finally:
        torch._C._set_deterministic_algorithms(was_deterministic, warn_only=was_warn_only)
        torch._C._set_deterministic_fill_uninitialized_memory(was_filling)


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
