"""The output folder. Work goes on in a hidden folder inside it, and moves up only when it is whole."""

import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from ptq.errors import PtqError
from ptq.model.source import WORK
from ptq.progress import note
from ptq.words import examples, size

LOCK = ".lock"
MOVING = ".moving.json"  # the files on their way up


def _weight_files(folder: Path) -> list[Path]:
    """A checkpoint's own shards and index, and no other file that happens to lie beside them."""
    own = re.compile(r"(pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?")
    return [path for path in folder.iterdir() if own.fullmatch(path.name)]


def visible_files(folder: Path) -> list[str]:
    inside = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return sorted(path.as_posix() for path in inside if not any(part.startswith(".") for part in path.parts))


def check_output(folder: Path, source: Path, overwrite: bool, needed: int) -> None:
    """`needed` is the bytes that the run will write."""
    if folder.resolve() == source.resolve():
        raise PtqError(f"{folder} is the source model, which ptq never changes. Choose another folder with -o.")
    if folder.exists() and not folder.is_dir():
        raise PtqError(f"{folder} is a file. Choose a folder with -o.")
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise PtqError(f"Cannot write to {folder}: {nearest} is not a writable folder. Choose another with -o.")
    was_moving = (folder / WORK / MOVING).exists() and not (folder / "config.json").exists()
    if folder.exists() and not was_moving and any(not path.name.startswith(".") for path in folder.iterdir()):
        if not overwrite:
            raise PtqError(f"{folder} is not empty. Choose another folder with -o, or pass --overwrite.")
        if not ((folder / "config.json").exists() and _weight_files(folder)):
            raise PtqError(f"{folder} holds files but no checkpoint, so ptq will not overwrite it. Choose another.")
    written = sum(path.stat().st_size for path in (folder / WORK).glob("model-*.safetensors"))
    if (free := shutil.disk_usage(nearest).free) < needed - written:
        raise PtqError(
            f"This run needs {size(needed - written)} on the disk of {folder}, which has {size(free)} free. "
            "Free some space, or choose another folder with -o."
        )


def clear(work: Path) -> None:
    for path in work.iterdir():
        if path.is_dir():
            shutil.rmtree(path)
        elif path.name != LOCK:
            path.unlink()


def _take_back(work: Path, folder: Path) -> None:
    """Undo the moves of a run that was stopped while it was publishing."""
    if (work / MOVING).exists():
        if not (folder / "config.json").exists():
            for name in json.loads((work / MOVING).read_text()):
                if not (work / name).exists() and (folder / name).exists():
                    (folder / name).replace(work / name)
            for path in _weight_files(folder):  # of the checkpoint that it was replacing
                path.unlink()
        if not visible_files(folder):
            (work / MOVING).unlink()


@contextmanager
def working_in(folder: Path) -> Iterator[Path]:
    """Yields the hidden folder, as any earlier run left it. It outlives a failure if it holds any work."""
    work, is_new = folder / WORK, not folder.exists()
    try:
        work.mkdir(parents=True, exist_ok=True)
        lock = FileLock(work / LOCK)
        lock.acquire(blocking=False)
    except Timeout as error:
        raise PtqError(f"Another run is writing to {folder}. Wait for it, or choose another folder with -o.") from error
    except OSError as error:
        raise PtqError(f"Cannot write to {folder} ({error.strerror}). Choose another folder with -o.") from error
    try:
        _take_back(work, folder)
        yield work
        _publish(work, folder)
    finally:
        if not (work / "config.json").exists() and not any(work.glob("*.safetensors")):
            shutil.rmtree(work, ignore_errors=True)
        lock.release()
        if is_new and not any(folder.iterdir()):
            folder.rmdir()


def _publish(work: Path, folder: Path) -> None:
    names = sorted(visible_files(work), key=lambda name: name == "config.json")
    (work / f"{MOVING}.new").write_text(json.dumps(names))
    (work / f"{MOVING}.new").replace(work / MOVING)
    for path in (folder / "config.json", *_weight_files(folder)):
        path.unlink(missing_ok=True)
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True, parents=True)
        (work / name).replace(folder / name)
    clear(work)
    if others := [name for name in visible_files(folder) if name not in names]:
        note(f"{folder} still holds files from before, which a loader may pick up: {examples(others)}.")
