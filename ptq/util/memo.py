"""What several runs of one command would each compute alike."""

from collections.abc import Callable
from typing import Any, TypeVar

Value = TypeVar("Value")


class Memo:
    """Its runs have the same model and text. A key names all else that a value depends on."""

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}

    def get(self, key: object, compute: Callable[[], Value]) -> Value:
        if repr(key) not in self.values:
            self.values[repr(key)] = compute()
        return self.values[repr(key)]
