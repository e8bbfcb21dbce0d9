"""How much calibration text a run reads."""

from dataclasses import dataclass

MAX_SEQUENCES_PER_STEP = 4
MAX_TOKENS_PER_STEP = 2048
MAX_TUNING_TOKENS = 2**20


@dataclass(frozen=True)
class TextSize:
    samples: int  # sequences for the solver; 0 if it needs no text
    seq_len: int
    tuning_steps: int = 0

    @property
    def tokens(self) -> int:
        return self.samples * self.seq_len

    @property
    def sequences_per_step(self) -> int:
        """Sequences per tuning step."""
        return max(1, min(MAX_SEQUENCES_PER_STEP, MAX_TOKENS_PER_STEP // self.seq_len))

    @property
    def tokens_per_step(self) -> int:
        return self.sequences_per_step * self.seq_len

    @property
    def sequences_to_draw(self) -> int:
        """Tuning would memorize the solver's few sequences, so it gets new ones for every step, up to a limit."""
        for_tuning = min(MAX_TUNING_TOKENS // self.seq_len, self.tuning_steps * self.sequences_per_step)
        return max(self.samples, for_tuning)
