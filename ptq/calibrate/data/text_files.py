"""Open a file as text."""

import gzip
import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import IO

from ptq.util.arithmetic import ceil_div
from ptq.util.errors import PtqError, first_line

READ_CHARACTERS = 2**16
MAX_RECORD_CHARACTERS = 2**25  # a long novel has a tenth as many


def too_long(place: str) -> PtqError:
    return PtqError(f"{place} is longer than {MAX_RECORD_CHARACTERS:,} characters, ptq's limit for a record. Split it.")


@contextmanager
def open_text(path: Path, encoding: str | None) -> Iterator[IO[str]]:
    """Unzipped, with every line end a newline. Without an `encoding`, it is UTF-8 or what a byte-order mark says."""
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rb") as binary:
            encoding = encoding or json.detect_encoding(binary.read(4))
        with opener(path, "rt", encoding=encoding) as file:
            yield file
    except UnicodeError as error:
        raise PtqError(
            f"{path} is not {encoding} text ({error}). Save it as UTF-8, or name its encoding, as in ,encoding=cp1252."
        ) from error
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise PtqError(f"{path} is a damaged gzip file ({first_line(error)}). Download it again.") from error


def bounded_lines(file: IO[str], path: Path) -> Iterator[str]:
    """The file's lines, without ever holding one that is over the limit."""
    number = 0
    while line := file.readline(MAX_RECORD_CHARACTERS + 1):
        number += 1
        if len(line) > MAX_RECORD_CHARACTERS:
            raise too_long(f"Line {number} of {path}")
        yield line


def read_text(path: Path, encoding: str | None, limit: int | None) -> Iterator[str]:
    """The whole file as one text, or its first `limit` characters."""
    with open_text(path, encoding) as file:
        # `read` sets aside room for all that it is asked for.
        pieces = iter(lambda: file.read(READ_CHARACTERS), "")
        if text := "".join(islice(pieces, limit and ceil_div(limit, READ_CHARACTERS)))[:limit]:
            yield text


def read_passages(path: Path, encoding: str | None, size: int) -> Iterator[str]:
    """Running text, cut into passages of about `size` characters at line ends, or else at spaces."""
    with open_text(path, encoding) as file:
        while text := file.read(size):
            text += file.readline(8 * size)
            while len(text) < 10 * size and not text[-1].isspace() and (more := file.read(1)):
                text += more
            yield text
