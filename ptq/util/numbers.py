"""Sizes and counts: their arithmetic, and to and from text."""

import re
import reprlib
from collections.abc import Iterator, Sequence
from typing import TypeVar

from ptq.util.messages import PtqError

MIB = 2**20
GIB = 2**30
SHOWN_EXAMPLES = 3
LENGTH_BITS = 5
UNITS = {"": 1, "K": 10**3, "M": 10**6, "G": 10**9, "T": 10**12, "KI": 2**10, "MI": 2**20, "GI": 2**30, "TI": 2**40}

Item = TypeVar("Item")


def batched(items: Sequence[Item], size: int) -> Iterator[list[Item]]:
    """So many at a time, as in Python 3.12's itertools."""
    return (list(items[start : start + size]) for start in range(0, len(items), size))


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def padding_to(size: int, multiple: int) -> int:
    """What must be added to `size` to reach a multiple of `multiple`."""
    return -size % multiple


def usual_length(tokens: int) -> int:
    """Rounded up by at most a sixteenth. Each expert gets its own number of tokens, and shapes should repeat.

    cuBLAS takes longer to choose a kernel for a new shape than to run it.
    """
    return tokens + padding_to(tokens, 2 ** max(0, tokens.bit_length() - LENGTH_BITS))


def odd_stride(size: int, wanted: int) -> int:
    """A step that takes about `wanted` of `size` items. It is odd, so that it cuts across attention heads."""
    return max(1, size // wanted) | 1


def examples(names: Sequence[str]) -> str:
    """The first few names, and how many more there are."""
    text = ", ".join(names[:SHOWN_EXAMPLES])
    if len(names) > SHOWN_EXAMPLES:
        text += f" and {len(names) - SHOWN_EXAMPLES} more"
    return text


def counted(count: int, noun: str) -> str:
    """As in "1 layer" and "1,200 layers"."""
    if count == 1:
        return f"1 {noun}"
    return f"{count:,} {noun}s"


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    """Of the start that two texts, or two lists of tokens, have in common."""
    differences = (index for index, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differences, min(len(first), len(second)))


def format_size(size: float) -> str:
    """For files, in decimal units."""
    if size >= 1e9:
        return f"{size / 1e9:.2f} GB"
    return f"{size / 1e6:.1f} MB"


def format_memory(size: float) -> str:
    return f"{size / GIB:.2f} GiB"


def format_duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(1, seconds):.0f} s"
    if seconds < 90 * 60:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h"


def parse_size(setting: str, size: str | int) -> int:
    """Bytes, from "5GB", "24GiB" or a plain number."""
    match = re.fullmatch(r"(\d+\.?\d*) *([KMGT]I?)?B?", str(size).strip().upper())
    byte_count = float(match[1]) * UNITS[match[2] or ""] if match else 0
    if not 1 <= byte_count < 2**63:
        raise PtqError(f"{setting} must be a size such as 5GB or 24GiB, not {reprlib.repr(size)}.")
    return int(byte_count)
