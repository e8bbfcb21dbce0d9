"""`ptq generate`: a whole model, decoding at batch 1."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import TextStreamer

from ptq.errors import PtqError
from ptq.kernels.linear import QuantizedLinear
from ptq.model.placement import dtype_name, without_cudnn_attention
from ptq.model.runtime import load
from ptq.model.skeleton import load_tokenizer
from ptq.model.source import open_source


class _Streamer(TextStreamer):
    """Passes text on as it comes, and notes when each token did."""

    def __init__(self, tokenizer: Any, emit: Callable[[str], None]) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.emit, self.times, self.text = emit, list[float](), ""

    def put(self, value: torch.Tensor) -> None:
        self.times.append(time.perf_counter())
        super().put(value)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self.text += text
        self.emit(text)


def placement_of(model: Any) -> dict[str, str]:
    backend = next((module.backend for module in model.modules() if isinstance(module, QuantizedLinear)), "dense")
    return {"backend": backend, "device": str(model.device), "dtype": dtype_name(model.config.dtype)}


def check_length(model: Any, tokens: int) -> None:
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if limit and tokens > limit:
        raise PtqError(
            f"The prompt and the new tokens come to {tokens}, over the model's limit of {limit}. Ask for fewer."
        )


@without_cudnn_attention()
def generate(
    model: str | Path,
    prompt: str,
    emit: Callable[[str], None],
    *,
    tokens: int = 128,
    raw: bool = False,
    trust_remote_code: bool = False,
    **placement: Any,
) -> dict[str, Any]:
    """Decodes greedily. Unless `raw`, the prompt is a user's turn in the model's chat template, if it has one."""
    tokenizer = load_tokenizer(open_source(model), trust_remote_code)
    if tokenizer.chat_template and not raw:
        ids = tokenizer.apply_chat_template([{"role": "user", "content": prompt}], add_generation_prompt=True)[
            "input_ids"
        ]
    elif not (ids := tokenizer(prompt).input_ids):
        raise PtqError("The prompt is empty. Give --prompt some text.")
    loaded = load(model, trust_remote_code=trust_remote_code, **placement)
    check_length(loaded, len(ids) + tokens)
    start, streamer = torch.tensor([ids], device=loaded.device), _Streamer(tokenizer, emit)
    loaded.generate(
        start, attention_mask=torch.ones_like(start), max_new_tokens=tokens, do_sample=False, streamer=streamer
    )
    asked, *times = streamer.times
    return {
        "text": streamer.text,
        "tokens": len(times),
        "first_token_seconds": times[0] - asked,
        "tokens_per_second": (len(times) - 1) / (times[-1] - times[0]) if len(times) > 1 else None,
        **placement_of(loaded),
    }
