"""Files that appear whole or not at all, and reading JSON and YAML."""

import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml
from safetensors import SafetensorError

from ptq.util.messages import PtqError

if TYPE_CHECKING:  # the command line checks folders before it imports torch
    from torch import Tensor

WORK_FOLDER = ".partial"  # inside an output folder, until its run is finished

MERGE_TAG = "tag:yaml.org,2002:merge"


def visible_files(folder: Path) -> list[str]:
    """The files under a folder, relative to it, without hidden ones."""
    paths = [path.relative_to(folder) for path in folder.rglob("*") if path.is_file()]
    return sorted(path.as_posix() for path in paths if not _is_hidden(path))


def _is_hidden(path: Path) -> bool:
    return any(part.startswith(".") for part in path.parts)


def escapes_folder(name: str) -> bool:
    return Path(name).is_absolute() or ".." in Path(name).parts


def link_chain(path: Path) -> list[Path]:
    """A file, and each file that its symbolic link leads through. Their folders are resolved."""
    chain: list[Path] = []
    while (path := path.parent.resolve() / path.name) not in chain:
        chain.append(path)
        if path.is_symlink():
            path = path.parent / path.readlink()
    return chain


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise PtqError(f"{path} is not valid JSON ({error}). Fix it or download it again.") from error
    if not isinstance(content, dict):
        raise PtqError(f"{path} should hold a JSON object. Fix it or download it again.")
    return content


def object_at(content: Mapping[str, Any], key: str) -> dict[str, Any]:
    """Empty if the JSON has anything else there."""
    value = content.get(key)
    return value if isinstance(value, dict) else {}


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yields a temporary path, which takes the place of `path` once it is complete and on disk."""
    temporary = path.with_name(f".{path.name}.partial")
    try:
        temporary.touch()
        usual_mode = temporary.stat().st_mode
        yield temporary
        temporary.chmod(usual_mode)  # safetensors leaves a file readable by its owner alone
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as temporary:
        temporary.write_text(text, "utf-8")


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=2) + "\n")


def save_tensors(path: Path, tensors: Mapping[str, "Tensor"], metadata: dict[str, str] | None = None) -> None:
    """safetensors' `save_file`, with a full disk raised as the OSError that it is."""
    from safetensors.torch import save_file

    contiguous = {key: tensor.contiguous() for key, tensor in tensors.items()}
    try:
        save_file(contiguous, path, metadata or {"format": "pt"})
    except SafetensorError as error:
        match = re.search(r"os error (\d+)", str(error))
        if not match:
            raise
        number = int(match[1])
        raise OSError(number, os.strerror(number), str(path)) from error


def write_tensors(path: Path, tensors: Mapping[str, "Tensor"], metadata: dict[str, str] | None = None) -> None:
    with atomic_write(path) as temporary:
        save_tensors(temporary, tensors, metadata)


def json_digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def without_repeats(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    mapping = {}
    for key, value in pairs:
        if key in mapping:
            raise PtqError(f"{key} is given twice. Keep one of them.")
        mapping[key] = value
    return mapping


class _Loader(yaml.SafeLoader):
    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        own_keys = [key for key, _ in node.value if isinstance(key, yaml.ScalarNode) and key.tag != MERGE_TAG]
        without_repeats((key.value, None) for key in own_keys)
        return node


def load_settings(path: Path) -> Any:
    """JSON or YAML, in which a key that is given twice is a mistake."""
    if path.suffix == ".json":
        return json.loads(path.read_bytes(), object_pairs_hook=without_repeats)
    return yaml.load(path.read_bytes(), _Loader)
