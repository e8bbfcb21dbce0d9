"""Give a skeleton its weights: one block at a time, everything outside the blocks, or all of them."""

import copy
import re
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import convert_and_load_state_dict_in_model
from transformers.modeling_utils import LoadStateDictConfig

from ptq.formats.compressed_config import EMBEDDING_CLASS, check_config, find_scheme
from ptq.formats.compressed_layer import decode_layer, layer_keys
from ptq.formats.exl3_layer import METHOD as EXL3
from ptq.formats.exl3_layer import decode_exl3, exl3_keys
from ptq.formats.grid import QuantizedLayer
from ptq.formats.scheme import Scheme
from ptq.formats.trellis import padded_size
from ptq.kernels.linear import DenseLinear, KernelLinear, ReferenceLinear
from ptq.kernels.trellis_linear import KernelTrellis, ReferenceTrellis
from ptq.model.attention import KV_SCALES, LATENT_SCALES, has_latent, intercept_attention, round_latent_from_now_on
from ptq.model.block_copies import clone_block
from ptq.model.call import multiply_inputs_from_now_on
from ptq.model.linears import fuse_norms, is_plain_linear, shape_of
from ptq.model.packed_embedding import PackedEmbedding
from ptq.model.skeleton import Skeleton
from ptq.util.devices import CPU, copy_into, copy_to
from ptq.util.messages import PtqError


def assign(model: nn.Module, name: str, value: Tensor) -> None:
    owner, _, leaf = name.rpartition(".")
    module = model.get_submodule(owner)
    if leaf in module._parameters and not isinstance(value, nn.Parameter):
        value = nn.Parameter(value, requires_grad=False)
    setattr(module, leaf, value)


def _is_exl3(skeleton: Skeleton) -> bool:
    return (skeleton.quantization or {}).get("quant_method") == EXL3


def _without_padding(tensor: Tensor, shape: torch.Size) -> Tensor:
    """EXL3 pads biases as it pads their layers, and exllamav3 pads the layers that it leaves in floats too."""
    is_padded = tensor.shape == tuple(map(padded_size, shape))
    return tensor[tuple(map(slice, shape))] if is_padded else tensor


def _load_direct(skeleton: Skeleton, empty: dict[str, Tensor], device: torch.device, pinned: bool) -> None:
    source = skeleton.source
    # A block that shares another's weights gets a copy of them.
    shared = {copy: original for copy, original in skeleton.tied.items() if copy in empty and original not in empty}
    stored = {name: skeleton.keys.get(name) or skeleton.keys.get(shared.get(name, "")) for name in empty}
    keys = {name: key for name, key in stored.items() if key and key in source.headers}
    tensors = source.read(keys.values())
    kept_in_float32 = skeleton.model._get_dtype_plan(skeleton.dtype)
    for name, key in keys.items():
        tensor = skeleton.oriented(name, tensors.pop(key))
        expected = empty[name]
        if _is_exl3(skeleton):
            tensor = _without_padding(tensor, expected.shape)
        holds_codes = tensor.element_size() == 1 and expected.is_floating_point()
        if tensor.shape != expected.shape or holds_codes:
            raise PtqError(
                f"{key} is {tensor.dtype} {list(tensor.shape)}, but the model's config asks for "
                f"{expected.dtype} {list(expected.shape)}. The checkpoint does not match its config."
            )
        dtype = next((dtype for pattern, dtype in kept_in_float32.items() if re.search(pattern, name)), expected.dtype)
        is_staged = pinned and tensor.is_pinned() and tensor.is_contiguous() and tensor.dtype == dtype
        if not is_staged:  # a copy, as the file's pages are released, and the weights may be changed in place
            tensor = copy_into(torch.empty(tensor.shape, dtype=dtype, device=device, pin_memory=pinned), tensor)
        assign(skeleton.model, name, tensor)


def _load_converted(skeleton: Skeleton, empty: dict[str, Tensor], device: torch.device) -> None:
    model = skeleton.model
    keys = [key for key, name in skeleton.converted.items() if name in empty]
    if not keys:
        return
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


def _quantized_module(module: Any, layer: QuantizedLayer, backend: str) -> nn.Module:
    if isinstance(module, nn.Embedding):
        return PackedEmbedding(module, layer)
    is_trellis = layer.scheme.weights.element.is_trellis
    if backend == "cuda":
        return (KernelTrellis if is_trellis else KernelLinear)([[layer]], module.bias, module.weight.dtype)
    if backend == "cpu":  # a streamed block reads thousands of tokens
        return DenseLinear(layer, module.bias, module.weight.dtype)
    return (ReferenceTrellis if is_trellis else ReferenceLinear)(layer, module.bias, module.weight.dtype)


