"""Perplexity and KL divergence, with one block of one model in memory at a time."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ptq.calibrate.data import check_tokens, evaluation_windows
from ptq.errors import PtqError
from ptq.model.loader import load_block, load_outside
from ptq.model.placement import choose_device, dtype_name, tokens_per_batch
from ptq.model.runtime import prepare
from ptq.model.skeleton import Skeleton, load_tokenizer, window_length
from ptq.model.source import Source, open_source
from ptq.model.stream import Stream, batched
from ptq.plan import Plan
from ptq.progress import progress

WIKITEXT = "Salesforce/wikitext,config=wikitext-2-raw-v1,split=test"
HIDDEN_BYTES = 2**30  # of hidden states a model at a time; more windows mean another pass over the weights
HEAD_STEPS = 8  # for the progress bar: the head costs about as much as this many blocks
LOGITS_AT_ONCE = {"cpu": 2**21, "cuda": 2**26}


@dataclass(frozen=True)
class Runnable:
    skeleton: Skeleton
    backend: str
    device: torch.device


def _logits(model: Runnable, batches: Sequence[Tensor], bar: Any) -> Iterator[tuple[Tensor, Tensor]]:
    skeleton = model.skeleton
    stream = Stream(skeleton, batches, model.device)
    for index in range(len(skeleton.blocks)):
        stream.advance(load_block(skeleton, index, model.device, model.backend))
        if not stream.is_finite():
            raise PtqError(
                f"{skeleton.prefix(index)[:-1]} of {skeleton.source.name} gives values that are not finite in "
                f"{dtype_name(skeleton.dtype)}. Check its weights, or try --dtype bfloat16."
            )
        bar.update(sum(map(len, batches)))
    return stream.logits()


def _per_token(tokens: Tensor, logits: Sequence[Tensor]) -> Tensor:
    """Each scored token's loss; with a reference, also its loss there, the KL, and whether the top choice agrees."""
    if len({each.shape for each in logits}) > 1:
        raise PtqError("The two models have different vocabularies, so they cannot be compared.")
    columns, step = [], max(1, LOGITS_AT_ONCE[tokens.device.type] // logits[0].shape[-1])
    for targets, *parts in zip(tokens[1:].split(step), *(each[:-1].split(step) for each in logits), strict=True):
        log_probabilities = [part.float().log_softmax(-1) for part in parts]
        figures = [-each.gather(1, targets[:, None])[:, 0] for each in log_probabilities]
        if len(parts) == 2:
            q, p = log_probabilities
            figures += [(p.exp() * (p - q)).sum(-1), (p.argmax(-1) == q.argmax(-1)).float()]
        columns.append(torch.stack(figures))
    return torch.cat(columns, 1).double().cpu()


@torch.no_grad()
def score(model: Runnable, reference: Runnable | None, windows: Sequence[Tensor], size: int) -> dict[str, Any]:
    """`size` is the tokens in a batch."""
    models = [model, reference] if reference else [model]
    for each in models:
        check_tokens(windows, each.skeleton.text_config.vocab_size)
        load_outside(each.skeleton, each.device, each.backend)
    batches = batched([window for window in windows if len(window) > 1], size)
    if not batches:
        raise PtqError("No row of the held-out data has two tokens, so there is nothing to score.")
    dtype = model.skeleton.dtype
    at_once = max(1, HIDDEN_BYTES // (size * model.skeleton.text_config.hidden_size * dtype.itemsize))
    rows = []
    steps = sum(map(len, batches)) * sum(len(each.skeleton.blocks) + HEAD_STEPS for each in models)
    with progress(None, "Scoring", steps) as bar:
        for start in range(0, len(batches), at_once):
            streams = [_logits(each, batches[start : start + at_once], bar) for each in models]
            for outputs in zip(*streams, strict=True):
                rows.append(_per_token(outputs[0][0], [logits for _, logits in outputs]))
                bar.update(HEAD_STEPS * len(models))
    figures = torch.cat(rows, 1)
    if not figures.isfinite().all():
        raise PtqError(f"The logits are not finite in {dtype_name(dtype)}. Check the weights, or try --dtype bfloat16.")
    result = {
        "perplexity": math.exp(figures[0].mean()),
        "tokens": figures.shape[1],
        "windows": len(rows),
        "seq_len": max(map(len, windows)),
        "backend": model.backend,
        "device": str(model.device),
        "dtype": dtype_name(dtype),
    }
    if reference:
        # Tokens of one window are not independent, so the error is taken over windows.
        by_window = torch.stack([row[2].mean() for row in rows])
        result |= {
            "reference_perplexity": math.exp(figures[1].mean()),
            "kl": figures[2].mean().item(),
            "kl_standard_error": by_window.std().item() / math.sqrt(len(rows)) if len(rows) > 1 else None,
            "kl_99th_percentile": figures[2].kthvalue(math.ceil(0.99 * figures.shape[1])).values.item(),
            "top1_agreement": figures[3].mean().item(),
        }
    return result


def open_pair(
    model: Source, reference: Source | None, device: torch.device, dtype: str, backend: str, trust: bool
) -> tuple[Runnable, Runnable | None]:
    """Both run in one dtype, so that the KL measures quantization alone."""
    scored = Runnable(*prepare(model, device, dtype, backend, trust), device)
    if reference is None:
        return scored, None
    return scored, Runnable(*prepare(reference, device, scored.skeleton.dtype, "auto", trust), device)


def validate(plan: Plan, folder: Path, windows: Sequence[Tensor]) -> dict[str, Any]:
    """Score the files in `folder` against the plan's source."""
    recipe = plan.recipe
    pair = open_pair(
        open_source(folder), plan.skeleton.source, plan.device, recipe.dtype, "auto", plan.trust_remote_code
    )
    return score(*pair, windows, plan.budget.batch_tokens) | {"dataset": recipe.eval_dataset or recipe.dataset}


def perplexity(
    model: str | Path,
    *,
    dataset: str = WIKITEXT,
    seq_len: int | None = None,
    windows: int | None = None,
    reference: str | Path | None = None,
    backend: str = "auto",
    device: str = "auto",
    dtype: str = "auto",
    trust_remote_code: bool = False,
) -> dict[str, Any]:
    """Score a checkpoint, quantized or not. Returns what `ptq eval perplexity --json` prints."""
    if dataset == "self":
        raise PtqError("A model's perplexity on its own samples says little. Pass a file or a Hub dataset.")
    if windows is not None and windows < 1:
        raise PtqError(f"--windows must be at least 1, not {windows}.")
    sources = open_source(model), None if reference is None else open_source(reference)
    scored, original = open_pair(*sources, choose_device(device), dtype, backend, trust_remote_code)
    length = window_length(scored.skeleton, seq_len, 2048)
    rows = evaluation_windows(str(dataset), load_tokenizer(scored.skeleton.source, trust_remote_code), length, windows)
    return score(scored, original, rows, tokens_per_batch(scored.device)) | {"dataset": str(dataset)}
