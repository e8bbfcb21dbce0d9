"""The interface of a task. `task_choice.py` leads from a model to its own."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from ptq.data.dataset import Dataset
from ptq.data.examples import Example
from ptq.model.architecture import choose_seq_len
from ptq.model.skeleton import Skeleton
from ptq.runtime.runnable import Runnable
from ptq.scoring.evidence import Evidence
from ptq.util.memo import Memo

GRADES = ("nearly lossless", "small loss", "noticeable loss", "heavy loss", "ruined")
# Perplexity rises by about e^KL, so these are rises of up to 1%, 5%, 16% and 65%.
KL_BOUNDS = (0.01, 0.05, 0.15, 0.5)
SEQ_LEN = 512

Figures = dict[str, Any]
HeldOut = dict[str, list[Any]]  # by dataset, what a task scores
Scores = dict[str, list[Any]]  # likewise, for one model; each has a `total_loss`


def grade(value: float, bounds: Sequence[float] = KL_BOUNDS) -> str:
    """`bounds` are the worst value of each grade but the last."""
    sign = 1 if bounds[0] < bounds[-1] else -1
    return GRADES[sum(not sign * value <= sign * bound for bound in bounds)]


@dataclass(frozen=True)
class Draw:
    """What is wanted of one dataset."""

    samples: int  # for the solver: each is an image, a sound, or `seq_len` tokens
    sequences: int  # of plain text in all, as tuning wants more
    held_out: int
    seq_len: int
    seed: int
    device: torch.device
    memory_limit: int | None = None  # for a model that writes some of the data
    keep_in: Path | None = None  # a folder for what it writes


class Samples(NamedTuple):
    """What a run calibrates on."""

    sequences: Sequence[Tensor] = ()  # a language model's plain text
    examples: Sequence[Example] = ()  # all else

    def for_solver(self, sequences: int) -> "Samples":
        """The other sequences are for tuning."""
        return Samples(self.sequences[:sequences], self.examples)

    @property
    def size(self) -> int:
        return len(self.sequences) + len(self.examples)

    @property
    def token_count(self) -> int:
        return sum(map(len, self.sequences)) + sum(example.length for example in self.examples)


class Task(ABC):
    name: ClassVar[str]
    has_kl: ClassVar[bool] = True
    # By figure, the bounds of its grades. The worst grade is the verdict.
    bounds: Mapping[str, Sequence[float]] = {"kl": KL_BOUNDS}

    def __init__(self, skeleton: Skeleton, chat_options: Mapping[str, Any], example_tokens: int = 0) -> None:
        """`skeleton` is the original's. `example_tokens` is what an image or a sound becomes in its first block."""
        self.skeleton = skeleton
        self.chat_options = chat_options
        self.example_tokens = example_tokens

    # Asked by the plan.

    def seq_len(self, request: int | None) -> int:
        return choose_seq_len(self.skeleton.model, request, SEQ_LEN)

    def fewest_samples(self, device: torch.device) -> int:
        """By default, whatever the model's size."""
        return 1

    @abstractmethod
    def held_out_count(self, seq_len: int, device: torch.device) -> int:
        """Enough to validate on."""

    def held_out_tokens(self, seq_len: int, device: torch.device) -> int:
        """About as many as those have."""
        return self.held_out_count(seq_len, device) * seq_len

    @abstractmethod
    def need_of_data(self) -> str | None:
        """A sentence that asks for a dataset. None if the model can write its own."""

    @abstractmethod
    def check_reader(self) -> None:
        """Raise PtqError if the model lacks its tokenizer or processor."""

    @abstractmethod
    def check_dataset(self, dataset: Dataset, usual_split: str) -> None:
        """Raise PtqError if its first record is of no use. It is one that can be read ahead."""

    # Making examples.

    @abstractmethod
    def draw(self, dataset: Dataset | None, wanted: Draw) -> tuple[Samples, HeldOut]:
        """Without a dataset, from the model's own text."""

    @abstractmethod
    def read_held_out(self, dataset: Dataset, wanted: Draw) -> HeldOut:
        """Of a dataset that is only scored."""

    # Comparing and grading.

    @abstractmethod
    def score(
        self,
        models: Sequence[Runnable],
        reference: Runnable,
        held_out: HeldOut,
        batch_tokens: int,
        memo: Memo | None = None,
    ) -> list[Scores]: ...

    @abstractmethod
    def summarize(self, model: Runnable, scores: Scores) -> Figures:
        """The figures of all, with their `loss`, and under `datasets` those of each."""

    def verdict(self, figures: Figures) -> str:
        grades = [grade(figures[key], bounds) for key, bounds in self.bounds.items() if figures.get(key) is not None]
        return max(grades, key=GRADES.index)

    @abstractmethod
    def data_caveats(self, figures: Figures) -> list[str]:
        """Those that hold for any model scored on this data."""

    @abstractmethod
    def evidence(
        self, held_out: HeldOut, scores: Scores, models: Sequence[Runnable], memo: Memo
    ) -> tuple[Evidence, Evidence]:
        """For the author, and for the public. `models` are the original and the result, if they fit in memory whole."""
