"""A model whose head was tied to its embeddings, read as if each had its own copy, so that the two can differ."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from ptq.sources.source import Source, WrappedSource

UNTIED = {"tie_word_embeddings": False}


class UntiedSource(WrappedSource):
    def __init__(self, inner: Source, copies: Mapping[str, str]) -> None:
        """`copies` gives, for each new key, the key that holds its values."""
        super().__init__(inner)
        self.copies = copies
        self.headers = inner.headers | {key: inner.headers[stored] for key, stored in copies.items()}
        self.config = inner.config | UNTIED
        if isinstance(text_config := inner.config.get("text_config"), dict):
            self.config["text_config"] = text_config | UNTIED

    def stored_size(self, key: str) -> int:
        return 0 if key in self.copies else self.inner.stored_size(key)

    def read(self, keys: Iterable[str]) -> dict[str, Tensor]:
        keys = list(keys)
        stored = self.inner.read(dict.fromkeys(self.copies.get(key, key) for key in keys))
        # A file cannot hold two tensors that share memory.
        return {key: stored[self.copies[key]].clone() if key in self.copies else stored[key] for key in keys}

    def load_config(self) -> Any:
        config = self.inner.load_config()
        config.update(UNTIED)
        config.get_text_config().update(UNTIED)
        return config

    def fingerprint(self) -> str:
        return self.inner.fingerprint()
