"""Decoding and its KV cache. On a GPU each step is one CUDA graph, so that Python does not set the pace."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import GenerationConfig, StaticCache
from transformers.cache_utils import DynamicCache, DynamicLayer, StaticLayer, StaticSlidingWindowLayer

from ptq.kernels.gpu import has_kernels
from ptq.model.architecture import find_blocks
from ptq.model.call import replaced_forward
from ptq.runtime.plain_blocks import FusedBlocks, find_plain_blocks
from ptq.util.torch_modes import capture_graph

CPU_CACHE_STEP = 32  # tokens; attention there reads the spare room too

Forward = Callable[[Tensor, Tensor], Tensor]  # of tokens and positions, the last position's logits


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
            self.buffers = [new[..., :0, :] for new in states]
        start = self.get_seq_length()
        end = start + key_states.shape[-2]
        if (missing := end - self.buffers[0].shape[-2]) > 0:
            spare = CPU_CACHE_STEP if key_states.is_cpu else self.new_tokens
            self.buffers = [pad(buffer, (0, 0, 0, missing + spare)) for buffer in self.buffers]
        for buffer, new in zip(self.buffers, states, strict=True):
            buffer[..., start:end, :] = new
        self.keys, self.values = (buffer[..., :end, :] for buffer in self.buffers)
        for filled, buffer in zip((self.keys, self.values), self.buffers, strict=True):
            vars(filled)["whole_cache"] = buffer  # for ptq's attention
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


class Decoder:
    """Decodes sequences of one length side by side, up to the cache's capacity."""

    def __init__(self, forward: Forward, reset: Callable[[], None], device: torch.device, is_fused: bool) -> None:
        self.forward = forward
        self.forward_one = forward
        self.reset = reset
        self.is_fused = is_fused
        self.position = torch.zeros(1, 1, dtype=torch.long, device=device)
        self.logits = torch.empty(0)
        self.graph: torch.cuda.CUDAGraph | None = None

    @property
    def kind(self) -> str:
        if self.graph is None:
            return "eager"
        return "fused graph" if self.is_fused else "graph"

    def prefill(self, prompts: Tensor) -> Tensor:
        """Starts anew. Returns the next token's logits, [sequences, vocabulary]."""
        self.reset()
        self.position.fill_(prompts.shape[1])
        return self.forward(prompts, torch.arange(prompts.shape[1], device=prompts.device)[None])

    def _advance(self, tokens: Tensor) -> Tensor:
        logits = self.forward_one(tokens, self.position)
        self.position += 1
        return logits

    def step(self, tokens: Tensor) -> Tensor:
        """Takes [sequences, 1]. The next step may overwrite the logits that it returns."""
        if self.graph is None:
            return self._advance(tokens)
        self.tokens.copy_(tokens)
        self.graph.replay()
        return self.logits

    def capture(self, sequences: int) -> bool:
        """Turns a step into a CUDA graph, unless the model's code waits for a value from the GPU."""
        self.tokens = self.position.new_ones(sequences, 1)
        self.prefill(self.tokens)
        self._advance(self.tokens)

        def advance() -> None:
            self.logits = self._advance(self.tokens)

        self.graph = capture_graph(advance, self.tokens.device)
        return self.graph is not None


def _last_logits(model: Any, tokens: Tensor, positions: Tensor, **keywords: Any) -> Tensor:
    return model(input_ids=tokens, position_ids=positions, logits_to_keep=1, **keywords).logits[:, -1]


def _decoder_on(model: Any, cache: StaticCache) -> Decoder:
    # The keyword depends on transformers' version.
    keyword = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    keywords: dict[str, Any] = {keyword: cache, "use_cache": True}
    return Decoder(partial(_last_logits, model, **keywords), cache.reset, model.device, is_fused=False)


def eager_decoder(model: Any, capacity: int) -> Decoder:
    """The model's own code, on any device."""
    return _decoder_on(model, StaticCache(model.config, max_cache_len=capacity))


def fused_decoder(model: Any, sequences: int, capacity: int) -> Decoder | None:
    """None unless the blocks are plain."""
    blocks = list(model.get_submodule(find_blocks(model)))
    plain_blocks = find_plain_blocks(model, blocks, capacity)
    if plain_blocks is None:
        return None
    fused = FusedBlocks(plain_blocks, sequences, capacity)
    ready_mask = torch.ones(1, 1, 1, 1, dtype=torch.bool, device=model.device)  # spares the model making one

    def forward(tokens: Tensor, positions: Tensor) -> Tensor:
        with (
            replaced_forward(blocks[:1], partial(fused, positions)),
            replaced_forward(blocks[1:], lambda hidden, *_, **__: hidden),
        ):
            return _last_logits(model, tokens, positions, attention_mask=ready_mask, use_cache=False)

    return Decoder(forward, lambda: None, model.device, is_fused=True)


def graph_decoder(model: Any, sequences: int, capacity: int) -> Decoder | None:
    """None where a step cannot be a CUDA graph: without a GPU, or if the model has a state that is not a KV cache."""
    takes_positions = {"position_ids", "logits_to_keep"} <= inspect.signature(model.forward).parameters.keys()
    if model.device.type != "cuda" or not takes_positions or not model._supports_attention_backend:
        return None
    capacity = max(capacity, 2)  # capturing takes two positions
    cache: Any = StaticCache(model.config, max_cache_len=capacity)
    if any(type(layer) not in (StaticLayer, StaticSlidingWindowLayer) for layer in cache.layers):
        return None
    decoder = None
    sees_all_positions = all(layer.max_cache_len == capacity for layer in cache.layers)
    if sees_all_positions and has_kernels(model.device) and model.dtype in (torch.float16, torch.bfloat16):
        decoder = fused_decoder(model, sequences, capacity)
    if decoder is None and model._can_compile_fullgraph:
        # A sliding layer counts its tokens in Python, which a graph would miss. The mask alone makes the window.
        cache.layers = [StaticLayer(capacity) for _ in cache.layers]
        decoder = _decoder_on(model, cache)
    return decoder if decoder and decoder.capture(sequences) else None


def end_tokens(config: GenerationConfig) -> list[int]:
    ends = config.eos_token_id
    return [ends] if isinstance(ends, int) else list(ends or ())


def greedy_tokens(decoder: Decoder, prompt: Tensor, count: int, ends: list[int]) -> Iterator[int]:
    """For one sequence. The last is the first of `ends` to come."""
    token = decoder.prefill(prompt).argmax(-1, keepdim=True)
    for remaining in reversed(range(count)):
        chosen = int(token)
        goes_on = remaining and chosen not in ends
        if goes_on:  # the GPU works on this while the caller takes the token
            token = decoder.step(token).argmax(-1, keepdim=True)
        yield chosen
        if not goes_on:
            return
