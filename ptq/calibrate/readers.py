"""Stream the rows of a file, by its format. Each comes with the column to take, if known, and its place."""

import codecs
import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

from ptq.calibrate.records import USUAL_COLUMNS, choose_column, plain_name
from ptq.errors import PtqError, first_line
from ptq.progress import note

LONGEST = 2**25  # characters in a record; a long novel has a tenth as many
CHUNK = 2**16
HEADER_WITHIN = 20  # rows of a table
Rows = Iterator[tuple[Any, str | None, str]]


def _too_long(place: str) -> PtqError:
    return PtqError(f"{place} is longer than {LONGEST:,} characters, which is ptq's limit for a record. Split it.")


def _encoding(start: bytes) -> str:
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    return "utf-16" if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"


@contextmanager
def _opened(path: Path) -> Iterator[IO[str]]:
    """The file as text, unzipped, without its byte-order mark, and with every line end a newline."""
    with path.open("rb") as raw:
        try:
            file: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            start = file.peek(1024)[:1024]
            if (encoding := _encoding(start)) == "utf-8-sig" and b"\0" in start:
                raise PtqError(f"{path} is not text, or is UTF-16 without a byte-order mark. Save it as UTF-8.")
            yield io.TextIOWrapper(file, encoding)
        except UnicodeError as error:
            raise PtqError(
                f"{path} is not {encoding.removesuffix('-sig')} text ({error}). Save it as UTF-8."
            ) from error
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise PtqError(f"{path} is a damaged gzip file ({first_line(error)}). Download it again.") from error


def _lines(file: IO[str], path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(LONGEST + 1), ""), 1):
        if len(line) > LONGEST:
            raise _too_long(f"Line {number} of {path}")
        yield line


def passages(path: Path, size: int | None) -> Iterator[str]:
    """Running text, cut into pieces of about `size` characters at line ends, or else at spaces. Or whole."""
    with _opened(path) as file:
        while text := file.read(size or -1):
            text += file.readline(8 * (size or 0))
            while size and len(text) < 10 * size and not text[-1].isspace() and (more := file.read(1)):
                text += more
            yield text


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
                    raise _too_long(self.place) from error
                if is_cut and self._read_more():
                    continue
                self._advance(self.at if is_cut else position)
                raise PtqError(f"{self.place} is not JSON ({problem.removesuffix(' at')}).") from error
            if end - self.at > LONGEST:
                raise _too_long(self.place)
            place = self.place
            self._advance(end)
            return value, column, place


_SPACE, _DECODER = re.compile(r"[\s\ufeff]*"), json.JSONDecoder()
# A list of texts, objects or lists is a list of records. One of ids or of turns is a record itself.
_LIST_OF_RECORDS = re.compile(r'\[\s*(["\[\]]|\{(?!\s*"(role|from)"))')


def json_lines(path: Path, column: str | None) -> Rows:
    with _opened(path) as file:
        reader = _JsonReader(file, path)
        while reader.peek():
            yield reader.row(column)


def json_file(path: Path, column: str | None) -> Rows:
    """A list of records, an object that holds such a list, or JSON Lines under another name."""
    with _opened(path) as file:
        reader = _JsonReader(file, path)
        while start := reader.peek(256):
            if not _LIST_OF_RECORDS.match(start):
                yield from _unwrapped(*reader.row(column))
                continue
            reader.skip("[")
            while not reader.skip("]"):
                yield reader.row(column)
                if not reader.skip(",") and reader.peek() != "]":
                    raise PtqError(f"{reader.place} is not JSON (the list is cut short, or lacks a comma).")


def _unwrapped(value: Any, column: str | None, place: str) -> Rows:
    """Objects such as {"data": [...]} and {"text": ["one", "two"]} hold many records."""
    fields = value if isinstance(value, dict) else {}
    lists = {k: v for k, v in fields.items() if isinstance(v, list) and _LIST_OF_RECORDS.match(json.dumps(v[:1]))}
    named = [key for key in fields if plain_name(key) in ([plain_name(column)] if column else USUAL_COLUMNS)]
    if named and named[0] in lists and not any(isinstance(item, dict) for item in lists[named[0]]):
        yield from (({named[0]: item}, column, place) for item in lists[named[0]])
    elif not named and len(lists) == 1:
        yield from ((item, column, place) for item in next(iter(lists.values())))
    else:
        yield value, column, place


