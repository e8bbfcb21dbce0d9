"""What ptq tells its user: errors, notes and progress. All go to stderr, and leave stdout to results."""

import importlib
import io
import os
import sys
from collections.abc import Iterable
from contextlib import AbstractContextManager, redirect_stderr
from typing import Any

from tqdm import tqdm

BAR_FORMAT = "{desc} {percentage:3.0f}% |{bar:24}| {elapsed} spent, {remaining} left"
TERMINAL_INTERVAL = 0.2  # seconds between updates
LOG_INTERVAL = 20.0


class PtqError(Exception):
    """A problem that the user can fix. The message names the cause and the remedy."""


def first_line(error: BaseException, limit: int = 200) -> str:
    """Enough of another library's error to quote in a message of ours."""
    text = str(error).strip() or type(error).__name__
    return text.splitlines()[0].rstrip(".")[:limit]


def require(package: str, purpose: str, distribution: str | None = None) -> Any:
    """Import a package that only some runs need. `distribution` is its name for pip, if that is another."""
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise PtqError(f"{purpose} needs `pip install {distribution or package.partition('.')[0]}`.") from error


def is_main_process() -> bool:
    """Under torchrun, only rank 0 prints and writes files."""
    return os.environ.get("RANK", "0") == "0" or os.environ.get("WORLD_SIZE", "1") == "1"


def note(message: str) -> None:
    if not is_main_process():
        return
    if sys.stderr.isatty():
        tqdm.write(message, file=sys.stderr)  # above any live bar
    else:
        print(message, file=sys.stderr, flush=True)


def without_notes() -> AbstractContextManager[object]:
    """For a trial of something that will be done again."""
    return redirect_stderr(io.StringIO())


def progress(items: Iterable[Any] | None, label: str, total: int | None = None) -> Any:
    """A terminal gets a live bar, and a log file a line now and then. Quick steps show nothing."""
    is_terminal = sys.stderr.isatty()
    interval = TERMINAL_INTERVAL if is_terminal else LOG_INTERVAL
    return tqdm(
        items,
        desc=label,
        total=total,
        file=sys.stderr,
        bar_format=BAR_FORMAT if is_terminal else f"{BAR_FORMAT}\n",
        disable=not is_main_process(),
        mininterval=interval,
        maxinterval=2 * interval,
        delay=max(1.0, interval),
        miniters=1,
    )


class Notes:
    """What a plan has to say. Some of it concerns those who will use the result too, and goes into its card."""

    def __init__(self) -> None:
        self.for_author: list[str] = []
        self.for_readers: list[str] = []

    def add(self, *texts: str, for_readers: bool = False) -> None:
        for text in texts:
            if text not in self.for_author:
                self.for_author.append(text)
                self.for_readers += [text] * for_readers
