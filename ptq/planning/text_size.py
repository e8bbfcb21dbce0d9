"""How much text a run reads."""

from dataclasses import dataclass

import torch

from ptq.formats.shapes import Shapes, largest_input_size
from ptq.recipe import Recipe, defaults_of, sources_of
from ptq.util.arithmetic import ceil_div

HELD_OUT_TOKENS = {"cpu": 2**12, "cuda": 2**15}  # of each dataset
LONG_SEQ_LEN = 2048
LOW_EFFORT_SHARE = 4  # it takes one part in so many of the default's text
MAX_EFFORT_TOKENS = 2**20
MAX_SEQUENCES_PER_STEP = 4
MAX_TOKENS_PER_STEP = 2048
MAX_TUNING_TOKENS = 2**20
MAX_EFFORT_STEP_FACTOR = 4
MAX_EFFORT_TUNING_TEXT_FACTOR = 2


@dataclass(frozen=True)
class TextSize:
    samples: int  # sequences for the solver; 0 if it needs no text
    seq_len: int
    tuning_steps: int = 0
    is_max_effort: bool = False

    @property
    def tokens(self) -> int:
        return self.samples * self.seq_len

    @property
    def sequences_per_step(self) -> int:
        """Sequences per tuning step."""
        sequences = max(1, min(MAX_SEQUENCES_PER_STEP, MAX_TOKENS_PER_STEP // self.seq_len))
        return MAX_EFFORT_STEP_FACTOR * sequences if self.is_max_effort else sequences

    @property
    def tokens_per_step(self) -> int:
        return self.sequences_per_step * self.seq_len

    @property
    def sequences_to_draw(self) -> int:
        """Tuning would memorize the solver's few sequences, so it gets new ones for every step, up to a limit."""
        limit = MAX_EFFORT_TUNING_TEXT_FACTOR * MAX_TUNING_TOKENS if self.is_max_effort else MAX_TUNING_TOKENS
        return max(self.samples, min(limit // self.seq_len, self.tuning_steps * self.sequences_per_step))


def calibration_samples(recipe: Recipe, shapes: Shapes, seq_len: int, device: torch.device) -> int:
    if recipe.samples:
        return recipe.samples
    defaults = defaults_of(recipe)
    tokens = defaults.tokens_per_column * largest_input_size(shapes)
    if device.type == "cuda":
        tokens = max(tokens, defaults.fewest_tokens_on_gpu)
    if recipe.effort == "low":
        tokens //= LOW_EFFORT_SHARE
    elif recipe.effort == "max":
        tokens = max(tokens, MAX_EFFORT_TOKENS)
    return ceil_div(tokens, seq_len)


def self_text_of(recipe: Recipe) -> str | None:
    """None if the calibration text is not the model's own."""
    if "self" not in sources_of(recipe):
        return None
    return recipe.self_text or defaults_of(recipe).self_text
