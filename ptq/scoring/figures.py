"""Each token's loss and KL divergence, with one block of one model in memory at a time, and a result's figures."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ptq.data.encoding import Window, check_token_ids
from ptq.data.examples import Example
from ptq.model.activation_store import ActivationStore
from ptq.model.loader import load_block, load_outside_blocks
from ptq.model.skeleton import build_skeleton
from ptq.model.stream import Snapshot, Stream, make_batches
from ptq.probing.trial import check_streamable
from ptq.runtime.runnable import Runnable, make_runnable
from ptq.sources.source import Source
from ptq.util.devices import dtype_name
from ptq.util.files import json_digest
from ptq.util.memo import Memo
from ptq.util.messages import PtqError, progress
from ptq.util.numbers import GIB, batched

HIDDEN_STATE_BYTES = GIB  # of a model at a time; more windows mean another pass over the weights
HEAD_STEPS = 8  # for the progress bar: the head costs about as much as this many blocks
LOGITS_AT_ONCE = {"cpu": 2**21, "cuda": 2**26}
# The rows of a window's scores, which has a column for each token but the first. The last three need a reference.
LOSS, REFERENCE_LOSS, KL, TOP_TOKEN_AGREES = range(4)
SIGN_FLIPS = 2**14


def make_reference(source: Source, model: Runnable) -> Runnable:
    """It runs in the model's dtype, so that the KL measures quantization alone."""
    return make_runnable(source, model.device, model.skeleton.dtype)


def _open_stream(model: Runnable, batches: Sequence[Tensor | Example]) -> Stream:
    """On a skeleton of its own, so that dropping the stream frees the model's head and embeddings."""
    skeleton = build_skeleton(model.skeleton.source, model.skeleton.dtype)
    load_outside_blocks(skeleton, model.device, model.backend)
    return Stream(skeleton, batches, model.device)


def _check_finite(stream: Stream) -> None:
    if not stream.is_finite():
        raise PtqError(
            f"Block {stream.position - 1} of {stream.skeleton.source.name} gives values that are not finite in "
            f"{dtype_name(stream.dtype)}. Check its weights, or try --dtype bfloat16."
        )


def run_blocks(model: Runnable, batches: Sequence[Tensor | Example], bar: Any) -> Stream:
    stream = _open_stream(model, batches)
    for index in range(model.skeleton.depth):
        block = load_block(stream.skeleton, index, model.device, model.backend)
        if index == 0:
            check_streamable(stream.skeleton, block, model.device)
        else:
            _check_finite(stream)  # only now, as a GPU ran the last block while this one was read
        stream.advance(block)
        del block  # makes room for the next
        bar.update(sum(batch.inputs.size for batch in stream.batches))
    _check_finite(stream)
    return stream


def _run_blocks_once(model: Runnable, batches: Sequence[Tensor], bar: Any, memo: Memo | None) -> Stream:
    """The last hidden states wait in the memo, on the host."""
    if memo is None:
        return run_blocks(model, batches, bar)

    def run() -> Snapshot:
        position, fetches = run_blocks(model, batches, bar).snapshot()
        host = ActivationStore(0, math.inf)
        return Snapshot(position, [host.keep(fetch(), model.device) for fetch in fetches])

    tokens = json_digest([batch.tolist() for batch in batches])
    snapshot = memo.get(("reference", model.skeleton.dtype, tokens), run)
    stream = _open_stream(model, batches)
    stream.rewind(snapshot)
    return stream


def streamed_logits(model: Runnable, tokens: Tensor) -> Tensor:
    """Of one sequence."""
    with progress(None, "Running", model.skeleton.depth) as bar:
        ((_, logits),) = run_blocks(model, [tokens[None]], bar).logits()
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


