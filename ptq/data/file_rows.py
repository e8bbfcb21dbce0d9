"""Stream a file: plain text, or the rows of JSON, CSV, Parquet and Arrow."""

import csv
import gzip
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain, islice
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any

from ptq.data.chats import is_conversation, is_turn, plain_name, with_plain_names
from ptq.data.dataset import DELIMITERS, Dataset, choose_split, format_suffix
from ptq.data.records import PROMPT_COLUMNS, USUAL_COLUMNS, Row
from ptq.util.messages import PtqError, first_line, note, require
from ptq.util.numbers import ceil_div

READ_CHARACTERS = 2**16
MAX_RECORD_CHARACTERS = 2**25  # a long novel has a tenth as many
SPLIT_NAMES = ("train", "test", "validation", "valid", "val", "dev", "eval")
NOT_RECORDS = ("tools", "functions")

Values = Iterator[tuple[Any, str]]  # each with its place
SAMPLE_LINES = 20  # in which the header is looked for
COLUMN_NAME = re.compile(r"[^\W\d][^.!?]{0,40}")
ROWS_PER_BATCH = 64
BUFFER_BYTES = 2**16


def too_long(place: str) -> PtqError:
    return PtqError(f"{place} is longer than {MAX_RECORD_CHARACTERS:,} characters, ptq's limit for a record. Split it.")


@contextmanager
def open_text(path: Path, encoding: str | None) -> Iterator[IO[str]]:
    """Unzipped, with every line end a newline. Without an `encoding`, it is UTF-8 or what a byte-order mark says."""
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rb") as binary:
            encoding = encoding or json.detect_encoding(binary.read(4))
        with opener(path, "rt", encoding=encoding) as file:
            yield file
    except UnicodeError as error:
        raise PtqError(
            f"{path} is not {encoding} text ({error}). Save it as UTF-8, or name its encoding, as in ,encoding=cp1252."
        ) from error
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise PtqError(f"{path} is a damaged gzip file ({first_line(error)}). Download it again.") from error


def bounded_lines(file: IO[str], path: Path) -> Iterator[str]:
    """The file's lines, without ever holding one that is over the limit."""
    number = 0
    while line := file.readline(MAX_RECORD_CHARACTERS + 1):
        number += 1
        if len(line) > MAX_RECORD_CHARACTERS:
            raise too_long(f"Line {number} of {path}")
        yield line


def read_text(path: Path, encoding: str | None, limit: int | None) -> Iterator[str]:
    """The whole file as one text, or its first `limit` characters."""
    with open_text(path, encoding) as file:
        # `read` sets aside room for all that it is asked for.
        pieces = iter(lambda: file.read(READ_CHARACTERS), "")
        if text := "".join(islice(pieces, limit and ceil_div(limit, READ_CHARACTERS)))[:limit]:
            yield text


def read_passages(path: Path, encoding: str | None, size: int) -> Iterator[str]:
    """Running text, cut into passages of about `size` characters at line ends, or else at spaces."""
    with open_text(path, encoding) as file:
        while text := file.read(size):
            text += file.readline(8 * size)
            while len(text) < 10 * size and not text[-1].isspace() and (more := file.read(1)):
                text += more
            yield text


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
            cause = getattr(error, "msg", first_line(error))
            raise PtqError(f"{place} is not JSON ({cause}). If records span lines, name the file .json.") from error


def _json_document(file: IO[str], path: Path, prefix: str) -> Values:
    """With the prefix "item", the items of top-level lists; with "", the top-level values."""
    ijson = require("ijson", f"Reading {path}")
    as_utf8 = SimpleNamespace(read=lambda size: file.read(size).encode())
    count = 0
    try:
        for count, value in enumerate(ijson.items(as_utf8, prefix, multiple_values=True, use_float=True), 1):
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
    is_list = file.read(READ_CHARACTERS).lstrip().startswith("[")
    file.seek(0)
    first_items = list(islice(_json_document(file, path, "item"), is_list))
    file.seek(0)
    return is_list and not any(_is_part_of_a_record(item) for item, _ in first_items)


def _unwrap(value: Any, dataset: Dataset, usual_split: str) -> list[Any]:
    """A file's only object may stand around its records, as {"data": [...]} and {"text": ["one", "two"]} do."""
    fields = with_plain_names(value) if isinstance(value, dict) else {}
    lists = {name: items for name, items in fields.items() if _holds_records(items) and name not in NOT_RECORDS}
    splits = [name for name in lists if name in SPLIT_NAMES or name == dataset.split]
    if dataset.split or (splits and plain_name(dataset.column) not in lists):
        return lists[choose_split(dataset, splits or list(lists), usual_split)]
    for name in [plain_name(dataset.column)] if dataset.column else USUAL_COLUMNS:
        if name in lists:
            return [item if isinstance(item, dict) and not dataset.column else {name: item} for item in lists[name]]
    is_one_record = any(name in fields for name in (*USUAL_COLUMNS, *PROMPT_COLUMNS))
    if not is_one_record and not any(map(is_conversation, fields.values())):
        for items in lists.values():
            is_most_of_the_file = 2 * len(str(items)) > len(str(value))
            if is_most_of_the_file:
                return items
    return [value]


