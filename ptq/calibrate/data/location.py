"""What --dataset names: a file, a folder or a Hub dataset, with any options."""

import codecs
import reprlib
from dataclasses import dataclass
from pathlib import Path

from ptq.calibrate.data.given_records import find_given
from ptq.util.errors import PtqError

TEXT_SUFFIXES = (".txt", ".md", ".raw", ".text")
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
CSV_SUFFIXES = (".csv", ".tsv")
ARROW_SUFFIXES = (".parquet", ".arrow")
DATA_SUFFIXES = (*TEXT_SUFFIXES, *JSON_SUFFIXES, *CSV_SUFFIXES, *ARROW_SUFFIXES)
OPTIONS = ("config", "split", "column", "delimiter", "header", "encoding")
DELIMITERS = {"comma": ",", "semicolon": ";", "tab": "\t", "bar": "|"}


@dataclass(frozen=True)
class Location:
    """`NAME[,OPTION=VALUE]...`"""

    name: str
    config: str | None = None
    split: str | None = None
    column: str | None = None
    delimiter: str | None = None
    header: int | None = None  # the line of a table that names its columns; 0 if none does
    encoding: str | None = None

    @property
    def path(self) -> Path:
        return Path(self.name).expanduser()

    @property
    def is_local(self) -> bool:
        return self.path.exists() or find_given(self.name) is not None


def format_suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def choose_split(location: Location, splits: list[str], usual_split: str) -> str:
    split = location.split or (splits[0] if len(splits) == 1 else usual_split)
    if split not in splits:
        raise PtqError(f"{location.name} has no split {split!r}. Add ,split=NAME with one of: {', '.join(splits)}.")
    return split


def _parse_delimiter(value: str) -> str:
    delimiter = DELIMITERS.get(value, value.replace("\\t", "\t"))
    if len(delimiter) != 1 or delimiter in '"\r\n':
        raise PtqError(f"delimiter={value} should be one character, or one of: {', '.join(DELIMITERS)}.")
    return delimiter


def _parse_header(value: str) -> int:
    if value.lower() == "none":
        return 0
    if not (value.isdecimal() and 1 <= int(value[:10]) < 10**9):
        raise PtqError(f"header={value} should be the header's line, counted from 1, or none.")
    return int(value)


def _parse_encoding(value: str) -> str:
    try:
        b"\n".decode(value, "ignore")
    except LookupError as error:
        raise PtqError(f"encoding={value} is not known. Try utf-8, cp1252 or another of Python's names.") from error
    return codecs.lookup(value).name


def _parse(dataset: str) -> Location:
    name, *parts = dataset.replace(",delimiter=,", ",delimiter=comma").split(",")
    options = {}
    for part in parts:
        key, _, value = part.partition("=")
        if key not in OPTIONS or not value:
            raise PtqError(f"{key!r} in {dataset!r} is not understood. Write ,OPTION=VALUE with: {', '.join(OPTIONS)}.")
        options[key] = value
    return Location(
        name,
        config=options.get("config"),
        split=options.get("split"),
        column=options.get("column"),
        delimiter=_parse_delimiter(options["delimiter"]) if "delimiter" in options else None,
        header=_parse_header(options["header"]) if "header" in options else None,
        encoding=_parse_encoding(options["encoding"]) if "encoding" in options else None,
    )


def locate(dataset: str | Path) -> Location:
    if isinstance(dataset, Path):
        dataset = str(dataset)
    if not isinstance(dataset, str) or not dataset:
        raise PtqError(f"dataset must name a file, a folder or a Hub dataset, not {reprlib.repr(dataset)}.")
    if Path(dataset).expanduser().exists():  # its name may have a comma
        return Location(dataset)
    location = _parse(dataset)
    name = location.name
    if location.is_local:
        has_splits = (location.path / "dataset_dict.json").exists() or format_suffix(location.path) == ".json"
        if location.config or (location.split and not has_splits):
            raise PtqError(f"{name} is local and has no configs or splits. Name the file that you want.")
    elif name.startswith((".", "/", "~")) or Path(name).suffix in (*DATA_SUFFIXES, ".gz"):
        raise PtqError(f"There is no file or folder {name}.")
    elif location.delimiter or location.header is not None or location.encoding:
        raise PtqError(f"delimiter, header and encoding are for local files, and there is no file {name}.")
    return location


def dataset_path(dataset: str) -> str:
    """Without its options. It need not exist."""
    return dataset if Path(dataset).expanduser().exists() else dataset.partition(",")[0]
