"""Regroup a checkpoint's safetensors files into shards of a given size."""

from collections.abc import Mapping
from pathlib import Path

from ptq.sources.weight_files import index_files, read_headers, read_tensors
from ptq.util.files import read_json, write_json, write_tensors
from ptq.util.messages import progress

INDEX = "model.safetensors.index.json"
HEADER_ENTRY_BYTES = 120  # at most, for a tensor's entry in its shard, besides its name


def shard_name(number: int, count: int) -> str:
    return f"model.{number:05}-of-{count:05}.safetensors"  # the dot sets it apart from a work shard


def partition(sizes: Mapping[str, int], limit: int, first_bytes: int = 0) -> list[list[str]]:
    """In order. A tensor that is larger than the limit gets a part of its own. The first part holds more besides."""
    parts: list[list[str]] = [[]]
    used = first_bytes
    for name, size in sizes.items():
        if parts[-1] and used + size > limit:
            parts.append([])
            used = 0
        parts[-1].append(name)
        used += size
    return parts


def regroup_shards(folder: Path, limit: int) -> None:
    """The work shards stay, so that an interrupted run can come back to this."""
    index = read_json(folder / INDEX)
    old = sorted(set(index["weight_map"].values()))
    files, headers = index_files({folder / name: read_headers(folder / name) for name in old})
    parts = partition({key: header.nbytes + len(key) + HEADER_ENTRY_BYTES for key, header in headers.items()}, limit)
    names = [shard_name(number, len(parts)) for number in range(1, len(parts) + 1)]
    for name, keys in zip(names, progress(parts, "Regrouping"), strict=True):
        write_tensors(folder / f".{name}.new", read_tensors(files, keys))
    for number in range(1, len(old) + 1):
        (folder / shard_name(number, len(old))).unlink(missing_ok=True)
    for name in names:
        (folder / f".{name}.new").replace(folder / name)
    weight_map = {key: name for name, keys in zip(names, parts, strict=True) for key in keys}
    write_json(folder / INDEX, index | {"weight_map": weight_map})
