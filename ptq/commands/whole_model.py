"""`ptq.load`, and the two commands that run what it loads at batch 1: `ptq generate` and `ptq bench`."""

import gc
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import TextStreamer

from ptq.data.encoding import Encoder, check_token_ids
from ptq.model.opening import check_base_is_used, open_runnable
from ptq.runtime.decoding import Decoder, eager_decoder, end_tokens, graph_decoder, greedy_tokens
from ptq.runtime.runnable import (
    check_total_length,
    check_writes_text,
    describe_placement,
    load_for_inference,
    make_runnable,
)
from ptq.scoring.evidence import encode_prompt, greedy
from ptq.sources.model_ref import ModelRef
from ptq.sources.source import Source
from ptq.util.devices import choose_device, dtype_name, measure_seconds
from ptq.util.messages import note
from ptq.util.torch_modes import capture_graph, quick_backends

TIMED_ROUNDS = 3  # after one that compiles and warms up


def load_model(
    source: Source,
    *,
    device: str | torch.device = "auto",
    dtype: str | torch.dtype = "auto",
    backend: str = "auto",
    attention: str | None = None,
    for_speed: bool = False,
) -> Any:
    runnable = make_runnable(source, choose_device(device), dtype, backend, for_speed=for_speed)
    loaded = load_for_inference(runnable, attention)
    place = f"on {runnable.device} in {dtype_name(loaded.config.dtype)}"
    note(f"Loaded {source.name} {place}, with the {runnable.backend} backend.")
    return loaded


def load(
    model: str | Path,
    *,
    device: str | torch.device = "auto",
    dtype: str | torch.dtype = "auto",
    backend: str = "auto",
    trust_remote_code: bool = False,
    revision: str | None = None,
    attn_implementation: str | None = None,
    base: str | Path | None = None,
) -> Any:
    """A transformers model whose quantized layers stay packed. PEFT can train and serve a LoRA on it."""
    ref = ModelRef(model, revision, trust_remote_code, base=base)
    source = open_runnable(ref)
    check_base_is_used(ref, source)
    return load_model(source, device=device, dtype=dtype, backend=backend, attention=attn_implementation)


class _TimingStreamer(TextStreamer):
    """Passes text on as it comes, and notes when the prompt and each token did."""

    def __init__(self, tokenizer: Any, emit: Callable[[str], None]) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.emit = emit
        self.times: list[float] = []
        self.text = ""

    def put(self, value: torch.Tensor) -> None:
        self.times.append(time.perf_counter())
        super().put(value)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self.text += text
        self.emit(text)


def _stream_answer(model: Any, prompt: torch.Tensor, tokens: int, streamer: TextStreamer) -> None:
    decoder = graph_decoder(model, 1, prompt.shape[1] + tokens)
    if decoder is None:
        if model.device.type == "cuda":
            note(f"A step of {type(model).__name__} cannot be a CUDA graph, so Python sets the pace.")
        model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=tokens, streamer=streamer)
        return
    streamer.put(prompt)
    for token in greedy_tokens(decoder, prompt, tokens, end_tokens(model.generation_config)):
        streamer.put(torch.tensor([token]))
    streamer.end()


