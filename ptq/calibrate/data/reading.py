"""Stream the records of a file, a folder or a Hub dataset."""

from collections.abc import Iterator
from pathlib import Path

from ptq.calibrate.data.arrow_files import read_arrow_rows
from ptq.calibrate.data.csv_files import read_csv_rows
from ptq.calibrate.data.json_files import read_json_rows
from ptq.calibrate.data.location import (
    ARROW_SUFFIXES,
    CSV_SUFFIXES,
    DATA_SUFFIXES,
    JSON_SUFFIXES,
    Location,
    format_suffix,
)
from ptq.calibrate.data.records import Record, Row, to_record
from ptq.calibrate.data.text_files import read_passages
from ptq.util.errors import PtqError, first_line, require
from ptq.util.files import read_json, visible_files
from ptq.util.progress import note
from ptq.util.text import examples

ROW_READERS = {
    **dict.fromkeys(JSON_SUFFIXES, read_json_rows),
    **dict.fromkeys(CSV_SUFFIXES, read_csv_rows),
    **dict.fromkeys(ARROW_SUFFIXES, read_arrow_rows),
}
NOT_DATA = ("readme", "license", "licence", "dataset_info", "dataset_infos", "state")


def _has_known_format(path: Path) -> bool:
    return format_suffix(path) in (*DATA_SUFFIXES, "")


def _choose_split(location: Location, splits: list[str], usual_split: str) -> str:
    split = location.split or (splits[0] if len(splits) == 1 else usual_split)
    if split not in splits:
        raise PtqError(f"{location.name} has no split {split!r}. Add ,split=NAME with one of: {', '.join(splits)}.")
    return split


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
        folder /= _choose_split(location, splits, usual_split)
    if saved := _saved_dataset_files(folder):
        return saved
    data = []
    skipped = []
    for name in visible_files(folder):
        if _has_known_format(Path(name)) and Path(name).stem.lower() not in NOT_DATA:
            data.append(folder / name)
        else:
            skipped.append(name)
    if skipped:
        note(f"Not read from {folder}, as they are not data in a format that ptq knows: {examples(skipped)}.")
    return data


def _file_rows(path: Path, location: Location, passage_size: int | None) -> Iterator[Row]:
    suffix = format_suffix(path)
    if not _has_known_format(path):
        raise PtqError(f"ptq does not read files such as {path}. Use .txt, {', '.join(ROW_READERS)}, or their .gz.")
    has_table_options = location.delimiter or location.header is not None
    if has_table_options and suffix not in CSV_SUFFIXES and not location.path.is_dir():
        raise PtqError(f"{path} is not a .csv or .tsv file, so it has no delimiter or header.")
    if suffix in ROW_READERS:
        return ROW_READERS[suffix](path, location)
    if location.column:
        raise PtqError(f"{path} is plain text, so it has no column {location.column!r}.")
    return (Row(passage, None, str(path)) for passage in read_passages(path, location.encoding, passage_size))


def _hub_rows(location: Location, usual_split: str) -> Iterator[Row]:
    datasets = require("datasets", f"{location.name} is not a file, and reading a Hub dataset")
    try:
        splits = datasets.load_dataset(location.name, location.config, streaming=True)
        for row in splits[_choose_split(location, list(map(str, splits)), usual_split)]:
            yield Row(row, location.column, location.name)
    except PtqError:
        raise
    except Exception as error:  # datasets passes on the errors of every library beneath it
        raise PtqError(
            f"Could not read {location.name} from the Hub ({first_line(error)}). "
            "Without the Hub, pass a local file: --dataset FILE."
        ) from error


def read_records(location: Location, usual_split: str, passage_size: int | None = None) -> Iterator[Record]:
    """Plain text comes in passages of about `passage_size` characters, or a file at a time."""
    if location.is_local:
        for path in _data_files(location, usual_split):
            yield from (to_record(*row) for row in _file_rows(path, location, passage_size))
    else:
        yield from (to_record(*row) for row in _hub_rows(location, usual_split))
