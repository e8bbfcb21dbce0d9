"""A Hugging Face checkpoint in a local folder."""

from collections.abc import Iterable
from importlib import import_module
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from ptq.formats.compressed_config import is_refusal
from ptq.sources.assets import Assets, find_assets
from ptq.sources.source import Origin, Source
from ptq.sources.weight_files import (
    INDEX_SUFFIX,
    WEIGHT_FILES,
    Headers,
    index_files,
    read_headers,
    read_tensors,
    shard_names,
)
from ptq.util.files import WORK_FOLDER, escapes_folder, read_json
from ptq.util.messages import PtqError, first_line
from ptq.util.privacy import CREDENTIAL_KEY

TOKENIZER_CONFIG = "tokenizer_config.json"
COPY_TOKENIZER = "Copy the original model's tokenizer files into its folder."
COPY_PROCESSOR = "Copy the original model's preprocessor_config.json into its folder."
PROCESSOR_TEMPLATES = ("chat_template.json", "processor_config.json")


def read_tokenizer(source: Source, folder: Path, **options: Any) -> Any:
    """A vision model may keep its chat template where only its processor looks."""
    settings = read_json(folder / TOKENIZER_CONFIG) if (folder / TOKENIZER_CONFIG).exists() else {}
    credentials = dict.fromkeys(filter(CREDENTIAL_KEY.fullmatch, settings))  # each would become a special token
    try:
        options |= credentials | {"trust_remote_code": source.trust_remote_code}
        tokenizer = AutoTokenizer.from_pretrained(folder, **options)
    except Exception as error:  # tokenizers raise errors of many types
        raise PtqError(f"{source.name} has no usable tokenizer ({first_line(error)}). {COPY_TOKENIZER}") from error
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # transformers makes an empty one up
        raise PtqError(f"{source.name} has no tokenizer. {COPY_TOKENIZER}")
    files = source.assets().copied
    for name in filter(files.__contains__, PROCESSOR_TEMPLATES):
        tokenizer.chat_template = tokenizer.chat_template or read_json(files[name]).get("chat_template")
    return tokenizer


def read_generation_config(name: str, folder: Path) -> Any | None:
    if not (folder / "generation_config.json").exists():
        return None
    try:
        return GenerationConfig.from_pretrained(folder)
    except (OSError, ValueError, TypeError) as error:
        raise PtqError(f"{name}'s generation_config.json is not valid ({first_line(error)}).") from error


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
        return read_tokenizer(self, self.folder)

    def load_processor(self, auto_class: str) -> Any:
        # At its top level, transformers 5.17 withholds this one without torchvision, which it does not need.
        module = (
            "transformers.models.auto.image_processing_auto" if auto_class == "AutoImageProcessor" else "transformers"
        )
        try:
            loader = getattr(import_module(module), auto_class)
            return loader.from_pretrained(self.folder, trust_remote_code=self.trust_remote_code)
        except Exception as error:  # as with tokenizers
            remedy = "Install what it names." if isinstance(error, ImportError) else COPY_PROCESSOR
            raise PtqError(f"{self.name} has no usable processor ({first_line(error)}). {remedy}") from error

    def load_generation_config(self) -> Any | None:
        return read_generation_config(self.name, self.folder)

    def assets(self) -> Assets:
        indexes = [f"{name}{INDEX_SUFFIX}" for name in WEIGHT_FILES]
        return find_assets(self.folder, {"config.json", *indexes, *map(self._relative, set(self.files.values()))})

    def _relative(self, path: Path) -> str:
        return path.relative_to(self.folder).as_posix()

    def stamp(self) -> Any:
        # Sizes and times, since reading every weight twice would cost more than some whole runs.
        paths = set(self.files.values())
        return [self.config, sorted((path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in paths)]
