"""`ptq compare`"""

from collections.abc import Sequence
from itertools import combinations
from pathlib import Path
from typing import Any

import torch

from ptq.commands.evaluate import (
    PAPERS_SEQ_LEN,
    WIKITEXT,
    check_template_is_used,
    datasets_to_score,
    open_candidate,
    read_windows,
)
from ptq.data.dataset import Dataset
from ptq.export.replacing import check_output_file
from ptq.kernels.gpu import has_kernels
from ptq.model.architecture import choose_seq_len
from ptq.model.modality import TEXT, modality_of
from ptq.model.opening import check_base_is_used, open_runnable
from ptq.probing.trial import Trial, try_model
from ptq.report.pages import is_comparison, render_comparison
from ptq.report.phrases import SIGNIFICANCE
from ptq.runtime.runnable import Runnable, make_runnable, scoring_dtype
from ptq.runtime.sampler_model import MAX_MODEL_SHARE
from ptq.scoring.evidence import (
    Evidence,
    Tokens,
    answer,
    encode_prompt,
    kl_by_position,
    side_by_side,
    whole_model_bytes,
    worst_passages,
)
from ptq.scoring.figures import Scored, all_windows, paired_p_value
from ptq.scoring.harness import TaskRequest, TaskRunner, task_rows
from ptq.sources.model_ref import ModelRef
from ptq.sources.source import Source
from ptq.tasks.next_token import FEWEST_TOKENS, NextToken
from ptq.tasks.task import Draw, HeldOut, Scores, Task
from ptq.tasks.task_choice import choose_task
from ptq.util.devices import choose_device, free_memory, requested_dtype, tokens_per_batch
from ptq.util.files import write_text
from ptq.util.messages import Notes, PtqError, note
from ptq.util.numbers import ceil_div
from ptq.util.torch_modes import quick_backends

DEFAULT_TOKENS = {"cpu": 2**14, "cuda": 2**17}  # of each dataset
MORE_EXAMPLES = 4  # times those of a validation
FEWEST_TELLING_WINDOWS = 6  # with fewer, even one that wins them all could have done so by chance


def _check_report_path(path: Path) -> None:
    if path.suffix.lower() not in (".html", ".htm"):
        raise PtqError(f"--report writes an HTML page, so {path} should end in .html.")
    check_output_file(path, is_comparison, may_replace=True)


def _on_backend(source: Source, device: torch.device, dtype: torch.dtype, backend: str) -> Runnable:
    """A backend is for those of the candidates that have quantized layers to run."""
    is_quantized = getattr(source.load_config(), "quantization_config", None)
    return make_runnable(source, device, dtype, backend if is_quantized else "auto")


def _is_enough(scored: Sequence[Any]) -> bool:
    if isinstance(scored[0], Scored) and sum(len(each.window.tokens) - 1 for each in scored) < FEWEST_TOKENS:
        return False
    return len(scored) >= FEWEST_TELLING_WINDOWS


def _differences(names: Sequence[str], scores: Sequence[Scores]) -> list[dict[str, Any]]:
    """For each pair, the better first: over all the text, and over each dataset if there are several."""
    datasets: list[str | None] = [None, *scores[0]] if len(scores[0]) > 1 else [None]
    found = []
    for dataset in datasets:
        windows = [all_windows(each) if dataset is None else each[dataset] for each in scores]
        totals = [sum(each.total_loss for each in own) for own in windows]
        for better, worse in combinations(sorted(range(len(names)), key=totals.__getitem__), 2):
            p_value = paired_p_value(windows[better], windows[worse])
            pair = {"dataset": dataset, "better": names[better], "worse": names[worse]}
            found.append(pair | {"p_value": p_value, "is_real": p_value < SIGNIFICANCE and _is_enough(windows[better])})
    return found


def _notes(task: Task, figures: dict[str, Any], scores: Scores) -> list[str]:
    notes = task.data_caveats(figures)
    if min(map(len, scores.values())) < FEWEST_TELLING_WINDOWS:
        notes.append(
            f"With under {FEWEST_TELLING_WINDOWS} windows of a dataset, no difference on it can be shown to be real. "
            "Add text, raise --windows or lower --seq-len."
        )
    return notes


def _evidence(
    models: Sequence[Runnable], original: Runnable, scores: Sequence[Scores], prompts: Sequence[Tokens], tokenizer: Any
) -> list[Evidence]:
    if whole_model_bytes(original) > MAX_MODEL_SHARE * free_memory(original.device):
        note(f"The report has no answers to prompts, since the original does not fit {original.device} whole.")
        prompts = []
    expected = answer(original, prompts) if prompts else []
    evidence = []
    for model, own_scores in zip(models, scores, strict=True):
        triples = zip(prompts, expected, answer(model, prompts) if prompts else [], strict=True)
        windows = all_windows(own_scores)
        answers = [side_by_side(tokenizer, *triple) for triple in triples]
        evidence.append(Evidence(kl_by_position(windows), worst_passages(windows, tokenizer), answers))
    return evidence


def _task_of(original: Runnable, models: Sequence[Runnable]) -> Task:
    skeleton = original.skeleton
    for model in models:
        if model.skeleton.auto_class != skeleton.auto_class and not (
            model.skeleton.is_language_model and skeleton.is_language_model
        ):
            kinds = [f"{each.source.name} is a {type(each.model).__name__}" for each in (model.skeleton, skeleton)]
            raise PtqError(f"{' and '.join(kinds)}, so they cannot be compared.")
    trial = Trial({}) if skeleton.is_decoder else try_model(skeleton, Notes())
    if trial.streaming_obstacle:
        raise PtqError(trial.streaming_obstacle)
    return choose_task(skeleton, {}, trial.example_tokens)


