"""A model on the Hugging Face Hub. Its weights stay there until `fetch`."""

import errno
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import errors as hub_errors
from huggingface_hub import is_offline_mode, parse_safetensors_file_metadata, snapshot_download
from safetensors.torch import _TYPES

from ptq.sources.adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from ptq.sources.assets import module_folders
from ptq.sources.folder import FolderSource
from ptq.sources.weight_files import WEIGHT_SUFFIXES, Headers, read_headers, shard_names
from ptq.util.messages import PtqError, first_line

# A plan needs the config, the tokenizer and any code. Other files may be weights under a suffix that ptq does not know.
FETCHED_FOR_A_PLAN = ["*.json", "*.txt", "*.py", "*.jinja", "*.model", "*.spm", "*token*", "*vocab*"]
NEVER_COPIED = [*(f"*{suffix}" for suffix in WEIGHT_SUFFIXES), "onnx/*", "original/*", "runs/*"]
HEADER_THREADS = 8
HEADER_DTYPES = _TYPES | {"F8_E8M0": torch.float8_e8m0fnu}


@contextmanager
def _explaining_hub_errors(name: str) -> Iterator[None]:
    try:
        yield
    except hub_errors.GatedRepoError as error:
        raise PtqError(f"{name} is gated. Accept its terms on the Hub, then run `hf auth login`.") from error
    except hub_errors.RevisionNotFoundError as error:
        raise PtqError(f"{name} has no such revision. Give --revision a branch, a tag or a commit.") from error
    except (hub_errors.RepositoryNotFoundError, hub_errors.HFValidationError) as error:
        raise PtqError(
            f"{name} is neither a folder nor a model on the Hub. Check the spelling, or run `hf auth login`."
        ) from error
    except Exception as error:  # the Hub's client passes on those of whichever HTTP library it uses
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EACCES, errno.EROFS):
            raise
        raise PtqError(
            f"{name} is not a folder, and the Hub did not deliver it ({first_line(error)}). "
            "Check the name and the network, or pass a local folder."
        ) from error


def _download(repository: str, **choice: Any) -> Path:
    with _explaining_hub_errors(repository):
        return Path(snapshot_download(repository, **choice))


def _download_available(repository: str, **choice: Any) -> Path:
    """Offline, what is in the cache is the model, as it is to transformers."""
    with _explaining_hub_errors(repository):
        try:
            offline = is_offline_mode()  # given a commit, older clients would still ask the Hub for its files
            return Path(snapshot_download(repository, ignore_patterns=NEVER_COPIED, local_files_only=offline, **choice))
        except hub_errors.LocalEntryNotFoundError as error:
            if snapshot := getattr(error, "snapshot_path", None):
                return Path(snapshot)
            raise


def download_for_plan(repository: str, revision: str | None) -> Path:
    """The snapshot's folder, which is named for its commit. An adapter comes whole."""
    snapshot = _download_available(repository, revision=revision, allow_patterns=FETCHED_FOR_A_PLAN)
    if (snapshot / ADAPTER_CONFIG).exists():
        _download_available(repository, revision=snapshot.name)  # for its card and licence
        if not any((snapshot / name).exists() for name in ADAPTER_WEIGHTS):
            _download(repository, revision=snapshot.name, allow_patterns=list(ADAPTER_WEIGHTS))
    return snapshot


class HubSource(FolderSource):
    def __init__(self, repository: str, snapshot: Path, trust_remote_code: bool = False) -> None:
        self.repository = repository
        self.commit = snapshot.name
        super().__init__(repository, snapshot, trust_remote_code, self.commit)

    def _download_missing(self, names: list[str]) -> None:
        if missing := [name for name in names if not (self.folder / name).exists()]:
            _download(self.repository, revision=self.commit, allow_patterns=missing)

    def fetch(self) -> None:
        _download_available(self.repository, revision=self.commit)
        if modules := module_folders(self.folder):
            _download(self.repository, revision=self.commit, allow_patterns=[f"{name}/*" for name in modules])
        self._download_missing([self._relative(path) for path in set(self.files.values())])

    def _read_all_headers(self, weight_file: str) -> dict[Path, Headers]:
        shards = shard_names(self.folder, weight_file)
        is_cached = all((self.folder / shard).exists() for shard in shards)
        if weight_file.endswith(".safetensors") and not is_cached and (whole := self._shard_headers(weight_file)):
            return {self.folder / weight_file: whole}  # whatever an index says
        if not weight_file.endswith(".safetensors"):
            self._download_missing(shards)  # a pickle has no header to read alone
            return super()._read_all_headers(weight_file)
        with ThreadPoolExecutor(HEADER_THREADS) as pool:
            found = dict(zip(shards, pool.map(self._shard_headers, shards), strict=True))
        if found == {weight_file: {}}:
            return {}
        for shard, headers in found.items():
            if not headers:
                raise PtqError(f"{self.repository} lists {shard} in its index, but has no such file on the Hub.")
        return {self.folder / shard: headers for shard, headers in found.items()}

    def _shard_headers(self, shard: str) -> Headers:
        """Empty if the Hub has no such file."""
        if (self.folder / shard).exists():
            return read_headers(self.folder / shard)
        with _explaining_hub_errors(self.repository):
            try:
                entries = parse_safetensors_file_metadata(self.repository, shard, revision=self.commit).tensors
            except hub_errors.EntryNotFoundError:
                return {}
        return {
            key: torch.empty(entry.shape, dtype=HEADER_DTYPES.get(entry.dtype, torch.uint8), device="meta")
            for key, entry in entries.items()
        }
