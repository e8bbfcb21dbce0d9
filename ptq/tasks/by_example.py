"""What all tasks share in which one record is one example, and the model's outputs for it are compared."""

import math
import statistics
from abc import abstractmethod
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from ptq.data.dataset import Dataset, dataset_title
from ptq.data.examples import Example, batch_indices, join_examples, until_tokens
from ptq.data.media import AUDIO, IMAGE
from ptq.data.reading import first_of
from ptq.data.whole_records import Pair, draw_records
from ptq.model.modality import TEXT, modality_of
from ptq.model.stream import Stream
from ptq.runtime.runnable import Runnable
from ptq.runtime.sampling import can_sample
from ptq.scoring.evidence import PASSAGES, Evidence, Passage
from ptq.scoring.figures import HIDDEN_STATE_BYTES, all_windows, placement, run_blocks
from ptq.tasks.own_text import draw_own_text
from ptq.tasks.readers import MediaReader, TextReader
from ptq.tasks.task import Draw, Figures, HeldOut, Samples, Scores, Task
from ptq.util.devices import dtype_name
from ptq.util.memo import Memo
from ptq.util.messages import PtqError, note, progress
from ptq.util.numbers import counted

HELD_OUT = {TEXT: 256, IMAGE: 128, AUDIO: 32}  # on a CPU
GPU_FACTOR = 4
FEWEST_EXAMPLES = 32  # to rely on
SHORT_TEXT = 8  # tokens, to size what is kept of a large dataset
USUAL_TEXT = 64  # tokens; what a model writes for itself is cut to this for validation
NOUNS = {TEXT: "text", IMAGE: "image", AUDIO: "sound"}
KINDS_OF_DATA = {
    IMAGE: "images: a folder of them, or rows with an image column",
    AUDIO: "sound: a folder of files, or rows with an audio column",
}


class ScoredExample(NamedTuple):
    example: Example
    total_loss: float
    positions: int  # that the loss is summed over
    values: Tensor  # whatever else the task's figures need
    transcripts: tuple[str, str] = ("", "")  # the original's and the model's, if they write any

    @property
    def loss(self) -> float:
        return self.total_loss / self.positions


def _group_of(record: Any) -> object:
    return record.first if isinstance(record, Pair) else record


def divergences(logits: Tensor, reference_logits: Tensor) -> Tensor:
    """The KL at each position."""
    log_p, log_q = (each.log_softmax(-1, torch.float64) for each in (reference_logits, logits))
    return torch.where(log_p.isneginf(), 0, log_p.exp() * (log_p - log_q)).sum(-1)


