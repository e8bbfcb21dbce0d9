"""Files' checksums, and writers that take them while other work goes on."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from pathlib import Path
from threading import Event
from typing import TYPE_CHECKING

from ptq.util.files import atomic_write, write_tensors

if TYPE_CHECKING:  # the command line checks folders before it imports torch
    from torch import Tensor

CHUNK_BYTES = 2**23  # read at once from a growing file
POLL_SECONDS = 0.01  # between looks for more of it

WriteTensors = Callable[[Path, Mapping[str, "Tensor"]], None]


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


_known_checksums: dict[tuple[Path, int, int, int], str] = {}


def _stamp(path: Path) -> tuple[Path, int, int, int]:
    status = path.stat()
    return path, status.st_ino, status.st_size, status.st_mtime_ns


def cached_checksum(path: Path) -> str:
    """For a run's own files: one is read again only if it was replaced."""
    stamp = _stamp(path)
    if stamp not in _known_checksums:
        _known_checksums[stamp] = checksum(path)
    return _known_checksums[stamp]


def _checksum_while_growing(path: Path, is_complete: Event) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while True:
            was_complete = is_complete.wait(POLL_SECONDS)
            while chunk := file.read(CHUNK_BYTES):
                digest.update(chunk)
            if was_complete:
                return digest.hexdigest()


@contextmanager
def checksummed_write(path: Path) -> Iterator[Path]:
    """As `atomic_write`, for a file that is written from start to end. Its checksum is taken meanwhile, and cached."""
    is_complete = Event()
    with atomic_write(path) as temporary, ThreadPoolExecutor(1) as pool:
        digest = pool.submit(_checksum_while_growing, temporary, is_complete)
        try:
            yield temporary
        finally:
            is_complete.set()
    _known_checksums[_stamp(path)] = digest.result()


def checksums(folder: Path, names: Sequence[str], compute: Callable[[Path], str] = checksum) -> dict[str, str]:
    with ThreadPoolExecutor() as pool:
        digests = pool.map(compute, [folder / name for name in names])
        return dict(zip(names, digests, strict=True))


@contextmanager
def background_writer(threads: int) -> Iterator[WriteTensors]:
    """Yields a `write_tensors` that blocks only while all threads are busy. It also caches each file's checksum."""
    pending: set[Future[None]] = set()

    def wait_until(most_pending: int) -> None:
        while len(pending) > most_pending:
            finished = next(as_completed(pending))
            pending.remove(finished)
            finished.result()

    def write_now(path: Path, tensors: Mapping[str, "Tensor"]) -> None:
        write_tensors(path, tensors)
        cached_checksum(path)

    def write_later(path: Path, tensors: Mapping[str, "Tensor"]) -> None:
        wait_until(threads - 1)
        pending.add(pool.submit(write_now, path, tensors))

    with ThreadPoolExecutor(threads) as pool:
        yield write_later
        wait_until(0)
