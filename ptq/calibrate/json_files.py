"""Stream the records of a JSON or JSON Lines file."""

import json
import re
from pathlib import Path
from typing import IO, Any

from ptq.calibrate.records import USUAL_COLUMNS, plain_name
from ptq.calibrate.text_files import CHUNK, LONGEST, Rows, opened, too_long
from ptq.errors import PtqError, first_line


class _JsonReader:
    """Decodes a file's values one at a time, from a window that grows only to the longest of them."""

    def __init__(self, file: IO[str], path: Path) -> None:
        self.file, self.path, self.text, self.at, self.line = file, path, "", 0, 1

    def _advance(self, to: int) -> None:
        self.line += self.text.count("\n", self.at, to)
        self.at = to

    def _read_more(self) -> bool:
        self.text, self.at = self.text[self.at :], 0
        more = self.file.read(max(CHUNK, len(self.text)))
        self.text += more
        return bool(more)

    @property
    def place(self) -> str:
        return f"Line {self.line} of {self.path}"

    def peek(self, length: int = 1) -> str:
        """What comes next, past any white space."""
        while True:
            self._advance(_SPACE.match(self.text, self.at).end())  # type: ignore[union-attr]
            if self.at + length <= len(self.text) or not self._read_more():
                return self.text[self.at : self.at + length]

    def skip(self, mark: str) -> bool:
        if found := self.peek(len(mark)) == mark:
            self._advance(self.at + len(mark))
        return found

    def row(self, column: str | None) -> tuple[Any, str | None, str]:
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self.text, self.at)
            except RecursionError as error:
                raise PtqError(f"{self.place} is nested too deeply. Check the file.") from error
            except ValueError as error:
                position, problem = getattr(error, "pos", self.at), getattr(error, "msg", first_line(error))
                is_cut = position > len(self.text) - 16 or problem.startswith("Unterminated")
                if is_cut and len(self.text) - self.at > LONGEST:
                    raise too_long(self.place) from error
                if is_cut and self._read_more():
                    continue
                self._advance(self.at if is_cut else position)
                raise PtqError(f"{self.place} is not JSON ({problem.removesuffix(' at')}).") from error
            if end - self.at > LONGEST:
                raise too_long(self.place)
            place = self.place
            self._advance(end)
            return value, column, place


_SPACE, _DECODER = re.compile(r"[\s\ufeff]*"), json.JSONDecoder()


def _is_turn(value: Any) -> bool:
    return isinstance(value, dict) and not {"role", "from"}.isdisjoint(map(plain_name, value))


def _listed(reader: _JsonReader, column: str | None) -> Rows:
    """The records of a list whose bracket has been read. A list of turns is one record."""
    turns, place = list[Any](), reader.place
    while not reader.skip("]"):
        row = reader.row(column)
        if turns or (_is_turn(row[0]) and "text" not in row[0]):
            turns.append(row[0])
        else:
            yield row
        if not reader.skip(",") and reader.peek() != "]":
            raise PtqError(f"{reader.place} is not JSON (the list is cut short, or lacks a comma).")
    if turns:
        yield turns, column, place


def _unwrapped(value: Any, column: str | None, place: str) -> Rows:
    """A file's only object may stand around its records, as {"data": [...]} and {"text": ["one", "two"]} do."""
    for key, items in value.items() if isinstance(value, dict) else ():
        is_named = plain_name(key) in ([plain_name(column)] if column else USUAL_COLUMNS)
        holds_records = isinstance(items, list) and items and not _is_turn(items[0]) and type(items[0]) is not int
        if holds_records and (is_named or 2 * len(str(items)) > len(str(value))):
            yield from (
                ({key: item} if is_named and not isinstance(item, dict) else item, column, place) for item in items
            )
            return
    yield value, column, place


def json_values(path: Path, column: str | None) -> Rows:
    """JSON Lines, a list of records, or an object around such a list, whatever the file is called."""
    with opened(path) as file:
        reader, is_first = _JsonReader(file, path), True
        while start := reader.peek(64):
            if start[0] == "[" and not re.match(r"\[\s*[-\d]", start):  # token ids are one record
                reader.skip("[")
                yield from _listed(reader, column)
            else:
                row = reader.row(column)
                yield from _unwrapped(*row) if is_first and not reader.peek() else [row]
            is_first = False
