"""A checkpoint's files: find or fetch them, list the tensors, and read a few at a time."""

import json
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import errors as hub_errors
from huggingface_hub import snapshot_download
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ptq.errors import PtqError, first_line

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")  # in order of preference
WEIGHT_SUFFIXES = (
    *(".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".h5", ".msgpack", ".ot", ".tflite", ".gguf"),
    *(".onnx", ".onnx_data", ".index.json"),
)


@dataclass(frozen=True)
class Source:
    name: str  # as the user gave it
    folder: Path
    files: dict[str, Path]  # the file that holds each tensor
    headers: dict[str, Tensor]  # each tensor's shape and dtype, on the meta device

    def read(self, keys: Iterable[str]) -> dict[str, Tensor]:
        """Files are mapped anew for each call, so that pages are released along with the tensors."""
        by_file = defaultdict(list)
        for key in keys:
            by_file[self.files[key]].append(key)
        tensors: dict[str, Tensor] = {}
        for path, wanted in by_file.items():
            if path.suffix == ".safetensors":
                with safe_open(path, "pt") as file:
                    tensors |= {key: file.get_tensor(key) for key in wanted}
            else:
                pickled = _unpickle(path)
                tensors |= {key: pickled[key] for key in wanted}
        return tensors

    @property
    def size(self) -> int:
        return sum(header.nbytes for header in self.headers.values())


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise PtqError(f"{path} is not valid JSON ({error}). Mend it or download it again.") from error
    if not isinstance(content, dict):
        raise PtqError(f"{path} should hold a JSON object. Mend it or download it again.")
    return content


def _unpickle(path: Path) -> dict[str, Tensor]:
    with path.open("rb") as file:
        is_zip = file.read(2) == b"PK"  # only the newer format can be mapped
    return torch.load(path, "cpu", weights_only=True, mmap=is_zip)


def _headers(path: Path) -> dict[str, Tensor]:
    if not path.is_file():
        raise PtqError(f"{path} is listed in the checkpoint's index but is missing. Download it again.")
    if path.suffix != ".safetensors":
        try:
            return {key: tensor.to("meta") for key, tensor in _unpickle(path).items()}
        except Exception as error:  # unpickling raises nearly anything
            raise PtqError(f"{path} is damaged, or holds more than weights ({first_line(error)}).") from error
    try:
        with safe_open(path, "pt") as file:
            return {key: file.get_tensor(key).to("meta") for key in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise PtqError(f"{path} is truncated or damaged ({error}). Download it again.") from error


def _shard_names(folder: Path, weight_file: str) -> list[str]:
    index = folder / f"{weight_file}.index.json"
    if not index.exists():
        return [weight_file]
    names = sorted(set(map(str, read_json(index).get("weight_map", {}).values())))
    for name in names:
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise PtqError(f"{index} points outside its folder, to {name}. Do not trust this checkpoint.")
    return names


def _download(name: str, **patterns: Any) -> Path:
    try:
        return Path(snapshot_download(name, **patterns))
    except hub_errors.GatedRepoError as error:
        raise PtqError(f"{name} is gated. Accept its terms on the Hub, then run `hf auth login`.") from error
    except (hub_errors.RepositoryNotFoundError, hub_errors.HFValidationError) as error:
        raise PtqError(
            f"{name} is neither a folder nor a model on the Hub. Check the spelling, or run `hf auth login`."
        ) from error
    except (hub_errors.LocalEntryNotFoundError, hub_errors.HfHubHTTPError) as error:
        raise PtqError(
            f"{name} is not a folder, and the Hub did not deliver it ({first_line(error)}). "
            "Check the name and the network, or pass a local folder."
        ) from error


def open_source(model: str | Path) -> Source:
    name, folder = str(model), Path(model).expanduser()
    if folder.is_file():
        raise PtqError(f"{name} is a file. Pass the folder that holds config.json and the weights.")
    remote = not folder.is_dir()
    if remote:
        weights = [f"*{suffix}" for suffix in WEIGHT_SUFFIXES if suffix != ".index.json"]
        folder = _download(name, ignore_patterns=[*weights, "onnx/*", "original/*", "runs/*"])
    if not (folder / "config.json").exists():
        raise PtqError(f"{name} has no config.json, so it is not a complete Hugging Face checkpoint.")
    for weight_file in WEIGHT_FILES:
        shards = _shard_names(folder, weight_file)
        if remote:
            _download(name, allow_patterns=shards)
        if shards != [weight_file] or (folder / weight_file).exists():
            found = {folder / shard: _headers(folder / shard) for shard in shards}
            files = {key: path for path, headers in found.items() for key in headers}
            return Source(name, folder, files, {key: found[path][key] for key, path in files.items()})
    raise PtqError(f"{name} has no weights: ptq looks for {' or '.join(WEIGHT_FILES)}, whole or sharded.")
