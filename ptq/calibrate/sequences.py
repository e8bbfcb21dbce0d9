"""The sequences that a run calibrates on, and others that it validates on."""

from typing import NamedTuple

import torch
from torch import Tensor

from ptq.calibrate.data.tokens import check_token_ids, draw_sequences, evaluation_windows, set_chat_options
from ptq.calibrate.sampling import sample_from_model
from ptq.model.linears import Shapes, largest_input_size
from ptq.model.skeleton import Skeleton
from ptq.recipe import Recipe, defaults_of
from ptq.util.arithmetic import ceil_div

HELD_OUT_TOKENS = 4096
EVAL_DATASET_FACTOR = 4  # a dataset given for validation is read this much further


class Sequences(NamedTuple):
    calibration: list[Tensor]
    validation: list[Tensor]


def calibration_samples(recipe: Recipe, shapes: Shapes, seq_len: int) -> int:
    if recipe.samples:
        return recipe.samples
    return ceil_div(defaults_of(recipe).tokens_per_column * largest_input_size(shapes), seq_len)


def gather_sequences(
    skeleton: Skeleton,
    recipe: Recipe,
    samples: int,
    seq_len: int,
    device: torch.device,
    memory_limit: int | None = None,
) -> Sequences:
    """`memory_limit` is what sampling the model's own text may take."""
    held_out = max(2, HELD_OUT_TOKENS // seq_len) if recipe.validate else 0
    if not samples and not held_out:
        return Sequences([], [])
    tokenizer = skeleton.source.load_tokenizer()
    set_chat_options(tokenizer, recipe.chat_options)

    def draw(dataset: str, samples: int, held_out: int) -> Sequences:
        if not samples and not held_out:
            return Sequences([], [])
        if dataset != "self":
            return Sequences(*draw_sequences(dataset, tokenizer, samples, held_out, seq_len, recipe.seed))
        sampled = sample_from_model(skeleton, tokenizer, samples + held_out, seq_len, recipe.seed, device, memory_limit)
        return Sequences(sampled[:samples], sampled[samples:])

    if recipe.eval_dataset is None or recipe.eval_dataset == recipe.dataset:
        sequences = draw(recipe.dataset, samples, held_out)
    else:
        if recipe.eval_dataset == "self":
            validation = draw("self", 0, held_out).validation
        else:
            validation = evaluation_windows(recipe.eval_dataset, tokenizer, seq_len, EVAL_DATASET_FACTOR * held_out)
        sequences = Sequences(draw(recipe.dataset, samples, 0).calibration, validation)
    check_token_ids(sequences.calibration + sequences.validation, skeleton.text_config.vocab_size)
    return sequences
