"""Files that appear whole or not at all, and their checksums."""

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write to, which takes the place of `path` only once it is whole and on disk."""
    aside = path.with_name(f".{path.name}.partial")
    try:
        aside.touch()
        mode = aside.stat().st_mode  # safetensors would leave the file readable by its owner alone
        yield aside
        aside.chmod(mode)
        with aside.open("rb+") as file:
            os.fsync(file.fileno())
        aside.replace(path)
    finally:
        aside.unlink(missing_ok=True)


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    with replacing(path) as aside:
        aside.write_text(json.dumps(content, indent=2) + "\n")


def write_shard(path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    with replacing(path) as aside:
        try:
            save_file(
                {key: tensor.contiguous() for key, tensor in tensors.items()}, aside, metadata or {"format": "pt"}
            )
        except SafetensorError as error:
            if not (number := re.search(r"os error (\d+)", str(error))):
                raise
            raise OSError(int(number[1]), os.strerror(int(number[1])), str(path)) from error


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@lru_cache(1024)
def _checksum_once(path: Path, *_stamp: int) -> str:
    return checksum(path)


def written_checksum(path: Path) -> str:
    """For a run's own files: one is read again only if it was replaced."""
    status = path.stat()
    return _checksum_once(path, status.st_ino, status.st_size, status.st_mtime_ns)


def checksums(folder: Path, names: Sequence[str], of: Callable[[Path], str] = checksum) -> dict[str, str]:
    with ThreadPoolExecutor() as pool:
        return dict(zip(names, pool.map(of, (folder / name for name in names)), strict=True))


@contextmanager
def writing_behind(at_once: int) -> Iterator[Callable[[Path, Mapping[str, Tensor]], None]]:
    """Yields a `write_shard` that waits only if so many are on their way to disk. It also takes their checksums."""
    pending: set[Future[None]] = set()

    def settle(most: int) -> None:
        while len(pending) > most:
            done = next(as_completed(pending))
            pending.remove(done)
            done.result()

    def job(path: Path, tensors: Mapping[str, Tensor]) -> None:
        write_shard(path, tensors)
        written_checksum(path)

    def write(path: Path, tensors: Mapping[str, Tensor]) -> None:
        settle(at_once - 1)
        pending.add(writers.submit(job, path, tensors))

    with ThreadPoolExecutor(at_once) as writers:
        yield write
        settle(0)