def _records_in(values: Values, dataset: Dataset, usual_split: str) -> Values:
    first_two = list(islice(values, 2))
    is_alone = len(first_two) == 1
    for value, place in chain(first_two, values):
        if isinstance(value, list) and not (value and _is_part_of_a_record(value[0])) and not dataset.split:
            yield from ((record, place) for record in value)
        elif is_alone or dataset.split:
            yield from ((record, place) for record in _unwrap(value, dataset, usual_split))
        else:
            yield value, place


def read_json_rows(path: Path, dataset: Dataset, usual_split: str) -> Iterator[Row]:
    """JSON Lines, a list of records, or an object around such a list."""
    with open_text(path, dataset.encoding) as file:
        if format_suffix(path) != ".json":
            values = _records_in(_json_lines(file, path), dataset, usual_split)
        elif not dataset.split and _is_list_of_records(file, path):
            values = _json_document(file, path, "item")
        else:
            values = _records_in(_json_document(file, path, ""), dataset, usual_split)
        yield from (Row(value, place) for value, place in values)


def _find_header(lines: list[str], dataset: Dataset, path: Path) -> int:
    """Its line: the first that names the column of text, as spreadsheets put titles above it, or else the top one."""
    cell = re.compile(rf'[^"\n{re.escape(dataset.delimiter or "".join(DELIMITERS.values()))}]+')
    rows = {number: list(map(plain_name, cell.findall(line))) for number, line in enumerate(lines, 1)}
    rows = {number: list(filter(None, names)) for number, names in rows.items() if any(names)}
    headers = {number: names for number, names in rows.items() if all(map(COLUMN_NAME.fullmatch, names))}
    wanted = {plain_name(dataset.column)} if dataset.column else set(USUAL_COLUMNS)
    naming = [number for number, names in rows.items() if wanted.intersection(names)]
    first = min(rows, default=1)
    below = next((number for number in naming if number in headers), None)
    if not rows or first in naming or (below is None and len(headers.get(first, ())) > 1):
        return first
    if below and len(headers.get(below - 1, ())) < 2:  # or else it may be data that happens to say "text"
        note(f"The header of {path} is taken to be line {below}. If it is not, add ,header=LINE.")
        return below
    raise PtqError(f"ptq cannot tell which line of {path} is its header. Add ,header=LINE or ,header=none to it.")


def _find_delimiter(sample: str, path: Path) -> str:
    clevercsv = require("clevercsv", f"Reading {path} without ,delimiter=")
    dialect = clevercsv.Detector().detect(sample[:READ_CHARACTERS], delimiters=list(DELIMITERS.values()))
    usual = "\t" if format_suffix(path) == ".tsv" else ","
    return str(dialect.delimiter) if dialect and dialect.delimiter else usual  # a single column has none


def read_csv_rows(path: Path, dataset: Dataset) -> Iterator[Row]:
    with ExitStack() as stack:
        stack.callback(csv.field_size_limit, csv.field_size_limit(MAX_RECORD_CHARACTERS))
        file = stack.enter_context(open_text(path, dataset.encoding))
        lines = bounded_lines(file, path)
        sample = list(islice(lines, SAMPLE_LINES + (dataset.header or 0)))
        header = _find_header(sample, dataset, path) if dataset.header is None else dataset.header
        skipped = max(0, header - 1)
        top = "".join(sample[skipped:header] if header else sample)  # the commas of prose would mislead
        delimiter = dataset.delimiter or _find_delimiter(top, path)
        is_spaced = top.count(delimiter) == top.count(f"{delimiter} ") > 0
        reader = csv.reader(
            chain(sample[skipped:], lines), delimiter=delimiter, skipinitialspace=is_spaced, strict=True
        )
        try:
            names = next(reader, []) if header else None
            for cells in (cells for cells in reader if any(map(str.strip, cells))):
                place = f"Line {skipped + reader.line_num} of {path}"
                names = names or [str(number) for number in range(1, len(cells) + 1)]
                if any(map(str.strip, cells[len(names) :])):
                    raise PtqError(
                        f"{place} has {len(cells)} fields under a header of {len(names)}. "
                        "Quote its text, or add ,delimiter= or ,header= to the dataset."
                    )
                yield Row(dict(zip(names, cells + [""] * len(names), strict=False)), place)
        except csv.Error as error:
            place = f"Line {skipped + reader.line_num} of {path}"
            if "field limit" in str(error):
                raise too_long(place) from error
            raise PtqError(f"{place} is not a table's row ({error}). Check its quotation marks.") from error


def _arrow_batches(file: Any, path: Path) -> Iterator[Any]:
    import pyarrow.parquet

    if path.suffix.lower() == ".parquet":
        return pyarrow.parquet.ParquetFile(file, buffer_size=BUFFER_BYTES).iter_batches(ROWS_PER_BATCH)
    return pyarrow.ipc.open_stream(file)


def read_arrow_rows(path: Path) -> Iterator[Row]:
    """Parquet, or the Arrow files that `save_to_disk` writes."""
    pyarrow = require("pyarrow", f"Reading {path}")
    try:
        with pyarrow.OSFile(str(path)) as file:
            rows = (row for batch in _arrow_batches(file, path) for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                place = f"Row {number} of {path}"
                if any(len(value) > MAX_RECORD_CHARACTERS for value in row.values() if isinstance(value, str)):
                    raise too_long(place)
                yield Row(row, place)
    except (pyarrow.ArrowException, OSError) as error:
        raise PtqError(
            f"{path} is truncated or damaged, or is a Feather file ({first_line(error)}). Save it again as Parquet."
        ) from error
