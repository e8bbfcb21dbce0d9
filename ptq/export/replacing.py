"""The one gate for what is overwritten or deleted: only what ptq wrote, and only if it is as ptq left it."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ptq.formats.file_names import CHECKPOINT_FILE, RECORD, REPORT_FILES, is_read_by_runtimes, unsplit_name
from ptq.formats.registry import is_entry_file, is_whole_model
from ptq.util.checksums import checksum
from ptq.util.files import escapes_folder, object_at, read_json, visible_files
from ptq.util.messages import PtqError
from ptq.util.numbers import examples
from ptq.util.privacy import public_path

if TYPE_CHECKING:  # the command line checks the folder before it imports torch
    from ptq.sources.source import Source

OTHER_FOLDER = "Choose another folder with -o."


def _record_in(folder: Path) -> dict[str, Any]:
    try:
        return read_json(folder / RECORD)
    except (OSError, PtqError):
        return {}


def own_files(folder: Path) -> dict[str, Any]:
    """Those of an earlier result that are still there, each with its checksum if the record has one."""
    record = _record_in(folder)
    if not object_at(record, "files"):
        return {}
    pages = object_at(record, "pages") or dict.fromkeys(REPORT_FILES)
    listed = object_at(record, "files") | pages | dict.fromkeys([*object_at(record, "earlier"), RECORD])
    inside = [name for name in listed if not escapes_folder(name) and _is_in(folder, name)]
    return {name: listed[name] for name in inside if (folder / name).is_file()}


def _is_in(folder: Path, name: str) -> bool:
    """And not in another folder, that a link leads to."""
    return (folder / name).parent.resolve().is_relative_to(folder.resolve())


def other_mixes(folder: Path, model_file: str | None) -> list[str]:
    """Each GGUF file is a result of its own, which only a new one of the same name replaces."""
    return [
        name
        for name in own_files(folder)
        if is_whole_model(name) and unsplit_name(name) != unsplit_name(model_file or "")
    ]


def _is_weights(name: str) -> bool:
    return is_whole_model(name) or bool(CHECKPOINT_FILE.fullmatch(name))


def _would_be_loaded(name: str) -> bool:
    """A runtime would take it for a part of the new result."""
    is_config = name == "adapter_config.json" or (is_entry_file(name) and not is_whole_model(name))
    return is_config or bool(CHECKPOINT_FILE.fullmatch(name)) or is_read_by_runtimes(name)


def _refuse_foreign(folder: Path, names: Iterable[str]) -> None:
    if names := sorted(names):
        raise PtqError(
            f"{folder} holds {examples(names)}, which ptq did not write and will not replace. {OTHER_FOLDER}"
        )


def check_replaceable(folder: Path, overwrite: bool) -> None:
    if not folder.exists() or all(path.name.startswith(".") for path in folder.iterdir()):
        return
    own = own_files(folder)
    if not own:
        raise PtqError(f"{folder} is not empty, and holds no result of ptq's that it could overwrite. {OTHER_FOLDER}")
    if not overwrite:
        effect = "add another mix, or replace this one" if other_mixes(folder, None) else "replace its result"
        raise PtqError(f"{folder} is not empty. Choose another folder with -o, or pass --overwrite to {effect}.")
    for name, digest in own.items():
        if digest and not _is_weights(name) and checksum(folder / name) != digest:
            raise PtqError(f"{folder / name} was edited, and --overwrite would lose that. Move it away, or delete it.")
    _refuse_foreign(folder, filter(_would_be_loaded, set(visible_files(folder)) - own.keys()))


def check_names_are_free(folder: Path, names: Iterable[str]) -> None:
    own = own_files(folder)
    taken = (name for name in names if os.path.lexists(folder / name) or not _is_in(folder, name))
    _refuse_foreign(folder, (name for name in taken if name not in own))


def is_record_of(record: dict[str, Any], source: "Source") -> bool:
    return public_path(str(record.get("model"))) == public_path(source.name)


def check_keeps_mixes(folder: Path, source: "Source", model_file: str | None) -> None:
    is_same_model = is_record_of(_record_in(folder), source)
    if (others := other_mixes(folder, model_file)) and not (model_file and is_same_model):
        raise PtqError(f"{folder} holds {examples(others)}, which is no mix of this result's. {OTHER_FOLDER}")


def check_spares_source(folder: Path, source: "Source") -> None:
    if source.origin.folder is None:
        return
    output = folder.resolve()
    source_folder = source.origin.folder.resolve()
    if output == source_folder:
        raise PtqError(f"{folder} is the source model, which ptq never changes. {OTHER_FOLDER}")
    for path in source.paths():
        is_linked_into = path.is_relative_to(output) and not path.is_relative_to(source_folder)
        if path.parent == output or is_linked_into:
            raise PtqError(
                f"{source.name} takes {path.name} from {folder}, and ptq never changes a source. {OTHER_FOLDER}"
            )


def check_output_file(path: Path, is_ours: Callable[[Path], bool], may_replace: bool) -> None:
    """For a command that writes one file, which may quote the user's text or paths."""
    if path.is_dir() or not os.access(path.parent, os.W_OK):
        raise PtqError(f"Cannot write {path}. Name a file in a folder that exists and is writable.")
    if own_files(path.parent):
        raise PtqError(f"{path.parent} holds a result, which is made to be published. Write {path.name} elsewhere.")
    if path.exists() and not may_replace:
        raise PtqError(f"{path} exists. Choose another name, or pass --overwrite.")
    if path.exists() and path.stat().st_size and not is_ours(path):
        raise PtqError(f"{path} is not a file of this command's, and ptq never changes others. Choose another name.")
