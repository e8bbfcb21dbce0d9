"""Embedders: judged by the cosine of each vector with the original's, and by whether its neighbours stay the same."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from ptq.data.examples import Example
from ptq.data.whole_records import Pair
from ptq.model.modality import TEXT
from ptq.tasks.by_example import ExampleTask, ScoredExample
from ptq.tasks.pooling import Pooling, longest_text, read_pooling
from ptq.tasks.task import Figures

NEIGHBOURS = 10
MOST_NEIGHBOURS_SHARE = 0.25  # of a small set, in which any would be near


def _nearest(vectors: Tensor, count: int) -> Tensor:
    """[examples, examples]: whether the second is among the first's nearest."""
    similarities = (vectors @ vectors.T).fill_diagonal_(-torch.inf)
    return torch.zeros_like(similarities, dtype=torch.bool).scatter_(1, similarities.topk(count).indices, True)


class Embedding(ExampleTask):
    name = "embedding"
    has_kl = False
    kind_of_text = "text like what it will embed: a line or a row for each passage"
    bounds = {"cosine": (0.999, 0.99, 0.97, 0.9), "neighbour_overlap": (0.96, 0.88, 0.78, 0.5)}  # noqa: RUF012

    @cached_property
    def pooling(self) -> Pooling:
        return read_pooling(self.skeleton)

    def check_reader(self) -> None:
        _ = self.reader, self.pooling

    def seq_len(self, request: int | None) -> int:
        seq_len = super().seq_len(request)
        return seq_len if request or self.modality != TEXT else min(seq_len, longest_text(self.skeleton) or seq_len)

    def own_records(self, record: Any) -> Sequence[Any]:
        return list(record) if isinstance(record, Pair) else [record]

    def outcome(self, output: Any, batch: Example) -> Tensor:
        return self.pooling(output)

    def compare(self, example: Example, found: Tensor, expected: Tensor) -> ScoredExample:
        vectors = normalize(torch.stack([found, expected]).double().cpu(), dim=1)
        return ScoredExample(example, max(0.0, 1 - float(vectors[0] @ vectors[1])), 1, vectors.float())

    def own_figures(self, scored: Sequence[ScoredExample]) -> Figures:
        found, expected = torch.stack([each.values for each in scored], 1)
        count = min(NEIGHBOURS, int(MOST_NEIGHBOURS_SHARE * len(scored)))
        kept = (_nearest(found, count) & _nearest(expected, count)).sum().item()
        return {
            "cosine": 1 - sum(each.loss for each in scored) / len(scored),
            "lowest_cosine": 1 - max(each.loss for each in scored),
            "neighbour_overlap": kept / (count * len(scored)) if count else None,
            "neighbours": count,
        }

    def data_caveats(self, figures: Figures) -> list[str]:
        return [*self.pooling.caveats, *super().data_caveats(figures)]
