"""The output folder. Work goes on in a hidden folder inside it, and is published only when it is complete."""

import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock, Timeout

from ptq.formats.gguf_types import GGUF_FILE_NAMES
from ptq.util.errors import PtqError
from ptq.util.files import WORK_FOLDER, escapes_folder, visible_files, write_json
from ptq.util.progress import note
from ptq.util.text import examples, format_size

if TYPE_CHECKING:  # the command line checks the folder before it imports torch
    from ptq.sources.source import Source

SHARD_PATTERN = "model-*.safetensors"
LOCK = ".lock"
PUBLISHING = ".moving.json"  # lists the files that are on their way out of the work folder
# What a runtime opens. It is published last, so that an unfinished folder does not load.
ENTRY_FILES = ("config.json", "genai_config.json", *GGUF_FILE_NAMES)
CHECKPOINT_FILE = re.compile(r"(pytorch_)?model([-.]\d+-of-\d+)?\.(safetensors|bin|onnx)(\.index\.json|\.data)?")


def _weight_files(folder: Path) -> list[Path]:
    """A checkpoint's own shards and index, and no other file that happens to lie beside them."""
    return [path for path in folder.iterdir() if CHECKPOINT_FILE.fullmatch(path.name) or path.name in GGUF_FILE_NAMES]


def _has_entry_file(folder: Path) -> bool:
    return any((folder / name).exists() for name in ENTRY_FILES)


def result_files(work: Path, with_shards: bool) -> list[str]:
    """What is to be published."""
    return [name for name in visible_files(work) if with_shards or not fnmatchcase(name, SHARD_PATTERN)]


def _check_replaceable(folder: Path, overwrite: bool) -> None:
    is_empty = all(path.name.startswith(".") for path in folder.iterdir())
    was_publishing = (folder / WORK_FOLDER / PUBLISHING).exists() and not _has_entry_file(folder)
    if is_empty or was_publishing:
        return
    if not overwrite:
        raise PtqError(f"{folder} is not empty. Choose another folder with -o, or pass --overwrite.")
    if not (_has_entry_file(folder) and _weight_files(folder)):
        raise PtqError(f"{folder} holds files but no checkpoint, so ptq will not overwrite it. Choose another.")


def _check_spares_source(folder: Path, source: "Source") -> None:
    if source.origin.folder is None:
        return
    output = folder.resolve()
    source_folder = source.origin.folder.resolve()
    if output == source_folder:
        raise PtqError(f"{folder} is the source model, which ptq never changes. Choose another folder with -o.")
    for path in source.paths():
        is_linked_into = path.is_relative_to(output) and not path.is_relative_to(source_folder)
        if path.parent == output or is_linked_into:
            raise PtqError(
                f"{source.name} takes {path.name} from {folder}, and ptq never changes a source. "
                "Choose another folder with -o."
            )


def _nearest_existing(folder: Path) -> Path:
    return next(path for path in (folder, *folder.absolute().parents) if path.exists())


def check_output_folder(folder: Path, overwrite: bool) -> None:
    if folder.exists() and not folder.is_dir():
        raise PtqError(f"{folder} is a file. Choose a folder with -o.")
    nearest = _nearest_existing(folder)
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise PtqError(f"Cannot write to {folder}: {nearest} is not a writable folder. Choose another with -o.")
    if folder.exists():
        _check_replaceable(folder, overwrite)


def check_output(folder: Path, source: "Source", overwrite: bool, bytes_to_write: int) -> None:
    _check_spares_source(folder, source)
    check_output_folder(folder, overwrite)
    already_written = sum(path.stat().st_size for path in (folder / WORK_FOLDER).glob(SHARD_PATTERN))
    needed = bytes_to_write - already_written
    free = shutil.disk_usage(_nearest_existing(folder)).free
    if free < needed:
        raise PtqError(
            f"This run needs {format_size(needed)} on the disk of {folder}, which has {format_size(free)} free. "
            "Free some space, or choose another folder with -o."
        )


def clear_work(work: Path) -> None:
    for path in work.iterdir():
        if path.is_dir():
            shutil.rmtree(path)
        elif path.name != LOCK:
            path.unlink()


def _publish(work: Path, folder: Path, with_shards: bool) -> None:
    names = sorted(result_files(work, with_shards), key=lambda name: name in ENTRY_FILES)
    write_json(work / PUBLISHING, names)
    for path in (*(folder / name for name in ENTRY_FILES), *_weight_files(folder)):
        path.unlink(missing_ok=True)
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True, parents=True)
        (work / name).replace(folder / name)
    clear_work(work)
    if others := [name for name in visible_files(folder) if name not in names]:
        note(f"{folder} still holds files from before, which a loader may pick up: {examples(others)}.")


def _names_being_published(work: Path) -> list[str]:
    """None if the list is damaged. The files that were moved are then made again."""
    try:
        names = json.loads((work / PUBLISHING).read_bytes())
    except ValueError:
        return []
    return [name for name in map(str, names) if not escapes_folder(name)] if isinstance(names, list) else []


def _undo_publishing(work: Path, folder: Path) -> None:
    """For a run that was stopped while it was moving its files."""
    if not (work / PUBLISHING).exists():
        return
    if not _has_entry_file(folder):
        for name in _names_being_published(work):
            if not (work / name).exists() and (folder / name).exists():
                (folder / name).replace(work / name)
        for path in _weight_files(folder):  # of the checkpoint that it was replacing
            path.unlink()
    if not visible_files(folder):
        (work / PUBLISHING).unlink()


def _lock(work: Path) -> FileLock:
    folder = work.parent
    try:
        work.mkdir(parents=True, exist_ok=True)
        lock = FileLock(work / LOCK)
        lock.acquire(blocking=False)
    except Timeout as error:
        raise PtqError(f"Another run is writing to {folder}. Wait for it, or choose another folder with -o.") from error
    except OSError as error:
        raise PtqError(f"Cannot write to {folder} ({error.strerror}). Choose another folder with -o.") from error
    return lock


def _holds_work(work: Path) -> bool:
    return _has_entry_file(work) or any(work.glob("*.safetensors"))


@contextmanager
def staged_output(folder: Path, with_shards: bool = True) -> Iterator[Path]:
    """Yields the work folder, as any earlier run left it. It outlives a failure if it holds any work."""
    work = folder / WORK_FOLDER
    is_new = not folder.exists()
    lock = _lock(work)
    try:
        _undo_publishing(work, folder)
        yield work
        _publish(work, folder, with_shards)
    except KeyboardInterrupt:
        if _holds_work(work):
            note("\nThe finished work is kept. Repeat the command to go on from it.")
        raise
    finally:
        if not _holds_work(work):
            shutil.rmtree(work, ignore_errors=True)
        lock.release()
        if is_new and not any(folder.iterdir()):
            folder.rmdir()
