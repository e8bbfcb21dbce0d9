"""The work format: compressed-tensors shards, one for each block and one for all else, under the source's keys."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ptq.formats.compressed_config import EMBEDDING_CLASS, encode_config
from ptq.formats.compressed_layer import QUANTIZED_SUFFIXES, decode_layer, encode_layer, gpt_oss_codes_key, layer_keys
from ptq.formats.exl3_layer import RINGS, decode_exl3, encode_exl3, exl3_keys
from ptq.formats.gguf_blocks import dequantize_blocks, map_rows, pack_blocks
from ptq.formats.gguf_types import gguf_type_of
from ptq.formats.grid import QuantizedLayer, in_own_order
from ptq.formats.scheme import Scheme, Schemes
from ptq.formats.trellis import TrellisTensor
from ptq.formats.w4a8 import served_weight
from ptq.model.attention import KV_SCALES, LATENT_SCALES
from ptq.model.linears import expert_owners, is_matrix, shape_of
from ptq.model.skeleton import Skeleton, stored_twice
from ptq.sources.source import Source, WrappedSource
from ptq.sources.weight_files import index_files, read_headers, read_tensors
from ptq.util.devices import CPU

BLOCKS_SUFFIX = "weight_blocks"  # of a layer in one of GGUF's types, which compressed-tensors has no form for

EncodedLayers = dict[str, dict[str, Tensor]]  # by name, what `encode_to_host` gave


class Part(NamedTuple):
    """A block, or all that is outside the blocks."""

    layers: list[str]  # that are quantized
    other_keys: list[str]


@dataclass(frozen=True)
class SolvedModel:
    """A model whose shards are all written, or a finished checkpoint."""

    folder: Path  # for the result, with any shards
    skeleton: Skeleton  # of the original, or of the checkpoint
    schemes: Schemes  # of the layers that were quantized
    has_kv_scales: bool
    checkpoint: Source | None = None

    @cached_property
    def tensors(self) -> Source:
        """As a quantized checkpoint. Ask only once nothing will change the shards."""
        return self.checkpoint or ShardSource(self)

    def shape_of(self, layer: str) -> tuple[int, int]:
        return shape_of(self.skeleton.model, layer)

    def _keys_of(self, layer: str) -> list[str]:
        return list(layer_keys(self.skeleton.stored_name(layer), self.tensors.headers).values())

    def read_layer(self, layer: str) -> QuantizedLayer:
        like = torch.empty(1).expand(self.shape_of(layer))
        stored = self.tensors.read(self._keys_of(layer))
        return read_layer(stored, self.skeleton.stored_name(layer), self.schemes[layer], like)

    def parts(self) -> list[Part]:
        skeleton = self.skeleton
        left = dict.fromkeys(self.tensors.headers)
        for layer in self.schemes:
            for key in self._keys_of(layer):
                del left[key]
        parts = []
        for prefix in map(skeleton.prefix, range(skeleton.depth)):
            keys = [key for key in skeleton.keys_under(prefix) if key in left]
            parts.append(Part([layer for layer in self.schemes if layer.startswith(prefix)], keys))
            for key in keys:
                del left[key]
        return [*parts, Part([layer for layer in self.schemes if not skeleton.is_in_block(layer)], list(left))]


def shard_paths(folder: Path, skeleton: Skeleton) -> list[Path]:
    count = skeleton.depth + 1
    return [folder / f"model-{number:05}-of-{count:05}.safetensors" for number in range(1, count + 1)]


def index_shards(folder: Path, skeleton: Skeleton) -> tuple[dict[str, Path], dict[str, Tensor]]:
    """By key, each tensor's file and its header."""
    return index_files({path: read_headers(path) for path in shard_paths(folder, skeleton)})


def _encode(layers: Sequence[QuantizedLayer], dtype: torch.dtype) -> Iterator[dict[str, Tensor]]:
    if layers[0].scheme.weights.element.is_gguf:
        weights = [layer.weight for layer in layers]
        return ({BLOCKS_SUFFIX: blocks} for blocks in map_rows(pack_blocks, weights))
    return (
        encode_exl3(layer.weight) if isinstance(layer.weight, TrellisTensor) else encode_layer(layer, dtype)
        for layer in layers
    )


def _to_host(tensor: Tensor) -> Tensor:
    """A non-blocking copy from a GPU goes to pinned memory, which is many times faster."""
    return tensor.contiguous().to(CPU, non_blocking=True, copy=True)


def encode_to_host(layers: Sequence[QuantizedLayer], dtype: torch.dtype) -> list[dict[str, Tensor]]:
    """For each of one scheme's layers, its stored tensors by suffix. Read them only once the device has caught up."""
    return [{suffix: _to_host(tensor) for suffix, tensor in each.items()} for each in _encode(layers, dtype)]


