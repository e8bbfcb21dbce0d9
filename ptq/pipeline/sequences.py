"""What a run calibrates on, and what it validates on."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ptq.data.dataset import Dataset
from ptq.planning.method import TextSize
from ptq.planning.plan import Plan
from ptq.recipe import Recipe, sources_of
from ptq.tasks.task import Draw, HeldOut, Samples, Task

EVAL_DATASET_FACTOR = 4  # a dataset given for validation is read this much further


class Sequences(NamedTuple):
    calibration: Samples
    validation: HeldOut

    def part(self, index: int, count: int) -> "Sequences":
        return self._replace(validation={name: windows[index::count] for name, windows in self.validation.items()})


def _in_turns(shares: Iterable[Sequence[Any]]) -> list[Any]:
    """The solver takes only the first sequences, if tuning wants more."""
    return [each for turn in zip_longest(*shares) for each in turn if each is not None]


def gather_sequences(
    task: Task,
    recipe: Recipe,
    datasets: Mapping[str, Dataset],
    text: TextSize,
    device: torch.device,
    memory_limit: int | None = None,
    keep_in: Path | None = None,
) -> Sequences:
    """Sampling the model's own text may take `memory_limit`, and keeps that text in the folder `keep_in`."""
    held_out = text.held_out_parts * task.held_out_count(text.seq_len, device) if recipe.validate else 0
    only_held_out = Draw(0, 0, held_out, text.seq_len, recipe.seed, device, memory_limit, keep_in)
    sources = sources_of(recipe)
    shares = []
    validation: HeldOut = {}
    for index, source in enumerate(sources):
        samples, sequences = (
            len(range(index, count, len(sources))) for count in (text.samples, text.sequences_to_draw)
        )
        is_validated = recipe.eval_dataset in (None, source)
        wanted = replace(only_held_out, samples=samples, sequences=sequences, held_out=held_out * is_validated)
        if wanted.sequences or wanted.held_out:
            share, others = task.draw(datasets.get(source), wanted)
            shares.append(share)
            validation |= others
    if recipe.eval_dataset == "self" and "self" not in sources:
        validation = task.draw(None, only_held_out)[1]
    elif recipe.eval_dataset and recipe.eval_dataset not in sources:
        wanted = replace(only_held_out, held_out=EVAL_DATASET_FACTOR * held_out)
        validation = task.read_held_out(datasets[recipe.eval_dataset], wanted)
    calibration = Samples(_in_turns(each.sequences for each in shares), _in_turns(each.examples for each in shares))
    return Sequences(calibration, {name: each for name, each in validation.items() if each})


def plan_sequences(plan: Plan, keep_in: Path | None) -> Sequences:
    text = plan.text
    limit = plan.memory.tensor_limit(plan.device)
    return plan.memo.get(
        ("sequences", text.samples, text.sequences_to_draw, text.seq_len, text.held_out_parts, limit),
        lambda: gather_sequences(plan.task, plan.recipe, plan.datasets, text, plan.device, limit, keep_in),
    )
