"""`ptq generate`: a whole model, decoding at batch 1."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import TextStreamer

from ptq.calibrate.data.encoding import Encoder, check_token_ids
from ptq.commands.load import load_model
from ptq.model.opening import open_runnable
from ptq.runtime.answers import encode_prompt, greedy
from ptq.runtime.runnable import check_total_length, check_writes_text, describe_placement
from ptq.util.torch_settings import without_cudnn_attention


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


@without_cudnn_attention()
def generate(
    model: str | Path,
    prompt: str,
    emit: Callable[[str], None],
    *,
    tokens: int = 128,
    raw: bool = False,
    trust_remote_code: bool = False,
    revision: str | None = None,
    **load_options: Any,
) -> dict[str, Any]:
    """Decodes greedily. Unless `raw`, the prompt is a user's turn in the model's chat template, if it has one."""
    tokenizer = open_runnable(model, trust_remote_code, revision).load_tokenizer()
    ids = encode_prompt(Encoder(tokenizer), prompt, raw)
    loaded = load_model(model, trust_remote_code=trust_remote_code, revision=revision, for_speed=True, **load_options)
    check_writes_text(loaded)
    check_total_length(loaded, len(ids) + tokens)
    input_ids = torch.tensor([ids], device=loaded.device)
    check_token_ids(input_ids, loaded.config.get_text_config().vocab_size, "The prompt")
    loaded.generation_config = greedy(loaded.generation_config)
    streamer = _TimingStreamer(tokenizer, emit)
    loaded.generate(input_ids, attention_mask=torch.ones_like(input_ids), max_new_tokens=tokens, streamer=streamer)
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