class ExampleTask(Task):
    kind_of_text: ClassVar[str] = "text like the model's own inputs: a line or a row for each"

    @abstractmethod
    def outcome(self, output: Any, batch: Example) -> Tensor:
        """What is compared of the model's output, with the batch's axis first."""

    @abstractmethod
    def compare(self, example: Example, found: Tensor, expected: Tensor) -> ScoredExample:
        """Of one example's outcomes, in float32."""

    @abstractmethod
    def own_figures(self, scored: Sequence[ScoredExample]) -> Figures: ...

    def own_records(self, record: Any) -> Sequence[Any]:
        """What the model would be given of a dataset's record."""
        return [record]

    def completed(self, examples: list[Example], wanted: Draw) -> list[Example]:
        """With any inputs that no dataset has."""
        return examples

    @cached_property
    def modality(self) -> str:
        return modality_of(self.skeleton)

    @cached_property
    def reader(self) -> Any:
        return TextReader(self.skeleton, self.chat_options) if self.modality == TEXT else MediaReader(self.skeleton)

    def seq_len(self, request: int | None) -> int:
        return super().seq_len(request) if self.modality == TEXT else self.example_tokens

    def held_out_count(self, seq_len: int, device: torch.device) -> int:
        return HELD_OUT[self.modality] * (GPU_FACTOR if device.type == "cuda" else 1)

    def held_out_tokens(self, seq_len: int, device: torch.device) -> int:
        return super().held_out_tokens(min(seq_len, USUAL_TEXT) if self.modality == TEXT else seq_len, device)

    def need_of_data(self) -> str | None:
        if can_sample(self.skeleton):
            return None
        kind = KINDS_OF_DATA.get(self.modality, self.kind_of_text)
        return f"{self.skeleton.source.name} cannot write its own data. Give --dataset some {kind}."

    def check_reader(self) -> None:
        _ = self.reader

    def _records(self, dataset: Dataset, usual_split: str) -> Generator[Any, None, None]:
        is_empty = True
        with closing(self.reader.read(dataset, usual_split)) as records:
            for record in records:
                is_empty = False
                yield from self.own_records(record)
        if is_empty:
            kind = KINDS_OF_DATA.get(self.modality, self.kind_of_text)
            raise PtqError(f"{dataset.name} holds no {NOUNS[self.modality]}. Give --dataset some {kind}.")

    def check_dataset(self, dataset: Dataset, usual_split: str) -> None:
        self.reader.encode(first_of(self._records(dataset, usual_split)), self.seq_len(None))

    def _encode(self, records: Sequence[Any], seq_len: int) -> Iterator[Example]:
        """A record that is there twice counts once."""
        for record in progress({repr(record): record for record in records}.values(), "Reading examples"):
            if (example := self.reader.encode(record, seq_len)).length:
                yield example

    def _own_text(self, wanted: Draw) -> tuple[list[list[int]], list[list[int]]]:
        length = min(USUAL_TEXT, wanted.seq_len)
        whole = replace(wanted, held_out=math.ceil(wanted.held_out / (wanted.seq_len // length)))
        sequences, others = draw_own_text(self.skeleton, self.reader.encoder, whole)
        pieces = [piece.tolist() for sequence in others for piece in sequence.split(length)]
        return [sequence.tolist() for sequence in sequences], pieces[: wanted.held_out]

    def draw(self, dataset: Dataset | None, wanted: Draw) -> tuple[Samples, HeldOut]:
        tokens = wanted.samples * wanted.seq_len
        if dataset is None:
            records, others = self._own_text(wanted)
        else:
            count = math.ceil(tokens / SHORT_TEXT) if self.modality == TEXT else wanted.samples
            all_records = self._records(dataset, "train")
            records, others = draw_records(all_records, dataset, count, wanted.held_out, wanted.seed, _group_of)
        examples = until_tokens(self._encode(records, wanted.seq_len), tokens)
        if dataset and examples:
            drawn = f"{counted(len(examples), NOUNS[self.modality])} at random from {dataset.name}"
            is_short = sum(example.length for example in examples) < tokens
            note(f"Drew {drawn}{', which has no more' if is_short else ''}, such as {examples[0].title!r}.")
        both = self.completed([*examples, *self._encode(others, wanted.seq_len)], wanted)
        return Samples(examples=both[: len(examples)]), {dataset.label if dataset else "self": both[len(examples) :]}

    def read_held_out(self, dataset: Dataset, wanted: Draw) -> HeldOut:
        records, _ = draw_records(self._records(dataset, "test"), dataset, wanted.held_out, 0, wanted.seed, _group_of)
        return {dataset.label: self.completed(list(self._encode(records, wanted.seq_len)), wanted)}

    def _outcomes(self, stream: Stream) -> Iterator[Tensor]:
        for batch in stream.batches:
            outcome = self.outcome(stream.model_output(batch), batch.inputs).float()
            if outcome.isnan().any():
                dtype = dtype_name(stream.skeleton.dtype)
                raise PtqError(f"The outputs are not finite in {dtype}. Check the weights, or try --dtype bfloat16.")
            yield from outcome

    def _passes(self, examples: Sequence[Example], batch_tokens: int, dtype: torch.dtype) -> Iterator[list[list[int]]]:
        """Batches of indices, as many as may wait between two blocks."""
        if self.skeleton.is_decoder and self.skeleton.text_config.pad_token_id is None:
            batch_tokens = 1  # its head would not look for the last token of several texts
        room = HIDDEN_STATE_BYTES // (self.skeleton.hidden_size() * dtype.itemsize * len(self.skeleton.stacks))
        batches: list[list[int]] = []
        tokens = 0
        for indices in batch_indices(examples, batch_tokens):
            if tokens >= room:
                yield batches
                batches, tokens = [], 0
            batches.append(indices)
            tokens += sum(examples[index].length for index in indices)
        yield batches

    @torch.no_grad()
    def score_examples(
        self, models: Sequence[Runnable], reference: Runnable, examples: Sequence[Example], batch_tokens: int
    ) -> list[list[ScoredExample]]:
        found: list[dict[int, ScoredExample]] = [{} for _ in models]
        steps = sum(model.skeleton.depth for model in (reference, *models))
        with progress(None, "Scoring", steps * len(examples)) as bar:
            for groups in self._passes(examples, batch_tokens, reference.skeleton.dtype):
                batches = [join_examples([examples[index] for index in indices]) for indices in groups]
                order = [index for indices in groups for index in indices]
                original = run_blocks(reference, batches, bar)
                for model, scored in zip(models, found, strict=True):
                    outcomes = map(self._outcomes, (run_blocks(model, batches, bar), original))
                    for index, own, expected in zip(order, *outcomes, strict=True):
                        if own.shape != expected.shape:
                            names = f"{model.skeleton.source.name} and {reference.skeleton.source.name}"
                            raise PtqError(f"{names} have outputs of different sizes, so they cannot be compared.")
                        scored[index] = self.compare(examples[index], own, expected)
        return [[scored[index] for index in range(len(examples))] for scored in found]

    def score(
        self,
        models: Sequence[Runnable],
        reference: Runnable,
        held_out: HeldOut,
        batch_tokens: int,
        memo: Memo | None = None,
    ) -> list[Scores]:
        return [
            {name: [next(scored) for _ in examples] for name, examples in held_out.items()}
            for scored in map(iter, self.score_examples(models, reference, all_windows(held_out), batch_tokens))
        ]

    def _figures(self, name: str, scored: Sequence[ScoredExample]) -> Figures:
        loss = sum(each.total_loss for each in scored) / sum(each.positions for each in scored)
        figures = {"dataset": name, "examples": len(scored), "loss": loss}
        if self.has_kl:
            losses = [each.loss for each in scored]
            error = statistics.stdev(losses) / math.sqrt(len(losses)) if len(losses) > 1 else None
            figures |= {"kl": loss, "kl_standard_error": error}
        return figures | self.own_figures(scored)

    def summarize(self, model: Runnable, scores: Scores) -> Figures:
        datasets = [self._figures(name, scored) for name, scored in scores.items()]
        figures = self._figures(" and ".join(scores), all_windows(scores))
        return {"task": self.name, **figures, **placement(model), "datasets": datasets}

    def data_caveats(self, figures: Figures) -> list[str]:
        counts = {dataset_title(each["dataset"]): each["examples"] for each in figures["datasets"]}
        few = {name: counted(count, "example") for name, count in counts.items() if count < FEWEST_EXAMPLES}
        return [f"Only {count} of {name} were scored: too few to rely on." for name, count in few.items()]

    def evidence(
        self, held_out: HeldOut, scores: Scores, models: Sequence[Runnable], memo: Memo
    ) -> tuple[Evidence, Evidence]:
        worst = sorted(all_windows(scores), key=lambda each: -each.loss)[:PASSAGES]
        passages = [Passage("", [(each.example.title, each.loss)], each.loss) for each in worst]
        return Evidence([], passages, []), Evidence([], [], [])