def _find_header(lines: list[str], delimiters: str, column: str | None) -> tuple[int, str]:
    """The line of a table's header, and its delimiter: where a wanted name stands, or else the widest of the lines."""
    wanted = {plain_name(column)} if column else set(USUAL_COLUMNS)
    cells = {(n, d): next(csv.reader([line], delimiter=d), []) for n, line in enumerate(lines) for d in delimiters}
    named = [place for place, row in cells.items() if wanted.intersection(map(plain_name, row))]
    if named:
        return max((place for place in named if place[0] == named[0][0]), key=lambda place: len(cells[place]))
    return max(cells, key=lambda place: sum(map(bool, cells[place])) if place[0] < 5 else 0)


def table(path: Path, column: str | None) -> Rows:
    limit = csv.field_size_limit(LONGEST)
    with _opened(path) as file:
        lines = _lines(file, path)
        start = list(islice(lines, HEADER_WITHIN))
        if not any(line.strip() for line in start):
            return
        skipped, delimiter = _find_header(start, "\t,;|" if ".tsv" in path.name.lower() else ",;\t|", column)
        if any(line.strip(f"{delimiter} \n") for line in start[:skipped]):
            note(f"The header of {path} is taken to be line {skipped + 1}. What stands above it is not used.")
        reader = csv.reader(chain(start[skipped:], lines), delimiter=delimiter, strict=True)
        try:
            header, chosen = next(reader), None
            for cells in (cells for cells in reader if any(map(str.strip, cells))):
                place = f"Line {skipped + reader.line_num} of {path}"
                if any(map(str.strip, cells[len(header) :])):
                    raise PtqError(f"{place} has {len(cells)} fields under a header of {len(header)}. Quote its text.")
                row = dict(zip(header, [*cells, *[""] * len(header)], strict=False))
                if chosen is None:
                    texts = [name for name, cell in row.items() if any(map(str.isalpha, cell))]
                    chosen = choose_column(header, texts, column, str(path))
                yield row, chosen, place
        except csv.Error as error:
            place = f"Line {skipped + reader.line_num} of {path}"
            if "field limit" in str(error):
                raise _too_long(place) from error
            raise PtqError(f"{place} is not a table's row ({error}). Check its quotation marks.") from error
        finally:
            csv.field_size_limit(limit)


def columnar(path: Path, column: str | None) -> Rows:
    """Parquet, or the Arrow files that `save_to_disk` writes."""
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError as error:
        raise PtqError(f"Reading {path} needs `pip install pyarrow`.") from error
    try:
        with pyarrow.OSFile(str(path)) as file:
            start = file.read(6)
            file.seek(0)
            if path.suffix.lower() == ".parquet":
                batches = pyarrow.parquet.ParquetFile(file, buffer_size=CHUNK).iter_batches(64)
            elif start == b"ARROW1":
                opened = pyarrow.ipc.open_file(file)
                batches = map(opened.get_batch, range(opened.num_record_batches))
            else:
                batches = pyarrow.ipc.open_stream(file)
            for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
                if any(isinstance(value, str) and len(value) > LONGEST for value in row.values()):
                    raise _too_long(f"Row {number} of {path}")
                yield row, column, f"Row {number} of {path}"
    except (pyarrow.ArrowException, OSError) as error:
        raise PtqError(f"{path} is truncated or damaged ({first_line(error)}). Download it again.") from error


READERS: dict[str, Callable[[Path, str | None], Rows]] = {
    ".jsonl": json_lines,
    ".ndjson": json_lines,
    ".json": json_file,
    ".csv": table,
    ".tsv": table,
    ".parquet": columnar,
    ".arrow": columnar,
}
