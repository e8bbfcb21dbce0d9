"""The interface through which ptq reads a model."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ptq.sources.assets import Assets
from ptq.util.files import link_chain

QUANTIZATION_KEYS = ("quantization", "quantization_config")
FINGERPRINT_ROWS = 4  # of each tensor


@dataclass(frozen=True)
class Origin:
    """Where a model came from."""

    name: str  # as the user gave it
    title: str  # for a heading: the Hub id, or the folder's own name
    revision: str | None = None  # the commit, for a model on the Hub
    folder: Path | None = None
    weight_files: frozenset[Path] = frozenset()
    base: str | None = None  # the name of an adapter's base


class Source(ABC):
    origin: Origin
    config: dict[str, Any]  # the content of config.json
    headers: dict[str, Tensor]  # by key, the shape and dtype that `read` gives, on the meta device
    trust_remote_code: bool
    notes: tuple[str, ...] = ()  # what a user should know of how this source is read
    dropped_keys: tuple[str, ...] = ()  # stored tensors that `headers` leaves out

    @property
    def name(self) -> str:
        return self.origin.name

    @property
    def size(self) -> int:
        """The bytes of all tensors, as they are stored."""
        return sum(header.nbytes for header in self.headers.values())

    @property
    def is_fetched(self) -> bool:
        return all(path.exists() for path in self.origin.weight_files)

    @property
    def file_bytes(self) -> int:
        """The size of the weight files, or of the tensors if they are in none. Ask after `fetch`."""
        return sum(path.stat().st_size for path in self.origin.weight_files) or self.size

    def stored_size(self, key: str) -> int:
        return self.headers[key].nbytes

    def fetch(self) -> None:  # noqa: B027
        """Make the weights readable. Until then, a plan needs only the config and the headers."""

    @abstractmethod
    def read(self, keys: Iterable[str]) -> dict[str, Tensor]:
        """Tensors, usually on the CPU. They may be mapped from a file, so copy one before changing it."""

    @abstractmethod
    def load_config(self) -> Any:
        """A new transformers config."""

    @abstractmethod
    def load_tokenizer(self) -> Any: ...

    @abstractmethod
    def load_processor(self, auto_class: str) -> Any:
        """What prepares images or sound, by the name of the class in transformers that loads it."""

    @abstractmethod
    def load_generation_config(self) -> Any | None: ...

    @abstractmethod
    def assets(self) -> Assets: ...

    @abstractmethod
    def stamp(self) -> Any:
        """A JSON value that changes if the weights do. It must be quick: every run takes it, in order to resume."""

    def paths(self) -> set[Path]:
        """Every file that the model is read from, through any links. A run must write to none of them."""
        files = [*self.origin.weight_files, *self.assets().copied.values()]
        if self.origin.folder:
            files.append(self.origin.folder / "config.json")
        return {path for file in files for path in link_chain(file)}

    def fingerprint(self) -> str:
        """Tells models apart wherever they are stored, fine-tunes included. Calibration files keep it."""
        return fingerprint_of(self.read(self.headers))


def fingerprint_of(tensors: dict[str, Tensor]) -> str:
    """A hash of the names, the shapes and a few evenly spaced rows."""
    digest = hashlib.sha256()
    for key, tensor in sorted(tensors.items()):
        rows = torch.atleast_2d(tensor).flatten(0, -2)
        step = max(1, len(rows) // FINGERPRINT_ROWS)
        digest.update(f"{key}{list(tensor.shape)}".encode())
        digest.update(rows[::step].float().numpy().tobytes())
    return digest.hexdigest()


class WrappedSource(Source):
    """Passes everything on to another source. A subclass overrides what it changes."""

    def __init__(self, inner: Source) -> None:
        self.inner = inner
        self.origin = inner.origin
        self.config = inner.config
        self.headers = inner.headers
        self.trust_remote_code = inner.trust_remote_code
        self.notes = inner.notes
        self.dropped_keys = inner.dropped_keys

    @property
    def size(self) -> int:
        return self.inner.size

    def stored_size(self, key: str) -> int:
        return self.inner.stored_size(key)

    def fetch(self) -> None:
        self.inner.fetch()

    def read(self, keys: Iterable[str]) -> dict[str, Tensor]:
        return self.inner.read(keys)

    def load_config(self) -> Any:
        return self.inner.load_config()

    def load_tokenizer(self) -> Any:
        return self.inner.load_tokenizer()

    def load_processor(self, auto_class: str) -> Any:
        return self.inner.load_processor(auto_class)

    def load_generation_config(self) -> Any | None:
        return self.inner.load_generation_config()

    def assets(self) -> Assets:
        return self.inner.assets()

    def stamp(self) -> Any:
        return self.inner.stamp()

    def paths(self) -> set[Path]:
        return self.inner.paths()


class WithoutQuantization(WrappedSource):
    """For weights that are plain as they are read, whatever the stored config says."""

    def __init__(self, inner: Source) -> None:
        super().__init__(inner)
        self.config = {key: value for key, value in inner.config.items() if key not in QUANTIZATION_KEYS}

    def load_config(self) -> Any:
        config = self.inner.load_config()
        for key in QUANTIZATION_KEYS:
            vars(config).pop(key, None)
        return config
