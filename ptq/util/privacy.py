"""What may not be published: the author's folders, access tokens and text. No torch here."""

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path, PurePath
from typing import Any

from ptq.util.files import json_digest, read_json, write_json
from ptq.util.messages import PtqError, note

WITHHELD = "..."  # stands for the folders of a path, or for a text
ANY_HOME = r"/(?:home|Users)/[^/\s\"'`]+|[A-Z]:[\\/]+Users[\\/]+[^\\/\s\"'`]+"
ACCESS_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{30,}\b")
OWNER_ONLY = 0o700
CREDENTIAL_KEY = re.compile(r"(use_auth_|hf_|hub_|push_to_hub_)?token")


def public_path(typed: str) -> str:
    """A Hub id or a path below the working folder stays. Any other path keeps only its last name."""
    path = PurePath(typed)
    is_below = not (path.anchor or ".." in path.parts or typed.startswith("~"))
    passes_home = Path.home() in Path(typed).absolute().parents and Path.cwd() in Path.home().parents
    if is_below and not (passes_home and os.path.exists(typed)):
        return typed
    return f"{WITHHELD}/{PurePath(os.path.abspath(typed)).name}"


def redact(text: str) -> str:
    """Paths in a home folder keep only their last name, be it this machine's or that of the model's trainer."""
    own_homes = {re.escape(str(home)) for home in (Path.home(), Path.home().resolve()) if home.name}
    homes = "|".join([*own_homes, ANY_HOME])
    path = rf"(?<![\w.~-])(?:{homes})(?![\w-])(?:[\\/]+(?P<last>[\w.+@=-]+))*"
    text = re.sub(path, lambda match: f"{WITHHELD}/{match['last']}" if match["last"] else "~", text)
    return ACCESS_TOKEN.sub(WITHHELD, text)


def map_texts(value: Any, change: Callable[[str], str]) -> Any:
    """Every string within a JSON value, but for keys."""
    if isinstance(value, dict):
        return {key: map_texts(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_texts(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def _store(record: Mapping[str, Any]) -> Path:
    """Its name comes from what the record says anyway, so the record needs no trace of it."""
    root = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state")
    return root / "ptq" / f"{json_digest([record.get('files'), record.get('result')])}.json"


def remember(record: Mapping[str, Any], withheld: Mapping[str, str]) -> None:
    """What each of a record's stand-ins stands for, so that it repeats the run on this machine."""
    if not withheld:
        return
    try:
        _store(record).parent.mkdir(OWNER_ONLY, parents=True, exist_ok=True)
        write_json(_store(record), withheld)
    except OSError as error:
        note(f"To repeat this run you will have to give its paths again, as they could not be kept ({error}).")


def recall(record: Mapping[str, Any]) -> dict[str, str]:
    """Empty on another machine."""
    try:
        return read_json(_store(record))
    except (OSError, PtqError):
        return {}