def score_window(tokens: Tensor, logits_by_model: Sequence[Tensor]) -> Tensor:
    targets = tokens[1:]
    step = max(1, LOGITS_AT_ONCE[tokens.device.type] // logits_by_model[0].shape[-1])
    parts = []
    for start in range(0, len(targets), step):
        end = min(start + step, len(targets))
        parts.append(_score_tokens(targets[start:end], *(logits[start:end] for logits in logits_by_model)))
    scores = torch.cat(parts, 1).cpu()
    if not scores.isfinite().all():
        dtype = dtype_name(logits_by_model[0].dtype)
        raise PtqError(f"The logits are not finite in {dtype}. Check the weights, or try --dtype bfloat16.")
    return scores


def _score_model(model: Runnable, reference: Stream | None, batches: Sequence[Tensor], bar: Any) -> Iterator[Tensor]:
    """The reference's logits are made anew from its last hidden states, as they are far too large to keep."""
    streams = [stream.logits() for stream in (run_blocks(model, batches, bar), reference) if stream]
    for outputs in zip(*streams, strict=True):
        scores = score_window(outputs[0][0], [logits for _, logits in outputs])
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
    models: Sequence[Runnable],
    reference: Runnable | None,
    windows: Sequence[Tensor],
    batch_tokens: int,
    memo: Memo | None = None,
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
        for some in batched(batches, batches_per_pass):
            reference_stream = _run_blocks_once(reference, some, bar, memo) if reference else None
            for model, scores in zip(models, found, strict=True):
                scores += _score_model(model, reference_stream, some, bar)
    positions = torch.tensor(order).argsort().tolist()
    return [[scores[position] for position in positions] for scores in found]


class Scored(NamedTuple):
    window: Window
    scores: Tensor

    @property
    def total_loss(self) -> float:
        return self.scores[KL].double().sum().item()


Texts = Mapping[str, Sequence[Window]]  # by dataset
Scores = dict[str, list[Scored]]  # likewise, for one model


def score_texts(
    models: Sequence[Runnable], reference: Runnable | None, texts: Texts, batch_tokens: int, memo: Memo | None = None
) -> list[Scores]:
    """All datasets share each pass over the weights."""
    usable = {name: [window for window in windows if len(window.tokens) > 1] for name, windows in texts.items()}
    for name in (name for name, windows in usable.items() if not windows):
        raise PtqError(f"No held-out sequence of {name} has two tokens, so there is nothing to score.")
    tokens = [window.tokens for windows in usable.values() for window in windows]
    return [
        {name: [Scored(window, next(scores)) for window in windows] for name, windows in usable.items()}
        for scores in map(iter, score_windows(models, reference, tokens, batch_tokens, memo))
    ]


def _means(by_token: Tensor) -> dict[str, Any]:
    figures: dict[str, Any] = {"perplexity": math.exp(by_token[LOSS].mean()), "tokens": by_token.shape[1]}
    if len(by_token) > 1:
        figures["reference_perplexity"] = math.exp(by_token[REFERENCE_LOSS].mean())
        figures["kl"] = by_token[KL].mean().item()
        figures["top1_agreement"] = by_token[TOP_TOKEN_AGREES].mean().item()
    return figures


def pooled_figures(name: str, scored: Sequence[Scored]) -> dict[str, Any]:
    by_token = torch.cat([each.scores for each in scored], 1).double()
    by_assistant = torch.cat([each.window.by_assistant[1:] for each in scored])
    figures = {"dataset": name, **_means(by_token), "windows": len(scored)}
    figures["seq_len"] = max(len(each.window.tokens) for each in scored)
    if len(by_token) > 1:
        # Tokens of one window are not independent, so the error is taken over windows.
        means = torch.stack([each.scores[KL].double().mean() for each in scored])
        figures["kl_standard_error"] = means.std().item() / math.sqrt(len(means)) if len(means) > 1 else None
        figures["kl_99th_percentile"] = by_token[KL].kthvalue(math.ceil(0.99 * by_token.shape[1])).values.item()
    return figures | {"assistant": _means(by_token[:, by_assistant]) if by_assistant.any() else None}


def all_windows(scores: Mapping[str, Sequence[Any]]) -> list[Any]:
    return [each for scored in scores.values() for each in scored]


def placement(model: Runnable) -> dict[str, Any]:
    return {"backend": model.backend, "device": str(model.device), "dtype": dtype_name(model.skeleton.dtype)}


def summarize_scores(model: Runnable, scores: Scores) -> dict[str, Any]:
    """The figures over all tokens, and under `datasets` those of each."""
    datasets = [pooled_figures(name, scored) for name, scored in scores.items()]
    return pooled_figures(" and ".join(scores), all_windows(scores)) | placement(model) | {"datasets": datasets}


def paired_p_value(first: Sequence[Any], second: Sequence[Any]) -> float:
    """How often chance would part two equally good models' loss this far, on these windows or examples.

    If they were equal, each window's difference could as well have the other sign. That assumes no distribution.
    """
    pairs = zip(first, second, strict=True)
    differences = torch.tensor([one.total_loss - other.total_loss for one, other in pairs], dtype=torch.float64)
    generator = torch.Generator().manual_seed(0)
    totals = torch.zeros(SIGN_FLIPS, dtype=torch.float64)
    for difference in differences:
        totals += difference * (2 * torch.randint(2, totals.shape, generator=generator) - 1)
    as_far = totals.abs() >= differences.sum().abs() * (1 - 1e-9)
    return (1 + int(as_far.sum())) / (1 + SIGN_FLIPS)
