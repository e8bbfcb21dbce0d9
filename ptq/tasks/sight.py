"""A language model's chats with images: drawing them, and scoring the text that follows the images."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import islice

import torch

from ptq.data.chats import Chat
from ptq.data.dataset import Dataset
from ptq.data.drawing import in_pieces, to_sequences
from ptq.data.encoding import Encoder, Window, to_window
from ptq.data.examples import Example
from ptq.data.image_chats import encode_image_chat, images_in, read_image_chats, without_images
from ptq.data.records import Record
from ptq.data.whole_records import draw_records
from ptq.model.architecture import position_limit
from ptq.model.skeleton import Skeleton
from ptq.runtime.runnable import Runnable, make_runnable
from ptq.runtime.sampler_model import SamplerModel
from ptq.scoring.figures import Scored, run_blocks, score_window
from ptq.tasks.generation import write_greedily
from ptq.tasks.task import Draw, HeldOut, Samples
from ptq.util.messages import PtqError, note, progress, require, without_notes
from ptq.util.numbers import counted

WITH_IMAGES = ", with images"  # ends the name under which a dataset's chats with images are scored
CALIBRATION_SHARE = 0.5  # of the solver's tokens, which chats with images get besides the text
HELD_OUT_FACTOR = 2  # most of a chat's tokens are its images', and are not scored
FEWEST_TOKENS_OF_CHAT = 64
ANSWER_TOKENS = 64
MOST_TOKENS = 2**14  # of one chat


def image_token(skeleton: Skeleton) -> int | None:
    """None unless the model sees images."""
    return getattr(skeleton.model.config, "image_token_id", None) if skeleton.is_multimodal else None


def _first_image(record: Record) -> object:
    """Questions about one picture stay together."""
    return next(iter(images_in(record)), record)


def _awaits_answer(chat: Chat) -> bool:
    return chat.messages[-1]["role"] != "assistant"


class Sight:
    def __init__(self, skeleton: Skeleton, encoder: Encoder) -> None:
        require("PIL.Image", "Reading images", "pillow")
        self.skeleton = skeleton
        self.encoder = encoder
        self.processor = skeleton.source.load_processor("AutoProcessor")
        if not encoder.template or not hasattr(self.processor, "image_processor"):
            raise PtqError(f"{skeleton.source.name} has no processor with a chat template for images. Pass text alone.")
        self.processor.chat_template = self.processor.chat_template or encoder.tokenizer.chat_template

    def encode(self, chat: Chat) -> Example:
        example = encode_image_chat(self.processor, chat, self.encoder.chat_options)
        limit = min(MOST_TOKENS, position_limit(self.skeleton.model) or MOST_TOKENS)
        if example.length > limit:
            raise PtqError(f"{chat.place} takes {example.length:,} tokens, over the limit of {limit:,}. Shorten it.")
        if image_token(self.skeleton) not in example.tensors["input_ids"]:
            raise PtqError(f"The model's chat template leaves the images of {chat.place} out. Pass text alone.")
        return example

    def check(self, records: Generator[Record, None, None]) -> None:
        with without_notes(), closing(records):
            self.encode(next(record for record in records if isinstance(record, Chat) and images_in(record)))

    def _until_tokens(self, records: Sequence[Record], tokens: int) -> Iterator[tuple[int, Example]]:
        """The first chats with images, each with its index."""
        for index, record in enumerate(records):
            if tokens > 0 and isinstance(record, Chat) and images_in(record):
                example = self.encode(record)
                tokens -= example.length + ANSWER_TOKENS * _awaits_answer(record)
                yield index, example

    def _answer(self, examples: Sequence[Example], wanted: Draw) -> list[str]:
        """The original's answers, or none if it does not fit in memory."""
        if examples and not SamplerModel(self.skeleton, wanted.device, wanted.memory_limit).fits(None):
            note("Some chats end with a question, and stay so: the model is too large to answer them.")
            return []
        model = make_runnable(self.skeleton.source, wanted.device, self.skeleton.dtype)
        written = write_greedily(model, examples, ANSWER_TOKENS, "Describing images")
        pairs = zip(written, examples, strict=True)
        return [
            self.encoder.tokenizer.decode(tokens[each.length :], skip_special_tokens=True) for tokens, each in pairs
        ]

    def _examples(self, records: Sequence[Record], tokens: int, wanted: Draw) -> tuple[list[Example], list[Record]]:
        """Also returns all the records without their images. A chat that ends with a question gets an answer."""
        examples = dict(self._until_tokens(records, tokens))
        chats = {
            index: record for index, record in enumerate(records) if index in examples and isinstance(record, Chat)
        }
        unanswered = [index for index, chat in chats.items() if _awaits_answer(chat)]
        answers = self._answer([examples[index] for index in unanswered], wanted)
        for index, text in zip(unanswered, answers, strict=False):
            reply = {"role": "assistant", "content": [{"type": "text", "text": text.strip()}]}
            chats[index] = replace(chats[index], messages=[*chats[index].messages, reply])
            examples[index] = self.encode(chats[index])
        return list(examples.values()), [without_images(chats.get(index, each)) for index, each in enumerate(records)]

    def _sequences(self, records: Sequence[Record], seq_len: int) -> Iterator[list[int]]:
        return to_sequences(in_pieces(map(self.encoder.as_served, records), seq_len), self.encoder, seq_len)

    def _window(self, example: Example) -> Window:
        """From the last token of its images on."""
        (tokens,) = example.tensors["input_ids"]
        start = int((tokens == image_token(self.skeleton)).nonzero()[-1])
        return to_window(tokens[start:])._replace(example=example)

    def _held_out(self, dataset: Dataset, records: Sequence[Record], wanted: Draw) -> HeldOut:
        tokens = wanted.held_out * wanted.seq_len
        examples, texts = self._examples(records, HELD_OUT_FACTOR * tokens, wanted)
        windows = []
        for sequence in self._sequences(texts, wanted.seq_len):
            if tokens > 0:
                windows.append(to_window(sequence))
            tokens -= len(sequence)
        with_images = [window for window in map(self._window, examples) if len(window.tokens) > 1]
        return {dataset.label: windows, dataset.label + WITH_IMAGES: with_images}

    def draw(self, dataset: Dataset, wanted: Draw) -> tuple[Samples, HeldOut]:
        per_sample = max(1, wanted.seq_len // FEWEST_TOKENS_OF_CHAT)
        counts = (wanted.sequences * per_sample, HELD_OUT_FACTOR * wanted.held_out * per_sample)
        records, others = draw_records(read_image_chats(dataset, "train"), dataset, *counts, wanted.seed, _first_image)
        examples, texts = self._examples(records, int(CALIBRATION_SHARE * wanted.samples * wanted.seq_len), wanted)
        sequences = list(map(torch.tensor, islice(self._sequences(texts, wanted.seq_len), wanted.sequences)))
        if examples:
            note(f"Drew {counted(len(examples), 'chat')} with images at random from {dataset.name}, and text besides.")
        return Samples(sequences, examples), self._held_out(dataset, others, wanted)

    def read_held_out(self, dataset: Dataset, wanted: Draw) -> HeldOut:
        count = HELD_OUT_FACTOR * wanted.held_out * max(1, wanted.seq_len // FEWEST_TOKENS_OF_CHAT)
        records, _ = draw_records(read_image_chats(dataset, "test"), dataset, count, 0, wanted.seed, _first_image)
        return {name: windows for name, windows in self._held_out(dataset, records, wanted).items() if windows}


def score_with_images(models: Sequence[Runnable], reference: Runnable, windows: Sequence[Window]) -> list[list[Scored]]:
    """For each model, the scores of each window."""
    examples = [window.example for window in windows if window.example]
    found = []
    steps = sum(model.skeleton.depth for model in (reference, *models))
    with torch.no_grad(), progress(None, "Scoring with images", steps * len(examples)) as bar:
        original = run_blocks(reference, examples, bar)
        for model in models:
            streams = (run_blocks(model, examples, bar), original)
            scored = []
            for index, window in enumerate(windows):
                length = len(window.tokens)
                outputs = [stream.model_output(stream.batches[index], logits_to_keep=length) for stream in streams]
                logits = [output.logits[0, -length:] for output in outputs]
                scored.append(Scored(window, score_window(window.tokens.to(model.device), logits)))
            found.append(scored)
    return found
