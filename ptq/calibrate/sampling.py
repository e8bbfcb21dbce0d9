"""Calibration text that the model writes itself, so that no dataset is needed."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList

from ptq.calibrate.data.chats import Chat
from ptq.calibrate.data.encoding import MARKER, Encoder, check_token_ids
from ptq.model.architecture import parameter_count
from ptq.model.attention import can_intercept, intercept_attention
from ptq.model.loader import load_whole_model
from ptq.model.skeleton import Skeleton, build_skeleton
from ptq.util.arithmetic import GIB, ceil_div
from ptq.util.devices import free_memory
from ptq.util.dtypes import fastest_dtype
from ptq.util.errors import PtqError
from ptq.util.files import write_tensors
from ptq.util.progress import progress
from ptq.util.text import format_memory

MIN_KV_CACHE_BYTES = GIB
MAX_KV_CACHE_BYTES = 8 * GIB
BYTES_PER_LOGIT = 16  # four float32 copies, while a token is drawn


def check_can_sample(skeleton: Skeleton) -> None:
    """A classifier whose embeddings were tied still has the head that it was trained with."""
    config = skeleton.text_config
    is_bidirectional = getattr(config, "use_bidirectional_attention", None) is True
    if not skeleton.is_language_model and (is_bidirectional or not getattr(config, "tie_word_embeddings", False)):
        raise PtqError(f"{skeleton.source.name} cannot write text to calibrate on. Pass some: --dataset FILE.")


def _prompt(encoder: Encoder, config: Any) -> list[int]:
    """Where a document starts. With a chat template, where a user's turn starts: the model writes both sides."""
    tokenizer = encoder.tokenizer
    if encoder.template:
        text = encoder.render(Chat([{"role": "user", "content": MARKER}], place="A user's message"))
        if tokens := encoder.encode(text.partition(MARKER)[0]):
            return tokens
    for token in (tokenizer.bos_token_id, getattr(config, "bos_token_id", None), tokenizer.eos_token_id):
        if token is not None:
            return [token]
    return list(tokenizer("\n").input_ids)


def _generate(model: Any, prompt: list[int], draws: Tensor, bar: Any) -> Tensor:
    """`draws` [sequences, new tokens] are uniform random numbers."""

    def sample(tokens: Tensor, logits: Tensor) -> Tensor:
        # Inverting the distribution takes one random number a token; torch.multinomial takes one a logit.
        cumulative = logits.softmax(-1).cumsum(-1)
        if not cumulative[:, -1].isfinite().all():
            raise PtqError("The model's own logits are not finite. Check its weights, or try --dtype bfloat16.")
        step = tokens.shape[1] - len(prompt)
        chosen = torch.searchsorted(cumulative, draws[:, step, None] * cumulative[:, -1:])
        bar.update(len(tokens))
        return logits.zero_().scatter_(1, chosen, 1.0)

    # No end token: a sequence runs on into another document, as in training.
    model.generation_config = GenerationConfig(max_new_tokens=draws.shape[1], do_sample=False, use_cache=True)
    start = torch.tensor(prompt, device=draws.device).expand(len(draws), -1)
    sequences: Tensor = model.generate(
        input_ids=start, attention_mask=torch.ones_like(start), logits_processor=LogitsProcessorList([sample])
    )
    return sequences.cpu()


def _bytes_per_sequence(skeleton: Skeleton, seq_len: int, dtype: torch.dtype) -> int:
    config = skeleton.text_config
    heads = getattr(config, "num_attention_heads", 1)
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    kv_size = config.hidden_size * kv_heads // heads
    cache_bytes = 2 * skeleton.depth * kv_size * seq_len * dtype.itemsize
    return cache_bytes + BYTES_PER_LOGIT * config.vocab_size


def _batch_size(skeleton: Skeleton, count: int, seq_len: int, device: torch.device, memory_limit: int | None) -> int:
    dtype = fastest_dtype(skeleton.stored_dtype, device)
    model_bytes = parameter_count(skeleton.model) * dtype.itemsize
    sequence_bytes = _bytes_per_sequence(skeleton, seq_len, dtype)
    # The cache is sized from the model, not from free memory, so that the text is the same every time.
    cache_bytes = min(max(model_bytes // 2, MIN_KV_CACHE_BYTES), MAX_KV_CACHE_BYTES)
    batch_size = min(count, max(1, cache_bytes // sequence_bytes))
    free = free_memory(device)
    if memory_limit:
        free = min(free, memory_limit)
    if model_bytes + 2 * batch_size * sequence_bytes > free:
        raise PtqError(
            f"Sampling its own text needs the whole model ({format_memory(model_bytes)}) and a KV cache on {device}, "
            f"which has {format_memory(free)} free. Pass text instead, such as --dataset allenai/c4,config=en."
        )
    return batch_size


def _load_writer(skeleton: Skeleton, device: torch.device) -> Any:
    dtype = fastest_dtype(skeleton.stored_dtype, device)
    model = load_whole_model(build_skeleton(skeleton.source, dtype, as_language_model=True), device)
    if device.type == "cpu" and can_intercept(model):
        intercept_attention(model)  # for its quicker decoding
    return model


def _batch_path(folder: Path, prompt: list[int], draws: Tensor) -> Path:
    digest = hashlib.sha256(f"{prompt}{draws.shape}".encode() + draws.numpy().tobytes()).hexdigest()
    return folder / f".sampled-{digest[:16]}.safetensors"


def sample_from_model(
    skeleton: Skeleton,
    encoder: Encoder,
    counts_by_seed: Mapping[int, int],
    seq_len: int,
    device: torch.device,
    memory_limit: int | None = None,
    keep_in: Path | None = None,
) -> list[Tensor]:
    """So many sequences for each seed, in order. Each batch is kept in the folder `keep_in`, and read from it if there.

    Seeds share no batch, since a batch's size changes how its sums are rounded, and so in the end its text.
    """
    check_can_sample(skeleton)
    batch_size = _batch_size(skeleton, max(counts_by_seed.values()), seq_len, device, memory_limit)
    prompt = _prompt(encoder, skeleton.text_config)
    check_token_ids([torch.tensor(prompt)], skeleton.text_config.vocab_size, "The start of a chat or document")
    if len(prompt) >= seq_len:
        raise PtqError(f"The chat template alone takes {len(prompt)} tokens. Raise --seq-len.")
    batches: list[Tensor] = []
    for seed, count in counts_by_seed.items():
        if count:
            draws = torch.rand(count, seq_len - len(prompt), generator=torch.Generator().manual_seed(seed))
            batches += draws.chunk(ceil_div(count, batch_size))

    model = None
    sequences: list[Tensor] = []
    with progress(None, "Sampling text", sum(draws.numel() for draws in batches)) as bar:
        for draws in batches:
            path = _batch_path(keep_in, prompt, draws) if keep_in else None
            if path and path.exists():
                tokens = load_file(path)["tokens"].clone()
                bar.update(draws.numel())
            else:
                model = model or _load_writer(skeleton, device)
                tokens = _generate(model, prompt, draws.to(device), bar)
                if path:
                    write_tensors(path, {"tokens": tokens})
            sequences += tokens
    return sequences
