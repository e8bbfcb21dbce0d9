"""Give a skeleton its weights: one block at a time, everything outside the blocks, or all of them."""

import copy
import re
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, PretrainedConfig
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import convert_and_load_state_dict_in_model
from transformers.modeling_utils import LoadStateDictConfig

from ptq.errors import PtqError
from ptq.formats.compressed import layer_keys, read_layer
from ptq.formats.config import check_config, read_scheme
from ptq.kernels.linear import KernelLinear, ReferenceLinear
from ptq.model.attention import SCALES, intercept_attention
from ptq.model.norms import fuse_norms
from ptq.model.skeleton import Skeleton


def clone(block: nn.Module) -> nn.Module:
    """A copy with weights of its own, sharing the model's config."""
    configs = (getattr(module, "config", None) for module in block.modules())
    return copy.deepcopy(block, {id(config): config for config in configs if isinstance(config, PretrainedConfig)})


def _assign(model: nn.Module, name: str, value: Tensor) -> None:
    owner, _, leaf = name.rpartition(".")
    module = model.get_submodule(owner)
    if leaf in module._parameters and not isinstance(value, nn.Parameter):
        value = nn.Parameter(value, requires_grad=False)
    setattr(module, leaf, value)


def _load_plain(skeleton: Skeleton, empty: dict[str, Tensor], device: torch.device, pinned: bool) -> None:
    model, source = skeleton.model, skeleton.source
    keys = {name: skeleton.stored[name] for name in empty if skeleton.stored.get(name) in source.headers}
    tensors = source.read(keys.values())
    kept_wide = model._get_dtype_plan(skeleton.dtype)
    for name, key in keys.items():
        tensor = tensors.pop(key)
        tensor = tensor.T if name in skeleton.transposed else tensor
        if tensor.shape != empty[name].shape or (tensor.element_size() == 1 and empty[name].is_floating_point()):
            raise PtqError(
                f"{key} is {tensor.dtype} {list(tensor.shape)}, but the model's config asks for "
                f"{empty[name].dtype} {list(empty[name].shape)}. The checkpoint does not match its config."
            )
        dtype = next((wide for part, wide in kept_wide.items() if re.search(part, name)), empty[name].dtype)
        # Always a copy: the file's pages are released, and the weights may be changed in place.
        _assign(model, name, torch.empty(tensor.shape, dtype=dtype, device=device, pin_memory=pinned).copy_(tensor))


def _load_converted(skeleton: Skeleton, names: Iterable[str], device: torch.device) -> None:
    wanted, model = set(names), skeleton.model
    if keys := [key for key, name in skeleton.converted.items() if name in wanted]:
        settings = LoadStateDictConfig(
            device_map={"": device},
            dtype=skeleton.dtype,
            dtype_plan=model._get_dtype_plan(skeleton.dtype),
            weight_mapping=get_model_conversion_mapping(model),  # type: ignore[arg-type]
        )
        report, _ = convert_and_load_state_dict_in_model(model, skeleton.source.read(keys), settings)
        if failed := [*report.conversion_errors, *(entry[0] for entry in report.mismatched_keys)]:
            raise PtqError(f"transformers could not build {failed[0]}. The checkpoint does not match its config.")
        model.requires_grad_(False)


def _load_quantized(skeleton: Skeleton, names: Iterable[str], device: torch.device, backend: str) -> set[str]:
    """Swap in the layers that are stored quantized, and return the names of the weights that they replace."""
    if not (config := skeleton.quantization):
        return set()
    check_config(config)
    model, source, replaced = skeleton.model, skeleton.source, set()
    for name in (name.removesuffix(".weight") for name in names if name.endswith(".weight")):
        dense, stored = model.get_submodule(name), skeleton.stored_name(name)
        keys = layer_keys(stored, source.headers)
        if not keys.keys() - {"weight"}:
            continue
        scheme = read_scheme(config, [name, stored])
        if scheme is None or not isinstance(dense, nn.Linear):
            raise PtqError(f"{stored} is stored quantized, but the config has no scheme for it as a Linear.")
        found = source.read(keys.values())
        tensors = {suffix: found[key].to(device, copy=True) for suffix, key in keys.items()}
        layer = read_layer(stored, tensors, scheme, dense.out_features, dense.in_features)
        rest = dense.bias, dense.weight.dtype
        model.set_submodule(
            name, KernelLinear([[layer]], *rest) if backend == "cuda" else ReferenceLinear(layer, *rest)
        )
        replaced.add(f"{name}.weight")
    return replaced


