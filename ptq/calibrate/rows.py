"""The rows that a run calibrates on, and others that it validates on."""

import torch
from torch import Tensor

from ptq.calibrate.data import check_tokens, evaluation_windows, sample_rows, set_chat_options
from ptq.calibrate.sampling import sample_from_model
from ptq.model.skeleton import Skeleton, load_tokenizer
from ptq.recipe import Recipe

VALIDATION_TOKENS = 4096


def gather_rows(
    skeleton: Skeleton,
    recipe: Recipe,
    samples: int,
    length: int,
    device: torch.device,
    trust_remote_code: bool,
    room: int | None = None,
) -> tuple[list[Tensor], list[Tensor]]:
    """`room` is the memory that sampling may take."""
    held_out = max(2, VALIDATION_TOKENS // length) if recipe.validate else 0
    if not samples and not held_out:
        return [], []
    tokenizer = load_tokenizer(skeleton.source, trust_remote_code)
    set_chat_options(tokenizer, recipe.chat_options)

    def draw(source: str, samples: int, held_out: int, seed: int) -> tuple[list[Tensor], list[Tensor]]:
        if not samples and not held_out:
            return [], []
        if source != "self":
            return sample_rows(source, tokenizer, samples, held_out, length, seed)
        rows = sample_from_model(skeleton, tokenizer, samples + held_out, length, seed, device, trust_remote_code, room)
        return rows[:samples], rows[samples:]

    if recipe.eval_dataset in (None, recipe.dataset):
        calibration, validation = draw(recipe.dataset, samples, held_out, recipe.seed)
    else:
        if recipe.eval_dataset == "self":
            _, validation = draw("self", 0, held_out, recipe.seed)
        else:
            validation = evaluation_windows(str(recipe.eval_dataset), tokenizer, length, 4 * held_out)
        calibration, _ = draw(recipe.dataset, samples, 0, recipe.seed)
    check_tokens(calibration + validation, skeleton.text_config.vocab_size)
    return calibration, validation
