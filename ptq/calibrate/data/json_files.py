"""Stream the rows of a JSON or JSON Lines file."""

import json
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

from ptq.calibrate.data.chats import is_conversation, is_turn, plain_name, with_plain_names
from ptq.calibrate.data.location import Location, choose_split, format_suffix
from ptq.calibrate.data.records import PROMPT_COLUMNS, USUAL_COLUMNS, Row
from ptq.calibrate.data.text_files import bounded_lines, open_text
from ptq.util.errors import PtqError, first_line, require

LOOK_AHEAD = 2**16  # characters
SPLIT_NAMES = ("train", "test", "validation", "valid", "val", "dev", "eval")
NOT_RECORDS = ("tools", "functions")

Values = Iterator[tuple[Any, str]]  # each with its place


def _json_lines(file: IO[str], path: Path) -> Values:
    for number, line in enumerate(bounded_lines(file, path), 1):
        line = line.strip().removeprefix("\ufeff")  # files that were joined each bring a byte-order mark
        place = f"Line {number} of {path}"
        try:
            if line:
                yield json.loads(line), place
        except RecursionError as error:
            raise PtqError(f"{place} is nested too deeply. Check the file.") from error
        except ValueError as error:
            raise PtqError(f"{place} is not JSON ({getattr(error, 'msg', first_line(error))}).") from error


class _Utf8Reader:
    """ijson reads UTF-8 bytes."""

    def __init__(self, file: IO[str]) -> None:
        self.file = file

    def read(self, size: int) -> bytes:
        return self.file.read(size).encode()


def _json_document(file: IO[str], path: Path, prefix: str) -> Values:
    """With the prefix "item", the items of top-level lists; with "", the top-level values."""
    ijson = require("ijson", f"Reading {path}")
    count = 0
    try:
        for count, value in enumerate(ijson.items(_Utf8Reader(file), prefix, multiple_values=True, use_float=True), 1):
            yield value, f"Record {count} of {path}"
    except ijson.JSONError as error:
        raise PtqError(f"Record {count + 1} of {path} is not JSON ({first_line(error)}).") from error


def _holds_records(value: Any) -> bool:
    """Whether it is a list of records, and not one record's turns or token ids."""
    return isinstance(value, list) and bool(value) and not is_turn(value[0]) and type(value[0]) is not int


def _is_part_of_a_record(item: Any) -> bool:
    """Whether a list that starts with this item is one record: a conversation, or token ids."""
    return type(item) is int or (is_turn(item) and "text" not in item)


def _is_list_of_records(file: IO[str], path: Path) -> bool:
    first_items = list(islice(_json_document(file, path, "item"), 1))
    file.seek(0)
    return not any(_is_part_of_a_record(item) for item, _ in first_items)


def _unwrap(value: Any, location: Location, usual_split: str) -> list[Any]:
    """A file's only object may stand around its records, as {"data": [...]} and {"text": ["one", "two"]} do."""
    fields = with_plain_names(value) if isinstance(value, dict) else {}
    lists = {name: items for name, items in fields.items() if _holds_records(items) and name not in NOT_RECORDS}
    splits = [name for name in lists if name in SPLIT_NAMES or name == location.split]
    if location.split or (splits and plain_name(location.column) not in lists):
        return lists[choose_split(location, splits or list(lists), usual_split)]
    for name in [plain_name(location.column)] if location.column else USUAL_COLUMNS:
        if name in lists:
            return [item if isinstance(item, dict) and not location.column else {name: item} for item in lists[name]]
    is_one_record = any(name in fields for name in (*USUAL_COLUMNS, *PROMPT_COLUMNS))
    if not is_one_record and not any(map(is_conversation, fields.values())):
        for items in lists.values():
            is_most_of_the_file = 2 * len(str(items)) > len(str(value))
            if is_most_of_the_file:
                return items
    return [value]


def _records_in(values: Values, location: Location, usual_split: str) -> Values:
    first_two = list(islice(values, 2))
    is_alone = len(first_two) == 1
    for value, place in chain(first_two, values):
        if isinstance(value, list) and not (value and _is_part_of_a_record(value[0])) and not location.split:
            yield from ((record, place) for record in value)
        elif is_alone or location.split:
            yield from ((record, place) for record in _unwrap(value, location, usual_split))
        else:
            yield value, place


def _has_a_value_per_line(start: str, path: Path) -> bool:
    """Names mislead both ways: C4's .json files are JSON Lines, and jq indents what it writes to a .jsonl."""
    opening_line, _, rest = start.partition("\n")
    if format_suffix(path) == ".json":
        return opening_line.rstrip().endswith(("}", "]")) and rest.lstrip().startswith(start[0])
    return opening_line.strip() not in ("{", "[")


def read_json_rows(path: Path, location: Location, usual_split: str) -> Iterator[Row]:
    """JSON Lines, a list of records, or an object around such a list."""
    with open_text(path, location.encoding) as file:
        start = file.read(LOOK_AHEAD).lstrip()
        file.seek(0)
        if not start or _has_a_value_per_line(start, path):
            values = _records_in(_json_lines(file, path), location, usual_split)
        elif start.startswith("[") and not location.split and _is_list_of_records(file, path):
            values = _json_document(file, path, "item")
        else:
            values = _records_in(_json_document(file, path, ""), location, usual_split)
        for value, place in values:
            yield Row(value, place)
