"""Language models, with or without images: judged by the KL divergence of each next token."""

from collections.abc import Sequence
from functools import cached_property

import torch

from ptq.data.dataset import Dataset, dataset_title
from ptq.data.drawing import draw_sequences, evaluation_windows
from ptq.data.encoding import Encoder, check_token_ids, to_window
from ptq.data.image_chats import has_images, read_image_chats
from ptq.data.reading import first_of, read_records
from ptq.runtime.runnable import Runnable
from ptq.scoring.evidence import (
    Evidence,
    answer,
    built_in_prompts,
    kl_by_position,
    own_prompts,
    side_by_side,
    worst_passages,
)
from ptq.scoring.figures import all_windows, pooled_figures, score_texts, summarize_scores
from ptq.tasks.own_text import draw_own_text
from ptq.tasks.sight import WITH_IMAGES, Sight, image_token, score_with_images
from ptq.tasks.task import Draw, Figures, HeldOut, Samples, Scores, Task
from ptq.util.memo import Memo
from ptq.util.messages import PtqError
from ptq.util.numbers import counted

HELD_OUT_TOKENS = {"cpu": 2**12, "cuda": 2**15}  # of each dataset
CHECKED_CHARACTERS = 1000
FEWEST_TOKENS = 1000
NONSENSE_PERPLEXITY = 500
NONSENSE_SHARE = 0.25  # of the vocabulary's size, which is the perplexity of a guess


def _by_sight(by_dataset: Scores) -> tuple[Scores, Scores]:
    """Those without images, and those with."""
    with_images = {name: each for name, each in by_dataset.items() if name.endswith(WITH_IMAGES)}
    return {name: each for name, each in by_dataset.items() if name not in with_images}, with_images


class NextToken(Task):
    name = "next-token"

    @cached_property
    def encoder(self) -> Encoder:
        return Encoder(self.skeleton.source.load_tokenizer(), self.chat_options)

    def sight(self, dataset: Dataset, usual_split: str) -> Sight | None:
        """None unless the model sees images, and the dataset has some."""
        if image_token(self.skeleton) is None or not has_images(dataset, usual_split):
            return None
        return Sight(self.skeleton, self.encoder)

    def held_out_count(self, seq_len: int, device: torch.device) -> int:
        return max(2, HELD_OUT_TOKENS[device.type] // seq_len)

    def need_of_data(self) -> None:
        return None

    def check_reader(self) -> None:
        _ = self.encoder

    def check_dataset(self, dataset: Dataset, usual_split: str) -> None:
        if sight := self.sight(dataset, usual_split):
            sight.check(read_image_chats(dataset, usual_split))
        elif first_of(read_records(dataset, usual_split, CHECKED_CHARACTERS)) is None:
            raise PtqError(f"{dataset.name} holds no text. Pass a dataset that does, or --dataset self.")

    def draw(self, dataset: Dataset | None, wanted: Draw) -> tuple[Samples, HeldOut]:
        held_out: HeldOut
        if dataset is None:
            sequences, others = draw_own_text(self.skeleton, self.encoder, wanted)
            samples, held_out = Samples(sequences), {"self": list(map(to_window, others))}
        elif sight := self.sight(dataset, "train"):
            samples, held_out = sight.draw(dataset, wanted)
        else:
            sizes = (wanted.sequences, wanted.held_out, wanted.seq_len)
            sequences, windows = draw_sequences(dataset, self.encoder, *sizes, wanted.seed)
            samples, held_out = Samples(sequences), {dataset.label: windows}
        check_token_ids(samples.sequences, self.skeleton.vocabulary_size)
        self._check_held_out(held_out)
        return samples, held_out

    def _check_held_out(self, held_out: HeldOut) -> HeldOut:
        texts, _ = _by_sight(held_out)
        check_token_ids([window.tokens for each in texts.values() for window in each], self.skeleton.vocabulary_size)
        return held_out

    def read_held_out(self, dataset: Dataset, wanted: Draw) -> HeldOut:
        if sight := self.sight(dataset, "test"):
            return self._check_held_out(sight.read_held_out(dataset, wanted))
        windows = evaluation_windows(dataset, self.encoder, wanted.seq_len, wanted.held_out)
        return self._check_held_out({dataset.label: windows})

    def score(
        self,
        models: Sequence[Runnable],
        reference: Runnable,
        held_out: HeldOut,
        batch_tokens: int,
        memo: Memo | None = None,
    ) -> list[Scores]:
        texts, chats = _by_sight(held_out)
        scores = score_texts(models, reference, texts, batch_tokens, memo)
        for name, windows in chats.items():
            for own, scored in zip(scores, score_with_images(models, reference, windows), strict=True):
                own[name] = scored
        return scores

    def summarize(self, model: Runnable, scores: Scores) -> Figures:
        figures = summarize_scores(model, scores)
        texts, chats = _by_sight(scores)
        figures |= {"task": self.name, "loss": figures["kl"]}
        if chats:
            figures["dataset"] = " and ".join(texts)
            figures["kl_with_images"] = pooled_figures("", all_windows(chats))["kl"]
            figures["kl_without_images"] = pooled_figures("", all_windows(texts))["kl"]
        return figures

    def data_caveats(self, figures: Figures) -> list[str]:
        found = []
        if self.skeleton.is_multimodal and "kl_with_images" not in figures:
            found.append("No image or sound was scored: the verdict is of text alone.")
        for each in figures["datasets"]:
            name = dataset_title(each["dataset"])
            if each["tokens"] < FEWEST_TOKENS:
                found.append(f"Only {counted(each['tokens'], 'token')} of {name} were scored: too few to rely on.")
            if each["reference_perplexity"] > min(NONSENSE_PERPLEXITY, NONSENSE_SHARE * self.skeleton.vocabulary_size):
                found.append(
                    f"The original itself scores a perplexity of {each['reference_perplexity']:,.0f} on {name}, so "
                    "agreeing with it there says little. Check the model, its tokenizer and the text."
                )
        return found

    def own_prompts(self, held_out: HeldOut) -> list[list[int]]:
        return own_prompts(_by_sight(held_out)[0])

    def evidence(
        self, held_out: HeldOut, scores: Scores, models: Sequence[Runnable], memo: Memo
    ) -> tuple[Evidence, Evidence]:
        tokenizer = self.encoder.tokenizer
        own = self.own_prompts(held_out)[:1]
        answers = []
        if models:
            prompts = own + built_in_prompts(self.encoder)[len(own) :]
            original, quantized = models
            expected = memo.get(("answers", original.skeleton.dtype, prompts), lambda: answer(original, prompts))
            triples = zip(prompts, expected, answer(quantized, prompts), strict=True)
            answers = [side_by_side(tokenizer, *triple) for triple in triples]
        windows = all_windows(scores)
        evidence = Evidence(kl_by_position(windows), worst_passages(windows, tokenizer), answers)

        public = Evidence(evidence.by_position, [], [])
        are_options_plain = all(isinstance(value, int | float | None) for value in self.chat_options.values())
        if are_options_plain:  # or else the template has put their text into every prompt
            passages = worst_passages(scores.get("self", []), tokenizer)
            public = public._replace(passages=passages, answers=answers[len(own) :])
        return evidence, public
