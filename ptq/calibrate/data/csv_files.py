"""Stream the rows of a CSV or TSV file."""

import csv
import re
import statistics
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path

from ptq.calibrate.data import text_files
from ptq.calibrate.data.chats import plain_name
from ptq.calibrate.data.location import DELIMITERS, Location, format_suffix
from ptq.calibrate.data.prose import word_count
from ptq.calibrate.data.records import USUAL_COLUMNS, Row
from ptq.calibrate.data.text_files import bounded_lines, open_text, too_long
from ptq.util.errors import PtqError, require
from ptq.util.progress import note

SAMPLE_LINES = 20  # in which the header is looked for
SAMPLE_CHARACTERS = 2**16  # from which the delimiter is detected
MAX_NAME_WORDS = 4
NUMBER = re.compile(r"[-+]?\d[\d.,:/ -]*")
CELL = re.compile(r'[^,;\t|"\n]+')


def _usual_delimiter(path: Path) -> str:
    return "\t" if format_suffix(path) == ".tsv" else ","


def _text_columns(column: str | None) -> set[str]:
    return {plain_name(column)} if column else set(USUAL_COLUMNS)


def _is_evident_header(line: str, column: str | None) -> bool:
    cells = CELL.findall(line)
    names_text_column = any(plain_name(cell) in _text_columns(column) for cell in cells)
    return names_text_column or (len(cells) > 1 and all(cell.isidentifier() for cell in cells))


def _detect_delimiter(lines: list[str], column: str | None, path: Path) -> str:
    clevercsv = require("clevercsv", f"Reading {path} without ,delimiter=")
    # The commas of prose mislead it, so it gets a header alone if one is evident.
    headers = [line for line in lines if _is_evident_header(line, column)]
    sample = "".join(headers[:1] or lines)[:SAMPLE_CHARACTERS]
    dialect = clevercsv.Detector().detect(sample, delimiters=list(DELIMITERS.values()))
    if dialect is None or not dialect.delimiter:  # a single column has none
        return _usual_delimiter(path)
    return str(dialect.delimiter)


def _rows_by_line(lines: list[str], delimiter: str) -> dict[int, list[str]]:
    """The rows that are not blank, by the line that each starts on."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    rows = {}
    start = 1
    for cells in reader:
        if any(map(str.strip, cells)):
            rows[start] = cells
        start = reader.line_num + 1
    return rows


def _is_number(cell: str) -> bool:
    return bool(NUMBER.fullmatch(cell.strip()))


def _could_be_header(cells: list[str]) -> bool:
    return not any(_is_number(cell) or word_count(cell) > MAX_NAME_WORDS for cell in cells)


def _ask_for_header(path: Path, problem: str) -> PtqError:
    return PtqError(f"{path} {problem}. Add ,header=LINE to the dataset, or ,header=none if it has no header.")


def _single_column_header(rows: dict[int, list[str]], path: Path) -> int:
    """For a column whose first cell is no usual name."""
    line, (first, *_) = next(iter(rows.items()))
    others = [word_count(cells[0]) for cells in list(rows.values())[1:]]
    if first.strip().isidentifier() and first.isascii():
        return line
    if not _could_be_header([first]):
        note(f"{path} seems to have no header, so its first row is read as text.")
        return 0
    if others and min(others) > 2 * word_count(first):
        return line
    raise _ask_for_header(path, f"starts with {first!r}, which could be a header or a text")


def _find_header(rows: dict[int, list[str]], column: str | None, path: Path) -> int:
    """Its line, or 0. Spreadsheets put title rows above it, which no CSV library skips."""
    text_columns = _text_columns(column)
    usual_width = statistics.mode(len(cells) for cells in reversed(rows.values()))
    full = [line for line, cells in rows.items() if len(cells) == usual_width and sum(map(bool, cells)) > 1]
    naming = [line for line, cells in rows.items() if text_columns.intersection(map(plain_name, cells))]
    if naming and (not full or naming[0] <= full[0]):
        return naming[0]
    if not full:
        return _single_column_header(rows, path) if usual_width == 1 else min(rows)
    if naming and _could_be_header(rows[naming[0]]):
        # Either the full rows above it are a title, or it is data that happens to say "text".
        is_set_apart = naming[0] - 1 not in rows
        if is_set_apart or not _could_be_header(rows[full[0]]):
            return naming[0]
        raise _ask_for_header(path, f"could have its header on line {full[0]} or on line {naming[0]}")
    # In a table that pandas writes, the columns may be numbered.
    is_numbered = all(_is_number(cell) or not cell for cell in rows[full[0]])
    if not (is_numbered or _could_be_header(rows[full[0]]) or column):
        raise _ask_for_header(path, f"has data on line {full[0]}, where a header was expected")
    return full[0]


@contextmanager
def _long_fields_allowed() -> Iterator[None]:
    previous = csv.field_size_limit(text_files.MAX_RECORD_CHARACTERS)
    try:
        yield
    finally:
        csv.field_size_limit(previous)


def _parse(
    lines: Iterable[str], delimiter: str, spaced: bool, skipped: int, path: Path
) -> Iterator[tuple[list[str], str]]:
    """Each row that is not blank, with its place."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=True)
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield cells, f"Line {skipped + reader.line_num} of {path}"
    except csv.Error as error:
        place = f"Line {skipped + reader.line_num} of {path}"
        if "field limit" in str(error):
            raise too_long(place) from error
        raise PtqError(f"{place} is not a table's row ({error}). Check its quotation marks.") from error


def _find_layout(sample: list[str], path: Path, location: Location) -> tuple[str, int]:
    """The delimiter, and the header's line."""
    delimiter = location.delimiter or _detect_delimiter(sample, location.column, path)
    if location.header is not None:
        return delimiter, location.header
    rows = _rows_by_line(sample, delimiter)
    if not rows:
        return delimiter, 1
    header_line = _find_header(rows, location.column, path)
    if header_line > min(rows):
        note(f"The header of {path} is taken to be line {header_line}. If it is not, add ,header=LINE.")
    if len(rows.get(header_line, [""])) == 1 and not location.delimiter:
        delimiter = _usual_delimiter(path)  # what was detected is only punctuation in the one column
    return delimiter, header_line


def _with_names(header: list[str], rows: Iterable[tuple[list[str], str]]) -> Iterator[Row]:
    for cells, place in rows:
        if any(map(str.strip, cells[len(header) :])):
            raise PtqError(
                f"{place} has {len(cells)} fields under a header of {len(header)}. "
                "Quote its text, or add ,delimiter= or ,header= to the dataset."
            )
        padded = cells + [""] * len(header)
        yield Row(dict(zip(header, padded, strict=False)), place)


def read_csv_rows(path: Path, location: Location) -> Iterator[Row]:
    with _long_fields_allowed(), open_text(path, location.encoding) as file:
        lines = bounded_lines(file, path)
        sample = list(islice(lines, SAMPLE_LINES + (location.header or 0)))
        delimiter, header_line = _find_layout(sample, path, location)
        skipped = max(0, header_line - 1)
        top = "".join(sample[skipped : skipped + 1])
        has_space_after_delimiters = top.count(delimiter) == top.count(f"{delimiter} ") > 0
        rows = _parse(chain(sample[skipped:], lines), delimiter, has_space_after_delimiters, skipped, path)
        first = next(rows, None)
        if first is None:
            return
        if header_line == 0:
            numbers = [str(number) for number in range(1, len(first[0]) + 1)]
            yield from _with_names(numbers, chain([first], rows))
        else:
            yield from _with_names(first[0], rows)
