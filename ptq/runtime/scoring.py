"""Perplexity and KL divergence, with one block of one model in memory at a time."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ptq.calibrate.data.encoding import check_token_ids
from ptq.model.loader import load_block, load_outside_blocks
from ptq.model.stream import Stream, make_batches
from ptq.model.stream_check import check_streamable
from ptq.runtime.runnable import Runnable, make_runnable
from ptq.sources.source import Source
from ptq.util.arithmetic import GIB
from ptq.util.dtypes import dtype_name
from ptq.util.errors import PtqError
from ptq.util.progress import progress

HIDDEN_STATE_BYTES = GIB  # of a model at a time; more windows mean another pass over the weights
HEAD_STEPS = 8  # for the progress bar: the head costs about as much as this many blocks
LOGITS_AT_ONCE = {"cpu": 2**21, "cuda": 2**26}
# The rows of what `_score_window` gives. The last three need a reference.
LOSS, REFERENCE_LOSS, KL, TOP_TOKEN_AGREES = range(4)


def make_reference(source: Source, model: Runnable) -> Runnable:
    """It runs in the model's dtype, so that the KL measures quantization alone."""
    return make_runnable(source, model.device, model.skeleton.dtype)


def _stream_logits(model: Runnable, batches: Sequence[Tensor], bar: Any) -> Iterator[tuple[Tensor, Tensor]]:
    skeleton = model.skeleton
    stream = Stream(skeleton, batches, model.device)
    for index in range(skeleton.depth):
        stream.advance(load_block(skeleton, index, model.device, model.backend))
        if not stream.is_finite():
            raise PtqError(
                f"Block {index} of {skeleton.source.name} gives values that are not finite in "
                f"{dtype_name(skeleton.dtype)}. Check its weights, or try --dtype bfloat16."
            )
        bar.update(sum(map(len, batches)))
    return stream.logits()


def _score_tokens(targets: Tensor, logits: Tensor, reference_logits: Tensor | None = None) -> Tensor:
    log_q = logits.float().log_softmax(-1)
    loss = -log_q.gather(1, targets[:, None])[:, 0]
    if reference_logits is None:
        return loss[None]
    log_p = reference_logits.float().log_softmax(-1)
    reference_loss = -log_p.gather(1, targets[:, None])[:, 0]
    kl = (log_p.exp() * (log_p - log_q)).sum(-1)
    agrees = (log_p.argmax(-1) == log_q.argmax(-1)).float()
    return torch.stack([loss, reference_loss, kl, agrees])


def _score_window(tokens: Tensor, logits_by_model: Sequence[Tensor]) -> Tensor:
    """[figures, scored tokens]"""
    if len({logits.shape for logits in logits_by_model}) > 1:
        raise PtqError("The two models have different vocabularies, so they cannot be compared.")
    targets = tokens[1:]
    step = max(1, LOGITS_AT_ONCE[tokens.device.type] // logits_by_model[0].shape[-1])
    parts = []
    for start in range(0, len(targets), step):
        end = min(start + step, len(targets))
        parts.append(_score_tokens(targets[start:end], *(logits[start:end] for logits in logits_by_model)))
    return torch.cat(parts, 1).double().cpu()


def _score_windows(models: Sequence[Runnable], batches: Sequence[Tensor], batch_tokens: int) -> list[Tensor]:
    skeleton = models[0].skeleton
    batch_bytes = batch_tokens * skeleton.text_config.hidden_size * skeleton.dtype.itemsize
    batches_per_pass = max(1, HIDDEN_STATE_BYTES // batch_bytes)
    steps_per_window = sum(model.skeleton.depth + HEAD_STEPS for model in models)
    scores = []
    with progress(None, "Scoring", steps_per_window * sum(map(len, batches))) as bar:
        for start in range(0, len(batches), batches_per_pass):
            streams = [_stream_logits(model, batches[start : start + batches_per_pass], bar) for model in models]
            for outputs in zip(*streams, strict=True):
                tokens = outputs[0][0]
                scores.append(_score_window(tokens, [logits for _, logits in outputs]))
                bar.update(HEAD_STEPS * len(models))
    return scores


def _divergence(by_token: Tensor, by_window: Sequence[Tensor]) -> dict[str, Any]:
    # Tokens of one window are not independent, so the error is taken over windows.
    standard_error = None
    if len(by_window) > 1:
        window_means = torch.stack([window[KL].mean() for window in by_window])
        standard_error = window_means.std().item() / math.sqrt(len(by_window))
    return {
        "reference_perplexity": math.exp(by_token[REFERENCE_LOSS].mean()),
        "kl": by_token[KL].mean().item(),
        "kl_standard_error": standard_error,
        "kl_99th_percentile": by_token[KL].kthvalue(math.ceil(0.99 * by_token.shape[1])).values.item(),
        "top1_agreement": by_token[TOP_TOKEN_AGREES].mean().item(),
    }


@torch.no_grad()
def score(model: Runnable, reference: Runnable | None, windows: Sequence[Tensor], batch_tokens: int) -> dict[str, Any]:
    models = [model, reference] if reference else [model]
    for each in models:
        check_token_ids(windows, each.skeleton.text_config.vocab_size)
        load_outside_blocks(each.skeleton, each.device, each.backend)
        check_streamable(each.skeleton, each.device, each.backend)
    batches = make_batches([window for window in windows if len(window) > 1], batch_tokens)
    if not batches:
        raise PtqError("No held-out sequence has two tokens, so there is nothing to score.")
    by_window = _score_windows(models, batches, batch_tokens)
    by_token = torch.cat(by_window, 1)
    dtype = dtype_name(model.skeleton.dtype)
    if not by_token.isfinite().all():
        raise PtqError(f"The logits are not finite in {dtype}. Check the weights, or try --dtype bfloat16.")
    result = {
        "perplexity": math.exp(by_token[LOSS].mean()),
        "tokens": by_token.shape[1],
        "windows": len(by_window),
        "seq_len": max(map(len, windows)),
        "backend": model.backend,
        "device": str(model.device),
        "dtype": dtype,
    }
    if reference:
        result |= _divergence(by_token, by_window)
    return result
