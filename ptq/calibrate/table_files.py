"""Stream the rows of a table: CSV, TSV, Parquet or Arrow."""

import csv
import statistics
from itertools import chain, islice
from pathlib import Path

from ptq.calibrate.records import USUAL_COLUMNS, choose_column, plain_name
from ptq.calibrate.text_files import CHUNK, LONGEST, Rows, bounded_lines, opened, too_long
from ptq.errors import PtqError, first_line
from ptq.progress import note

HEADER_WITHIN = 20  # lines


def _header_under(lines: list[str], delimiter: str, column: str | None) -> tuple[tuple[bool, float], int]:
    """How well the delimiter suits a table's first lines, and how many lines stand above the header."""
    reader, rows, line = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), {}, 0
    for cells in reader:
        if any(map(str.strip, cells)):
            rows[line] = cells
        line = reader.line_num
    if not rows:
        return (True, 2), len(lines)
    wanted = {plain_name(column)} if column else set(USUAL_COLUMNS)
    named = [line for line, cells in rows.items() if wanted.intersection(map(plain_name, cells))]
    width = statistics.mode(len(cells) for cells in reversed(rows.values()))
    full = [line for line, cells in rows.items() if len(cells) == width and sum(map(bool, cells)) > 1]
    header = (named or full or list(rows))[0]
    below = [len(cells) == len(rows[header]) for line, cells in rows.items() if line >= header]
    return (bool(named), sum(below) / len(rows) if len(rows[header]) > 1 else 0.5), header


def table(path: Path, column: str | None) -> Rows:
    limit = csv.field_size_limit(LONGEST)
    with opened(path) as file:
        lines, skipped = bounded_lines(file, path), 0
        start, reader = list(islice(lines, HEADER_WITHIN)), csv.reader([])
        try:
            fits = {mark: _header_under(start, mark, column) for mark in ("\t,;|" if ".tsv" in path.name else ",;\t|")}
            delimiter = max(fits, key=lambda mark: fits[mark][0])
            skipped = fits[delimiter][1]
            if any(line.strip(f"{delimiter} \n") for line in start[:skipped]):
                note(f"The header of {path} is taken to be line {skipped + 1}. What stands above it is not used.")
            spaced = any(line.count(delimiter) == line.count(f"{delimiter} ") > 0 for line in start[skipped:][:1])
            reader = csv.reader(
                chain(start[skipped:], lines), delimiter=delimiter, skipinitialspace=spaced, strict=True
            )
            rows = ((cells, skipped + reader.line_num) for cells in reader if any(map(str.strip, cells)))
            if len(first := list(islice(rows, HEADER_WITHIN))) < 2:
                return
            header, _ = first.pop(0)
            texts = {
                name
                for cells, _ in first
                for name, cell in zip(header, cells, strict=False)
                if any(map(str.isalpha, cell))
            }
            column = choose_column(header, list(texts), column, str(path))
            for cells, line in chain(first, rows):
                place = f"Line {line} of {path}"
                if any(map(str.strip, cells[len(header) :])):
                    raise PtqError(f"{place} has {len(cells)} fields under a header of {len(header)}. Quote its text.")
                yield dict(zip(header, [*cells, *[""] * len(header)], strict=False)), column, place
        except csv.Error as error:
            place = f"Line {skipped + reader.line_num} of {path}"
            if "field limit" in str(error):
                raise too_long(place) from error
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
                whole = pyarrow.ipc.open_file(file)
                batches = map(whole.get_batch, range(whole.num_record_batches))
            else:
                batches = pyarrow.ipc.open_stream(file)
            for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
                if any(isinstance(value, str) and len(value) > LONGEST for value in row.values()):
                    raise too_long(f"Row {number} of {path}")
                yield row, column, f"Row {number} of {path}"
    except (pyarrow.ArrowException, OSError) as error:
        raise PtqError(f"{path} is truncated or damaged ({first_line(error)}). Download it again.") from error