@torch.no_grad()
@quick_backends()
def generate(
    ref: ModelRef,
    prompt: str,
    emit: Callable[[str], None],
    *,
    tokens: int = 128,
    raw: bool = False,
    **load_options: Any,
) -> dict[str, Any]:
    """Decodes greedily. Unless `raw`, the prompt is a user's turn in the model's chat template, if it has one."""
    source = open_runnable(ref)
    check_base_is_used(ref, source)
    tokenizer = source.load_tokenizer()
    ids = encode_prompt(Encoder(tokenizer), prompt, raw)
    loaded = load_model(source, for_speed=True, **load_options)
    check_writes_text(loaded)
    check_total_length(loaded, len(ids) + tokens)
    input_ids = torch.tensor([ids], device=loaded.device)
    check_token_ids(input_ids, loaded.config.get_text_config().vocab_size, "The prompt")
    loaded.generation_config = greedy(loaded.generation_config)
    streamer = _TimingStreamer(tokenizer, emit)
    _stream_answer(loaded, input_ids, tokens, streamer)
    prompt_time, *token_times = streamer.times
    tokens_per_second = None
    if len(token_times) > 1:
        tokens_per_second = (len(token_times) - 1) / (token_times[-1] - token_times[0])
    return {
        "text": streamer.text,
        "tokens": len(token_times),
        "first_token_seconds": token_times[0] - prompt_time,
        "tokens_per_second": tokens_per_second,
        **describe_placement(loaded),
    }


def _choose_decoder(model: Any, capacity: int, compiled: bool) -> Decoder:
    if not compiled:
        return graph_decoder(model, 1, capacity) or eager_decoder(model, capacity)
    decoder = eager_decoder(model, capacity)
    decoder.forward_one = torch.compile(decoder.forward, mode="reduce-overhead", fullgraph=True)
    return decoder


@torch.no_grad()
@quick_backends()
def _measure(model: Any, prompt_tokens: int, tokens: int, compiled: bool) -> dict[str, Any]:
    check_writes_text(model)
    check_total_length(model, prompt_tokens + tokens)
    device = model.device
    vocabulary = model.config.get_text_config().vocab_size
    prompt = torch.randint(vocabulary, (1, prompt_tokens), generator=torch.Generator().manual_seed(0)).to(device)
    decoder = _choose_decoder(model, prompt_tokens + tokens, compiled)

    def decode() -> None:
        token = prompt[:, -1:].clone()
        for _ in range(tokens):
            token = decoder.step(token).argmax(-1, keepdim=True)

    prefill: Callable[[], object] = partial(decoder.prefill, prompt)
    prefill()
    # As in a server. Without it, Python would set the pace for prompts of up to about a thousand tokens.
    if decoder.graph and (graph := capture_graph(prefill, device)):
        prefill = graph.replay
    prefill_seconds = []
    decode_seconds = []
    for _ in range(1 + TIMED_ROUNDS):
        prefill_seconds.append(measure_seconds(prefill, device))
        decode_seconds.append(measure_seconds(decode, device))
    bytes_by_address = {tensor.data_ptr(): tensor.nbytes for tensor in (*model.parameters(), *model.buffers())}
    return {
        "prefill_tokens_per_second": prompt_tokens / statistics.median(prefill_seconds[1:]),
        "decode_tokens_per_second": tokens / statistics.median(decode_seconds[1:]),
        "weight_bytes": sum(bytes_by_address.values()),
        "peak_bytes": torch.cuda.max_memory_allocated(device) if device.type == "cuda" else None,
        "decoding": "compiled" if compiled else decoder.kind,
        **describe_placement(model),
    }


def bench(
    ref: ModelRef,
    *,
    reference: str | Path | None = None,
    prompt_tokens: int = 512,
    tokens: int = 64,
    compiled: bool = False,
    **load_options: Any,
) -> dict[str, Any]:
    """With `compiled`, each decoding step is the model's own code under torch.compile."""
    results = []
    sources = [open_runnable(ref), *([open_runnable(ref.other(reference))] if reference else [])]
    check_base_is_used(ref, *sources)
    for source in sources:
        loaded = load_model(source, for_speed=True, **load_options)
        if loaded.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(loaded.device)
        results.append({"model": source.name, **_measure(loaded, prompt_tokens, tokens, compiled)})
        load_options |= {"backend": "auto", "dtype": loaded.config.dtype}  # for the reference
        del loaded
        if compiled:
            torch.compiler.reset()
        gc.collect()
    return {"prompt_tokens": prompt_tokens, "tokens": tokens, "compiled": compiled, "models": results}
