"""The last step of writing any format: the files that came from the source lose the traces of its author's machine."""

import json
import re
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from ptq.formats.file_names import is_terms
from ptq.util.files import atomic_write, read_json, visible_files, write_json
from ptq.util.privacy import CREDENTIAL_KEY, redact

ORIGIN_KEY = re.compile(r".*(name_or_path|_file|_dir)")  # of where something was loaded from, or saved to
# Another text here would be another model.
MODEL_TEXT_KEYS = ("chat_template", "added_tokens_decoder", "prompts")


def _is_trace(key: str, value: Any) -> bool:
    if not isinstance(value, str):
        return False
    is_local = (
        PurePosixPath(value).is_absolute() or PureWindowsPath(value).is_absolute() or value.startswith(("~", ".."))
    )
    return bool(CREDENTIAL_KEY.fullmatch(key) or (ORIGIN_KEY.fullmatch(key) and is_local))


def _redacted_settings(value: Any) -> Any:
    if isinstance(value, dict):
        kept = {key: item for key, item in value.items() if not _is_trace(key, item)}
        return {key: item if key in MODEL_TEXT_KEYS else _redacted_settings(item) for key, item in kept.items()}
    if isinstance(value, list):
        return list(map(_redacted_settings, value))
    return redact(value) if isinstance(value, str) else value


def _redact_settings(path: Path) -> None:
    settings = read_json(path)
    redacted = _redacted_settings(settings)
    if json.dumps(redacted) != json.dumps(settings):
        write_json(path, redacted)


def _redact_text(path: Path) -> None:
    """Bytes that are not UTF-8 stay as they are."""
    content = path.read_bytes()
    redacted = redact(content.decode(errors="surrogateescape")).encode(errors="surrogateescape")
    if redacted != content:
        with atomic_write(path) as temporary:
            temporary.write_bytes(redacted)


def redact_files(folder: Path) -> None:
    for name in visible_files(folder):
        if name.endswith(".json") and "config" in name:
            _redact_settings(folder / name)
        elif name.endswith(".py") or (is_terms(name) and not name.lower().endswith(".pdf")):
            _redact_text(folder / name)
