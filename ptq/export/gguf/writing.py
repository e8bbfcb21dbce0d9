"""Write a GGUF file, a tensor at a time."""

import math
from collections.abc import Callable
from contextlib import closing
from itertools import chain
from pathlib import Path

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType, GGUFValue, GGUFValueType
from torch import Tensor

from ptq.export.gguf.placement import Layout, Metadata, Placement
from ptq.export.gguf.reader import FLOAT_TYPES
from ptq.formats.scheme import Schemes
from ptq.util.files import atomic_write
from ptq.util.messages import progress
from ptq.util.numbers import padding_to

GGML_TYPES = {dtype: kind for kind, dtype in FLOAT_TYPES.items()}
LENGTH_BYTES = 8  # ahead of a string or an array
TYPE_BYTES = 4
FIXED_BYTES = 512  # the magic number, the counts, and the few keys that describe the quantization
TENSOR_ENTRY_BYTES = 80  # at most, besides its name: its shape, type and offset, and padding


def _tensor_type(placement: Placement, schemes: Schemes) -> GGMLQuantizationType:
    scheme = schemes.get(placement.layers[0])
    return GGMLQuantizationType[scheme.weights.element.name.upper()] if scheme else GGML_TYPES[placement.dtype]


def _declare(writer: gguf.GGUFWriter, name: str, shape: tuple[int, ...], kind: GGMLQuantizationType) -> None:
    byte_shape = gguf.quant_shape_to_byte_shape(shape, kind)
    writer.add_tensor_info(name, byte_shape, np.dtype(np.uint8), math.prod(byte_shape), kind)


def _assemble(placement: Placement, read: Callable[[str], Tensor]) -> Tensor:
    stacked = torch.cat([read(parameter) for parameter in placement.parameters])
    if placement.rows is not None:
        stacked = stacked[placement.rows]
    if not stacked.is_floating_point():
        return stacked
    return (stacked.float() + placement.offset if placement.offset else stacked).to(placement.dtype)


def write_gguf(path: Path, layout: Layout, extra: Metadata, schemes: Schemes, read: Callable[[str], Tensor]) -> None:
    """`read` gives a parameter's values, or its rows' blocks if its layer has a scheme."""
    with atomic_write(path) as temporary:
        writer = gguf.GGUFWriter(temporary, layout.architecture)
        for key, entry in (extra | layout.metadata).items():
            writer.add_key_value(key, entry.value, entry.type, entry.sub_type)
        for name, tensor in layout.constants.items():
            _declare(writer, name, tuple(tensor.shape), GGML_TYPES[tensor.dtype])
        for placement in layout.placements:
            _declare(writer, placement.name, placement.shape, _tensor_type(placement, schemes))
        with closing(writer):
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
        # The writer's own way is numpy's `tofile`, which can drop the error of a full disk.
        with temporary.open("ab") as file:
            assembled = (
                _assemble(placement, read) for placement in progress(layout.placements, "Writing the GGUF file")
            )
            for tensor in chain(layout.constants.values(), assembled):
                file.write(bytes(padding_to(file.tell(), writer.data_alignment)))
                file.write(tensor.contiguous().view(torch.uint8).numpy().data)
            file.write(bytes(padding_to(file.tell(), writer.data_alignment)))


def _value_bytes(value: object, kind: GGUFValueType | None) -> int:
    if isinstance(value, str):
        return LENGTH_BYTES + len(value.encode())
    return np.dtype(gguf.GGUFReader.gguf_scalar_to_np[kind or GGUFValueType.FLOAT32]).itemsize


def _entry_bytes(key: str, entry: GGUFValue) -> int:
    size = _value_bytes(key, None) + TYPE_BYTES
    if entry.type != GGUFValueType.ARRAY:
        return size + _value_bytes(entry.value, entry.type)
    return size + TYPE_BYTES + LENGTH_BYTES + sum(_value_bytes(item, entry.sub_type) for item in entry.value)


def bytes_besides_parameters(layout: Layout) -> int:
    """At most."""
    names = [*layout.constants, *(placement.name for placement in layout.placements)]
    metadata = sum(_entry_bytes(key, entry) for key, entry in layout.metadata.items())
    constants = sum(tensor.nbytes for tensor in layout.constants.values())
    return FIXED_BYTES + metadata + constants + sum(len(name) + TENSOR_ENTRY_BYTES for name in names)
