"""Records that each make one example: lines and pairs of text, images, and sounds."""

import hashlib
import heapq
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from ptq.data.chats import decode_cell, is_conversation, plain_name, with_plain_names
from ptq.data.dataset import Dataset
from ptq.data.drawing import HUB_READ_FACTOR, is_blank
from ptq.data.file_rows import bounded_lines, open_text
from ptq.data.media import AUDIO, IMAGE, SUFFIXES, Media, to_media
from ptq.data.reading import read_parts
from ptq.data.records import Fields, Record, Row, ask_for_column, find_records, to_text
from ptq.util.files import visible_files
from ptq.util.messages import PtqError

FIRST_COLUMNS = ("query", "question", "anchor", "premise", "sentence1", "text1", "text_a")
SECOND_COLUMNS = (
    *("passage", "passages", "document", "documents", "docs", "context", "positive", "negative", "pos", "neg"),
    *("hypothesis", "sentence2", "text2", "text_b"),
)
OTHER_SECOND_COLUMNS = ("text", "answer", "response")  # which count only where none of those is
MEDIA_COLUMNS = {
    IMAGE: ("image", "images", "img", "image_path", "image_url", "file_name"),
    AUDIO: ("audio", "audio_path", "audio_filepath", "file_name", "file", "path"),
}
HELD_OUT_SHARE = 4  # at most one part in so many of a small dataset

Item = TypeVar("Item")


class Pair(NamedTuple):
    first: str  # such as a query
    second: str


def _texts_in(value: Any) -> list[str]:
    """A cell holds one text, or a list of them."""
    decoded = decode_cell(value)
    values = decoded if isinstance(decoded, list) and all(isinstance(each, str) for each in decoded) else [value]
    return [to_text(each) for each in values if isinstance(each, str) and each.strip()]


def _pair_columns(row: Row) -> tuple[Any, list[Any]] | None:
    """The first text, and the cells with the second ones."""
    if isinstance(row.value, list) and len(row.value) == 2 and all(isinstance(each, str) for each in row.value):
        return row.value[0], row.value[1:]
    fields = with_plain_names(row.value) if isinstance(row.value, Mapping) else {}
    if "text_pair" in fields:
        return fields.get("text"), [fields["text_pair"]]
    first = next((name for name in FIRST_COLUMNS if name in fields), None)
    seconds = [name for name in SECOND_COLUMNS if name in fields]
    seconds = seconds or [name for name in OTHER_SECOND_COLUMNS if name in fields][:1]
    return (fields[first], [fields[name] for name in seconds]) if first and seconds else None


def _find_pairs(rows: Iterable[Row]) -> Iterator[Pair]:
    for row in rows:
        if (columns := _pair_columns(row)) is None:
            raise PtqError(f"{row.place} has no pair of texts, as the first record has.")
        first, cells = columns
        for query in _texts_in(first):
            yield from (Pair(query, second) for cell in cells for second in _texts_in(cell))


def _find_texts(rows: Iterator[Row], column: str | None) -> Iterator[Record | Pair]:
    first = list(islice(rows, 1))
    if first and not column and _pair_columns(first[0]):
        return _find_pairs(chain(first, rows))
    return (found.record for found in find_records(chain(first, rows), column) if not is_blank(found.record))


def read_texts(dataset: Dataset, usual_split: str) -> Generator[Record | Pair, None, None]:
    """In plain text, each line is a record."""
    with closing(read_parts(dataset, usual_split)) as parts:
        for rows, path, _ in parts:
            if rows is not None:
                yield from _find_texts(rows, dataset.column)
            elif path:
                with open_text(path, dataset.encoding) as file:
                    yield from filter(None, map(str.strip, bounded_lines(file, path)))


def media_files(dataset: Dataset, kind: str) -> list[Media]:
    """Of a folder of images or sounds, or of one such file."""
    if dataset.records is not None or not dataset.is_local:
        return []
    folder = dataset.path if dataset.path.is_dir() else dataset.path.parent
    names = visible_files(folder) if dataset.path.is_dir() else [dataset.path.name]
    return [Media(name, folder / name, dataset.name) for name in names if Path(name).suffix.lower() in SUFFIXES[kind]]


def media_cells(fields: Fields, columns: Iterable[str]) -> list[Any]:
    """Of the first of these columns that is filled. It may hold a list."""
    value = decode_cell(next((fields[name] for name in columns if fields.get(name)), []))
    return value if isinstance(value, list) and not is_conversation(value) else [value]


def read_media(dataset: Dataset, usual_split: str, kind: str) -> Generator[Media, None, None]:
    if not dataset.column and (files := media_files(dataset, kind)):
        yield from files
        return
    columns = [plain_name(dataset.column)] if dataset.column else list(MEDIA_COLUMNS[kind])
    with closing(read_parts(dataset, usual_split, SUFFIXES[kind])) as parts:
        for rows, _, folder in parts:
            for row in rows or ():
                fields = with_plain_names(row.value) if isinstance(row.value, Mapping) else {columns[0]: row.value}
                if fields.keys() & {"bytes", "array"}:  # a cell of `datasets`, passed as a record
                    fields = {columns[0]: row.value}
                if fields.keys().isdisjoint(columns):
                    raise ask_for_column(row, f"no {kind} column")
                yield from (to_media(cell, folder, row.place) for cell in media_cells(fields, columns))


def _rank(text: str) -> bytes:
    return hashlib.blake2b(text.encode(errors="replace"), digest_size=8).digest()


def draw_records(
    records: Generator[Item, None, None],
    dataset: Dataset,
    count: int,
    held_out: int,
    seed: int,
    group_of: Callable[[Item], object] = repr,
) -> tuple[list[Item], list[Item]]:
    """Up to `count` to calibrate on, and about `held_out` others. No group is split between the two.

    Records are ranked by a hash, so that neither depends on the file's order, and the second not on `count`.
    """

    def key(record: Item) -> tuple[bytes, bytes]:
        return _rank(f"{seed}{group_of(record)}"), _rank(repr(record))

    kept = count + HELD_OUT_SHARE * held_out
    with closing(records):
        ranked = heapq.nsmallest(kept, islice(records, None if dataset.is_local else HUB_READ_FACTOR * kept), key)
    boundary = min(held_out, max(1, len(ranked) // HELD_OUT_SHARE), len(ranked))
    while 0 < boundary < len(ranked) and group_of(ranked[boundary]) == group_of(ranked[boundary - 1]):
        boundary += 1
    if count and ranked and boundary == len(ranked):
        raise PtqError(f"{dataset.name} is too small to hold any back for validation. Add more, or pass --no-validate.")
    return ranked[boundary:][:count], ranked[:boundary]
