"""Notes and progress bars. Both go to stderr, so that stdout holds results alone."""

import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


def note(message: str) -> None:
    tqdm.write(message, file=sys.stderr)


def progress(items: Iterable[Any] | None, label: str, total: int | None = None) -> Any:
    # A log file gets a line now and then, a terminal a live bar; quick steps show nothing.
    interval = 0.2 if sys.stderr.isatty() else 15.0
    layout = "{desc} {percentage:3.0f}% |{bar:24}| {elapsed} spent, {remaining} left"
    return tqdm(items, label, total, file=sys.stderr, mininterval=interval, delay=1.0, bar_format=layout)
