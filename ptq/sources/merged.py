"""A base model with a LoRA adapter, which is merged into each tensor as that is read."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import AutoTokenizer

from ptq.sources.adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Adapter, Change
from ptq.sources.source import Assets, Source, WrappedSource, fingerprint_of
from ptq.util.errors import PtqError, first_line
from ptq.util.files import link_chain, visible_files

TOKENIZER_CONFIG = "tokenizer_config.json"
TOKENIZER_FILES = (
    *("tokenizer*", "vocab.*", "merges.txt", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.*", "additional_chat_templates/*"),
)


def _is_tokenizer_file(name: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in TOKENIZER_FILES)


class MergedSource(WrappedSource):
    """A tokenizer that was saved with the adapter replaces the base's, as training may have changed it."""

    def __init__(self, base: Source, adapter: Adapter, changes: Mapping[str, Change], conv1d: Collection[str]) -> None:
        """`changes` are by the base's keys. `conv1d` are the keys that hold [in, out]."""
        super().__init__(base)
        self.adapter = adapter
        self.changes = changes
        self.conv1d = conv1d
        self.has_own_tokenizer = (adapter.folder / TOKENIZER_CONFIG).exists()
        title = adapter.name if adapter.revision else adapter.folder.resolve().name
        self.origin = replace(base.origin, name=adapter.name, title=title, revision=adapter.revision)
        self.notes += (f"The adapter is merged into {len(changes)} tensors of {base.name}.",)

    def read(self, keys: Iterable[str]) -> dict[str, Tensor]:
        tensors = {}
        keys = list(keys)
        for key in filter(self.changes.__contains__, keys):  # one at a time, so that the base's pages are released
            tensors[key] = self.adapter.merge(self.changes[key], self.inner.read([key])[key], key in self.conv1d)
        tensors |= self.inner.read(key for key in keys if key not in self.changes)
        return {key: tensors[key] for key in keys}

    def load_tokenizer(self) -> Any:
        if not self.has_own_tokenizer:
            return self.inner.load_tokenizer()
        try:
            return AutoTokenizer.from_pretrained(
                self.adapter.folder, config=self.load_config(), trust_remote_code=self.trust_remote_code
            )
        except Exception as error:  # tokenizers raise errors of many types
            raise PtqError(f"{self.name} has no usable tokenizer ({first_line(error)}). Save it again.") from error

    def assets(self) -> Assets:
        base = self.inner.assets()
        copied = {name: path for name, path in base.copied.items() if name != ADAPTER_CONFIG}
        if self.has_own_tokenizer:
            copied = {name: path for name, path in copied.items() if not _is_tokenizer_file(name)}
            own = filter(_is_tokenizer_file, visible_files(self.adapter.folder))
            copied |= {name: self.adapter.folder / name for name in own}
        return Assets(copied, [name for name in base.skipped if name not in ADAPTER_WEIGHTS])

    def paths(self) -> set[Path]:
        own = [self.adapter.path, *self.assets().copied.values()]
        return self.inner.paths().union(*map(link_chain, own))

    def stamp(self) -> Any:
        status = self.adapter.path.stat()
        return [self.inner.stamp(), self.adapter.config, status.st_size, status.st_mtime_ns]

    def fingerprint(self) -> str:
        return self.inner.fingerprint() + fingerprint_of(self.adapter.read(self.adapter.headers))