def _by_key(skeleton: Skeleton, prefix: str, layers: EncodedLayers) -> dict[str, Tensor]:
    tensors = {}
    for name, layer in layers.items():
        stored_name = skeleton.stored_name(prefix + name)
        encoded = dict(layer)
        is_expert = (prefix + name).rsplit(".", 2)[0] in skeleton.foreign_experts
        if is_expert and skeleton.text_config.model_type == "gpt_oss" and "weight_packed" in encoded:
            tensors[gpt_oss_codes_key(stored_name)] = encoded.pop("weight_packed")
        tensors |= {f"{stored_name}.{suffix}": tensor for suffix, tensor in encoded.items()}
    return tensors


def _copies(source: Source, keys: Iterable[str], with_matrices: bool) -> dict[str, Tensor]:
    return source.read(key for key in keys if with_matrices or source.headers[key].dim() < 2)


def block_shard(
    skeleton: Skeleton,
    index: int,
    block: nn.Module,
    layers: EncodedLayers,
    changed_modules: Collection[str],
    kv_scales: Mapping[str, Tensor],
    with_kept_matrices: bool,
) -> dict[str, Tensor]:
    """On the CPU. Only `changed_modules` are taken from `block`; the rest is copied from the source bit for bit."""
    prefix = skeleton.prefix(index)
    source = skeleton.source
    tensors = {}
    replaced = {skeleton.weight_key(prefix + name) for name in layers}
    for name, value in block.named_parameters():
        if name.rpartition(".")[0] not in changed_modules:
            continue
        key = skeleton.keys[prefix + name]
        if key not in replaced:
            tensors[key] = skeleton.oriented(prefix + name, value).to(source.headers[key].dtype)
            replaced.add(key)
    parents = skeleton.stored_parents(index) if kv_scales else {}
    for name, scale in kv_scales.items():
        leaf = next(leaf for leaf in (*LATENT_SCALES, *KV_SCALES) if name.endswith(leaf))
        attention = name.removesuffix(f".{leaf}")
        tensors[f"{parents[attention]}.{leaf}"] = scale.to(skeleton.stored_dtype).reshape(1)
    tensors |= _copies(source, [key for key in skeleton.keys_under(prefix) if key not in replaced], with_kept_matrices)
    return _by_key(skeleton, prefix, layers) | {key: _to_host(tensor) for key, tensor in tensors.items()}


def read_layer(shard: Mapping[str, Tensor], stored_name: str, scheme: Scheme, like: Tensor) -> QuantizedLayer:
    """Of a scheme that is not GGUF's. `like` gives the shape and the device."""
    is_trellis = scheme.weights.element.is_trellis
    keys = (exl3_keys if is_trellis else layer_keys)(stored_name, shard)
    tensors = {suffix: shard[key].to(like.device, copy=True) for suffix, key in keys.items()}
    rows, columns = like.shape
    if is_trellis:
        return decode_exl3(stored_name, tensors, rows, columns)
    return decode_layer(stored_name, tensors, scheme, rows, columns)


def restore_weights(
    skeleton: Skeleton, parameters: Iterable[tuple[str, Tensor]], shard: Mapping[str, Tensor], schemes: Schemes
) -> dict[str, QuantizedLayer]:
    """Give the original's parameters the values that a shard stands for. Returns the layers, but for GGUF's."""
    layers = {}
    for name, value in parameters:
        layer = name.removesuffix(".weight")
        key = skeleton.keys.get(name, "")
        stored_name = key.removesuffix(".weight")
        if layer in schemes and (blocks := shard.get(f"{stored_name}.{BLOCKS_SUFFIX}")) is not None:
            stored = dequantize_blocks(blocks.to(value.device), gguf_type_of(schemes[layer]))
            value.copy_(in_own_order(stored, schemes[layer]))
        elif layer in schemes and any(f"{stored_name}.{suffix}" in shard for suffix in ("weight_scale", RINGS)):
            layers[layer] = read_layer(shard, stored_name, schemes[layer], value)
            value.copy_(served_weight(layers[layer]))
        elif key in shard:
            value.copy_(skeleton.oriented(name, shard[key]))
    return layers


def restore_block(
    skeleton: Skeleton, index: int, block: nn.Module, shard: Mapping[str, Tensor], schemes: Schemes
) -> dict[str, QuantizedLayer]:
    """As `restore_weights`, with names relative to the block."""
    prefix = skeleton.prefix(index)
    layers = restore_weights(skeleton, block.named_parameters(prefix=prefix.removesuffix(".")), shard, schemes)
    return {name.removeprefix(prefix): layer for name, layer in layers.items()}


