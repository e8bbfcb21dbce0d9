"""Sources that give the same values under other keys: a tied head as a copy, and stacked experts one by one."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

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


class TensorRef(NamedTuple):
    """Where one expert's matrix or bias lies."""

    key: str
    expert: int
    is_transposed: bool  # stored as [in, out]
    part: int  # of the output rows, where a gate and an up projection are concatenated
    parts: int
    is_interleaved: bool = False  # the parts' rows take turns instead
    experts: int | None = None  # how many, if they may share the axis of their rows

    def take(self, stack: Tensor) -> Tensor:
        own = (stack.view(self.experts, -1, stack.shape[-1]) if self.experts else stack)[self.expert]
        rows = own.T if self.is_transposed else own
        return rows[self.part :: self.parts] if self.is_interleaved else rows.chunk(self.parts)[self.part]


class SplitExpertsSource(WrappedSource):
    def __init__(self, inner: Source, refs: Mapping[str, TensorRef]) -> None:
        """`refs` are by the new keys, and cover their stacks whole."""
        super().__init__(inner)
        self.refs = refs
        stacks = {ref.key for ref in refs.values()}
        self.headers = {key: header for key, header in inner.headers.items() if key not in stacks}
        self.headers |= {key: ref.take(inner.headers[ref.key]) for key, ref in refs.items()}

    def stored_size(self, key: str) -> int:
        if ref := self.refs.get(key):
            return self.inner.stored_size(ref.key) * self.headers[key].numel() // self.inner.headers[ref.key].numel()
        return self.inner.stored_size(key)

    def read(self, keys: Iterable[str]) -> dict[str, Tensor]:
        keys = list(keys)
        stored = self.inner.read(dict.fromkeys(self.refs[key].key if key in self.refs else key for key in keys))
        return {
            key: self.refs[key].take(stored[self.refs[key].key]) if key in self.refs else stored[key] for key in keys
        }

    def fingerprint(self) -> str:
        return self.inner.fingerprint()
