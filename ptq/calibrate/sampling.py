"""Calibration text that the model writes itself, so that no dataset is needed."""

from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList

from ptq.errors import PtqError
from ptq.model.attention import can_intercept, intercept_attention
from ptq.model.loader import load_whole
from ptq.model.placement import fastest_dtype, free_memory
from ptq.model.skeleton import Skeleton, build_skeleton, parameter_count
from ptq.progress import progress


def _prompt(tokenizer: Any, config: Any) -> list[int]:
    """Where a document starts. With a chat template, where a user's turn starts: the model writes both sides."""
    if tokenizer.chat_template:
        mark = "@@@"
        text = tokenizer.apply_chat_template([{"role": "user", "content": mark}], tokenize=False)
        if tokens := tokenizer(text.partition(mark)[0], add_special_tokens=False).input_ids:
            return list(tokens)
    candidates = (tokenizer.bos_token_id, getattr(config, "bos_token_id", None), tokenizer.eos_token_id)
    start = next((token for token in candidates if token is not None), None)
    return list(tokenizer("\n").input_ids) if start is None else [start]


def _generate(model: Any, prompt: list[int], draws: Tensor, bar: Any) -> Tensor:
    def choose(tokens: Tensor, logits: Tensor) -> Tensor:
        # Inverting the distribution takes one random number a token; torch.multinomial takes one a word.
        cumulative = logits.softmax(-1).cumsum(-1)
        if not cumulative[:, -1].isfinite().all():
            raise PtqError("The model's own logits are not finite. Check its weights, or try --dtype bfloat16.")
        draw = draws[:, tokens.shape[1] - len(prompt), None] * cumulative[:, -1:]
        bar.update(len(tokens))
        return logits.zero_().scatter_(1, torch.searchsorted(cumulative, draw), 1.0)

    # No end token: a row runs on into another document, as rows do in training.
    model.generation_config = GenerationConfig(max_new_tokens=draws.shape[1], do_sample=False, use_cache=True)
    start = torch.tensor(prompt, device=draws.device).expand(len(draws), -1)
    rows: Tensor = model.generate(
        input_ids=start, attention_mask=torch.ones_like(start), logits_processor=LogitsProcessorList([choose])
    )
    return rows.cpu()


def sample_from_model(
    skeleton: Skeleton,
    tokenizer: Any,
    count: int,
    length: int,
    seed: int,
    device: torch.device,
    trust: bool,
    room: int | None = None,
) -> list[Tensor]:
    config, dtype = skeleton.text_config, fastest_dtype(skeleton.stored_dtype, device)
    size = parameter_count(skeleton.model) * dtype.itemsize
    free = min(free_memory(device), room or 2**62)
    heads = getattr(config, "num_attention_heads", 1)
    cached = config.hidden_size * (getattr(config, "num_key_value_heads", None) or heads) // heads
    per_row = 2 * len(skeleton.blocks) * cached * length * dtype.itemsize + 16 * config.vocab_size
    # The cache is sized from the model, not from free memory, so that the text is the same every time.
    rows_at_once = min(count, max(1, min(max(size // 2, 2**30), 2**33) // per_row))
    if size + 2 * rows_at_once * per_row > free:
        raise PtqError(
            f"Sampling its own text needs the whole model ({size / 2**30:.1f} GiB) and a cache on {device}, which "
            f"has {free / 2**30:.1f} GiB free. Pass text instead, such as --dataset allenai/c4,config=en."
        )
    prompt = _prompt(tokenizer, config)
    if len(prompt) >= length:
        raise PtqError(f"The chat template alone takes {len(prompt)} tokens. Raise --seq-len.")
    model = load_whole(build_skeleton(skeleton.source, dtype, trust), device)
    if device.type == "cpu" and can_intercept(model):
        intercept_attention(model)  # for its quicker decoding
    draws = torch.rand(count, length - len(prompt), generator=torch.Generator().manual_seed(seed)).to(device)
    with progress(None, "Sampling text", draws.numel()) as bar:
        parts = draws.chunk(-(-count // rows_at_once))
        return [row for part in parts for row in _generate(model, prompt, part, bar)]