def _fill(
    skeleton: Skeleton, empty: dict[str, Tensor], device: torch.device, backend: str, pinned: bool = False
) -> None:
    model = skeleton.model
    replaced = _load_quantized(skeleton, empty, device, backend)
    empty = {name: tensor for name, tensor in empty.items() if name not in replaced}
    _load_plain(skeleton, empty, device, pinned)
    _load_converted(skeleton, empty, device)
    # Either of a tied pair may be the one that is stored.
    for pair in skeleton.tied.items():
        for name, other in (pair, pair[::-1]):
            if name in empty and other in empty and model.get_parameter(name).is_meta:
                _assign(model, name, model.get_parameter(other))
    for name in empty:
        owner, _, leaf = name.rpartition(".")
        if getattr(model.get_submodule(owner), leaf).is_meta:
            raise PtqError(f"{skeleton.source.name} has no tensor for {name}. The checkpoint is incomplete.")


def stored_parents(skeleton: Skeleton, index: int) -> dict[str, str]:
    """For each module of a block that holds a Linear: what the checkpoint would call that module."""
    return {
        name.rpartition(".")[0]: skeleton.stored_name(skeleton.prefix(index) + name).rpartition(".")[0]
        for name, module in skeleton.blocks[index].named_modules()
        if isinstance(module, nn.Linear)
    }


def _load_cache_scales(skeleton: Skeleton, index: int, block: nn.Module) -> None:
    for name, stored in stored_parents(skeleton, index).items():
        if f"{stored}.{SCALES[0]}" in skeleton.source.headers:
            for key, scale in skeleton.source.read(f"{stored}.{leaf}" for leaf in SCALES).items():
                block.get_submodule(name).register_buffer(key.rpartition(".")[2], scale.clone())


def _has_quantized_cache(skeleton: Skeleton) -> bool:
    return bool(skeleton.quantization and skeleton.quantization.get("kv_cache_scheme"))


def load_outside(skeleton: Skeleton, device: torch.device, backend: str = "reference") -> None:
    """Load the embeddings, the head and whatever else is not in a block."""
    model = skeleton.model
    state = model.state_dict(keep_vars=True)
    _fill(skeleton, {name: value for name, value in state.items() if not skeleton.is_in_block(name)}, device, backend)
    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        _assign(model, name, buffer.to(device))
    if _has_quantized_cache(skeleton):
        intercept_attention(model)


def load_block(
    skeleton: Skeleton, index: int, device: torch.device, backend: str = "reference", pinned: bool = False
) -> nn.Module:
    """A new module with the block's weights. The skeleton stays empty, so dropping the module frees them."""
    hollow = skeleton.blocks[index]
    block = skeleton.blocks[index] = clone(hollow)
    try:
        _fill(skeleton, block.state_dict(prefix=skeleton.prefix(index), keep_vars=True), device, backend, pinned)
    finally:
        skeleton.blocks[index] = hollow
    if _has_quantized_cache(skeleton):
        _load_cache_scales(skeleton, index, block)
    return block.to(device)


def read_ahead(skeleton: Skeleton, device: torch.device) -> Iterator[nn.Module]:
    """Each block of an unquantized model. For a card, the next is read from disk while it works on the last."""
    indices, host = range(len(skeleton.blocks)), torch.device("cpu")
    if device == host:
        yield from (load_block(skeleton, index, host) for index in indices)
        return

    def read(index: int) -> nn.Module:
        if device.type != "cuda":
            return load_block(skeleton, index, host)
        with torch.cuda.device(device):  # from pinned memory, a copy is many times faster
            return load_block(skeleton, index, host, pinned=True)

    with ThreadPoolExecutor(1) as reader:
        coming = reader.submit(read, 0)
        for index in indices:
            block = coming.result()
            if index + 1 in indices:
                coming = reader.submit(read, index + 1)
            yield fuse_norms(block.to(device, non_blocking=True))


def load_whole(skeleton: Skeleton, device: torch.device) -> Any:
    """The skeleton's model with all of its weights. The skeleton cannot stream afterwards."""
    load_outside(skeleton, device)
    for index in range(len(skeleton.blocks)):
        skeleton.blocks[index] = load_block(skeleton, index, device)
    return skeleton.model


def load_generation_config(skeleton: Skeleton) -> None:
    if (skeleton.source.folder / "generation_config.json").exists():
        skeleton.model.generation_config = GenerationConfig.from_pretrained(skeleton.source.folder)
