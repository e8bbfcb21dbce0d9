"""A model's KV cache while it writes many sequences at once: its size, and growing it without copies."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import DynamicCache, DynamicLayer


class _PreallocatedLayer(DynamicLayer):
    """transformers' own layer copies all keys and values for each new token, which costs twice what attention does."""

    def __init__(self, new_tokens: int) -> None:
        super().__init__()
        self.new_tokens = new_tokens
        self.buffers: list[Tensor] = []

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        states = (key_states, value_states)
        if not self.is_initialized:
            self.lazy_initialization(*states)
            # The first pass may hold more than the prompt, as some models put learned tokens ahead of it.
            capacity = key_states.shape[-2] + self.new_tokens
            self.buffers = [new.new_empty(*new.shape[:-2], capacity, new.shape[-1]) for new in states]
        start = self.get_seq_length()
        end = start + key_states.shape[-2]
        for buffer, new in zip(self.buffers, states, strict=True):
            buffer[..., start:end, :] = new
        self.keys, self.values = (buffer[..., :end, :] for buffer in self.buffers)
        return self.keys, self.values


@contextmanager
def preallocated_cache(model: nn.Module, new_tokens: int) -> Iterator[None]:
    """For one `generate` of so many tokens. Sliding windows and recurrent states keep their own layers."""

    def replace_layers(_model: nn.Module, _args: Any, kwargs: dict[str, Any]) -> None:
        for cache in (value for value in kwargs.values() if isinstance(value, DynamicCache)):
            for index, layer in enumerate(cache.layers):
                if type(layer) is DynamicLayer and not layer.is_initialized:
                    cache.layers[index] = _PreallocatedLayer(new_tokens)

    with model.register_forward_pre_hook(replace_layers, with_kwargs=True):
        yield


def _tensors_within(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors_within(item)
    elif hasattr(value, "__dict__") and not callable(value):
        yield from _tensors_within(vars(value))


def cache_bytes_per_sequence(model: Any, seq_len: int) -> int:
    """Measured on two short sequences, since a config does not tell the size of a recurrent state or a latent."""
    sizes = []
    for length in (2, 3):
        output = model(input_ids=torch.ones(1, length, dtype=torch.long, device=model.device), use_cache=True)
        caches = [value for value in output.values() if not isinstance(value, Tensor)]
        sizes.append(sum(tensor.nbytes for tensor in _tensors_within(caches)))
    return sizes[0] + (sizes[1] - sizes[0]) * (seq_len - 2)
