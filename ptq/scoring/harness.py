"""Task scores, through lm-evaluation-harness."""

import contextlib
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from ptq.model.skeleton import build_skeleton
from ptq.runtime.runnable import Runnable, load_for_inference
from ptq.util.messages import PtqError, first_line, note, require

BATCH_SIZE = {"cpu": 4, "cuda": 16}


class TaskScore(NamedTuple):
    value: float
    standard_error: float | None
    higher_is_better: bool
    is_right: dict[int, bool]  # by question; empty if the metric is not one of right and wrong


TaskScores = dict[tuple[str, str], TaskScore]  # by task and metric


@dataclass(frozen=True)
class TaskRequest:
    names: Sequence[str]  # lm-eval's, or paths of YAML files
    limit: int | None = None
    fewshot: int | None = None
    chat: bool = False


class TaskRunner:
    def __init__(self, request: TaskRequest) -> None:
        """Refuses an unknown task before any model is loaded."""
        self.lm_eval = require("lm_eval", "Scoring tasks")
        self.request = request
        files = [Path(name) for name in request.names if name.endswith((".yaml", ".yml"))]
        for file in (file for file in files if not file.is_file()):
            raise PtqError(f"There is no task file {file}.")
        manager_class = require("lm_eval.tasks", "Scoring tasks").TaskManager
        self.manager = manager_class(include_defaults=len(files) < len(request.names))  # which takes seconds
        for name in request.names:
            if Path(name) not in files and name not in self.manager.all_tasks:
                raise PtqError(f"lm-eval has no task {name!r}. `lm-eval ls tasks` lists them; a YAML file works too.")

    def _evaluate(self, model: Any, tokenizer: Any) -> dict[str, Any]:
        wrapper = require("lm_eval.models.huggingface", "Scoring tasks").HFLM
        request = self.request
        if request.chat and not tokenizer.chat_template:
            raise PtqError("--chat needs a chat template, and this model has none. Leave it out.")
        try:
            with contextlib.redirect_stdout(sys.stderr):
                return self.lm_eval.simple_evaluate(
                    wrapper(model, tokenizer=tokenizer, batch_size=BATCH_SIZE[model.device.type]),
                    tasks=list(request.names),
                    task_manager=self.manager,
                    limit=request.limit,
                    num_fewshot=request.fewshot,
                    apply_chat_template=request.chat,
                )
        except (OSError, ValueError, KeyError, ImportError) as error:  # a task's data, or its definition
            raise PtqError(f"lm-eval could not run {', '.join(request.names)} ({first_line(error)}).") from error

    def run(self, runnable: Runnable, tokenizer: Any) -> TaskScores:
        source = runnable.skeleton.source
        note(f"Running the tasks on {source.name}.")
        own = replace(runnable, skeleton=build_skeleton(source, runnable.skeleton.dtype))  # which is freed afterwards
        output = self._evaluate(load_for_inference(own), tokenizer)
        scores = {}
        for task, figures in output["results"].items():
            for key, value in figures.items():
                metric, has_filter, filter_name = key.partition(",")
                if not has_filter or metric.endswith("_stderr") or not isinstance(value, int | float):
                    continue
                error = figures.get(f"{metric}_stderr,{filter_name}")
                scores[task, key.removesuffix(",none")] = TaskScore(
                    value=float(value),
                    standard_error=error if isinstance(error, float) else None,
                    higher_is_better=output["higher_is_better"].get(task, {}).get(metric) is not False,
                    is_right=_right_answers(output["samples"].get(task, []), metric, filter_name),
                )
        return scores


def _right_answers(samples: Sequence[dict[str, Any]], metric: str, filter_name: str) -> dict[int, bool]:
    marks = {sample["doc_id"]: sample.get(metric) for sample in samples if sample["filter"] == filter_name}
    if not all(isinstance(mark, int | float) and mark in (0, 1) for mark in marks.values()):
        return {}
    return {question: bool(mark) for question, mark in marks.items()}


def _beside_reference(score: TaskScore, reference: TaskScore) -> dict[str, Any]:
    better, worse = (score.value, reference.value) if score.higher_is_better else (reference.value, score.value)
    flips = [score.is_right[question] != was for question, was in reference.is_right.items() if score.is_right]
    return {
        "reference_score": reference.value,
        "recovery": better / worse if worse > 0 else None,
        "flipped": sum(flips) / len(flips) if flips else None,
    }


def task_rows(scores: TaskScores, reference: TaskScores | None) -> list[dict[str, Any]]:
    rows = []
    for (task, metric), score in scores.items():
        row = {"task": task, "metric": metric, "score": score.value, "standard_error": score.standard_error}
        rows.append(row | _beside_reference(score, reference[task, metric]) if reference else row)
    return rows
