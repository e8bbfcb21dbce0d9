"""Stream the records of a file, a folder or a Hub dataset."""

import gc
from collections.abc import Collection, Generator, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

from ptq.data.dataset import (
    ARROW_SUFFIXES,
    CSV_SUFFIXES,
    DATA_SUFFIXES,
    JSON_SUFFIXES,
    Dataset,
    as_plain,
    choose_split,
    format_suffix,
)
from ptq.data.file_rows import read_arrow_rows, read_csv_rows, read_json_rows, read_passages, read_text
from ptq.data.records import Found, Row, find_records
from ptq.util.files import read_json, visible_files
from ptq.util.messages import PtqError, first_line, note, require, without_notes
from ptq.util.numbers import examples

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


def _data_files(dataset: Dataset, usual_split: str, media_suffixes: Collection[str]) -> list[Path]:
    folder = dataset.path
    if not folder.is_dir():
        return [] if folder.suffix.lower() in media_suffixes else [folder]
    if (folder / "dataset_dict.json").exists():
        splits = [path.parent.name for path in sorted(folder.glob("*/state.json"))]
        folder /= choose_split(dataset, splits, usual_split)
    if saved := _saved_dataset_files(folder):
        return saved
    data = []
    skipped = []
    for name in visible_files(folder):
        if _has_known_format(Path(name)) and Path(name).stem.lower() not in NOT_DATA:
            data.append(folder / name)
        elif Path(name).suffix.lower() not in media_suffixes:
            skipped.append(name)
    if not data and not media_suffixes:
        raise PtqError(f"{folder} holds no text in a format that ptq reads: {', '.join(DATA_SUFFIXES)}, or their .gz.")
    if skipped:
        note(f"Not read from {folder}, as they are not data in a format that ptq knows: {examples(skipped)}.")
    return data


def _file_rows(path: Path, dataset: Dataset, usual_split: str) -> Iterator[Row] | None:
    """None for plain text."""
    suffix = format_suffix(path)
    if not _has_known_format(path):
        raise PtqError(f"ptq does not read files such as {path}. Use {', '.join(DATA_SUFFIXES)}, or their .gz.")
    if suffix in CSV_SUFFIXES:
        return read_csv_rows(path, dataset)
    if (dataset.delimiter or dataset.header is not None) and not dataset.path.is_dir():
        raise PtqError(f"{path} is not a .csv or .tsv file, so it has no delimiter or header.")
    if suffix in JSON_SUFFIXES:
        return read_json_rows(path, dataset, usual_split)
    if suffix in ARROW_SUFFIXES:
        return read_arrow_rows(path)
    if dataset.column:
        raise PtqError(f"{path} is plain text, so it has no column {dataset.column!r}.")
    return None


def _hub_rows(dataset: Dataset, usual_split: str) -> Generator[Row, None, None]:
    datasets = require("datasets", f"{dataset.name} is not a file, and reading a Hub dataset")
    try:
        splits = datasets.load_dataset(dataset.name, dataset.config, streaming=True)
        rows = splits[choose_split(dataset, list(map(str, splits)), usual_split)]
        for number, row in enumerate(rows.decode(False), 1):  # decoding an image would fetch its address
            yield Row(row, f"Row {number} of {dataset.name}")
    except PtqError:
        raise
    except Exception as error:  # datasets passes on the errors of every library beneath it
        raise PtqError(
            f"Could not read {dataset.name} from the Hub ({first_line(error)}). "
            "Without the Hub, pass a local file: --dataset FILE."
        ) from error
    finally:
        gc.collect()  # a half-read stream that is left for Python's exit can hang it


class Part(NamedTuple):
    """One file of a dataset, or all of one that has no files."""

    rows: Iterator[Row] | None  # None for plain text
    path: Path | None
    folder: Path | None  # where the paths in its rows start; None on the Hub


def read_parts(dataset: Dataset, usual_split: str, media_suffixes: Collection[str] = ()) -> Generator[Part, None, None]:
    """Files with one of the `media_suffixes` are the caller's to read."""
    if dataset.records is not None:
        rows = (Row(as_plain(row), f"Record {index} of the dataset") for index, row in enumerate(dataset.records))
        yield Part(rows, None, Path())
    elif not dataset.is_local:
        with closing(_hub_rows(dataset, usual_split)) as hub_rows:
            yield Part(hub_rows, None, None)
    else:
        for path in _data_files(dataset, usual_split, media_suffixes):
            yield Part(_file_rows(path, dataset, usual_split), path, path.parent)


def read_records(
    dataset: Dataset, usual_split: str, passage_size: int | None = None, text_limit: int | None = None
) -> Generator[Found, None, None]:
    """A plain text file comes in passages of about `passage_size` characters, or else whole, up to `text_limit`."""
    with closing(read_parts(dataset, usual_split)) as parts:
        for rows, path, _ in parts:
            if rows is not None:
                yield from find_records(rows, dataset.column)
            elif path and passage_size:
                yield from (Found(text, None) for text in read_passages(path, dataset.encoding, passage_size))
            elif path:
                yield from (Found(text, None) for text in read_text(path, dataset.encoding, text_limit))


def can_read_ahead(dataset: Dataset) -> bool:
    """A pipe can be read only once, and the Hub is slow."""
    is_pipe = dataset.path.exists() and not (dataset.path.is_file() or dataset.path.is_dir())
    return dataset.is_local and not is_pipe


def first_of(records: Generator[Any, None, None]) -> Any:
    """None if there is none. For a plan, which refuses at once a dataset in no known form."""
    with without_notes(), closing(records):
        return next(records, None)
