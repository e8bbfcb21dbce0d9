"""Read safetensors and pickled weight files, a few tensors at a time."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ptq.util.devices import CPU, total_memory
from ptq.util.files import escapes_folder, read_json
from ptq.util.messages import PtqError, first_line

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")  # in order of preference
INDEX_SUFFIX = ".index.json"
WEIGHT_SUFFIXES = (
    *(".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".h5", ".msgpack", ".ot", ".tflite", ".gguf"),
    *(".onnx", ".onnx_data", ".onnx.data", ".nemo", ".mlmodel", ".npz", ".npy", ".pb", ".keras", ".pte", ".ggml"),
    *(".engine", ".llamafile", ".distcp", ".pdparams", ".task", ".litertlm"),
)
MAPPED_SHARE = 0.9  # of the host's memory

Headers = dict[str, Tensor]


def shard_names(folder: Path, weight_file: str) -> list[str]:
    """`weight_file` itself, or else the files that its index lists. transformers prefers them in that order."""
    index = folder / f"{weight_file}{INDEX_SUFFIX}"
    if (folder / weight_file).exists() or not index.exists():
        return [weight_file]
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise PtqError(f"{index} lists no tensors. Download it again.")
    names = sorted(set(map(str, weight_map.values())))
    for name in names:
        if escapes_folder(name):
            raise PtqError(f"{index} points outside its folder, to {name}. Do not trust this checkpoint.")
    return names


def _unpickle(path: Path) -> dict[str, Tensor]:
    with path.open("rb") as file:
        is_zip = file.read(2) == b"PK"  # only the newer format can be mapped
    return torch.load(path, "cpu", weights_only=True, mmap=is_zip)


def _open(path: Path) -> Any:
    """Linux refuses to map a file that is larger than its memory, and transformers saves files of up to 50 GB."""
    can_map = path.stat().st_size < MAPPED_SHARE * total_memory(CPU)
    return safe_open(path, "pt", backend="mmap" if can_map else "pread")


def _header(shape: list[int], dtype: torch.dtype) -> Tensor:
    if dtype == torch.float4_e2m1fn_x2:  # the file counts values, and torch counts pairs
        shape = [*shape[:-1], shape[-1] // 2]
    return torch.empty(shape, dtype=dtype, device="meta")


def _safetensors_headers(path: Path) -> Headers:
    """Only a tensor that is read tells its dtype in torch, so the smallest of each kind is."""
    with _open(path) as file:
        entries = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
        largest_first = sorted(entries, key=lambda key: -math.prod(entries[key].get_shape()))
        smallest = {entries[key].get_dtype(): key for key in largest_first}
        dtypes = {kind: file.get_tensor(key).dtype for kind, key in smallest.items()}
        return {key: _header(entry.get_shape(), dtypes[entry.get_dtype()]) for key, entry in entries.items()}


def read_headers(path: Path) -> Headers:
    if not path.is_file():
        raise PtqError(f"{path} is listed in the checkpoint's index but is missing. Download it again.")
    if path.suffix != ".safetensors":
        try:
            return {key: tensor.to("meta") for key, tensor in _unpickle(path).items()}
        except Exception as error:  # unpickling raises nearly anything
            raise PtqError(f"{path} is damaged, or holds more than weights ({first_line(error)}).") from error
    try:
        return _safetensors_headers(path)
    except SafetensorError as error:
        raise PtqError(f"{path} is truncated or damaged ({error}). Download it again.") from error


def index_files(headers_by_file: Mapping[Path, Headers]) -> tuple[dict[str, Path], Headers]:
    """By key: the file that holds each tensor, and its header."""
    files = {key: path for path, headers in headers_by_file.items() for key in headers}
    return files, {key: headers_by_file[path][key] for key, path in files.items()}


def read_tensors(files: Mapping[str, Path], keys: Iterable[str]) -> dict[str, Tensor]:
    """Files are mapped anew for each call, so that their pages are released along with the tensors."""
    keys_by_file = defaultdict(list)
    for key in keys:
        keys_by_file[files[key]].append(key)
    tensors: dict[str, Tensor] = {}
    for path, wanted in keys_by_file.items():
        if path.suffix == ".safetensors":
            with _open(path) as file:
                tensors |= {key: file.get_tensor(key) for key in wanted}
        else:
            pickled = _unpickle(path)
            tensors |= {key: pickled[key] for key in wanted}
    return tensors


def check_finite_weights(weights: Mapping[str, Tensor]) -> None:
    # A norm is finite only if every term is, and takes one pass.
    norms = torch.stack([torch.linalg.vector_norm(value, torch.inf).float() for value in weights.values()])
    for name, is_finite in zip(weights, norms.isfinite().tolist(), strict=True):
        if not is_finite:
            raise PtqError(f"{name} holds inf or NaN. Check the checkpoint, and that it fits the --dtype.")
