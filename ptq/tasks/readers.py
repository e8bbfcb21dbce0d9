"""From a dataset's records to a model's examples, for each kind of input."""

from collections.abc import Generator, Mapping
from itertools import islice
from typing import Any

import torch

from ptq.data.chats import Chat
from ptq.data.dataset import Dataset
from ptq.data.drawing import CHARACTERS_PER_TOKEN
from ptq.data.encoding import Encoder, check_token_ids
from ptq.data.examples import Example
from ptq.data.media import IMAGE, Media, load_audio, load_image
from ptq.data.records import Record
from ptq.data.whole_records import Pair, read_media, read_texts
from ptq.model.modality import load_preprocessor, modality_of, preprocess
from ptq.model.skeleton import Skeleton

TITLE_CHARACTERS = 160


class TextReader:
    def __init__(self, skeleton: Skeleton, chat_options: Mapping[str, Any]) -> None:
        self.skeleton = skeleton
        self.encoder = Encoder(load_preprocessor(skeleton), chat_options)

    def read(self, dataset: Dataset, usual_split: str) -> Generator[Record | Pair, None, None]:
        return read_texts(dataset, usual_split)

    def text_of(self, chat: Chat, roles: tuple[str, ...] | None = None) -> str:
        messages = [message for message in chat.messages if roles is None or message["role"] in roles]
        return "\n\n".join(text for message in messages for text in self.encoder.texts_in(message["content"]))

    def encode(self, record: Record | Pair, seq_len: int) -> Example:
        """A long text is cut, as the model's users would cut it."""
        tokenizer = self.encoder.tokenizer
        limit = min(seq_len, tokenizer.model_max_length)
        if isinstance(record, Chat):
            record = (
                list(islice(self.encoder.chat_tokens(record), limit)) if self.encoder.template else self.text_of(record)
            )
        if isinstance(record, list):
            tensors = {"input_ids": torch.tensor([record[:limit]])}
            check_token_ids(tensors.values(), self.skeleton.vocabulary_size)
            title = tokenizer.decode(record[:limit])
        else:
            texts = [text[: CHARACTERS_PER_TOKEN * limit] for text in ([record] if isinstance(record, str) else record)]
            tensors = dict(tokenizer(*texts, truncation=True, max_length=limit, return_tensors="pt"))
            title = " | ".join(texts)
        group = record.first if isinstance(record, Pair) else ""
        return Example(tensors, tensors["input_ids"].shape[1], title[:TITLE_CHARACTERS], group)


class MediaReader:
    def __init__(self, skeleton: Skeleton) -> None:
        self.modality = modality_of(skeleton)
        self.preprocessor = load_preprocessor(skeleton)

    def read(self, dataset: Dataset, usual_split: str) -> Generator[Media, None, None]:
        return read_media(dataset, usual_split, self.modality)

    def encode(self, record: Media, seq_len: int) -> Example:
        value = load_image(record) if self.modality == IMAGE else load_audio(record, self.preprocessor.sampling_rate)
        return Example(preprocess(self.preprocessor, self.modality, value), seq_len, record.title)
