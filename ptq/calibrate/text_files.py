"""Open a text file, whatever its encoding, line ends and compression."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from ptq.errors import PtqError, first_line

LONGEST = 2**25  # characters in a record; a long novel has a tenth as many
CHUNK = 2**16
Rows = Iterator[tuple[Any, str | None, str]]  # each with the column to take, if known, and its place


def too_long(place: str) -> PtqError:
    return PtqError(f"{place} is longer than {LONGEST:,} characters, which is ptq's limit for a record. Split it.")


def _encoding(start: bytes) -> str:
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    return "utf-16" if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"


@contextmanager
def opened(path: Path) -> Iterator[IO[str]]:
    """The file as text, unzipped, without its byte-order mark, and with every line end a newline."""
    with path.open("rb") as raw:
        try:
            file: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            start = file.peek(1024)[:1024]
            if (encoding := _encoding(start)) == "utf-8-sig" and b"\0" in start:
                raise PtqError(f"{path} is not text, or is UTF-16 without a byte-order mark. Save it as UTF-8.")
            yield io.TextIOWrapper(file, encoding)
        except UnicodeError as error:
            raise PtqError(
                f"{path} is not {encoding.removesuffix('-sig')} text ({error}). Save it as UTF-8."
            ) from error
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise PtqError(f"{path} is a damaged gzip file ({first_line(error)}). Download it again.") from error


def bounded_lines(file: IO[str], path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(LONGEST + 1), ""), 1):
        if len(line) > LONGEST:
            raise too_long(f"Line {number} of {path}")
        yield line


def passages(path: Path, size: int | None) -> Iterator[str]:
    """Running text, cut into pieces of about `size` characters at line ends, or else at spaces. Or whole."""
    with opened(path) as file:
        while text := file.read(size or -1):
            text += file.readline(8 * (size or 0))
            while size and len(text) < 10 * size and not text[-1].isspace() and (more := file.read(1)):
                text += more
            yield text
