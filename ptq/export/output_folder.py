"""The output folder. Work goes on in a hidden folder inside it, and is published only when it is complete."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from filelock import FileLock, Timeout

from ptq.export.replacing import (
    OTHER_FOLDER,
    check_keeps_mixes,
    check_names_are_free,
    check_replaceable,
    check_spares_source,
    own_files,
)
from ptq.formats.file_names import RECORD, REPORT_FILES, unsplit_name
from ptq.formats.registry import is_entry_file, is_whole_model
from ptq.util.files import WORK_FOLDER, escapes_folder, read_json, visible_files, write_json
from ptq.util.messages import PtqError, note
from ptq.util.numbers import examples, format_size

if TYPE_CHECKING:  # the command line checks the folder before it imports torch
    from ptq.sources.source import Source

SHARD_PATTERN = "model-*.safetensors"
LOCK = ".lock"
PUBLISHING = ".moving.json"


class Move(NamedTuple):
    """What PUBLISHING holds."""

    new: list[str]  # on their way out of the work folder, in this order
    old: list[str]  # of the result that they replace


def result_files(work: Path, with_shards: bool) -> list[str]:
    """What is to be published."""
    return [name for name in visible_files(work) if with_shards or not fnmatchcase(name, SHARD_PATTERN)]


def has_shards(work: Path) -> bool:
    return any(work.glob(SHARD_PATTERN))


def _unfinished_move(work: Path) -> Move | None:
    """Of a run that was stopped while it was publishing."""
    try:
        move = Move(**read_json(work / PUBLISHING))
        if any(map(escapes_folder, move.new + move.old)):
            return None
    except (OSError, PtqError, TypeError):
        return None
    return move if not move.new or (work / move.new[-1]).exists() else None


def _nearest_existing(folder: Path) -> Path:
    return next(path for path in (folder, *folder.absolute().parents) if path.exists())


def check_output_folder(folder: Path, overwrite: bool) -> None:
    if folder.exists() and not folder.is_dir():
        raise PtqError(f"{folder} is a file. Choose a folder with -o.")
    nearest = _nearest_existing(folder)
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise PtqError(f"Cannot write to {folder}: {nearest} is not a writable folder. Choose another with -o.")
    if (folder / WORK_FOLDER).is_symlink():
        raise PtqError(f"{folder / WORK_FOLDER} is a link, and ptq would empty what it leads to. {OTHER_FOLDER}")
    if not _unfinished_move(folder / WORK_FOLDER):
        check_replaceable(folder, overwrite)


def check_output(folder: Path, source: "Source", model_file: str | None, overwrite: bool, bytes_to_write: int) -> None:
    check_spares_source(folder, source)
    check_output_folder(folder, overwrite)
    if not _unfinished_move(folder / WORK_FOLDER):
        check_keeps_mixes(folder, source, model_file)
        check_names_are_free(folder, filter(None, [model_file, *REPORT_FILES, *source.assets().copied]))
    check_room(folder, bytes_to_write)


def check_room(folder: Path, bytes_to_write: int) -> None:
    already_written = sum(path.stat().st_size for path in (folder / WORK_FOLDER).glob(SHARD_PATTERN))
    needed = bytes_to_write - already_written
    free = shutil.disk_usage(_nearest_existing(folder)).free
    if free < needed:
        raise PtqError(
            f"This run needs {format_size(needed)} on the disk of {folder}, which has {format_size(free)} free. "
            "Free some space, or choose another folder with -o."
        )


def clear_work(work: Path, keep: tuple[str, ...] = (PUBLISHING,)) -> None:
    for path in work.iterdir():
        if path.is_dir():
            shutil.rmtree(path)
        elif path.name not in (LOCK, *keep):
            path.unlink()


def _remove(folder: Path, names: list[str]) -> None:
    for name in names:
        (folder / name).unlink(missing_ok=True)
        if "/" in name:
            with suppress(OSError):  # unless it is empty now
                (folder / name).parent.rmdir()


def _publish(work: Path, folder: Path, with_shards: bool, overwrite: bool) -> None:
    new = sorted(result_files(work, with_shards), key=is_entry_file)  # so that an unfinished folder does not load
    check_output_folder(folder, overwrite)  # again, as hours may have passed
    check_names_are_free(folder, new)
    own = own_files(folder)
    replaced = set(map(unsplit_name, new))
    old = [name for name in own if unsplit_name(name) in replaced or not is_whole_model(name)]
    old.sort(key=lambda name: not is_entry_file(name))
    write_json(work / PUBLISHING, Move(new, old)._asdict())
    _remove(folder, old)
    for name in new:
        (folder / name).parent.mkdir(exist_ok=True, parents=True)
        (work / name).replace(folder / name)
    clear_work(work, keep=())
    results = tuple(f"{path.parent.name}/" for path in folder.glob(f"*/{RECORD}"))
    if others := [name for name in visible_files(folder) if name not in (*new, *own) and not name.startswith(results)]:
        note(f"{folder} also holds files that ptq did not write, which an upload would publish: {examples(others)}.")


def _undo_publishing(work: Path, folder: Path) -> None:
    move = _unfinished_move(work)
    if move is None:
        (work / PUBLISHING).unlink(missing_ok=True)
        return
    for name in move.new:
        if not (work / name).exists() and (folder / name).exists():
            (folder / name).replace(work / name)
    _remove(folder, move.old)
    write_json(work / PUBLISHING, Move([], [])._asdict())  # the folder is still this run's


def _lock(work: Path) -> FileLock:
    folder = work.parent
    try:
        work.mkdir(parents=True, exist_ok=True)
        lock = FileLock(work / LOCK)
        lock.acquire(blocking=False)
    except Timeout as error:
        raise PtqError(f"Another run is writing to {folder}. Wait for it, or choose another folder with -o.") from error
    except OSError as error:
        raise PtqError(f"Cannot write to {folder} ({error.strerror}). {OTHER_FOLDER}") from error
    return lock


def _holds_work(work: Path) -> bool:
    return any(map(is_entry_file, visible_files(work))) or any(work.glob("*.safetensors"))


def _unlock(lock: FileLock, work: Path) -> None:
    """Windows cannot delete a lock's file while it is held."""
    is_spent = not _holds_work(work)
    if is_spent:
        clear_work(work, keep=())
    lock.release()
    if is_spent:
        with suppress(OSError):  # unless another run has moved in
            (work / LOCK).unlink(missing_ok=True)
            work.rmdir()


@contextmanager
def staged_output(folder: Path, overwrite: bool, with_shards: bool = True) -> Iterator[Path]:
    """Yields the work folder, as any earlier run left it. It outlives a failure if it holds any work."""
    work = folder / WORK_FOLDER
    is_new = not folder.exists()
    lock = _lock(work)
    try:
        _undo_publishing(work, folder)
        yield work
        _publish(work, folder, with_shards, overwrite)
    except KeyboardInterrupt:
        if _holds_work(work):
            note("\nThe finished work is kept. Repeat the command to go on from it.")
        raise
    finally:
        _unlock(lock, work)
        if is_new and not any(folder.iterdir()):
            folder.rmdir()
