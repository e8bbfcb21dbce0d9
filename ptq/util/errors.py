"""The one exception that ptq raises for a user's mistake."""

import importlib
from typing import Any


class PtqError(Exception):
    """A problem that the user can fix. The message names the cause and the remedy."""


def first_line(error: BaseException, limit: int = 200) -> str:
    """Enough of another library's error to quote in a message of ours."""
    text = str(error).strip() or type(error).__name__
    return text.splitlines()[0].rstrip(".")[:limit]


def require(package: str, purpose: str) -> Any:
    """Import a package that only some runs need."""
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise PtqError(f"{purpose} needs `pip install {package.partition('.')[0]}`.") from error
