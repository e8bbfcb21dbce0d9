"""Encoder-decoders: judged by the decoder's KL on the original's own output, and by how far the two outputs differ."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ptq.data.chats import Chat
from ptq.data.examples import Example
from ptq.data.whole_records import Pair
from ptq.model.architecture import position_limit
from ptq.model.modality import TEXT
from ptq.runtime.runnable import Runnable, make_runnable
from ptq.scoring.evidence import Evidence
from ptq.scoring.figures import all_windows
from ptq.tasks.by_example import ExampleTask, ScoredExample, divergences
from ptq.tasks.generation import write_greedily
from ptq.tasks.task import KL_BOUNDS, Draw, Figures, HeldOut, Scores
from ptq.util.memo import Memo
from ptq.util.numbers import shared_length

MOST_TOKENS = 128  # that the decoder writes for an example
FEWEST_SAMPLES = {"cpu": 64, "cuda": 256}  # the encoder gets many tokens of each, but the decoder few
WORD_ERROR_BOUNDS = (0.01, 0.05, 0.15, 0.5)
WRITTEN = "decoder_input_ids"


def edit_distance(first: Sequence[str], second: Sequence[str]) -> int:
    row = list(range(len(second) + 1))
    for count, word in enumerate(first, 1):
        above, row = row, [count]
        for index, other in enumerate(second):
            row.append(min(above[index] + (word != other), above[index + 1] + 1, row[index] + 1))
    return row[-1]


class SequenceToSequence(ExampleTask):
    name = "sequence-to-sequence"
    kind_of_text = "text like its prompts: a line or a row for each"

    @cached_property
    def bounds(self) -> dict[str, Sequence[float]]:  # type: ignore[override]
        """A sound or a picture has one right transcript. Two answers to a prompt may differ, and both be good."""
        return {"kl": KL_BOUNDS} | ({} if self.modality == TEXT else {"word_error_rate": WORD_ERROR_BOUNDS})

    @cached_property
    def tokenizer(self) -> Any:
        return self.skeleton.source.load_tokenizer()

    def check_reader(self) -> None:
        _ = self.reader, self.tokenizer

    def fewest_samples(self, device: torch.device) -> int:
        return FEWEST_SAMPLES[device.type]

    def own_records(self, record: Any) -> Sequence[Any]:
        if isinstance(record, Chat):
            return [self.reader.text_of(record, ("system", "user"))]
        return ["\n\n".join(record) if isinstance(record, Pair) else record]

    def _write(self, model: Runnable, examples: Sequence[Example], label: str) -> list[Tensor]:
        most = min(MOST_TOKENS, (position_limit(model.skeleton.model) or 2 * MOST_TOKENS) // 2)
        inputs = [{name: tensor for name, tensor in each.tensors.items() if name != WRITTEN} for each in examples]
        prompts = [replace(example, tensors=tensors) for example, tensors in zip(examples, inputs, strict=True)]
        return write_greedily(model, prompts, most, label)

    def completed(self, examples: list[Example], wanted: Draw) -> list[Example]:
        original = make_runnable(self.skeleton.source, wanted.device, self.skeleton.dtype)
        written = self._write(original, examples, "Running the original")
        return [each.with_tensors(**{WRITTEN: tokens[None]}) for each, tokens in zip(examples, written, strict=True)]

    def outcome(self, output: Any, batch: Example) -> Tensor:
        return output.logits

    def compare(self, example: Example, found: Tensor, expected: Tensor) -> ScoredExample:
        agrees = (found.argmax(-1) == expected.argmax(-1)).cpu()
        return ScoredExample(example, float(divergences(found, expected).sum()), len(found), agrees)

    def _text(self, tokens: Tensor) -> str:
        return str(self.tokenizer.decode(tokens, skip_special_tokens=True)).strip()

    def score_examples(
        self, models: Sequence[Runnable], reference: Runnable, examples: Sequence[Example], batch_tokens: int
    ) -> list[list[ScoredExample]]:
        originals = [self._text(example.tensors[WRITTEN][0]) for example in examples]
        found = []
        for model, scored in zip(
            models, super().score_examples(models, reference, examples, batch_tokens), strict=True
        ):
            transcripts = zip(originals, map(self._text, self._write(model, examples, "Writing")), strict=True)
            found.append([each._replace(transcripts=pair) for each, pair in zip(scored, transcripts, strict=True)])
        return found

    def own_figures(self, scored: Sequence[ScoredExample]) -> Figures:
        words = [[text.split() for text in each.transcripts] for each in scored]
        distances = [edit_distance(original, own) for original, own in words]
        return {
            "tokens": sum(each.positions for each in scored),
            "top1_agreement": torch.cat([each.values for each in scored]).double().mean().item(),
            "word_error_rate": sum(distances) / max(1, sum(len(original) for original, _ in words)),
            "identical_share": distances.count(0) / len(scored),
        }

    def evidence(
        self, held_out: HeldOut, scores: Scores, models: Sequence[Runnable], memo: Memo
    ) -> tuple[Evidence, Evidence]:
        own, public = super().evidence(held_out, scores, models, memo)
        worst = max(all_windows(scores), key=lambda each: each.total_loss)
        original, answer = ([f"{word} " for word in text.split()] for text in worst.transcripts)
        first_difference = None if original == answer else shared_length(original, answer)
        shown = {"prompt": worst.example.title, "original": original, "answer": answer}
        return own._replace(answers=[shown | {"first_difference": first_difference}]), public
