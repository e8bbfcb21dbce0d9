"""Write a checkpoint a shard at a time. config.json comes last, so an unfinished folder does not load."""

import os
import shutil
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor, nn

from ptq.formats.compressed import Layer, write_layer
from ptq.formats.config import write_config
from ptq.formats.scheme import Scheme
from ptq.model.files import write_json, write_shard
from ptq.model.folds import is_matrix
from ptq.model.loader import stored_parents
from ptq.model.placement import dtype_name
from ptq.model.skeleton import Skeleton
from ptq.model.source import WEIGHT_FILES, WEIGHT_SUFFIXES, WORK, Source

CARD, RECORD, REPORT = "README.md", "ptq.json", "report.html"


def shard_paths(folder: Path, skeleton: Skeleton) -> list[Path]:
    """One for each block, then one for everything else."""
    count = len(skeleton.blocks) + 1
    return [folder / f"model-{number:05}-of-{count:05}.safetensors" for number in range(1, count + 1)]


def _layer_tensors(skeleton: Skeleton, prefix: str, layers: Mapping[str, Layer]) -> dict[str, Tensor]:
    return {
        f"{skeleton.stored_name(prefix + name)}.{key}": value
        for name, layer in layers.items()
        for key, value in write_layer(layer, skeleton.stored_dtype).items()
    }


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
    tensors = _layer_tensors(skeleton, prefix, layers)
    replaced = {skeleton.stored[f"{prefix}{name}.weight"] for name in layers}
    for name, value in block.named_parameters():
        if name.rpartition(".")[0] in changed and (key := skeleton.stored[prefix + name]) not in replaced:
            tensors[key] = (value.T if prefix + name in skeleton.transposed else value).to(source.headers[key].dtype)
            replaced.add(key)
    parents = stored_parents(skeleton, index) if cache_scales else {}
    for name, scale in cache_scales.items():
        module, _, leaf = name.rpartition(".")
        tensors[f"{parents[module]}.{leaf}"] = scale.to(skeleton.stored_dtype).reshape(1)
    untouched = source.read(key for key in skeleton.keys_under(prefix) if key not in replaced)
    # Without blocking, a card copies to pinned memory, which is many times faster.
    copies = {key: x.contiguous().to("cpu", non_blocking=True, copy=True) for key, x in (tensors | untouched).items()}
    if (device := next(block.parameters()).device).type == "cuda":
        torch.cuda.synchronize(device)
    return copies


def tied_copies(skeleton: Skeleton) -> list[str]:
    """A second copy of a tied weight would stop transformers from loading a compressed model."""
    pairs = ([skeleton.stored[n] for n in pair] for pair in skeleton.tied.items() if skeleton.stored.keys() >= {*pair})
    return [keys[0] for keys in pairs if torch.equal(*skeleton.source.read(keys).values())]


def outside_tensors(skeleton: Skeleton, layers: Mapping[str, Layer]) -> dict[str, Tensor]:
    """The last shard: `layers`, and all else that is in no block, whether or not the model uses it."""
    gone = {*skeleton.keys_under(f"{skeleton.blocks_name}."), *tied_copies(skeleton)}
    gone |= {skeleton.stored[f"{name}.weight"] for name in layers}
    tensors = skeleton.source.read(key for key in skeleton.source.headers if key not in gone)
    return tensors | {key: x.cpu() for key, x in _layer_tensors(skeleton, "", layers).items()}


def other_files(source: Source) -> tuple[list[str], list[str]]:
    """The files to copy, such as the tokenizer, templates, licence and code, and those to leave. None is hidden."""
    own = {*source.files.values(), *(source.folder / f"{name}.index.json" for name in WEIGHT_FILES)}
    copied, left = list[str](), list[str]()
    for root, subfolders, files in os.walk(source.folder):
        here, visible = Path(root).relative_to(source.folder), [n for n in subfolders if not n.startswith(".")]
        # One that has a config is another checkpoint; one with work in it is an output, perhaps this run's.
        visible = [name for name in visible if not Path(root, name, WORK).exists()]
        subfolders[:] = [name for name in visible if not Path(root, name, "config.json").exists()]
        left += [f"{(here / name).as_posix()}/" for name in visible if name not in subfolders]
        for name in files:
            if not (name.startswith(".") or name == "config.json" or Path(root, name) in own):
                (left if name.endswith(WEIGHT_SUFFIXES) else copied).append((here / name).as_posix())
    return sorted(copied), sorted(left)


def copied_name(source: Source, name: str) -> str:
    """A file whose name ptq needs for one of its own gets another."""
    if name in (CARD, RECORD, REPORT):
        while (source.folder / name).exists():
            name = f"original-{name}"
    return name


def ignore_list(skeleton: Skeleton, quantized: Collection[str]) -> list[str]:
    """Every matrix left as it was, by the model's name and the checkpoint's: runtimes differ in which they match."""
    names = []
    for name, module in skeleton.model.named_modules():
        if is_matrix(module) and name not in quantized:
            names += [name, skeleton.stored_name(name)]
    return list(dict.fromkeys(names))


def finish(
    skeleton: Skeleton,
    folder: Path,
    outside: Mapping[str, Layer],
    targets: Mapping[Scheme, Sequence[str]],
    quantized: Collection[str],
    kv_cache: bool,
) -> None:
    """Write all but the blocks. `outside` are the quantized layers that belong to none."""
    source, shards = skeleton.source, shard_paths(folder, skeleton)
    if not shards[-1].exists():
        write_shard(shards[-1], outside_tensors(skeleton, outside))
    for name in other_files(source)[0]:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source.folder / name, folder / copied_name(source, name))
    weight_map: dict[str, str] = {}
    size = 0
    for path in shards:
        with safe_open(path, "pt") as file:
            weight_map |= dict.fromkeys(file.keys(), path.name)
            size += sum(file.get_tensor(key).nbytes for key in file.keys())  # noqa: SIM118
    write_json(folder / "model.safetensors.index.json", {"metadata": {"total_size": size}, "weight_map": weight_map})
    config = {key: value for key, value in source.config.items() if key != "torch_dtype"}
    quantization = write_config(targets, ignore_list(skeleton, quantized), kv_cache)
    dtype = dtype_name(skeleton.stored_dtype)
    write_json(folder / "config.json", config | {"dtype": dtype, "quantization_config": quantization})
