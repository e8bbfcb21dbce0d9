"""The sequences that a run calibrates on, and others that it validates on."""

from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ptq.calibrate.data.draw import draw_sequences
from ptq.calibrate.data.encoding import Encoder, check_token_ids
from ptq.calibrate.data.variety import vary_starts
from ptq.calibrate.data.windows import evaluation_windows
from ptq.model.skeleton import Skeleton
from ptq.planning.text_size import HELD_OUT_TOKENS, self_text_of
from ptq.recipe import Recipe
from ptq.runtime.sampling import sample_from_model

EVAL_DATASET_FACTOR = 4  # a dataset given for validation is read this much further
HELD_OUT_SEED_OFFSET = 2**31 + 1  # a CPU's generator uses only a seed's low 32 bits


class Sequences(NamedTuple):
    calibration: list[Tensor]
    validation: list[Tensor]


def gather_sequences(
    skeleton: Skeleton,
    recipe: Recipe,
    samples: int,
    seq_len: int,
    device: torch.device,
    memory_limit: int | None = None,
    keep_in: Path | None = None,
) -> Sequences:
    """Sampling the model's own text may take `memory_limit`, and keeps that text in the folder `keep_in`."""
    held_out = max(2, HELD_OUT_TOKENS // seq_len) if recipe.validate else 0
    if not samples and not held_out:
        return Sequences([], [])
    encoder = Encoder(skeleton.source.load_tokenizer(), recipe.chat_options)

    def draw(dataset: str, samples: int, held_out: int) -> Sequences:
        if not samples and not held_out:
            return Sequences([], [])
        if dataset != "self":
            return Sequences(*draw_sequences(dataset, encoder, samples, held_out, seq_len, recipe.seed))
        counts_by_seed = {recipe.seed: samples, recipe.seed + HELD_OUT_SEED_OFFSET: held_out}
        sampled = sample_from_model(skeleton, encoder, counts_by_seed, seq_len, device, memory_limit, keep_in)
        calibration = sampled[:samples]
        if self_text_of(recipe) == "varied":
            calibration = vary_starts(calibration, encoder.opening, recipe.seed)
        return Sequences(calibration, sampled[samples:])

    if recipe.eval_dataset is None or recipe.eval_dataset == recipe.dataset:
        sequences = draw(recipe.dataset, samples, held_out)
    else:
        if recipe.eval_dataset == "self":
            validation = draw("self", 0, held_out).validation
        else:
            validation = evaluation_windows(recipe.eval_dataset, encoder, seq_len, EVAL_DATASET_FACTOR * held_out)
        sequences = Sequences(draw(recipe.dataset, samples, 0).calibration, validation)
    check_token_ids(sequences.calibration + sequences.validation, skeleton.text_config.vocab_size)
    return sequences
