"""`ptq bench`: how fast a whole model reads a prompt and decodes, at batch 1, and the memory that it takes."""

import gc
import inspect
import statistics
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import StaticCache

from ptq.commands.load import load_model
from ptq.runtime.runnable import check_total_length, check_writes_text, describe_placement
from ptq.util.devices import measure_seconds

TIMED_ROUNDS = 3  # after one that compiles and warms up


@torch.no_grad()
def _measure(model: Any, prompt_tokens: int, tokens: int, compiled: bool) -> dict[str, Any]:
    check_writes_text(model)
    check_total_length(model, prompt_tokens + tokens)
    device = model.device
    cache = StaticCache(model.config, max_cache_len=prompt_tokens + tokens)
    # The keyword depends on transformers' version.
    cache_keyword = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    vocabulary = model.config.get_text_config().vocab_size
    prompt = torch.randint(vocabulary, (1, prompt_tokens), generator=torch.Generator().manual_seed(0)).to(device)
    positions = torch.arange(prompt_tokens + tokens, device=device)[None]

    def next_token(ids: Tensor, position_ids: Tensor) -> Tensor:
        output = model(input_ids=ids, position_ids=position_ids, logits_to_keep=1, **{cache_keyword: cache})
        return output.logits.argmax(-1)

    step = torch.compile(next_token, mode="reduce-overhead", fullgraph=True) if compiled else next_token

    def prefill() -> None:
        next_token(prompt, positions[:, :prompt_tokens])

    def decode() -> None:
        token = prompt[:, -1:].clone()
        for position in positions[:, prompt_tokens:].split(1, 1):
            token = step(token, position.clone()).clone()  # a CUDA graph reuses its output

    prefill_seconds = []
    decode_seconds = []
    for _ in range(1 + TIMED_ROUNDS):
        cache.reset()
        prefill_seconds.append(measure_seconds(prefill, device))
        decode_seconds.append(measure_seconds(decode, device))
    bytes_by_address = {tensor.data_ptr(): tensor.nbytes for tensor in (*model.parameters(), *model.buffers())}
    return {
        "prefill_tokens_per_second": prompt_tokens / statistics.median(prefill_seconds[1:]),
        "decode_tokens_per_second": tokens / statistics.median(decode_seconds[1:]),
        "weight_bytes": sum(bytes_by_address.values()),
        "peak_bytes": torch.cuda.max_memory_allocated(device) if device.type == "cuda" else None,
        **describe_placement(model),
    }


def bench(
    model: str | Path,
    *,
    reference: str | Path | None = None,
    prompt_tokens: int = 512,
    tokens: int = 64,
    compiled: bool = False,
    **load_options: Any,
) -> dict[str, Any]:
    """With `compiled`, each decoding step is one graph: on a GPU, one CUDA graph."""
    results = []
    for name in [model, reference] if reference else [model]:
        loaded = load_model(name, for_speed=True, **load_options)
        if loaded.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(loaded.device)
        results.append({"model": str(name), **_measure(loaded, prompt_tokens, tokens, compiled)})
        load_options |= {"backend": "auto", "dtype": loaded.config.dtype, "revision": None}  # for the reference
        del loaded
        if compiled:
            torch.compiler.reset()
        gc.collect()
    return {"prompt_tokens": prompt_tokens, "tokens": tokens, "compiled": compiled, "models": results}
