"""Write a checkpoint a shard at a time. config.json comes last, so an unfinished folder does not load."""

import json
import os
import shutil
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from ptq.formats.compressed import Layer, write_layer
from ptq.model.folds import is_matrix
from ptq.model.loader import stored_parents
from ptq.model.skeleton import Skeleton
from ptq.model.source import WEIGHT_SUFFIXES, read_json


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write to, which takes the place of `path` only once it is whole and on disk."""
    aside = path.with_name(f".{path.name}.partial")
    try:
        aside.touch()
        mode = aside.stat().st_mode  # safetensors would leave the file readable by its owner alone
        yield aside
        aside.chmod(mode)
        with aside.open("rb+") as file:
            os.fsync(file.fileno())
        aside.replace(path)
    finally:
        aside.unlink(missing_ok=True)


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    with replacing(path) as aside:
        aside.write_text(json.dumps(content, indent=2) + "\n")


def write_shard(path: Path, tensors: Mapping[str, Tensor]) -> None:
    with replacing(path) as aside:
        save_file({key: tensor.contiguous() for key, tensor in tensors.items()}, aside, {"format": "pt"})


@contextmanager
def writing_behind() -> Iterator[Callable[[Path, Mapping[str, Tensor]], None]]:
    """Yields a `write_shard` that returns at once, with at most one shard on its way to disk."""
    pending: list[Future[None]] = []

    def settle() -> None:
        if pending:
            pending.pop().result()

    def write(path: Path, tensors: Mapping[str, Tensor]) -> None:
        settle()
        pending.append(writer.submit(write_shard, path, tensors))

    with ThreadPoolExecutor(1) as writer:
        yield write
        settle()


def shard_paths(folder: Path, skeleton: Skeleton) -> list[Path]:
    """One for each block, then one for everything else."""
    count = len(skeleton.blocks) + 1
    return [folder / f"model-{number:05}-of-{count:05}.safetensors" for number in range(1, count + 1)]


def block_tensors(
    skeleton: Skeleton,
    index: int,
    block: nn.Module,
    layers: Mapping[str, Layer],
    changed: Collection[str],
    cache_scales: Mapping[str, Tensor],
) -> dict[str, Tensor]:
    """A block's shard, under the source's own keys. Only modules that were `changed` are taken from `block`."""
    prefix, source = skeleton.prefix(index), skeleton.source
    tensors: dict[str, Tensor] = {}
    replaced = set()
    for name, layer in layers.items():
        stored = skeleton.stored_name(prefix + name)
        tensors |= {f"{stored}.{key}": value for key, value in write_layer(layer, skeleton.stored_dtype).items()}
        replaced.add(f"{stored}.weight")
    for name, value in block.named_parameters():
        if name.rpartition(".")[0] in changed and (key := skeleton.stored[prefix + name]) not in replaced:
            tensors[key] = (value.T if prefix + name in skeleton.transposed else value).to(source.headers[key].dtype)
            replaced.add(key)
    parents = stored_parents(skeleton, index) if cache_scales else {}
    for name, scale in cache_scales.items():
        module, _, leaf = name.rpartition(".")
        tensors[f"{parents[module]}.{leaf}"] = scale.to(skeleton.stored_dtype).reshape(1)
    untouched = source.read(key for key in skeleton.keys_under(prefix) if key not in replaced)
    return {key: tensor.contiguous().to("cpu", copy=True) for key, tensor in (tensors | untouched).items()}


def remaining_tensors(skeleton: Skeleton) -> dict[str, Tensor]:
    """All that belongs to no block, whether or not the model uses it."""
    in_blocks = set(skeleton.keys_under(f"{skeleton.blocks_name}."))
    tensors = skeleton.source.read(key for key in skeleton.source.headers if key not in in_blocks)
    for copy, original in skeleton.tied.items():
        first, second = skeleton.stored.get(copy), skeleton.stored.get(original)
        # A second copy of a tied weight stops transformers from loading a compressed model.
        if first in tensors and second in tensors and torch.equal(tensors[first], tensors[second]):
            del tensors[first]
    return tensors


def copy_other_files(skeleton: Skeleton, folder: Path) -> None:
    """The tokenizer, templates, licence and code: all but weights, the config and hidden files."""
    origin = skeleton.source.folder
    for root, subfolders, files in os.walk(origin):
        # A folder with a config of its own is another checkpoint, perhaps an earlier output.
        subfolders[:] = [
            name
            for name in subfolders
            if not name.startswith(".")
            and not Path(root, name, "config.json").exists()
            and Path(root, name).resolve() != folder.resolve()
        ]
        for name in files:
            if not (name.startswith(".") or name == "config.json" or name.endswith(WEIGHT_SUFFIXES)):
                target = folder / Path(root).relative_to(origin) / name
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(Path(root, name), target)


def ignore_list(skeleton: Skeleton, quantized: Collection[str]) -> list[str]:
    """Every matrix left as it was, by the model's name and the checkpoint's: runtimes differ in which they match."""
    names = []
    for name, module in skeleton.model.named_modules():
        if is_matrix(module) and name not in quantized:
            names += [name, skeleton.stored_name(name)]
    return list(dict.fromkeys(names))


def finish(skeleton: Skeleton, folder: Path, quantization: Mapping[str, Any]) -> None:
    shards = shard_paths(folder, skeleton)
    write_shard(shards[-1], remaining_tensors(skeleton))
    copy_other_files(skeleton, folder)
    weight_map: dict[str, str] = {}
    size = 0
    for path in shards:
        with safe_open(path, "pt") as file:
            weight_map |= dict.fromkeys(file.keys(), path.name)
            size += sum(file.get_tensor(key).nbytes for key in file.keys())  # noqa: SIM118
    write_json(folder / "model.safetensors.index.json", {"metadata": {"total_size": size}, "weight_map": weight_map})
    config = read_json(skeleton.source.folder / "config.json")
    config.pop("torch_dtype", None)
    dtype = str(skeleton.stored_dtype).removeprefix("torch.")
    write_json(folder / "config.json", config | {"dtype": dtype, "quantization_config": quantization})
