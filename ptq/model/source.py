"""A checkpoint's files: find or fetch them, list the tensors, and read a few at a time."""

import errno
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from huggingface_hub import errors as hub_errors
from huggingface_hub import parse_safetensors_file_metadata, snapshot_download
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ptq.errors import PtqError, first_line

WORK = ".partial"  # in an output folder, until the run is finished
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")  # in order of preference
WEIGHT_SUFFIXES = (
    *(".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".h5", ".msgpack", ".ot", ".tflite", ".gguf"),
    *(".onnx", ".onnx_data", ".index.json"),
)


HEADER_DTYPES = {
    "F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8, "BOOL": torch.bool,
}  # fmt: skip


class Widening(NamedTuple):
    """The key of an FP8 weight's scales, and how many rows and columns each covers."""

    scale: str
    height: int
    width: int


@dataclass(frozen=True)
class Source:
    name: str  # as the user gave it
    folder: Path
    revision: str | None  # of a model on the Hub
    config: dict[str, Any]
    files: dict[str, Path]  # the file that holds each tensor
    headers: dict[str, Tensor]  # each tensor's shape and dtype, on the meta device
    size: int  # of the tensors as they are stored
    widening: dict[str, Widening] = field(default_factory=dict)

    def fetch(self) -> None:
        """Download any weights that are not here yet."""
        missing = [str(path.relative_to(self.folder)) for path in set(self.files.values()) if not path.exists()]
        if missing and self.revision:
            _download(self.name, revision=self.revision, allow_patterns=missing)

    def read(self, keys: Iterable[str]) -> dict[str, Tensor]:
        tensors = self.read_stored(keys)
        for key in tensors.keys() & self.widening.keys():
            (rows, columns), (name, height, width) = tensors[key].shape, self.widening[key]
            table = self.read_stored([name])[name].float().reshape(-(-rows // height), -1)
            scales = table.repeat_interleave(height, 0).repeat_interleave(width, 1)[:rows, :columns]
            tensors[key] = scales.mul_(tensors[key].float()).to(self.headers[key].dtype)
        return tensors

    def read_stored(self, keys: Iterable[str]) -> dict[str, Tensor]:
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


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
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


def leaves_folder(name: str) -> bool:
    return Path(name).is_absolute() or ".." in Path(name).parts


def _shard_names(folder: Path, weight_file: str) -> list[str]:
    index = folder / f"{weight_file}.index.json"
    if not index.exists():
        return [weight_file]
    if not isinstance(weight_map := read_json(index).get("weight_map"), dict) or not weight_map:
        raise PtqError(f"{index} lists no tensors. Download it again.")
    names = sorted(set(map(str, weight_map.values())))
    for name in names:
        if leaves_folder(name):
            raise PtqError(f"{index} points outside its folder, to {name}. Do not trust this checkpoint.")
    return names


@contextmanager
def _asking_hub(name: str) -> Iterator[None]:
    try:
        yield
    except hub_errors.GatedRepoError as error:
        raise PtqError(f"{name} is gated. Accept its terms on the Hub, then run `hf auth login`.") from error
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


def _download(name: str, **choice: Any) -> Path:
    with _asking_hub(name):
        return Path(snapshot_download(name, **choice))


def _remote_headers(name: str, folder: Path, shard: str) -> dict[str, Tensor]:
    with _asking_hub(name):
        try:
            listed = parse_safetensors_file_metadata(name, shard, revision=folder.name).tensors
        except hub_errors.EntryNotFoundError:
            return {}
    return {
        key: torch.empty(entry.shape, dtype=HEADER_DTYPES.get(entry.dtype, torch.uint8), device="meta")
        for key, entry in listed.items()
    }


def _all_headers(name: str, folder: Path, weight_file: str, remote: bool) -> dict[Path, dict[str, Tensor]]:
    """By file. Empty if the checkpoint has no weights of this kind."""
    shards = _shard_names(folder, weight_file)
    missing = [shard for shard in shards if remote and not (folder / shard).exists()]
    found = {}
    if missing and weight_file.endswith(".safetensors"):
        with ThreadPoolExecutor(8) as pool:
            found = dict(
                zip(missing, pool.map(lambda shard: _remote_headers(name, folder, shard), missing), strict=True)
            )
    elif missing:
        _download(name, revision=folder.name, allow_patterns=missing)  # a pickle has no header to read alone
    if shards == [weight_file] and not found.get(weight_file) and not (folder / weight_file).exists():
        return {}
    return {folder / shard: found.get(shard) or _headers(folder / shard) for shard in shards}


def open_source(model: str | Path, fetch: bool = True) -> Source:
    """Without `fetch`, a Hub model's weights stay there until `Source.fetch`."""
    name, folder = str(model), Path(model).expanduser()
    if folder.is_file():
        raise PtqError(f"{name} is a file. Pass the folder that holds config.json and the weights.")
    if remote := not folder.is_dir():
        weights = [f"*{suffix}" for suffix in WEIGHT_SUFFIXES if suffix != ".index.json"]
        folder = _download(name, ignore_patterns=[*weights, "onnx/*", "original/*", "runs/*"])
    if not (folder / "config.json").exists():
        if (folder / WORK).is_dir():
            raise PtqError(f"{name} holds an unfinished run. Repeat its `ptq quantize` command to finish it.")
        raise PtqError(f"{name} has no config.json, so it is not a complete Hugging Face checkpoint.")
    config = read_json(folder / "config.json")
    for weight_file in WEIGHT_FILES:
        if found := _all_headers(name, folder, weight_file, remote):
            files = {key: path for path, headers in found.items() for key in headers}
            headers = {key: found[path][key] for key, path in files.items()}
            size = sum(header.nbytes for header in headers.values())
            source = Source(name, folder, folder.name if remote else None, config, files, headers, size)
            if fetch:
                source.fetch()
            return source
    raise PtqError(f"{name} has no weights: ptq looks for {' or '.join(WEIGHT_FILES)}, whole or sharded.")
