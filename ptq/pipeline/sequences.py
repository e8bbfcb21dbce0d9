"""The sequences that a run calibrates on, and others that it validates on."""

from collections.abc import Mapping
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ptq.data.dataset import Dataset
from ptq.data.drawing import draw_sequences, evaluation_windows
from ptq.data.encoding import Encoder, Window, check_token_ids, to_window
from ptq.model.skeleton import Skeleton
from ptq.planning.method import HELD_OUT_TOKENS, TextSize
from ptq.planning.plan import Plan
from ptq.recipe import Recipe, sources_of
from ptq.runtime.sampling import SampleRequest, sample_from_model, vary_starts

EVAL_DATASET_FACTOR = 4  # a dataset given for validation is read this much further
HELD_OUT_SEED_OFFSET = 2**31 + 1  # a CPU's generator uses only a seed's low 32 bits


class Sequences(NamedTuple):
    calibration: list[Tensor]
    validation: dict[str, list[Window]]  # by dataset

    def part(self, index: int, count: int) -> "Sequences":
        return self._replace(validation={name: windows[index::count] for name, windows in self.validation.items()})


def gather_sequences(
    skeleton: Skeleton,
    recipe: Recipe,
    datasets: Mapping[str, Dataset],
    text: TextSize,
    device: torch.device,
    memory_limit: int | None = None,
    keep_in: Path | None = None,
) -> Sequences:
    """Sampling the model's own text may take `memory_limit`, and keeps that text in the folder `keep_in`."""
    samples = text.sequences_to_draw
    seq_len = text.seq_len
    held_out = text.held_out_parts * max(2, HELD_OUT_TOKENS[device.type] // seq_len) if recipe.validate else 0
    if not samples and not held_out:
        return Sequences([], {})
    encoder = Encoder(skeleton.source.load_tokenizer(), recipe.chat_options)

    def draw(dataset: str, samples: int, held_out: int) -> tuple[list[Tensor], list[Window]]:
        if not samples and not held_out:
            return [], []
        if dataset != "self":
            return draw_sequences(datasets[dataset], encoder, samples, held_out, seq_len, recipe.seed)
        requests = [
            SampleRequest(samples, recipe.seed, with_documents=True),
            SampleRequest(held_out, recipe.seed + HELD_OUT_SEED_OFFSET),
        ]
        sampled = sample_from_model(skeleton, encoder, requests, seq_len, device, memory_limit, keep_in)
        return vary_starts(sampled[:samples], encoder.opening, recipe.seed), list(map(to_window, sampled[samples:]))

    sources = sources_of(recipe)
    shares = []
    validation = {}
    for index, source in enumerate(sources):
        is_validated = recipe.eval_dataset in (None, source)
        share, windows = draw(source, len(range(index, samples, len(sources))), held_out if is_validated else 0)
        shares.append(share)
        if windows:
            validation[source] = windows
    if recipe.eval_dataset and recipe.eval_dataset not in sources:
        name = recipe.eval_dataset
        if name == "self":
            validation[name] = draw(name, 0, held_out)[1]
        else:
            validation[name] = evaluation_windows(datasets[name], encoder, seq_len, EVAL_DATASET_FACTOR * held_out)
    # The sources take turns, since the solver takes only the first sequences if tuning wants more.
    calibration = [sequence for turn in zip_longest(*shares) for sequence in turn if sequence is not None]
    held_out_tokens = [window.tokens for windows in validation.values() for window in windows]
    check_token_ids(calibration + held_out_tokens, skeleton.text_config.vocab_size)
    return Sequences(calibration, validation)


def plan_sequences(plan: Plan, keep_in: Path | None) -> Sequences:
    text = plan.text
    limit = plan.memory.tensor_limit(plan.device)
    return plan.memo.get(
        ("sequences", text.sequences_to_draw, text.seq_len, text.held_out_parts, limit),
        lambda: gather_sequences(plan.original, plan.recipe, plan.datasets, text, plan.device, limit, keep_in),
    )
