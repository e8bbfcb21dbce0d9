"""`ptq bench`: how fast a whole model reads a prompt and decodes, at batch 1, and the memory that it takes."""

import gc
import inspect
import statistics
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import StaticCache

from ptq.evaluate.generation import check_length, placement_of
from ptq.model.placement import seconds_for
from ptq.model.runtime import load

REPEATS = 3


@torch.no_grad()
def _measure(model: Any, prompt_tokens: int, tokens: int, compiled: bool) -> dict[str, Any]:
    check_length(model, prompt_tokens + tokens)
    device, cache = model.device, StaticCache(model.config, max_cache_len=prompt_tokens + tokens)
    vocabulary = model.config.get_text_config().vocab_size
    prompt = torch.randint(vocabulary, (1, prompt_tokens), generator=torch.Generator().manual_seed(0)).to(device)
    positions = torch.arange(prompt_tokens + tokens, device=device)[None]
    keyword = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"  # by version

    def next_token(ids: Tensor, position_ids: Tensor) -> Tensor:
        output = model(input_ids=ids, position_ids=position_ids, logits_to_keep=1, **{keyword: cache})
        return output.logits.argmax(-1)

    step = torch.compile(next_token, mode="reduce-overhead", fullgraph=True) if compiled else next_token

    def decode() -> None:
        token = prompt[:, -1:].clone()
        for position in positions[:, prompt_tokens:].split(1, 1):
            token = step(token, position.clone()).clone()  # a CUDA graph reuses its output

    prefills, decodes = [], []
    for _ in range(1 + REPEATS):
        cache.reset()
        prefills.append(seconds_for(lambda: next_token(prompt, positions[:, :prompt_tokens]), device))
        decodes.append(seconds_for(decode, device))
    weights = {tensor.data_ptr(): tensor.nbytes for tensor in (*model.parameters(), *model.buffers())}
    return {
        # The first round compiles.
        "prefill_tokens_per_second": prompt_tokens / statistics.median(prefills[1:]),
        "decode_tokens_per_second": tokens / statistics.median(decodes[1:]),
        "weight_bytes": sum(weights.values()),
        "peak_bytes": torch.cuda.max_memory_allocated(device) if device.type == "cuda" else None,
        **placement_of(model),
    }


def bench(
    model: str | Path,
    *,
    reference: str | Path | None = None,
    prompt_tokens: int = 512,
    tokens: int = 64,
    compiled: bool = False,
    **placement: Any,
) -> dict[str, Any]:
    """With `compiled`, each decoding step is one graph: on a card, one CUDA graph."""
    results = []
    for name in (model, reference) if reference else (model,):
        loaded = load(name, **placement)
        if loaded.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(loaded.device)
        results.append({"model": str(name), **_measure(loaded, prompt_tokens, tokens, compiled)})
        placement = placement | {"backend": "auto", "dtype": loaded.config.dtype}
        del loaded
        if compiled:
            torch.compiler.reset()
        gc.collect()
    return {"prompt_tokens": prompt_tokens, "tokens": tokens, "compiled": compiled, "models": results}
