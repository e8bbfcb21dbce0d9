"""A Hugging Face checkpoint in a local folder."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from ptq.formats.compressed_config import is_refusal
from ptq.sources.source import Assets, Origin, Source
from ptq.sources.weight_files import (
    INDEX_SUFFIX,
    WEIGHT_FILES,
    WEIGHT_SUFFIXES,
    Headers,
    index_files,
    read_headers,
    read_tensors,
    shard_names,
)
from ptq.util.errors import PtqError, first_line
from ptq.util.files import WORK_FOLDER, escapes_folder, read_json

MAX_ASSET_BYTES = 200 * 10**6  # several times the largest tokenizer; any larger file is taken for weights


class FolderSource(Source):
    def __init__(self, name: str, folder: Path, trust_remote_code: bool = False, revision: str | None = None) -> None:
        self.folder = folder
        self.trust_remote_code = trust_remote_code
        self.config = self._read_config(name)
        self.files, self.headers = index_files(self._find_weights(name))
        title = name if revision else folder.resolve().name
        self.origin = Origin(name, title, revision, folder, frozenset(self.files.values()))

    def _read_config(self, name: str) -> dict[str, Any]:
        if (self.folder / "config.json").exists():
            config = read_json(self.folder / "config.json")
            if not isinstance(config.get("quantization_config") or {}, dict):
                raise PtqError(f"The quantization_config in {name}'s config.json should be a JSON object.")
            return config
        if (self.folder / WORK_FOLDER).is_dir():
            raise PtqError(f"{name} holds an unfinished run. Repeat its `ptq quantize` command to finish it.")
        raise PtqError(f"{name} has no config.json, so it is not a complete Hugging Face checkpoint.")

    def _find_weights(self, name: str) -> dict[Path, Headers]:
        weight_files: tuple[str, ...] = WEIGHT_FILES
        if (named := self.config.get("transformers_weights")) and not is_refusal(named):
            if escapes_folder(str(named)):
                raise PtqError(f"{name}'s config points outside its folder, to {named}. Do not trust this checkpoint.")
            weight_files = (str(named).removesuffix(INDEX_SUFFIX),)
        for weight_file in weight_files:
            if found := self._read_all_headers(weight_file):
                return found
        raise PtqError(f"{name} has no weights: ptq looks for {' or '.join(weight_files)}, whole or sharded.")

    def _read_all_headers(self, weight_file: str) -> dict[Path, Headers]:
        """By file. Empty if the checkpoint has no weights of this kind."""
        shards = shard_names(self.folder, weight_file)
        if shards == [weight_file] and not (self.folder / weight_file).exists():
            return {}
        return {self.folder / shard: read_headers(self.folder / shard) for shard in shards}

    def read(self, keys: Iterable[str]) -> dict[str, Tensor]:
        return read_tensors(self.files, keys)

    def load_config(self) -> Any:
        try:
            return AutoConfig.from_pretrained(self.folder, trust_remote_code=self.trust_remote_code)
        except Exception as error:  # configs validate themselves with errors of many types
            raise PtqError(
                f"transformers cannot read this {self.config.get('model_type')!r} config ({first_line(error)}). "
                "Upgrade transformers, or pass --trust-remote-code if the model brings code that you trust."
            ) from error

    def load_tokenizer(self) -> Any:
        remedy = "Copy the original model's tokenizer files into its folder."
        try:
            tokenizer = AutoTokenizer.from_pretrained(self.folder, trust_remote_code=self.trust_remote_code)
        except Exception as error:  # likewise
            raise PtqError(f"{self.name} has no usable tokenizer ({first_line(error)}). {remedy}") from error
        if len(tokenizer) <= len(tokenizer.all_special_ids):  # transformers makes an empty one up
            raise PtqError(f"{self.name} has no tokenizer. {remedy}")
        return tokenizer

    def load_generation_config(self) -> Any | None:
        if not (self.folder / "generation_config.json").exists():
            return None
        try:
            return GenerationConfig.from_pretrained(self.folder)
        except (OSError, ValueError, TypeError) as error:
            raise PtqError(f"{self.name}'s generation_config.json is not valid ({first_line(error)}).") from error

    def module_folders(self) -> list[str]:
        """Those of a sentence-transformers model, such as 1_Pooling. Their configs and weights belong to it."""
        path = self.folder / "modules.json"
        if not path.exists():
            return []
        try:
            return [module["path"] for module in json.loads(path.read_bytes()) if module["path"]]
        except (ValueError, TypeError, KeyError) as error:
            raise PtqError(f"{path} should list modules, each with a path. Download it again.") from error

    def assets(self) -> Assets:
        own = {self.folder / "config.json", *self.files.values()}
        own |= {self.folder / f"{name}{INDEX_SUFFIX}" for name in WEIGHT_FILES}
        modules = {self.folder / name for name in self.module_folders()}
        copied = {}
        skipped = []
        for root, subfolders, files in os.walk(self.folder):
            for name in list(subfolders):
                path = Path(root, name)
                is_output = (path / WORK_FOLDER).exists()  # perhaps this very run's
                if name.startswith(".") or is_output:
                    subfolders.remove(name)
                elif (path / "config.json").exists() and path not in modules:
                    subfolders.remove(name)
                    skipped.append(f"{self._relative(path)}/")
            for name in files:
                path = Path(root, name)
                if name.startswith(".") or path in own:
                    continue
                is_large = path.exists() and path.stat().st_size > MAX_ASSET_BYTES
                if (is_large or name.endswith((*WEIGHT_SUFFIXES, INDEX_SUFFIX))) and path.parent not in modules:
                    skipped.append(self._relative(path))
                else:
                    copied[self._relative(path)] = path
        return Assets(dict(sorted(copied.items())), sorted(skipped))

    def _relative(self, path: Path) -> str:
        return path.relative_to(self.folder).as_posix()

    def stamp(self) -> Any:
        # Sizes and times, since reading every weight twice would cost more than some whole runs.
        paths = set(self.files.values())
        return [self.config, sorted((path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in paths)]
