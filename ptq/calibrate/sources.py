"""Find a data source, be it a file, a folder or a Hub dataset, and stream its records."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ptq.calibrate.json_files import json_values
from ptq.calibrate.records import Record, to_record
from ptq.calibrate.table_files import columnar, table
from ptq.calibrate.text_files import passages
from ptq.errors import PtqError, first_line
from ptq.model.output import visible_files
from ptq.model.source import read_json
from ptq.progress import note
from ptq.words import examples

READERS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), json_values),
    **dict.fromkeys((".csv", ".tsv"), table),
    **dict.fromkeys((".parquet", ".arrow"), columnar),
}
TEXT = (".txt", ".md", ".raw", ".text", "")
ABOUT_THE_DATA = ("readme", "license", "licence", "dataset_info", "dataset_infos", "state")


@dataclass(frozen=True)
class Location:
    """`NAME[,config=C][,split=S][,column=K]`, where NAME is a file, a folder or a Hub dataset."""

    name: str
    config: str | None = None
    split: str | None = None
    column: str | None = None

    @property
    def path(self) -> Path:
        return Path(self.name).expanduser()

    @property
    def is_local(self) -> bool:
        return self.path.exists()


def locate(source: str) -> Location:
    if Path(source).expanduser().exists():
        return Location(source)
    name, *parts = source.split(",")
    options = {key: value for key, _, value in (part.partition("=") for part in parts)}
    if wrong := [key for key, value in options.items() if key not in ("config", "split", "column") or not value]:
        raise PtqError(f"{wrong[0]!r} in {source!r} is not understood. Write NAME,config=C,split=S,column=K.")
    location = Location(name, **options)
    has_splits = (location.path / "dataset_dict.json").exists()
    if location.is_local and (location.config or (location.split and not has_splits)):
        raise PtqError(f"{name} is local and has no such parts. Name the file that you want.")
    looks_local = name.startswith((".", "/", "~")) or Path(name).suffix in (*READERS, *TEXT[:-1], ".gz")
    if looks_local and not location.is_local:
        raise PtqError(f"There is no file or folder {name}.")
    return location


def _format(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _choose_split(name: str, splits: list[str], split: str | None, usual: str) -> str:
    split = split or (splits[0] if len(splits) == 1 else usual)
    if split not in splits:
        raise PtqError(f"{name} has no split {split!r}. Add ,split=NAME with one of: {', '.join(splits)}.")
    return split


def _files(location: Location, usual_split: str) -> list[Path]:
    root = location.path
    if not root.is_dir():
        return [root]
    if (root / "dataset_dict.json").exists():
        splits = [path.parent.name for path in sorted(root.glob("*/state.json"))]
        root /= _choose_split(location.name, splits, location.split, usual_split)
    paths = [root / name for name in visible_files(root)]
    if (root / "state.json").exists() and (listed := read_json(root / "state.json").get("_data_files")):
        names = {entry.get("filename") for entry in listed}  # other Arrow files there are caches
        if missing := names - {path.name for path in paths}:
            raise PtqError(f"{root} lacks its file {missing.pop()}. Save the dataset again.")
        return [path for path in paths if path.name in names]
    data = [path for path in paths if _format(path) in (*READERS, *TEXT) and path.stem.lower() not in ABOUT_THE_DATA]
    if skipped := [str(path.relative_to(root)) for path in sorted({*paths} - {*data})]:
        note(f"Not read from {root}, as they are not data in a format that ptq knows: {examples(skipped)}.")
    return data


def _local(location: Location, usual_split: str, passage_size: int | None) -> Iterator[Record]:
    for path in _files(location, usual_split):
        if reader := READERS.get(_format(path)):
            yield from (to_record(*row) for row in reader(path, location.column))
        elif _format(path) not in TEXT:
            raise PtqError(f"ptq does not read files such as {path}. Use .txt, {', '.join(READERS)}, or their .gz.")
        elif location.column:
            raise PtqError(f"{path} is plain text, so it has no column {location.column!r}.")
        else:
            yield from passages(path, passage_size)


def _hub(location: Location, usual_split: str) -> Iterator[Record]:
    remedy = "Without the Hub, pass a local file: --dataset FILE."
    try:
        import datasets
    except ImportError as error:
        raise PtqError(f"{location.name} is not a file, and Hub datasets need `pip install datasets`.") from error
    try:
        splits = datasets.load_dataset(location.name, location.config, streaming=True)
        for row in splits[_choose_split(location.name, list(map(str, splits)), location.split, usual_split)]:
            yield to_record(row, location.column, location.name)
    except PtqError:
        raise
    except Exception as error:  # datasets passes on the errors of every library beneath it
        raise PtqError(f"Could not read {location.name} from the Hub ({first_line(error)}). {remedy}") from error


def read_records(location: Location, usual_split: str, passage_size: int | None = None) -> Iterator[Record]:
    return _local(location, usual_split, passage_size) if location.is_local else _hub(location, usual_split)
