"""A base model with a LoRA adapter, which is merged into each tensor as that is read."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import AutoTokenizer

from ptq.formats.file_names import BASE_PREFIX, TOKENIZER_FILES, is_terms, matches
from ptq.sources.adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Adapter, Change
from ptq.sources.assets import Assets, find_assets
from ptq.sources.folder import read_generation_config, with_processors_template
from ptq.sources.source import Source, WrappedSource, fingerprint_of
from ptq.util.errors import PtqError, first_line
from ptq.util.files import link_chain

TOKENIZER_CONFIG = "tokenizer_config.json"


class MergedSource(WrappedSource):
    """A tokenizer and settings that were saved with the adapter replace the base's, as training may change them."""

    def __init__(
        self,
        base: Source,
        adapter: Adapter,
        changes: Mapping[str, Change],
        conv1d: Collection[str],
        vocabulary: int | None,
    ) -> None:
        """`changes` are by the base's keys. `conv1d` are the keys that hold [in, out]. None keeps the vocabulary."""
        super().__init__(base)
        self.adapter = adapter
        self.changes = changes
        self.conv1d = conv1d
        self.has_own_tokenizer = (adapter.folder / TOKENIZER_CONFIG).exists()
        self.headers = base.headers | {
            key: adapter.headers[change.replacement].to(base.headers[key].dtype)
            for key, change in changes.items()
            if change.replacement
        }
        self.resized = {"vocab_size": vocabulary} if vocabulary else {}
        if isinstance(text_config := base.config.get("text_config"), dict):
            self.config = base.config | {"text_config": text_config | self.resized}
        else:
            self.config = base.config | self.resized
        title = adapter.name if adapter.revision else adapter.folder.resolve().name
        self.origin = replace(base.origin, name=adapter.name, title=title, revision=adapter.revision, base=base.name)
        self.notes += (f"The adapter is merged into {len(changes)} tensors of {base.name}.",)

    def load_config(self) -> Any:
        config = self.inner.load_config()
        config.get_text_config().update(self.resized)
        return config

    def load_generation_config(self) -> Any | None:
        return read_generation_config(self.name, self.adapter.folder) or self.inner.load_generation_config()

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
            tokenizer = AutoTokenizer.from_pretrained(
                self.adapter.folder, config=self.load_config(), trust_remote_code=self.trust_remote_code
            )
        except Exception as error:  # tokenizers raise errors of many types
            raise PtqError(f"{self.name} has no usable tokenizer ({first_line(error)}). Save it again.") from error
        return with_processors_template(tokenizer, self)

    def assets(self) -> Assets:
        """The terms of both hold, so the base's stay too, under other names."""
        base = self.inner.assets()
        own = find_assets(self.adapter.folder, [ADAPTER_CONFIG, *ADAPTER_WEIGHTS])
        if self.adapter.folder == self.origin.folder:
            return Assets(base.copied, [name for name in base.skipped if name in own.skipped])
        copied = {}
        for name, path in base.copied.items():
            if is_terms(name):
                copied[f"{BASE_PREFIX}{name}"] = path
            elif not (self.has_own_tokenizer and matches(name, TOKENIZER_FILES)):
                copied[name] = path
        for name, path in own.copied.items():
            if self.has_own_tokenizer or not matches(name, TOKENIZER_FILES):
                copied[name] = path
        return Assets(copied, sorted({*base.skipped, *own.skipped}))

    def paths(self) -> set[Path]:
        own = [self.adapter.path, *self.assets().copied.values()]
        return self.inner.paths().union(*map(link_chain, own))

    def stamp(self) -> Any:
        status = self.adapter.path.stat()
        return [self.inner.stamp(), self.adapter.config, status.st_size, status.st_mtime_ns]

    def fingerprint(self) -> str:
        return self.inner.fingerprint() + fingerprint_of(self.adapter.read(self.adapter.headers))