def _stored_scheme(skeleton: Skeleton, name: str) -> Scheme | None:
    """None if the module's weight is stored as it is."""
    stored_name = skeleton.stored_name(name)
    if layer_keys(stored_name, skeleton.source.headers).keys() <= {"weight"}:
        return None
    module = skeleton.model.get_submodule(name)
    class_name = EMBEDDING_CLASS if isinstance(module, nn.Embedding) else "Linear"
    scheme = find_scheme(skeleton.quantization or {}, [name, stored_name], class_name)
    if scheme is None or not (isinstance(module, nn.Embedding) or is_plain_linear(module)):
        raise PtqError(f"{stored_name} is stored quantized, but the config has no scheme for it as a Linear.")
    return scheme


def stored_schemes(skeleton: Skeleton, parameters: Iterable[str] | None = None) -> dict[str, Scheme]:
    """Of a quantized checkpoint's layers, or of those that have one of `parameters`."""
    parameters = skeleton.keys if parameters is None else parameters
    names = [parameter.removesuffix(".weight") for parameter in parameters if parameter.endswith(".weight")]
    return {name: scheme for name in names if (scheme := _stored_scheme(skeleton, name))}


def _read(skeleton: Skeleton, keys: Mapping[str, str], device: torch.device) -> dict[str, Tensor]:
    stored = skeleton.source.read(keys.values())
    return {suffix: copy_to(stored[key], device) for suffix, key in keys.items()}


Layers = Iterator[tuple[str, QuantizedLayer]]


def _compressed_layers(skeleton: Skeleton, parameters: Iterable[str], device: torch.device) -> Layers:
    check_config(skeleton.quantization or {})
    for name, scheme in stored_schemes(skeleton, parameters).items():
        stored_name = skeleton.stored_name(name)
        tensors = _read(skeleton, layer_keys(stored_name, skeleton.source.headers), device)
        yield name, decode_layer(stored_name, tensors, scheme, *shape_of(skeleton.model, name))


def _exl3_layers(skeleton: Skeleton, parameters: Iterable[str], device: torch.device) -> Layers:
    for name in [parameter.removesuffix(".weight") for parameter in parameters if parameter.endswith(".weight")]:
        stored_name = skeleton.stored_name(name)
        if keys := exl3_keys(stored_name, skeleton.source.headers):
            if not is_plain_linear(skeleton.model.get_submodule(name)):
                raise PtqError(f"{stored_name} is on a trellis, which ptq runs only in a Linear. Use exllamav3.")
            yield name, decode_exl3(stored_name, _read(skeleton, keys, device), *shape_of(skeleton.model, name))


def _load_quantized(skeleton: Skeleton, parameters: Iterable[str], device: torch.device, backend: str) -> set[str]:
    """Swap in the layers that are stored quantized. Returns the names of the weights that they replace."""
    if not skeleton.quantization:
        return set()
    replaced = set()
    stored_layers = _exl3_layers if _is_exl3(skeleton) else _compressed_layers
    for name, layer in stored_layers(skeleton, parameters, device):
        twins = [copy for copy, original in skeleton.tied.items() if original == f"{name}.weight"]
        for parameter in (f"{name}.weight", *twins):
            owner = parameter.removesuffix(".weight")
            module = _quantized_module(skeleton.model.get_submodule(owner), layer, backend)
            multiply_inputs_from_now_on(module, layer.input_gains)
            skeleton.model.set_submodule(owner, module)
            replaced.add(parameter)
    return replaced


def _tie_weights(skeleton: Skeleton, empty: dict[str, Tensor]) -> None:
    """Either of a tied pair may be the one that is stored."""
    model = skeleton.model
    for first, second in skeleton.tied.items():
        if first not in empty or second not in empty:
            continue
        if model.get_parameter(first).is_meta:
            assign(model, first, model.get_parameter(second))
        elif model.get_parameter(second).is_meta:
            assign(model, second, model.get_parameter(first))


def _fill(skeleton: Skeleton, empty: dict[str, Tensor], device: torch.device, backend: str, pinned: bool) -> None:
    replaced = _load_quantized(skeleton, empty, device, backend)
    empty = {name: tensor for name, tensor in empty.items() if name not in replaced}
    _load_direct(skeleton, empty, device, pinned)
    _load_converted(skeleton, empty, device)
    _tie_weights(skeleton, empty)
    for name in empty:
        owner, _, leaf = name.rpartition(".")
        if getattr(skeleton.model.get_submodule(owner), leaf).is_meta:
            raise PtqError(f"{skeleton.source.name} has no tensor for {name}. The checkpoint is incomplete.")


