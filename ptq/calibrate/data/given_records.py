"""Records that a Python caller passes in place of a dataset's name. They go by a name made of their digest."""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from ptq.util.errors import PtqError

PREFIX = "records-sha256-"
DIGEST_LENGTH = 16


def _plain(value: Any) -> Any:
    """Tensors and arrays become lists."""
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return value.tolist() if hasattr(value, "tolist") else value


class GivenRecords:
    """While one is alive, `find_given` finds it by its name."""

    def __init__(self, records: Any) -> None:
        self.records = records
        digest = hashlib.sha256()
        for record in self:
            digest.update(json.dumps(record, default=str).encode() + b"\n")
        self.name = PREFIX + digest.hexdigest()[:DIGEST_LENGTH]

    def __iter__(self) -> Iterator[Any]:
        return map(_plain, self.records)


_alive: WeakValueDictionary[str, GivenRecords] = WeakValueDictionary()


def _names_a_source(record: Any) -> bool:
    if isinstance(record, os.PathLike):
        return True
    if not isinstance(record, str) or not 0 < len(record) < 256 or "\0" in record:
        return False
    is_one_word = len(record.split()) == 1
    return os.path.isfile(record) or (is_one_word and ("/" in record or Path(record).suffix[1:].isalpha()))


def give_records(dataset: Any) -> GivenRecords | None:
    """None for a dataset's name. The caller keeps the result for as long as the records are needed."""
    if dataset is None or isinstance(dataset, str | os.PathLike):
        return None
    if isinstance(dataset, Mapping):
        raise PtqError(f"The dataset has several parts: {', '.join(map(str, dataset))[:200]}. Pass one of them.")
    if not hasattr(dataset, "__len__"):
        raise PtqError(f"A dataset must be a name, or records with a length, not {type(dataset).__name__!r}.")
    if isinstance(dataset, list | tuple) and dataset and all(map(_names_a_source, dataset)):
        raise PtqError("A list under dataset= holds the records themselves. Several sources go in datasets=[...].")
    given = GivenRecords(dataset)
    return _alive.setdefault(given.name, given)


def name_records(settings: dict[str, Any]) -> list[GivenRecords]:
    """Replace any records among a recipe's settings by their names. The caller keeps the result."""
    given = []

    def named(dataset: Any) -> Any:
        records = give_records(dataset)
        given.append(records)
        return records.name if records else dataset

    for key in settings.keys() & {"dataset", "eval_dataset"}:
        settings[key] = named(settings[key])
    if isinstance(settings.get("datasets"), list | tuple):
        settings["datasets"] = list(map(named, settings["datasets"]))
    return list(filter(None, given))


def find_given(name: str) -> GivenRecords | None:
    """None for the name of anything else."""
    if not name.startswith(PREFIX):
        return None
    if name not in _alive:
        raise PtqError(f"{name} stands for records that were passed from Python. Pass them again, as dataset=.")
    return _alive[name]
