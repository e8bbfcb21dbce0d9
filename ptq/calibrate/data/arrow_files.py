"""Stream the rows of a Parquet file, or of the Arrow files that `save_to_disk` writes."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ptq.calibrate.data import text_files
from ptq.calibrate.data.records import Row
from ptq.util.errors import PtqError, first_line, require

ROWS_PER_BATCH = 64
BUFFER_BYTES = 2**16


def _batches(file: Any, path: Path) -> Iterator[Any]:
    import pyarrow.parquet

    if path.suffix.lower() == ".parquet":
        return pyarrow.parquet.ParquetFile(file, buffer_size=BUFFER_BYTES).iter_batches(ROWS_PER_BATCH)
    is_random_access = file.read(6) == b"ARROW1"
    file.seek(0)
    if not is_random_access:
        return pyarrow.ipc.open_stream(file)
    reader = pyarrow.ipc.open_file(file)
    return map(reader.get_batch, range(reader.num_record_batches))


def read_arrow_rows(path: Path) -> Iterator[Row]:
    pyarrow = require("pyarrow", f"Reading {path}")
    try:
        with pyarrow.OSFile(str(path)) as file:
            rows = (row for batch in _batches(file, path) for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                place = f"Row {number} of {path}"
                texts = [value for value in row.values() if isinstance(value, str)]
                if any(len(text) > text_files.MAX_RECORD_CHARACTERS for text in texts):
                    raise text_files.too_long(place)
                yield Row(row, place)
    except (pyarrow.ArrowException, OSError) as error:
        raise PtqError(f"{path} is truncated or damaged ({first_line(error)}). Download it again.") from error
