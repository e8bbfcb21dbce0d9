"""The output folder. Work goes on in a hidden folder inside it, and moves up only when it is whole."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from ptq.errors import PtqError

WORK = ".partial"


def _weight_files(folder: Path) -> list[Path]:
    """A checkpoint's own shards and index, and no other file that happens to lie beside them."""
    own = re.compile(r"(pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?")
    return [path for path in folder.iterdir() if own.fullmatch(path.name)]


def check_output(folder: Path, source: Path, overwrite: bool) -> None:
    if folder.resolve() == source.resolve():
        raise PtqError(f"{folder} is the source model, which ptq never changes. Choose another folder with -o.")
    if folder.exists() and not folder.is_dir():
        raise PtqError(f"{folder} is a file. Choose a folder with -o.")
    interrupted = (folder / WORK / "config.json").exists()  # while its files were moving up
    if folder.exists() and not interrupted and any(not path.name.startswith(".") for path in folder.iterdir()):
        if not overwrite:
            raise PtqError(f"{folder} is not empty. Choose another folder with -o, or pass --overwrite.")
        if not ((folder / "config.json").exists() and _weight_files(folder)):
            raise PtqError(f"{folder} holds files but no checkpoint, so ptq will not overwrite it. Choose another.")


@contextmanager
def working_in(folder: Path) -> Iterator[Path]:
    work, is_new = folder / WORK, not folder.exists()
    try:
        work.mkdir(parents=True, exist_ok=True)
        lock = FileLock(work / ".lock")
        lock.acquire(blocking=False)
    except Timeout as error:
        raise PtqError(f"Another run is writing to {folder}. Wait for it, or choose another folder with -o.") from error
    except OSError as error:
        raise PtqError(f"Cannot write to {folder} ({error.strerror}). Choose another folder with -o.") from error
    try:
        for leftover in work.glob("*.safetensors"):  # of a run that was killed
            leftover.unlink()
        yield work
        _publish(work, folder)
    finally:
        shutil.rmtree(work, ignore_errors=True)
        lock.release()
        if is_new and not any(folder.iterdir()):
            folder.rmdir()


def _publish(work: Path, folder: Path) -> None:
    for path in (folder / "config.json", *_weight_files(folder)):
        path.unlink(missing_ok=True)
    files = (path for path in work.rglob("*") if path.is_file() and not path.name.startswith("."))
    for path in sorted(files, key=lambda path: path == work / "config.json"):
        target = folder / path.relative_to(work)
        target.parent.mkdir(exist_ok=True, parents=True)
        path.replace(target)
