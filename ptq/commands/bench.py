"""`ptq bench`: how fast a whole model reads a prompt and decodes, at batch 1, and the memory that it takes."""

import gc
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ptq.commands.load import load_model
from ptq.model.opening import check_base_is_used, open_runnable
from ptq.runtime.decoding import Decoder, eager_decoder, graph_decoder
from ptq.runtime.runnable import check_total_length, check_writes_text, describe_placement
from ptq.sources.source import ModelRef
from ptq.util.devices import measure_seconds
from ptq.util.graphs import capture_graph
from ptq.util.torch_settings import without_cudnn_attention

TIMED_ROUNDS = 3  # after one that compiles and warms up


def _choose_decoder(model: Any, capacity: int, compiled: bool) -> Decoder:
    if not compiled:
        return graph_decoder(model, 1, capacity) or eager_decoder(model, capacity)
    decoder = eager_decoder(model, capacity)
    decoder.forward_one = torch.compile(decoder.forward, mode="reduce-overhead", fullgraph=True)
    return decoder


@torch.no_grad()
@without_cudnn_attention()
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
    model: str | Path,
    *,
    reference: str | Path | None = None,
    prompt_tokens: int = 512,
    tokens: int = 64,
    compiled: bool = False,
    trust_remote_code: bool = False,
    revision: str | None = None,
    base: str | None = None,
    **load_options: Any,
) -> dict[str, Any]:
    """With `compiled`, each decoding step is the model's own code under torch.compile."""
    results = []
    ref = ModelRef(model, revision, trust_remote_code, base=base)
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
