"""Rerankers, reward models and others that give a number: judged by whether they keep the original's order."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ptq.data.examples import Example
from ptq.tasks.by_example import ExampleTask, ScoredExample
from ptq.tasks.task import Figures


def _rivals(scored: Sequence[ScoredExample]) -> list[Tensor]:
    """The scores, as [2, examples, outputs], of each query's passages. If no query has two, of all examples."""
    sizes = Counter(each.example.group for each in scored)
    groups = defaultdict(list)
    for each in scored:
        groups[each.example.group if max(sizes.values()) > 1 else ""].append(each.values)
    return [torch.stack(values, 1) for values in groups.values() if len(values) > 1]


class Ordering(ExampleTask):
    name = "scores"
    has_kl = False
    kind_of_text = "text like what it will score: for a reranker, rows with a query and one or more passages"
    bounds = {"order_agreement": (0.99, 0.96, 0.9, 0.75), "score_error": (0.03, 0.12, 0.3, 0.7)}  # noqa: RUF012

    def outcome(self, output: Any, batch: Example) -> Tensor:
        return output.logits

    def compare(self, example: Example, found: Tensor, expected: Tensor) -> ScoredExample:
        return ScoredExample(
            example, float((found - expected).square().mean()), 1, torch.stack([found, expected]).cpu()
        )

    def own_figures(self, scored: Sequence[ScoredExample]) -> Figures:
        rivals = _rivals(scored)
        agreeing = pairs = 0
        for scores in rivals:
            found, expected = scores[:, :, None] > scores[:, None]
            agreeing += int((found & expected).sum())
            pairs += int(expected.sum())
        found, expected = torch.stack([each.values for each in scored], 1).double()
        spread = float(expected.var(0, correction=0).mean()) or 1.0
        figures: Figures = {
            "order_agreement": agreeing / pairs if pairs else None,
            "score_error": (float((found - expected).square().mean()) / spread) ** 0.5,
            "queries": len({each.example.group for each in scored} - {""}),
        }
        if len(rivals) > 1:
            figures["top_agreement"] = sum(torch.equal(*scores.argmax(1)) for scores in rivals) / len(rivals)
        return figures

    def data_caveats(self, figures: Figures) -> list[str]:
        found = super().data_caveats(figures)
        if not figures["queries"] and self.modality == "text" and not self.skeleton.is_decoder:
            found.append(
                "No pairs of texts were scored. If this is a reranker, give it rows with a query and passages."
            )
        return found