def duplicate_tied_keys(skeleton: Skeleton) -> list[str]:
    """A second copy of a tied weight would stop transformers from loading a compressed model."""
    return [pair[0] for pair in stored_twice(skeleton) if torch.equal(*skeleton.source.read(pair).values())]


def outside_shard(skeleton: Skeleton, layers: EncodedLayers, with_kept_matrices: bool) -> dict[str, Tensor]:
    """The last shard: `layers`, and all else that is in no block, whether or not the model uses it."""
    left_out = {key for stack in skeleton.stacks for key in skeleton.keys_under(f"{stack}.")}
    left_out |= set(duplicate_tied_keys(skeleton))
    left_out |= {skeleton.weight_key(name) for name in layers}
    tensors = _copies(
        skeleton.source, [key for key in skeleton.source.headers if key not in left_out], with_kept_matrices
    )
    return tensors | _by_key(skeleton, "", layers)


def _config_targets(skeleton: Skeleton, schemes: Schemes) -> dict[Scheme, list[str]]:
    """Each scheme's `targets`. They never overlap, since runtimes differ in which of two matches wins."""
    distinct = list(dict.fromkeys(schemes.values()))
    if len(distinct) == 1 and all(map(skeleton.is_in_block, schemes)):
        return {distinct[0]: ["Linear"]}
    experts = expert_owners(skeleton)
    targets: dict[Scheme, list[str]] = {scheme: [] for scheme in distinct}
    for name, scheme in schemes.items():
        if name == skeleton.head_name and skeleton.is_multimodal:
            # vLLM keeps such a model's head inside its language model.
            targets[scheme].append(rf"re:(.*\.)?{re.escape(name.rpartition('.')[2])}$")
            continue
        if name == skeleton.embedding_matrix:
            targets[scheme].append(EMBEDDING_CLASS)  # vLLM gives most models' embeddings no name
        for alias in (name, skeleton.stored_name(name)):
            if name in experts:
                owner = alias.rsplit(".", 2)[0]
                alias = rf"re:{re.escape(owner)}\.\d+\.\w+$"
            targets[scheme].append(alias)
    return {scheme: list(dict.fromkeys(names)) for scheme, names in targets.items()}


def _copied_matrices(skeleton: Skeleton, schemes: Schemes) -> list[str]:
    """Those that transformers does not load, such as a multi-token-prediction layer's. Other runtimes may."""
    loaded = {*skeleton.keys.values(), *skeleton.converted}
    quantized = [skeleton.stored_name(name) for name in schemes]
    names = []
    for key, header in skeleton.source.headers.items():
        owner, _, leaf = key.rpartition(".")
        if key in loaded or not owner or leaf in QUANTIZED_SUFFIXES:
            continue
        if leaf == "weight" and header.dim() == 2:
            names.append(owner)
        elif leaf != "weight" and header.dim() == 3 and not any(name.startswith(f"{owner}.") for name in quantized):
            names.append(rf"re:{re.escape(owner)}\..*")  # fused experts, which vLLM looks up one by one
    return names


def unquantized_matrices(skeleton: Skeleton, schemes: Schemes) -> list[str]:
    """Every matrix left as it was, by the model's name and the checkpoint's: runtimes differ in which they match."""
    names = []
    for name, module in skeleton.model.named_modules():
        is_table = isinstance(module, nn.Embedding) and skeleton.embedding_matrix in schemes
        is_quantized = name in schemes or (name == skeleton.head_name and skeleton.head_matrix in schemes)
        if (is_matrix(module) or is_table) and not is_quantized:
            names += [name, skeleton.stored_name(name)]
    names += _copied_matrices(skeleton, schemes)
    if not skeleton.is_language_model:
        names.append("lm_head")  # some loaders build one all the same
    if not skeleton.is_decoder:
        names.append(r"re:(.*\.)?pooler(\..*)?$")  # likewise
    return list(dict.fromkeys(names))


class ShardSource(WrappedSource):
    """The shards as a quantized checkpoint, for exporters."""

    def __init__(self, solved: SolvedModel) -> None:
        skeleton = solved.skeleton
        super().__init__(skeleton.source)
        self.files, self.headers = index_shards(solved.folder, skeleton)
        targets = _config_targets(skeleton, solved.schemes)
        ignored = unquantized_matrices(skeleton, solved.schemes)
        self.quantization = encode_config(targets, ignored, solved.has_kv_scales)
        self.config = skeleton.source.config | {"quantization_config": self.quantization}

    @property
    def size(self) -> int:
        return sum(header.nbytes for header in self.headers.values())

    def read(self, keys: Iterable[str]) -> dict[str, Tensor]:
        return read_tensors(self.files, keys)

    def load_config(self) -> Any:
        config = self.inner.load_config()
        config.quantization_config = self.quantization
        return config
