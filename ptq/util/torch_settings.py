"""PyTorch's global switches, each set for the length of a `with`."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

# autograd has no error type of its own. These are its words for an operation that it cannot go back through.
NO_GRADIENT_SIGNS = re.compile(
    "derivative|differentiab|autograd|backward|require.? grad|in-?place|used in the graph|deterministic implementation"
)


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
def without_cudnn_attention() -> Iterator[None]:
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
        if isinstance(error, NotImplementedError) or NO_GRADIENT_SIGNS.search(str(error)):
            raise NotDifferentiableError(str(error)) from error
        raise
    finally:
        torch._C._set_deterministic_algorithms(was_deterministic, warn_only=was_warn_only)
        torch._C._set_deterministic_fill_uninitialized_memory(was_filling)
