"""`ptq eval perplexity` and `ptq eval tasks`, and what `ptq compare` shares with them."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ptq.data.dataset import Dataset, open_dataset
from ptq.data.drawing import evaluation_windows
from ptq.data.encoding import Encoder
from ptq.model.architecture import choose_seq_len
from ptq.model.opening import check_base_is_used, find_gguf, open_runnable, open_unquantized
from ptq.model.skeleton import build_skeleton, with_own_head
from ptq.model.stacked_experts import with_experts_split
from ptq.runtime.runnable import Runnable, check_writes_text, make_runnable
from ptq.scoring.figures import Texts, make_reference, score_texts, summarize_scores
from ptq.scoring.harness import TaskRequest, TaskRunner, task_rows
from ptq.sources.model_ref import ModelRef
from ptq.sources.source import Source
from ptq.util.devices import choose_device, dtype_name, tokens_per_batch
from ptq.util.messages import PtqError, note
from ptq.util.torch_modes import quick_backends

WIKITEXT = "Salesforce/wikitext,config=wikitext-2-raw-v1,split=test"
PAPERS_SEQ_LEN = 2048
MAX_WINDOWS = 2**30


def open_candidate(ref: ModelRef, reference: Any, template: Any, device: torch.device) -> Source:
    """A checkpoint, an adapter, an object or a GGUF file."""
    path = find_gguf(ref.model)
    if path is None:
        return open_runnable(ref)
    if reference is None:
        raise PtqError(f"{path} is run in its original's architecture. Name that model as the reference.")
    if ref.revision:
        raise PtqError(f"{path} is a file, and --revision is for models on the Hub. Leave it out.")
    from ptq.export.gguf.gguf_source import open_gguf  # which needs an optional package

    original = open_unquantized(replace(ref, model=reference))
    original.fetch()
    return open_gguf(path, with_experts_split(with_own_head(build_skeleton(original))), template, device)


def open_pair(
    ref: ModelRef, reference: Any, template: Any, device: torch.device, dtype: str, backend: str
) -> tuple[Runnable, Runnable | None]:
    """A model to score, and any reference."""
    check_template_is_used(template, [ref.model])
    source = open_candidate(ref, reference, template, device)
    reference_source = None if reference is None else open_runnable(ref.other(reference))
    check_base_is_used(ref, source, reference_source)
    scored = make_runnable(source, device, dtype, backend)
    original = make_reference(reference_source, scored) if reference_source else None
    for runnable in filter(None, (scored, original)):
        check_writes_text(runnable.skeleton.model)
    return scored, original


def check_template_is_used(template: Any, models: Sequence[Any]) -> None:
    if template and not any(map(find_gguf, models)):
        raise PtqError("--gguf-template is for scoring a GGUF file, and none is given. Leave it out.")


def datasets_to_score(dataset: Any, datasets: Sequence[Any] | None, windows: int | None) -> list[Dataset]:
    if datasets is not None and (not isinstance(datasets, list | tuple) or not datasets or dataset is not WIKITEXT):
        raise PtqError("Pass one source as dataset=, or a list of several as datasets=.")
    if windows is not None and not 1 <= windows <= MAX_WINDOWS:
        raise PtqError(f"--windows must be from 1 to {MAX_WINDOWS:,}, not {windows}.")
    opened = list(map(open_dataset, datasets or [dataset]))
    if any(each.label == "self" for each in opened):
        raise PtqError("A model's own samples favour whatever was calibrated on them. Pass a file or a Hub dataset.")
    return opened


def read_windows(datasets: Sequence[Dataset], encoder: Encoder, seq_len: int, most: int | None, bos: bool) -> Texts:
    opening = _opening(encoder) if bos else None
    texts = {each.label: evaluation_windows(each, encoder, seq_len, most, opening) for each in datasets}
    if encoder.opening and not bos and any(len(windows) > 1 for windows in texts.values()):
        note(
            "This tokenizer opens a text with a BOS token, and by the papers' protocol only the first window has "
            "one. Some models, such as Gemma, score far worse that way. --bos opens every window with it."
        )
    return texts


def _opening(encoder: Encoder) -> list[int]:
    if encoder.opening:
        return encoder.opening
    if encoder.tokenizer.bos_token_id is None:
        raise PtqError("This tokenizer has no BOS token. Leave --bos out.")
    return [encoder.tokenizer.bos_token_id]


@quick_backends()
def perplexity(
    model: Any,
    *,
    dataset: Any = WIKITEXT,
    datasets: Sequence[Any] | None = None,
    seq_len: int | None = None,
    windows: int | None = None,
    reference: Any = None,
    backend: str = "auto",
    device: str = "auto",
    dtype: str = "auto",
    trust_remote_code: bool = False,
    revision: str | None = None,
    bos: bool = False,
    gguf_template: str | Path | None = None,
    tokenizer: Any = None,
    base: str | Path | None = None,
) -> dict[str, Any]:
    """Score a checkpoint, quantized or not. Returns what `ptq eval perplexity --json` prints."""
    to_score = datasets_to_score(dataset, datasets, windows)
    chosen_device = choose_device(device)
    ref = ModelRef(model, revision, trust_remote_code, tokenizer, base)
    scored, original = open_pair(ref, reference, gguf_template, chosen_device, dtype, backend)
    seq_len = choose_seq_len(scored.skeleton.model, seq_len, PAPERS_SEQ_LEN)
    texts = read_windows(to_score, Encoder(scored.skeleton.source.load_tokenizer()), seq_len, windows, bos)
    (scores,) = score_texts([scored], original, texts, tokens_per_batch(chosen_device))
    return summarize_scores(scored, scores) | {"bos": bos}


@quick_backends()
def evaluate_tasks(
    ref: ModelRef,
    tasks: Sequence[str],
    *,
    reference: str | Path | None = None,
    limit: int | None = None,
    fewshot: int | None = None,
    chat: bool = False,
    backend: str = "auto",
    device: str = "auto",
    dtype: str = "auto",
    gguf_template: str | Path | None = None,
) -> dict[str, Any]:
    """Returns what `ptq eval tasks --json` prints."""
    runner = TaskRunner(TaskRequest(tasks, limit, fewshot, chat))
    chosen_device = choose_device(device)
    scored, original = open_pair(ref, reference, gguf_template, chosen_device, dtype, backend)
    source = scored.skeleton.source
    tokenizer = source.load_tokenizer()
    scores = runner.run(scored, tokenizer)
    return {
        "model": source.name,
        "tasks": task_rows(scores, runner.run(original, tokenizer) if original else None),
        "backend": scored.backend,
        "device": str(chosen_device),
        "dtype": dtype_name(scored.skeleton.dtype),
    }
