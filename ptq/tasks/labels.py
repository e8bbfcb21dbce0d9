"""Classifiers and taggers: judged by how often they give the original's label, and by the KL over the labels."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ptq.data.examples import Example
from ptq.tasks.by_example import ExampleTask, ScoredExample, divergences
from ptq.tasks.task import KL_BOUNDS, Draw, Figures
from ptq.util.messages import PtqError

AGREEMENT_BOUNDS = (0.99, 0.95, 0.88, 0.7)
# Most of these models' labels say that there is nothing: no entity, or no letter.
WITH_BACKGROUND = ("AutoModelForTokenClassification", "AutoModelForCTC")
MASK_EVERY = 7


class Labels(ExampleTask):
    name = "labels"
    bounds = {"kl": KL_BOUNDS, "label_agreement": AGREEMENT_BOUNDS, "rare_label_agreement": AGREEMENT_BOUNDS}  # noqa: RUF012

    @property
    def is_multi_label(self) -> bool:
        config = self.skeleton.model.config
        return config.problem_type == "multi_label_classification"

    def outcome(self, output: Any, batch: Example) -> Tensor:
        """[examples, positions, labels]"""
        if hasattr(output, "start_logits"):  # the labels are then the places where an answer may start and end
            return torch.stack([output.start_logits, output.end_logits], 1)
        logits = output.logits
        if self.is_multi_label or logits.shape[-1] == 1:
            logits = torch.stack([torch.zeros_like(logits), logits], -1)
        return logits.reshape(len(logits), -1, logits.shape[-1])

    def compare(self, example: Example, found: Tensor, expected: Tensor) -> ScoredExample:
        labels = torch.stack([found.argmax(-1), expected.argmax(-1)]).cpu()
        return ScoredExample(example, float(divergences(found, expected).sum()), len(found), labels)

    def own_figures(self, scored: Sequence[ScoredExample]) -> Figures:
        found, expected = labels = torch.cat([each.values for each in scored], 1)
        agrees = (found == expected).double()
        figures: Figures = {"label_agreement": agrees.mean().item()}
        if self.is_multi_label or self.skeleton.auto_class in WITH_BACKGROUND:
            is_rare = (labels != expected.mode().values).any(0)
            figures["rare_label_agreement"] = agrees[is_rare].mean().item() if is_rare.any() else None
        return figures


class MaskedTokens(Labels):
    """The labels are the tokens behind masks. Any other token would only be copied."""

    name = "masked-tokens"
    bounds = {"kl": KL_BOUNDS}  # noqa: RUF012

    def check_reader(self) -> None:
        if self.reader.encoder.tokenizer.mask_token_id is None:
            raise PtqError(f"{self.skeleton.source.name} fills in masks, but its tokenizer has no mask token.")

    @staticmethod
    def _masked(length: int) -> slice:
        """Without a special token at either end, if the text has any other."""
        return slice(min(MASK_EVERY // 2, (length - 1) // 2), max(1, length - 1), MASK_EVERY)

    def completed(self, examples: list[Example], wanted: Draw) -> list[Example]:
        for example in examples:
            example.tensors["input_ids"][:, self._masked(example.length)] = self.reader.encoder.tokenizer.mask_token_id
        return examples

    def outcome(self, output: Any, batch: Example) -> Tensor:
        return output.logits[:, self._masked(batch.length)]