def _read_texts(task: NextToken, datasets: Sequence[Dataset], wanted: Draw, bos: bool) -> HeldOut:
    held_out: HeldOut = {}
    for dataset in datasets:
        if sight := task.sight(dataset, "test"):
            held_out |= sight.read_held_out(dataset, wanted)
        else:
            texts = read_windows([dataset], task.encoder, wanted.seq_len, wanted.held_out, bos)
            held_out[dataset.label] = list(texts[dataset.label])
    return held_out


def _read_examples(task: Task, datasets: Sequence[Dataset], wanted: Draw) -> HeldOut:
    if any(each.label == WIKITEXT for each in datasets) and modality_of(task.skeleton) != TEXT:
        raise PtqError(str(task.need_of_data()))
    return {name: examples for each in datasets for name, examples in task.read_held_out(each, wanted).items()}


@quick_backends()
def compare(
    candidates: Sequence[Any],
    reference: Any,
    *,
    dataset: Any = WIKITEXT,
    datasets: Sequence[Any] | None = None,
    seq_len: int | None = None,
    windows: int | None = None,
    bos: bool = False,
    tasks: Sequence[str] = (),
    limit: int | None = None,
    fewshot: int | None = None,
    chat: bool = False,
    report: str | Path | None = None,
    prompts: Sequence[str] = (),
    backend: str = "auto",
    device: str = "auto",
    dtype: str = "auto",
    trust_remote_code: bool = False,
    gguf_template: str | Path | None = None,
    base: str | Path | None = None,
) -> dict[str, Any]:
    """Score each candidate against the reference, on the same tokens. Returns what `ptq compare --json` prints."""
    if not isinstance(candidates, list | tuple) or not candidates:
        raise PtqError("The candidates must be a list of one or more models.")
    if prompts and not report:
        raise PtqError("--prompt is answered in the report. Add --report FILE.html.")
    if not tasks and (limit or fewshot is not None or chat):
        raise PtqError("--limit, --fewshot and --chat are about tasks. Add --tasks, or leave them out.")
    if report:
        _check_report_path(Path(report).expanduser())
    to_score = datasets_to_score(dataset, datasets, windows)
    runner = TaskRunner(TaskRequest(tasks, limit, fewshot, chat)) if tasks else None
    check_template_is_used(gguf_template, candidates)
    where = choose_device(device)
    ref = ModelRef(reference, trust_remote_code=trust_remote_code, base=base)
    source = open_runnable(ref)
    common_dtype = requested_dtype(dtype) or scoring_dtype(source, where, has_kernels(where))
    original = _on_backend(source, where, common_dtype, backend)
    sources = [open_candidate(ref.other(each), reference, gguf_template, where) for each in candidates]
    check_base_is_used(ref, source, *sources)
    models = [_on_backend(each, where, common_dtype, backend) for each in sources]
    task = _task_of(original, models)
    if isinstance(task, NextToken):
        seq_len = choose_seq_len(original.skeleton.model, seq_len, PAPERS_SEQ_LEN)
        count = windows or ceil_div(DEFAULT_TOKENS[where.type], seq_len)
        held_out = _read_texts(task, to_score, Draw(0, 0, count, seq_len, 0, where), bos)
        prompt_tokens = [encode_prompt(task.encoder, prompt) for prompt in prompts] or task.own_prompts(held_out)
    elif tasks or prompts or bos:
        raise PtqError(f"--tasks, --prompt and --bos need a decoder-only language model, and {source.name} is none.")
    else:
        seq_len = task.seq_len(seq_len)
        count = windows or MORE_EXAMPLES * task.held_out_count(seq_len, where)
        held_out = _read_examples(task, to_score, Draw(0, 0, count, seq_len, 0, where))
    scores = task.score(models, original, held_out, tokens_per_batch(where))
    ranked = sorted(zip(models, scores, strict=True), key=lambda pair: sum(w.total_loss for w in all_windows(pair[1])))
    models = [model for model, _ in ranked]
    scores = [own_scores for _, own_scores in ranked]

    tokenizer = source.load_tokenizer() if isinstance(task, NextToken) else None
    reference_tasks = runner.run(original, tokenizer) if runner else None
    rows: list[dict[str, Any]] = []
    for model, own_scores in ranked:
        figures = task.summarize(model, own_scores)
        row = {"model": model.skeleton.source.name, "bytes": model.skeleton.source.file_bytes, **figures}
        own_tasks = task_rows(runner.run(model, tokenizer), reference_tasks) if runner else []
        rows.append(row | {"verdict": task.verdict(figures), "tasks": own_tasks})
    result = {
        "reference": source.name,
        "reference_bytes": source.file_bytes,
        "candidates": rows,
        "differences": _differences([row["model"] for row in rows], scores),
        "notes": _notes(task, rows[0], scores[0]),
        "report": str(report) if report else None,
    }
    if report:
        evidence = _evidence(models, original, scores, prompt_tokens, tokenizer) if isinstance(task, NextToken) else []
        write_text(Path(report).expanduser(), render_comparison(result, evidence))
    return result
