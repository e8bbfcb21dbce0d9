"""Chats with images: finding them in a dataset, and passing them through a model's processor."""

from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from torch import Tensor

from ptq.data.chats import Chat, Message, with_plain_names
from ptq.data.dataset import Dataset
from ptq.data.drawing import is_blank
from ptq.data.encoding import TEXT_PART_TYPES
from ptq.data.examples import Example, tensors_digest
from ptq.data.file_rows import read_passages
from ptq.data.media import IMAGE, SUFFIXES, Media, RemoteMediaError, load_image, to_media
from ptq.data.reading import can_read_ahead, read_parts
from ptq.data.records import Fields, Record, Row, find_known_form, find_records, to_text
from ptq.data.whole_records import MEDIA_COLUMNS, media_cells, media_files
from ptq.util.messages import PtqError, first_line, note, without_notes

IMAGE_PART_TYPES = ("image", "image_url", "input_image")
ADDRESS_KEYS = ("image", "image_url", "url", "path")
QUESTION_COLUMNS = ("question", "query", "prompt", "instruction")
ANSWER_COLUMNS = ("answer", "caption", "description", "text")
USUAL_QUESTION = "Describe this image."
MARK = "<image>"  # where LLaVA's datasets want an image of the row
PASSAGE_CHARACTERS = 2048
HUB_ROWS_LOOKED_AT = 100
REMOTE = "Some images are only addresses, which ptq does not fetch. Only the text beside them is used."


def images_in(record: Record) -> list[Media]:
    messages = record.messages if isinstance(record, Chat) else []
    parts = [part for message in messages if isinstance(message["content"], list) for part in message["content"]]
    return [part["image"] for part in parts if isinstance(part, dict) and isinstance(part.get("image"), Media)]


def without_images(record: Record) -> Record:
    if not isinstance(record, Chat) or not images_in(record):
        return record
    messages = [each | {"content": [part for part in each["content"] if "text" in part]} for each in record.messages]
    return replace(record, messages=messages)


def _first_text(fields: Fields, columns: tuple[str, ...]) -> str | None:
    texts = (fields.get(name) for name in columns)
    return next((to_text(text) for text in texts if isinstance(text, str) and text.strip()), None)


def _chat_about(fields: Fields, place: str) -> Chat:
    """For an image that stands alone, or beside a question or a caption."""
    messages = [{"role": "user", "content": _first_text(fields, QUESTION_COLUMNS) or USUAL_QUESTION}]
    if answer := _first_text(fields, ANSWER_COLUMNS):
        messages.append({"role": "assistant", "content": answer})
    return Chat(messages, place=place)


def _parts(content: Any, has_marks: bool) -> Iterator[dict[str, Any]]:
    """Texts and images. An image's part has None where it stands for one of the row's."""
    for part in content if isinstance(content, list) else [content]:
        if not isinstance(part, dict):
            for index, text in enumerate(str(part).split(MARK) if has_marks else [str(part)]):
                yield from [{"type": IMAGE, IMAGE: None}] * (index > 0)
                yield from [{"type": "text", "text": text}] * bool(text.strip())
        elif part.get("type", "text") in TEXT_PART_TYPES and "text" in part:
            yield from _parts(str(part["text"]), has_marks)
        elif part.get("type", IMAGE if IMAGE in part else None) in IMAGE_PART_TYPES:
            yield {"type": IMAGE, IMAGE: next((part[key] for key in ADDRESS_KEYS if part.get(key)), None)}


def _with_images(chat: Chat, beside: list[Any], folder: Path | None) -> Chat:
    """The row's images fill the places that the chat leaves for them, or else open the user's first turn."""
    messages = [each | {"content": list(_parts(each["content"], bool(beside)))} for each in chat.messages]
    places = [part for each in messages for part in each["content"] if part.get(IMAGE, "") is None]
    if beside and not places:
        places = [{"type": IMAGE} for _ in beside]
        next((each for each in messages if each["role"] == "user"), messages[0])["content"][:0] = places
    if beside and len(places) != len(beside):
        raise PtqError(f"{chat.place} has places for {len(places)} images, and {len(beside)} beside it.")
    for place, value in zip(places, beside, strict=False):
        place[IMAGE] = value
    for message in messages:
        message["content"] = [part for part in message["content"] if part.get(IMAGE, "") is not None]
        for part in message["content"]:
            if IMAGE in part and not isinstance(part[IMAGE], Media):
                part[IMAGE] = to_media(part[IMAGE], folder, chat.place)
    return replace(chat, messages=messages)


