"""The bytes of each tensor of a GGUF file: from the solver's blocks, from a checkpoint's codes, or from floats."""

from collections.abc import Iterable

import torch
from torch import Tensor

from ptq.export.exporter import MisfitError
from ptq.export.gguf.late_rounding import rounded_blocks
from ptq.export.gguf.placement import Constant, Layout, Placement
from ptq.export.gguf.writing import Content, Types
from ptq.export.repacking import cast_scales
from ptq.export.shards import BLOCKS_SUFFIX, SolvedModel, index_shards
from ptq.formats.gguf_blocks import pack_blocks
from ptq.formats.gguf_types import GGUF_TYPES
from ptq.formats.grid import QuantizedLayer, QuantizedTensor, expand_to_groups
from ptq.formats.scheme import Scheme
from ptq.sources.weight_files import read_tensors

BLOCK_SIZE = 32
# By the element, and whether it is symmetric.
SAME_CODES = {
    ("int4", True): "q4_0",
    ("int4", False): "q4_1",
    ("int5", True): "q5_0",
    ("int5", False): "q5_1",
    ("int8", True): "q8_0",
}
NEAREST_MIX = {1: "q2_k", 2: "q2_k", 3: "q3_k_m", 4: "q4_k_m", 5: "q5_k_m", 6: "q6_k", 8: "q8_0"}


def same_codes(scheme: Scheme) -> str | None:
    return SAME_CODES.get((scheme.weights.element.name, scheme.weights.symmetric))


def gguf_scheme(scheme: Scheme, columns: int) -> Scheme:
    grid = scheme.weights
    if grid.element.is_gguf:
        return scheme
    name = same_codes(scheme)
    if name is None or scheme.activations or grid.columns_per_scale(columns) % BLOCK_SIZE:
        reason = f"No GGUF type has the codes of {scheme}"
        raise MisfitError(reason, f"--weights {NEAREST_MIX[grid.element.bits]}")
    return GGUF_TYPES[name].scheme


def _as_blocks(name: str, layer: QuantizedLayer) -> Tensor:
    """A larger group goes as several blocks with one scale."""
    weight = layer.weight
    rows, columns = weight.codes.shape

    def by_block(table: Tensor) -> Tensor:
        return expand_to_groups(table.float(), weight.grid, rows, columns, BLOCK_SIZE)

    scales = by_block(cast_scales(name, weight.scales, torch.float16))
    zeros = None if weight.zeros is None else by_block(weight.zeros)
    return pack_blocks(QuantizedTensor(gguf_scheme(layer.scheme, columns).weights, weight.codes, scales, zeros))


def tensor_content(solved: SolvedModel, layout: Layout, late_types: Types, device: torch.device) -> Content:
    skeleton = solved.skeleton
    # GGUF's types have no config under which the shards could be a checkpoint.
    in_shards = {} if solved.checkpoint else index_shards(solved.folder, skeleton)[0]

    def read(key: str) -> Tensor:
        return (read_tensors(in_shards, [key]) if key in in_shards else skeleton.source.read([key]))[key]

    def repacked_blocks(layer: str, placement: Placement) -> Tensor:
        blocks = _as_blocks(layer, solved.read_layer(layer))
        if placement.columns is None:
            return blocks
        order = placement.columns[::BLOCK_SIZE] // BLOCK_SIZE
        return blocks.unflatten(1, (len(order), -1))[:, order].flatten(1)

    def blocks_of(placement: Placement) -> list[Tensor]:
        if solved.checkpoint:
            return [repacked_blocks(layer, placement) for layer in placement.layers]
        keys = [f"{skeleton.stored_name(layer)}.{BLOCKS_SUFFIX}" for layer in placement.layers]
        found = read_tensors(in_shards, keys)  # at once, as a shard of experts is slow to open
        return [found[key] for key in keys]

    def content(name: str) -> Iterable[Tensor]:
        tensor = layout.tensors[name]
        if isinstance(tensor, Constant):
            values = tensor.read()
        elif tensor.layers[0] in solved.schemes:
            return [tensor.take_rows(blocks_of(tensor))]
        else:
            parts = [skeleton.oriented(each, read(skeleton.keys.get(each, each))) for each in tensor.parameters]
            values = tensor.arrange(parts)
        return rounded_blocks(values, late_types[name], device) if name in late_types else [values.to(tensor.dtype)]

    return content
