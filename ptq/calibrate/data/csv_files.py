"""Stream the rows of a CSV or TSV file."""

import csv
import re
import statistics
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path

from ptq.calibrate.data import text_files
from ptq.calibrate.data.location import DELIMITERS, Location, format_suffix
from ptq.calibrate.data.records import USUAL_COLUMNS, Row, choose_column, plain_name
from ptq.calibrate.data.text_files import bounded_lines, open_text, too_long
from ptq.util.errors import PtqError, require
from ptq.util.progress import note

SAMPLE_LINES = 20  # in which the header is looked for
SAMPLE_CHARACTERS = 2**16  # from which the delimiter is detected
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


def _find_header(rows: dict[int, list[str]], column: str | None) -> int:
    """Its line. Spreadsheets put title rows above it, which no CSV library skips."""
    text_columns = _text_columns(column)
    usual_width = statistics.mode(len(cells) for cells in reversed(rows.values()))
    naming = [line for line, cells in rows.items() if text_columns.intersection(map(plain_name, cells))]
    full = [line for line, cells in rows.items() if len(cells) == usual_width and sum(map(bool, cells)) > 1]
    return (naming or full or list(rows))[0]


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
    header_line = _find_header(rows, location.column)
    if header_line != min(rows):
        note(f"The header of {path} is taken to be line {header_line}. If it is not, add ,header=LINE.")
    if len(rows[header_line]) == 1 and not location.delimiter:
        delimiter = _usual_delimiter(path)  # what was detected is only punctuation in the one column
    return delimiter, header_line


def _as_records(
    header: list[str], rows: Iterator[tuple[list[str], str]], column: str | None, path: Path
) -> Iterator[Row]:
    first_rows = list(islice(rows, SAMPLE_LINES))
    if not first_rows:
        return
    with_letters = set()
    for cells, _ in first_rows:
        with_letters |= {name for name, cell in zip(header, cells, strict=False) if any(map(str.isalpha, cell))}
    column = choose_column(header, list(with_letters), column, str(path))
    for cells, place in chain(first_rows, rows):
        if any(map(str.strip, cells[len(header) :])):
            raise PtqError(
                f"{place} has {len(cells)} fields under a header of {len(header)}. "
                "Quote its text, or add ,delimiter= or ,header= to the dataset."
            )
        padded = cells + [""] * len(header)
        yield Row(dict(zip(header, padded, strict=False)), column, place)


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
            yield from _as_records(numbers, chain([first], rows), location.column, path)
        else:
            yield from _as_records(first[0], rows, location.column, path)
