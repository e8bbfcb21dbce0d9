"""A dataset: a file, a folder, a Hub dataset or records from Python, with any options. No torch here."""

import codecs
import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ptq.formats.file_names import refuse_importance_matrix
from ptq.util.messages import PtqError

RECORDS_PREFIX = "records-sha256-"  # records from Python go by their digest
DIGEST_LENGTH = 16
TEXT_SUFFIXES = (".txt", ".md", ".raw", ".text")
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
CSV_SUFFIXES = (".csv", ".tsv")
ARROW_SUFFIXES = (".parquet", ".arrow")
DATA_SUFFIXES = (*TEXT_SUFFIXES, *JSON_SUFFIXES, *CSV_SUFFIXES, *ARROW_SUFFIXES)
OPTIONS = ("config", "split", "column", "delimiter", "header", "encoding")
DELIMITERS = {"comma": ",", "semicolon": ";", "tab": "\t", "bar": "|"}


@dataclass(frozen=True)
class Dataset:
    label: str  # NAME[,OPTION=VALUE]...
    name: str
    config: str | None = None
    split: str | None = None
    column: str | None = None
    delimiter: str | None = None
    header: int | None = None  # the line of a table that names its columns; 0 if none does
    encoding: str | None = None
    records: Any = None  # that a Python caller passed

    @property
    def path(self) -> Path:
        return Path(self.name).expanduser()

    @property
    def is_local(self) -> bool:
        return self.records is not None or self.path.exists()


def as_plain(value: Any) -> Any:
    """Tensors and arrays become lists."""
    if isinstance(value, Mapping):
        return {key: as_plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(as_plain, value))
    return value.tolist() if hasattr(value, "tolist") else value


def _names_a_source(record: Any) -> bool:
    if isinstance(record, os.PathLike):
        return True
    if not isinstance(record, str) or not 0 < len(record) < 256 or "\0" in record:
        return False
    is_one_word = len(record.split()) == 1
    return os.path.isfile(record) or (is_one_word and ("/" in record or Path(record).suffix[1:].isalpha()))


def _by_content(value: Any) -> str:
    """An image's own text has its address in memory."""
    return hashlib.sha256(value.tobytes()).hexdigest() if hasattr(value, "tobytes") else str(value)


def _of_records(records: Any) -> Dataset:
    if isinstance(records, Mapping):
        raise PtqError(f"The dataset has several parts: {', '.join(map(str, records))[:200]}. Pass one of them.")
    if not hasattr(records, "__len__"):
        raise PtqError(f"A dataset must be a name, or records with a length, not {type(records).__name__!r}.")
    if isinstance(records, list | tuple) and records and all(map(_names_a_source, records)):
        raise PtqError("A list under dataset= holds the records themselves. Several sources go in datasets=[...].")
    digest = hashlib.sha256()
    for record in records:
        digest.update(json.dumps(as_plain(record), default=_by_content).encode() + b"\n")
    name = RECORDS_PREFIX + digest.hexdigest()[:DIGEST_LENGTH]
    return Dataset(name, name, records=records)


def take_records(settings: dict[str, Any]) -> dict[str, Dataset]:
    """Replace any records among a recipe's settings by their labels, and return them by those."""
    given = {}

    def label_of(dataset: Any) -> Any:
        if dataset is None or isinstance(dataset, str | os.PathLike):
            return dataset
        records = _of_records(dataset)
        given[records.label] = records
        return records.label

    for key in settings.keys() & {"dataset", "eval_dataset"}:
        settings[key] = label_of(settings[key])
    if isinstance(settings.get("datasets"), list | tuple):
        settings["datasets"] = list(map(label_of, settings["datasets"]))
    return given


def format_suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def choose_split(dataset: Dataset, splits: list[str], usual_split: str) -> str:
    split = dataset.split or (splits[0] if len(splits) == 1 else usual_split)
    if split not in splits:
        raise PtqError(f"{dataset.name} has no split {split!r}. Add ,split=NAME with one of: {', '.join(splits)}.")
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


def _parse(label: str) -> Dataset:
    name, *parts = label.replace(",delimiter=,", ",delimiter=comma").split(",")
    parsers = {"delimiter": _parse_delimiter, "header": _parse_header, "encoding": _parse_encoding}
    options: dict[str, Any] = {}
    for part in parts:
        key, _, value = part.partition("=")
        if key not in OPTIONS or not value:
            raise PtqError(f"{key!r} in {label!r} is not understood. Write ,OPTION=VALUE with: {', '.join(OPTIONS)}.")
        options[key] = parsers.get(key, str)(value)
    return Dataset(label, name, **options)


def open_dataset(given: Any) -> Dataset:
    """From its label, or from the records themselves. Nothing is read of a file yet."""
    if not isinstance(given, str | os.PathLike):
        return _of_records(given)
    label = os.fspath(given)
    if not label:
        raise PtqError("dataset must name a file, a folder or a Hub dataset, and is empty.")
    if Path(label).expanduser().exists():  # its name may have a comma
        refuse_importance_matrix(label)
        return Dataset(label, label)
    if label.startswith(RECORDS_PREFIX):
        raise PtqError(f"{label} stands for records that were passed from Python. Pass them again, as dataset=.")
    dataset = _parse(label)
    name = dataset.name
    if dataset.is_local:
        has_splits = (dataset.path / "dataset_dict.json").exists() or format_suffix(dataset.path) == ".json"
        if dataset.config or (dataset.split and not has_splits):
            raise PtqError(f"{name} is local and has no configs or splits. Name the file that you want.")
    elif name.startswith((".", "/", "~")) or Path(name).suffix in (*DATA_SUFFIXES, ".gz"):
        raise PtqError(f"There is no file or folder {name}.")
    elif dataset.delimiter or dataset.header is not None or dataset.encoding:
        raise PtqError(f"delimiter, header and encoding are for local files, and there is no file {name}.")
    return dataset


def dataset_path(dataset: str) -> str:
    """Without its options. It need not exist."""
    return dataset if Path(dataset).expanduser().exists() else dataset.partition(",")[0]


def dataset_title(name: str) -> str:
    """A local file goes by its own name, without its folders."""
    if name == "self":
        return "its own samples"
    path, comma, options = name.partition(",")
    return Path(path).name + comma + options if Path(path).suffix or path.startswith(("/", ".", "~")) else name
