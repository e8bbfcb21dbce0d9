"""Each token's loss and KL divergence, with one block of one model in memory at a time."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ptq.calibrate.data.encoding import check_token_ids
from ptq.model.loader import load_block, load_outside_blocks
from ptq.model.skeleton import build_skeleton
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
# The rows of a window's scores, which has a column for each token but the first. The last three need a reference.
LOSS, REFERENCE_LOSS, KL, TOP_TOKEN_AGREES = range(4)


def make_reference(source: Source, model: Runnable) -> Runnable:
    """It runs in the model's dtype, so that the KL measures quantization alone."""
    return make_runnable(source, model.device, model.skeleton.dtype)


def _run_blocks(model: Runnable, batches: Sequence[Tensor], bar: Any) -> Stream:
    """On a skeleton of its own, so that dropping the stream frees the model's head and embeddings."""
    skeleton = build_skeleton(model.skeleton.source, model.skeleton.dtype)
    load_outside_blocks(skeleton, model.device, model.backend)
    check_streamable(skeleton, model.device, model.backend)
    stream = Stream(skeleton, batches, model.device)
    for index in range(skeleton.depth):
        stream.advance(load_block(skeleton, index, model.device, model.backend))
        if not stream.is_finite():
            raise PtqError(
                f"Block {index} of {skeleton.source.name} gives values that are not finite in "
                f"{dtype_name(skeleton.dtype)}. Check its weights, or try --dtype bfloat16."
            )
        bar.update(sum(map(len, batches)))
    return stream


def streamed_logits(model: Runnable, tokens: Tensor) -> Tensor:
    """Of one sequence."""
    with progress(None, "Running", model.skeleton.depth) as bar:
        ((_, logits),) = _run_blocks(model, [tokens[None]], bar).logits()
    return logits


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
    targets = tokens[1:]
    step = max(1, LOGITS_AT_ONCE[tokens.device.type] // logits_by_model[0].shape[-1])
    parts = []
    for start in range(0, len(targets), step):
        end = min(start + step, len(targets))
        parts.append(_score_tokens(targets[start:end], *(logits[start:end] for logits in logits_by_model)))
    return torch.cat(parts, 1).cpu()


def _score_model(model: Runnable, reference: Stream | None, batches: Sequence[Tensor], bar: Any) -> Iterator[Tensor]:
    """The reference's logits are made anew from its last hidden states, as they are far too large to keep."""
    streams = [stream.logits() for stream in (_run_blocks(model, batches, bar), reference) if stream]
    for outputs in zip(*streams, strict=True):
        scores = _score_window(outputs[0][0], [logits for _, logits in outputs])
        if not scores.isfinite().all():
            dtype = dtype_name(model.skeleton.dtype)
            raise PtqError(f"The logits are not finite in {dtype}. Check the weights, or try --dtype bfloat16.")
        bar.update(HEAD_STEPS)
        yield scores


def _check_comparable(models: Sequence[Runnable], reference: Runnable | None, windows: Sequence[Tensor]) -> None:
    for model in models:
        size = model.skeleton.text_config.vocab_size
        check_token_ids(windows, size)
        if reference and reference.skeleton.text_config.vocab_size != size:
            names = f"{model.skeleton.source.name} and {reference.skeleton.source.name}"
            raise PtqError(f"{names} have different vocabularies, so they cannot be compared.")


@torch.no_grad()
def score_windows(
    models: Sequence[Runnable], reference: Runnable | None, windows: Sequence[Tensor], batch_tokens: int
) -> list[list[Tensor]]:
    """For each model, the scores of each window. The reference's blocks run once for all models."""
    _check_comparable(models, reference, windows)
    order = sorted(range(len(windows)), key=lambda index: len(windows[index]))  # that of the batches
    batches = make_batches(windows, batch_tokens)
    skeleton = models[0].skeleton
    batch_bytes = batch_tokens * skeleton.text_config.hidden_size * skeleton.dtype.itemsize
    batches_per_pass = max(1, HIDDEN_STATE_BYTES // batch_bytes)
    steps = sum(model.skeleton.depth + HEAD_STEPS for model in models) + (reference.skeleton.depth if reference else 0)
    found: list[list[Tensor]] = [[] for _ in models]
    with progress(None, "Scoring", steps * len(windows)) as bar:
        for start in range(0, len(batches), batches_per_pass):
            some = batches[start : start + batches_per_pass]
            reference_stream = _run_blocks(reference, some, bar) if reference else None
            for model, scores in zip(models, found, strict=True):
                scores += _score_model(model, reference_stream, some, bar)
    positions = torch.tensor(order).argsort().tolist()
    return [[scores[position] for position in positions] for scores in found]
