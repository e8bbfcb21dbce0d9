"""Write a GGUF file or its parts, a tensor at a time."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from pathlib import Path

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType, GGUFValue, GGUFValueType
from torch import Tensor

from ptq.export.gguf.placement import Layout, Metadata
from ptq.export.gguf.reader import FLOAT_TYPES
from ptq.export.regrouping import partition
from ptq.formats.file_names import split_names
from ptq.util.checksums import checksummed_write
from ptq.util.messages import progress
from ptq.util.numbers import padding_to

GGML_TYPES = {dtype: kind for kind, dtype in FLOAT_TYPES.items()}
LENGTH_BYTES = 8  # ahead of a string or an array
TYPE_BYTES = 4
FIXED_BYTES = 512  # the magic number, the counts, and the few keys that describe the quantization and the parts
TENSOR_ENTRY_BYTES = 80  # at most, besides its name: its shape, type and offset, and padding

Types = Mapping[str, str]  # by the file's names, of the tensors that are quantized
Content = Callable[[str], Iterable[Tensor]]  # of a tensor: its bytes, in any number of pieces


def _kind(layout: Layout, name: str, types: Types) -> GGMLQuantizationType:
    return GGMLQuantizationType[types[name].upper()] if name in types else GGML_TYPES[layout.tensors[name].dtype]


def tensor_bytes(layout: Layout, name: str, types: Types) -> int:
    return math.prod(gguf.quant_shape_to_byte_shape(layout.tensors[name].shape, _kind(layout, name, types)))


def parts_of(layout: Layout, types: Types, limit: int | None) -> list[list[str]]:
    """The tensors of each file."""
    sizes = {name: tensor_bytes(layout, name, types) + len(name) + TENSOR_ENTRY_BYTES for name in layout.tensors}
    return partition(sizes, limit - FIXED_BYTES, metadata_bytes(layout)) if limit else [list(sizes)]


def _write_part(
    path: Path, layout: Layout, metadata: Metadata, names: Sequence[str], types: Types, content: Content
) -> None:
    with checksummed_write(path) as temporary:
        writer = gguf.GGUFWriter(temporary, layout.architecture)
        for key, entry in metadata.items():
            writer.add_key_value(key, entry.value, entry.type, entry.sub_type)
        for name in names:
            kind = _kind(layout, name, types)
            byte_shape = gguf.quant_shape_to_byte_shape(layout.tensors[name].shape, kind)
            writer.add_tensor_info(name, byte_shape, np.dtype(np.uint8), math.prod(byte_shape), kind)
        with closing(writer):
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
        # The writer's own way is numpy's `tofile`, which can drop the error of a full disk.
        with temporary.open("ab") as file:
            for name in progress(names, f"Writing {path.name}"):
                file.write(bytes(padding_to(file.tell(), writer.data_alignment)))
                for piece in content(name):
                    file.write(piece.flatten().contiguous().view(torch.uint8).numpy().data)
            file.write(bytes(padding_to(file.tell(), writer.data_alignment)))


def write_gguf(
    path: Path, layout: Layout, extra: Metadata, types: Types, content: Content, limit: int | None = None
) -> list[str]:
    """In parts of at most `limit` bytes, as far as its tensors allow. Returns their names."""
    parts = parts_of(layout, types, limit)
    files = split_names(path.name, len(parts))
    for number, (file, names) in enumerate(zip(files, parts, strict=True)):
        metadata = {} if number else extra | layout.metadata
        if len(parts) > 1:
            metadata["split.no"] = GGUFValue(number, GGUFValueType.UINT16)
            metadata["split.count"] = GGUFValue(len(parts), GGUFValueType.UINT16)
            metadata["split.tensors.count"] = GGUFValue(len(layout.tensors), GGUFValueType.INT32)
        _write_part(path.with_name(file), layout, metadata, names, types, content)
    return files


def _value_bytes(value: object, kind: GGUFValueType | None) -> int:
    if isinstance(value, str):
        return LENGTH_BYTES + len(value.encode())
    return np.dtype(gguf.GGUFReader.gguf_scalar_to_np[kind or GGUFValueType.FLOAT32]).itemsize


def _entry_bytes(key: str, entry: GGUFValue) -> int:
    size = _value_bytes(key, None) + TYPE_BYTES
    if entry.type != GGUFValueType.ARRAY:
        return size + _value_bytes(entry.value, entry.type)
    return size + TYPE_BYTES + LENGTH_BYTES + sum(_value_bytes(item, entry.sub_type) for item in entry.value)


def metadata_bytes(layout: Layout) -> int:
    return sum(_entry_bytes(key, entry) for key, entry in layout.metadata.items())


def bytes_besides_parameters(layout: Layout, types: Types) -> int:
    """At most."""
    constants = sum(tensor_bytes(layout, name, types) for name in layout.constants)
    entries = sum(len(name) + TENSOR_ENTRY_BYTES for name in layout.tensors)
    return FIXED_BYTES + metadata_bytes(layout) + constants + entries