def _names_an_image(fields: Fields) -> bool:
    """A column of file names may be about any files."""
    name = fields.get("file_name")
    return name is None or str(name).lower().endswith(SUFFIXES[IMAGE])


def _chat_with_images(row: Row, folder: Path | None, column: str | None) -> Chat | None:
    """None if the row has no image."""
    fields = with_plain_names(row.value) if isinstance(row.value, Mapping) else {}
    beside = media_cells(fields, MEDIA_COLUMNS[IMAGE]) if _names_an_image(fields) else []
    if hasattr(row.value, "getpixel"):
        return _with_images(_chat_about({}, row.place), [row.value], folder)
    found = find_known_form(fields, row.place) if fields and not column else next(find_records([row], column))
    record = found.record if found else ""
    if beside and not isinstance(record, Chat):
        record = _chat_about({**fields, "answer": record} if column else fields, row.place)
    chat = _with_images(record, beside, folder) if isinstance(record, Chat) else None
    return chat if chat and images_in(chat) else None


def _records_in(rows: Iterator[Row], folder: Path | None, column: str | None) -> Iterator[Record]:
    has_noted = False
    for row in rows:
        chat = None
        try:
            chat = _chat_with_images(row, folder, column)
        except RemoteMediaError:
            if not has_noted:
                note(REMOTE)
            has_noted = True
        yield chat or next(find_records([row], column)).record


def read_image_chats(dataset: Dataset, usual_split: str) -> Generator[Record, None, None]:
    """With any records of text alone. A folder's images count by themselves, unless it has rows that may name them."""
    has_rows = False
    with closing(read_parts(dataset, usual_split, SUFFIXES[IMAGE])) as parts:
        for rows, path, folder in parts:
            if rows is not None:
                has_rows = True
                yield from (each for each in _records_in(rows, folder, dataset.column) if not is_blank(each))
            elif path:
                yield from read_passages(path, dataset.encoding, PASSAGE_CHARACTERS)
    for image in () if has_rows else media_files(dataset, IMAGE):
        yield _with_images(_chat_about({}, image.title), [image], None)


def _is_with_images(row: Row, folder: Path | None, column: str | None) -> bool:
    try:
        return _chat_with_images(row, folder, column) is not None
    except RemoteMediaError:
        return False


def has_images(dataset: Dataset, usual_split: str) -> bool:
    """Of a Hub dataset, only the start is looked at."""
    if dataset.is_local and not can_read_ahead(dataset):
        return False
    has_rows = False
    with without_notes(), closing(read_parts(dataset, usual_split, SUFFIXES[IMAGE])) as parts:
        for rows, _, folder in parts:
            has_rows = has_rows or rows is not None
            some = islice(rows or (), None if dataset.is_local else HUB_ROWS_LOOKED_AT)
            if any(_is_with_images(row, folder, dataset.column) for row in some):
                return True
    return not has_rows and bool(media_files(dataset, IMAGE))


def _loaded(message: Message) -> Message:
    parts = [part | {IMAGE: load_image(part[IMAGE])} if IMAGE in part else part for part in message["content"]]
    return message | {"content": parts}


def _process(processor: Any, chat: Chat, chat_options: Mapping[str, Any]) -> dict[str, Tensor]:
    """The processor gets the images themselves, since it would fetch an address."""
    messages = list(map(_loaded, chat.messages))
    options = {**chat_options, "tools": chat.tools, "add_generation_prompt": messages[-1]["role"] != "assistant"}
    try:
        encoded = processor.apply_chat_template(
            messages, tokenize=True, return_dict=True, return_tensors="pt", **options
        )
    except Exception as error:  # a template may raise anything
        raise PtqError(f"{chat.place} does not suit the model's processor ({first_line(error)}).") from error
    return {name: tensor for name, tensor in encoded.items() if isinstance(tensor, Tensor)}


def encode_image_chat(processor: Any, chat: Chat, chat_options: Mapping[str, Any]) -> Example:
    """Only its tokens are kept. The images are processed again when a model needs them."""
    tensors = _process(processor, chat, chat_options)
    tokens = tensors["input_ids"]
    load_images = partial(_process, processor, chat, chat_options)
    return Example(
        {"input_ids": tokens}, tokens.shape[1], chat.place, "", load_images, tensors_digest(tensors.values())
    )
