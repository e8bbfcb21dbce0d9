"""Which of a conversation's tokens the assistant wrote."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ptq.calibrate.data.chats import Chat
from ptq.calibrate.data.encoding import Encoder, split_text
from ptq.util.text import shared_length

END_MARK = "\ue000"  # a private-use character


class AssistantToken(int):
    """An id that remembers who wrote it, through any cutting and joining of lists."""


class Window(NamedTuple):
    """A sequence to score."""

    tokens: Tensor
    by_assistant: Tensor  # bool, for each token


def to_window(tokens: Sequence[int] | Tensor) -> Window:
    ids = tokens.tolist() if isinstance(tokens, Tensor) else tokens
    return Window(torch.tensor(ids), torch.tensor([isinstance(token, AssistantToken) for token in ids]))


def _assistant_spans(chat: Chat, encoder: Encoder, text: str) -> list[range]:
    """In `text`, the rendered chat. Only each answer's end is marked, since a template may drop its reasoning."""
    answers = []
    messages = []
    for message in chat.messages:
        answer = "\n".join(encoder.texts_in(message["content"])).rstrip() if message["role"] == "assistant" else ""
        if answer:
            answers.append(answer)
            is_plain = isinstance(message["content"], str)
            message = message | {"content": answer + END_MARK + (message["content"][len(answer) :] if is_plain else "")}
        messages.append(message)
    if not answers:
        return []
    *pieces, rest = encoder.render(replace(chat, messages=messages)).split(END_MARK)
    if len(pieces) != len(answers) or "".join(pieces) + rest != text:
        return []  # the template rewrites its answers
    spans = []
    end = 0
    for piece, answer in zip(pieces, answers, strict=True):
        end += len(piece)
        shown = shared_length(piece[::-1], answer[::-1])
        spans.append(range(end - shown, end + 1))  # with the token that ends the turn
    return spans


def chat_tokens(chat: Chat, encoder: Encoder) -> Iterator[int]:
    """Only as much is tokenized as is read."""
    if not encoder.tokenizer.is_fast:  # it cannot tell where a token lies
        yield from encoder.chat_tokens(chat)
        return
    text = encoder.render(chat)
    spans = _assistant_spans(chat, encoder, text)
    offset = 0
    for piece in split_text(text):
        encoded = encoder.tokenizer(piece, add_special_tokens=False, verbose=False, return_offsets_mapping=True)
        for token, (start, end) in zip(encoded.input_ids, encoded.offset_mapping, strict=True):
            while spans and spans[0].stop <= offset + start:
                spans.pop(0)
            yield AssistantToken(token) if spans and spans[0].start < offset + end else token
        offset += len(piece)
