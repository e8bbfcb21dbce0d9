"""Notes and progress bars. Both go to stderr, so that stdout holds results alone."""

import os
import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


def speaks() -> bool:
    """Of several ranks, only the first does."""
    return os.environ.get("RANK", "0") == "0" or os.environ.get("WORLD_SIZE", "1") == "1"


def note(message: str) -> None:
    if speaks():
        tqdm.write(message, file=sys.stderr)


def progress(items: Iterable[Any] | None, label: str, total: int | None = None) -> Any:
    layout = "{desc} {percentage:3.0f}% |{bar:24}| {elapsed} spent, {remaining} left"
    # A terminal gets a live bar, a log file a line now and then; quick steps show nothing.
    bar, interval = (tqdm, 0.2) if sys.stderr.isatty() else (_Lines, 20.0)
    timing = {"mininterval": interval, "maxinterval": 2 * interval, "delay": max(1.0, interval), "miniters": 1}
    return bar(items, label, total, file=sys.stderr, bar_format=layout, disable=not speaks(), **timing)


class _Lines(tqdm):  # type: ignore[type-arg]
    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        if self.n < (self.total or 0):
            print(self, file=sys.stderr, flush=True)
        return False

    def close(self) -> None:
        self.disable = True
