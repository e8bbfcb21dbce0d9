"""Read a data source into records: each a text, a conversation, or token ids."""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ptq.errors import PtqError, first_line

Record = str | list[dict[str, Any]] | list[int]

USUAL_COLUMNS = ("messages", "conversations", "text", "content", "input_ids")
JSON_LINES = (".jsonl", ".ndjson")
TEXT = (".txt", ".md", ".raw", ".text", "")
SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}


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
    if location.is_local and (location.config or location.split):
        raise PtqError(f"{name} is local, so it has no config or split. Name the file that you want.")
    looks_local = name.startswith((".", "/", "~")) or Path(name).suffix in (*JSON_LINES, *TEXT[:-1], ".json", ".csv")
    if looks_local and not location.is_local:
        raise PtqError(f"There is no file or folder {name}.")
    return location


def _pick(row: Any, column: str | None, place: str) -> Record:
    value = row
    if isinstance(row, Mapping):
        names = {str(key).strip().lower(): key for key in row}
        texts = [name for name, key in names.items() if isinstance(row[key], str)]
        wanted = [column.lower()] if column else [*USUAL_COLUMNS, *(texts if len(texts) == 1 else ())]
        if (found := next((name for name in wanted if name in names), None)) is None:
            problem = f"no column {column!r}" if column else "no obvious text column"
            raise PtqError(f"{place} has {problem}. Add ,column=NAME to the source, with one of: {', '.join(row)}.")
        value = row[names[found]]
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, list):
        if all(type(item) is int for item in value):
            return value
        if all(isinstance(turn, dict) and "role" in turn for turn in value):
            return value
        if all(isinstance(turn, dict) and {"from", "value"} <= turn.keys() for turn in value):
            return [{"role": SHAREGPT_ROLES.get(t["from"], t["from"]), "content": t["value"]} for t in value]
    raise PtqError(f"{place} holds neither text, chat messages nor token ids.")


def _lines(path: Path) -> Iterator[str]:
    with path.open("rb") as file:
        encoding = "utf-16" if file.read(2) in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    try:
        with path.open(encoding=encoding) as text:
            yield from text
    except UnicodeError as error:
        raise PtqError(f"{path} is not {encoding.removesuffix('-sig')} text ({error}). Save it as UTF-8.") from error


def _json_lines(path: Path, column: str | None) -> Iterator[Record]:
    for number, line in enumerate(_lines(path), 1):
        if line.strip():
            try:
                row = json.loads(line)
            except (ValueError, RecursionError) as error:
                raise PtqError(f"Line {number} of {path} is not JSON ({first_line(error)}).") from error
            yield _pick(row, column, f"Line {number} of {path}")


def _passages(lines: Iterable[str], size: int | None) -> Iterator[str]:
    """Running text, cut at line ends into pieces of about `size` characters, or whole."""
    held, length = [], 0
    for line in lines:
        held.append(line)
        length += len(line)
        if size and length >= size:
            yield "".join(held)
            held, length = [], 0
    if held:
        yield "".join(held)


def _local(location: Location, passage_size: int | None) -> Iterator[Record]:
    root = location.path
    inside = (path for path in root.rglob("*") if not any(p.startswith(".") for p in path.relative_to(root).parts))
    for path in sorted(filter(Path.is_file, inside)) if root.is_dir() else [root]:
        if path.suffix.lower() in JSON_LINES:
            yield from _json_lines(path, location.column)
        elif path.suffix.lower() in TEXT and not location.column:
            yield from _passages(_lines(path), passage_size)
        elif path.suffix.lower() in TEXT:
            raise PtqError(f"{path} is plain text, so it has no column {location.column!r}.")
        else:
            raise PtqError(f"ptq does not read {path.suffix} files such as {path}. Use .txt or .jsonl.")


def _hub(location: Location, usual_split: str) -> Iterator[Record]:
    remedy = "Without the Hub, pass a local text or JSON Lines file: --dataset FILE."
    try:
        import datasets
    except ImportError as error:
        raise PtqError(f"{location.name} is not a file, and Hub datasets need `pip install datasets`.") from error
    try:
        splits = datasets.load_dataset(location.name, location.config, streaming=True)
        split = location.split or (next(iter(splits)) if len(splits) == 1 else usual_split)
        if split not in splits:
            choices = ", ".join(map(str, splits))
            raise PtqError(f"{location.name} has no split {split!r}. Add ,split=NAME with one of: {choices}.")
        for row in splits[split]:
            yield _pick(row, location.column, location.name)
    except PtqError:
        raise
    except Exception as error:  # datasets passes on the errors of every library beneath it
        raise PtqError(f"Could not read {location.name} from the Hub ({first_line(error)}). {remedy}") from error


def read_records(location: Location, usual_split: str, passage_size: int | None = None) -> Iterator[Record]:
    return _local(location, passage_size) if location.is_local else _hub(location, usual_split)
