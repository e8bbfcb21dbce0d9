"""`ptq generate`: a whole model, decoding at batch 1."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import TextStreamer

from ptq.calibrate.data.encoding import Encoder, check_token_ids
from ptq.commands.load import load_model
from ptq.model.opening import check_base_is_used, open_runnable
from ptq.runtime.answers import encode_prompt, greedy
from ptq.runtime.decoding import end_tokens, graph_decoder, greedy_tokens
from ptq.runtime.runnable import check_total_length, check_writes_text, describe_placement
from ptq.sources.source import ModelRef
from ptq.util.progress import note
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
    base: str | None = None,
    **load_options: Any,
) -> dict[str, Any]:
    """Decodes greedily. Unless `raw`, the prompt is a user's turn in the model's chat template, if it has one."""
    ref = ModelRef(model, revision, trust_remote_code, base=base)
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
