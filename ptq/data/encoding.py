"""Records to token ids, as a server would encode them, and which of those the assistant wrote."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ptq.data.chats import Chat, Message
from ptq.data.examples import Example
from ptq.util.messages import PtqError, first_line, note
from ptq.util.numbers import shared_length

MARKER = "ptq-marker"
TEXT_PART_TYPES = ("text", "input_text", "output_text")
# A tokenizer takes some 150 bytes for each character, so a longer text is tokenized in pieces.
MAX_PIECE_CHARACTERS = 2**15
END_MARK = "\ue000"  # a private-use character


def split_text(text: str) -> Iterator[str]:
    """Pieces that end after a line, or else before a space, where tokens end too."""
    start = 0
    while len(text) - start > MAX_PIECE_CHARACTERS:
        limit = start + MAX_PIECE_CHARACTERS
        earliest = limit - MAX_PIECE_CHARACTERS // 2
        end = text.rfind("\n", earliest, limit) + 1 or text.rfind(" ", earliest, limit)
        if end < earliest:
            end = limit
        yield text[start:end]
        start = end
    yield text[start:]


def check_token_ids(sequences: Iterable[Tensor], vocabulary: int, what: str = "The data") -> None:
    for sequence in sequences:
        if sequence.min() < 0 or sequence.max() >= vocabulary:
            raise PtqError(
                f"{what} has token ids outside the model's embeddings, 0 to {vocabulary - 1}. "
                "Check that the tokenizer and the chat template belong to this model."
            )


class Encoder:
    def __init__(self, tokenizer: Any, chat_options: Mapping[str, Any] | None = None) -> None:
        """`chat_options` are variables of the template, such as enable_thinking."""
        self.tokenizer = tokenizer
        templates = tokenizer.chat_template or ""
        lacks_default = isinstance(templates, dict) and "default" not in templates
        self.template = "" if lacks_default else str(templates)
        self.chat_options = dict(chat_options or {})
        self.noted: set[str] = set()
        for name in self.chat_options:
            if name not in self.template:
                raise PtqError(f"The model's chat template has no variable {name!r}, so that option would do nothing.")

    def note_once(self, message: str) -> None:
        if message not in self.noted:
            self.noted.add(message)
            note(message)

    def encode(self, text: str) -> list[int]:
        """Without special tokens of the tokenizer's own."""
        return list(self.tokenizer(text, add_special_tokens=False, verbose=False).input_ids)

    @cached_property
    def opening(self) -> list[int]:
        """What the tokenizer puts ahead of any text: usually the BOS token, or nothing."""
        whole = list(self.tokenizer("a").input_ids)
        bare = self.encode("a")
        starts = [start for start in range(len(whole)) if whole[start : start + len(bare)] == bare]
        return whole[: starts[0]] if starts else []

    def _apply_template(self, chat: Chat, messages: list[Message], add_generation_prompt: bool) -> str:
        options = {name: value for name, value in chat.options.items() if name in self.template} | self.chat_options
        options |= {"tools": chat.tools, "tokenize": False, "add_generation_prompt": add_generation_prompt}
        return str(self.tokenizer.apply_chat_template(messages, **options))

    def _renders(self, content: Any) -> bool:
        """Whether the template shows the text of such content: not nothing, and not Python's repr of a list."""
        try:
            text = self._apply_template(Chat([]), [{"role": "user", "content": content}], False)
        except Exception:  # a template may raise anything
            return False
        return MARKER in text and f"'{MARKER}'" not in text and f'"text": "{MARKER}"' not in text

    @cached_property
    def _takes_parts(self) -> bool:
        return self._renders([{"type": "text", "text": MARKER}])

    @cached_property
    def _needs_parts(self) -> bool:
        return self._takes_parts and not self._renders(MARKER)

    def texts_in(self, content: Any) -> list[str]:
        if not isinstance(content, list):
            content = [content if isinstance(content, dict) else str(content)]
        texts = []
        for part in content:
            if isinstance(part, str):
                texts.append(part)
            elif isinstance(part, dict) and part.get("type", "text") in TEXT_PART_TYPES and "text" in part:
                texts.append(str(part["text"]))
            else:
                self.note_once("Some messages have images or other parts that are not text. Only their text is used.")
        return texts

    def _for_template(self, message: Message) -> Message:
        content = message["content"]
        texts = self.texts_in(content)
        keeps_parts = isinstance(content, list) and self._takes_parts and message["role"] != "tool"
        if keeps_parts or self._needs_parts:
            message = message | {"content": [{"type": "text", "text": text} for text in texts]}
        else:
            message = message | {"content": "\n".join(texts)}
        if message["role"] == "developer" and "developer" not in self.template:
            message["role"] = "system"
        return message

    def render(self, chat: Chat) -> str:
        """A conversation that awaits an answer ends with the template's prompt for one."""
        if not self.template:
            raise PtqError(f"{chat.place} is a conversation, but the model has no chat template. Pass plain text.")
        messages = [self._for_template(message) for message in chat.messages]
        try:
            text = self._apply_template(chat, messages, add_generation_prompt=messages[-1]["role"] != "assistant")
        except Exception as error:  # likewise
            raise PtqError(f"{chat.place} does not suit the model's chat template ({first_line(error)}).") from error
        return text.encode(errors="replace").decode()

    def as_served(self, record: Any) -> Any:
        """A model without a chat template is served a prompt and its answer as plain text."""
        if isinstance(record, Chat) and record.as_plain_text is not None and not self.template:
            return record.as_plain_text
        return record

    def chat_tokens(self, chat: Chat) -> Iterator[int]:
        """Only as much is tokenized as is read."""
        for piece in split_text(self.render(chat)):
            yield from self.encode(piece)


class AssistantToken(int):
    """An id that remembers who wrote it, through any cutting and joining of lists."""


class Window(NamedTuple):
    """A sequence to score."""

    tokens: Tensor
    by_assistant: Tensor  # bool, for each token
    example: Example | None = None  # the chat with images that it is the end of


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
        encoder.note_once("The chat template rewrites some answers, so those are not scored as the assistant's turns.")
        return []
    spans = []
    end = 0
    for piece, answer in zip(pieces, answers, strict=True):
        end += len(piece)
        shown = shared_length(piece[::-1], answer[::-1])
        spans.append(range(end - shown, end + 1))  # with the token that ends the turn
    return spans


def chat_tokens(chat: Chat, encoder: Encoder) -> Iterator[int]:
    """Only as much is tokenized as is read."""
    if not encoder.tokenizer.is_fast:
        encoder.note_once(
            "This tokenizer cannot tell where a token lies, so the assistant's turns are not scored apart."
        )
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
