"""Stream the records of a file, a folder or a Hub dataset."""

import gc
from collections.abc import Generator, Iterator
from contextlib import closing
from pathlib import Path

from ptq.calibrate.data.arrow_files import read_arrow_rows
from ptq.calibrate.data.csv_files import read_csv_rows
from ptq.calibrate.data.given_records import find_given
from ptq.calibrate.data.json_files import read_json_rows
from ptq.calibrate.data.location import (
    ARROW_SUFFIXES,
    CSV_SUFFIXES,
    DATA_SUFFIXES,
    JSON_SUFFIXES,
    Location,
    choose_split,
    format_suffix,
    locate,
)
from ptq.calibrate.data.records import Found, Row, find_records
from ptq.calibrate.data.text_files import read_passages, read_text
from ptq.util.errors import PtqError, first_line, require
from ptq.util.files import read_json, visible_files
from ptq.util.progress import note, without_notes
from ptq.util.text import examples

CHECKED_CHARACTERS = 1000
NOT_DATA = ("readme", "license", "licence", "dataset_info", "dataset_infos", "state")


def _has_known_format(path: Path) -> bool:
    return format_suffix(path) in (*DATA_SUFFIXES, "")


def _saved_dataset_files(folder: Path) -> list[Path]:
    """What `save_to_disk` lists, if it wrote this folder. Other Arrow files there are caches."""
    if not (folder / "state.json").exists():
        return []
    names = {entry.get("filename") for entry in read_json(folder / "state.json").get("_data_files") or ()}
    present = visible_files(folder)
    if missing := names.difference(present):
        raise PtqError(f"{folder} lacks its file {missing.pop()}. Save the dataset again.")
    return [folder / name for name in present if name in names]


def _data_files(location: Location, usual_split: str) -> list[Path]:
    folder = location.path
    if not folder.is_dir():
        return [location.path]
    if (folder / "dataset_dict.json").exists():
        splits = [path.parent.name for path in sorted(folder.glob("*/state.json"))]
        folder /= choose_split(location, splits, usual_split)
    if saved := _saved_dataset_files(folder):
        return saved
    data = []
    skipped = []
    for name in visible_files(folder):
        if _has_known_format(Path(name)) and Path(name).stem.lower() not in NOT_DATA:
            data.append(folder / name)
        else:
            skipped.append(name)
    if not data:
        raise PtqError(f"{folder} holds no text in a format that ptq reads: {', '.join(DATA_SUFFIXES)}, or their .gz.")
    if skipped:
        note(f"Not read from {folder}, as they are not data in a format that ptq knows: {examples(skipped)}.")
    return data


def _file_rows(path: Path, location: Location, usual_split: str) -> Iterator[Row] | None:
    """None for plain text."""
    suffix = format_suffix(path)
    if not _has_known_format(path):
        raise PtqError(f"ptq does not read files such as {path}. Use {', '.join(DATA_SUFFIXES)}, or their .gz.")
    if suffix in CSV_SUFFIXES:
        return read_csv_rows(path, location)
    if (location.delimiter or location.header is not None) and not location.path.is_dir():
        raise PtqError(f"{path} is not a .csv or .tsv file, so it has no delimiter or header.")
    if suffix in JSON_SUFFIXES:
        return read_json_rows(path, location, usual_split)
    if suffix in ARROW_SUFFIXES:
        return read_arrow_rows(path)
    if location.column:
        raise PtqError(f"{path} is plain text, so it has no column {location.column!r}.")
    return None


def _hub_rows(location: Location, usual_split: str) -> Generator[Row, None, None]:
    datasets = require("datasets", f"{location.name} is not a file, and reading a Hub dataset")
    try:
        splits = datasets.load_dataset(location.name, location.config, streaming=True)
        for number, row in enumerate(splits[choose_split(location, list(map(str, splits)), usual_split)], 1):
            yield Row(row, f"Row {number} of {location.name}")
    except PtqError:
        raise
    except Exception as error:  # datasets passes on the errors of every library beneath it
        raise PtqError(
            f"Could not read {location.name} from the Hub ({first_line(error)}). "
            "Without the Hub, pass a local file: --dataset FILE."
        ) from error
    finally:
        gc.collect()  # a half-read stream that is left for Python's exit can hang it


def read_records(
    location: Location, usual_split: str, passage_size: int | None = None, text_limit: int | None = None
) -> Generator[Found, None, None]:
    """A plain text file comes in passages of about `passage_size` characters, or else whole, up to `text_limit`."""
    if given := find_given(location.name):
        yield from find_records((Row(row, f"Record {index} of the dataset") for index, row in enumerate(given)), None)
        return
    if not location.is_local:
        with closing(_hub_rows(location, usual_split)) as hub_rows:
            yield from find_records(hub_rows, location.column)
        return
    for path in _data_files(location, usual_split):
        rows = _file_rows(path, location, usual_split)
        if rows is not None:
            yield from find_records(rows, location.column)
        elif passage_size:
            yield from (Found(text, None) for text in read_passages(path, location.encoding, passage_size))
        else:
            yield from (Found(text, None) for text in read_text(path, location.encoding, text_limit))


def check_dataset(dataset: str, usual_split: str) -> None:
    """For a plan: reads the first record of a local dataset, so that one in no known form is refused at once."""
    location = locate(dataset)
    is_pipe = location.path.exists() and not (location.path.is_file() or location.path.is_dir())
    if location.is_local and not is_pipe:
        with without_notes(), closing(read_records(location, usual_split, CHECKED_CHARACTERS)) as records:
            if next(records, None) is None:
                raise PtqError(f"{dataset} holds no text. Pass a dataset that does, or --dataset self.")