def _has_quantized_kv_cache(skeleton: Skeleton) -> bool:
    return bool(skeleton.quantization and skeleton.quantization.get("kv_cache_scheme"))


def _load_kv_scales(skeleton: Skeleton, index: int, block: nn.Module) -> None:
    for name, stored_name in skeleton.stored_parents(index).items():
        keys = {leaf: f"{stored_name}.{leaf}" for leaf in KV_SCALES}
        if keys["k_scale"] in skeleton.source.headers:
            scales = skeleton.source.read(keys.values())
            for leaf, key in keys.items():
                block.get_submodule(name).register_buffer(leaf, scales[key].clone())
        elif (key := f"{stored_name}.{LATENT_SCALES[0]}") in skeleton.source.headers:
            attention = block.get_submodule(name)
            if has_latent(attention):
                round_latent_from_now_on(attention, skeleton.source.read([key])[key].clone())


def load_outside_blocks(skeleton: Skeleton, device: torch.device, backend: str = "reference") -> None:
    """Load the embeddings, the head and whatever else is not in a block."""
    model = skeleton.model
    state = model.state_dict(keep_vars=True)
    outside = {name: value for name, value in state.items() if not skeleton.is_in_block(name)}
    _fill(skeleton, outside, device, backend, pinned=False)
    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        assign(model, name, buffer.to(device))
    if _has_quantized_kv_cache(skeleton):
        intercept_attention(model)


def _with_submodule(root: nn.Module, path: str, module: nn.Module) -> nn.Module:
    """A shallow copy of `root` that has `module` at `path`. `root` itself is not changed."""
    child, _, rest = path.partition(".")
    replacement = _with_submodule(root.get_submodule(child), rest, module) if rest else module
    shallow = copy.copy(root)
    shallow._modules = root._modules | {child: replacement}
    return shallow


def _fill_block(
    skeleton: Skeleton, index: int, block: nn.Module, device: torch.device, backend: str, pinned: bool
) -> nn.Module:
    # transformers loads by names within a whole model. Another thread may be running the real one.
    prefix = skeleton.prefix(index)
    private = replace(skeleton, model=_with_submodule(skeleton.model, prefix.removesuffix("."), block))
    _fill(private, block.state_dict(prefix=prefix, keep_vars=True), device, backend, pinned)
    if _has_quantized_kv_cache(skeleton):
        _load_kv_scales(skeleton, index, block)
    return block.to(device)


def load_block(skeleton: Skeleton, index: int, device: torch.device, backend: str = "reference") -> nn.Module:
    """A new module with the block's weights. The skeleton stays empty, so dropping the module frees them."""
    return _fill_block(skeleton, index, clone_block(skeleton.blocks[index]), device, backend, pinned=False)


def prefetch_blocks(skeleton: Skeleton, device: torch.device, last_first: bool = False) -> Iterator[nn.Module]:
    """Each block of an unquantized model. While a GPU works on one, the next is read from disk."""
    indices = sorted(range(skeleton.depth), reverse=last_first)
    if device == CPU:
        for index in indices:
            yield load_block(skeleton, index, CPU)
        return

    def read(index: int, block: nn.Module) -> nn.Module:
        if device.type != "cuda":
            return _fill_block(skeleton, index, block, CPU, "reference", pinned=False)
        with torch.cuda.device(device):  # from pinned memory, a copy is many times faster
            return _fill_block(skeleton, index, block, CPU, "reference", pinned=True)

    with ThreadPoolExecutor(1) as reader:
        # Empty blocks are cloned on this thread, since a running Stream patches their `forward`.
        reads = (reader.submit(read, index, clone_block(skeleton.blocks[index])) for index in indices)
        upcoming = next(reads, None)
        while upcoming:
            block = upcoming.result()
            upcoming = next(reads, None)
            yield fuse_norms(block.to(device, non_blocking=True))


def load_whole_model(skeleton: Skeleton, device: torch.device, backend: str = "reference") -> Any:
    """The skeleton's model with all of its weights. The skeleton cannot stream afterwards."""
    load_outside_blocks(skeleton, device, backend)
    for index in range(skeleton.depth):
        skeleton.set_block(index, load_block(skeleton, index, device, backend))
    return skeleton.model
