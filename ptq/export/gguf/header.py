"""A GGUF file's metadata and its list of tensors.

The gguf package's reader makes an array of each token, which takes 300 MB and seconds for one vocabulary, and it
believes any length that a damaged file states.
"""

import math
import struct
from typing import Any, NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFReader, GGUFValue, GGUFValueType

from ptq.export.gguf.layout import Metadata
from ptq.util.arithmetic import padding_to

VERSIONS = (2, 3)
MAX_ITEMS = 2**22  # of any list; many times the largest vocabulary
MAX_TEXT_BYTES = 2**26
MAX_DIMENSIONS = 4


class TensorEntry(NamedTuple):
    kind: GGMLQuantizationType
    shape: tuple[int, ...]  # in torch's order, which is the reverse of the file's
    start: int

    @property
    def nbytes(self) -> int:
        block_size, block_bytes = GGML_QUANT_SIZES[self.kind]
        return math.prod(self.shape) // block_size * block_bytes


class _Cursor:
    def __init__(self, content: memoryview) -> None:
        self.content = content
        self.position = 0

    def take(self, count: int) -> memoryview:
        if self.position + count > len(self.content):
            raise ValueError("it ends within its header")
        self.position += count
        return self.content[self.position - count : self.position]

    def number(self, code: str, most: float = math.inf) -> int:
        (value,) = struct.unpack(f"<{code}", self.take(struct.calcsize(code)))
        if value > most:
            raise ValueError(f"it states a length of {value:,}")
        return value

    def text(self) -> str:
        return str(self.take(self.number("Q", MAX_TEXT_BYTES)), "utf-8")

    def items(self, kind: GGUFValueType, count: int) -> list[Any]:
        if kind == GGUFValueType.STRING:
            return [self.text() for _ in range(count)]
        if kind == GGUFValueType.ARRAY:
            raise ValueError("it has a list of lists")
        dtype = np.dtype(GGUFReader.gguf_scalar_to_np[kind])
        return np.frombuffer(self.take(count * dtype.itemsize), dtype).tolist()

    def value(self) -> GGUFValue:
        kind = GGUFValueType(self.number("I"))
        if kind != GGUFValueType.ARRAY:
            return GGUFValue(self.items(kind, 1)[0], kind)
        item_kind = GGUFValueType(self.number("I"))
        return GGUFValue(self.items(item_kind, self.number("Q", MAX_ITEMS)), kind, item_kind)

    def tensor(self) -> TensorEntry:
        shape = tuple(reversed([self.number("Q") for _ in range(self.number("I", MAX_DIMENSIONS))]))
        return TensorEntry(GGMLQuantizationType(self.number("I")), shape, self.number("Q"))


def read_header(content: memoryview) -> tuple[Metadata, dict[str, TensorEntry]]:
    """Raises ValueError, with the cause, if the file is damaged."""
    cursor = _Cursor(content)
    if bytes(cursor.take(4)) != b"GGUF" or cursor.number("I") not in VERSIONS:
        raise ValueError("it does not begin as one of version 2 or 3 does")
    tensor_count = cursor.number("Q", MAX_ITEMS)
    metadata = {cursor.text(): cursor.value() for _ in range(cursor.number("Q", MAX_ITEMS))}
    tensors = {cursor.text(): cursor.tensor() for _ in range(tensor_count)}
    alignment = metadata["general.alignment"].value if "general.alignment" in metadata else GGUF_DEFAULT_ALIGNMENT
    if type(alignment) is not int or alignment.bit_count() != 1 or len(tensors) < tensor_count:
        raise ValueError("its alignment is no power of two, or it has a tensor twice")
    data_start = cursor.position + padding_to(cursor.position, abs(alignment))
    for name, tensor in tensors.items():
        if not tensor.shape or 0 in tensor.shape or tensor.shape[-1] % GGML_QUANT_SIZES[tensor.kind][0]:
            raise ValueError(f"{name} has the shape {list(tensor.shape)}")
        if data_start + tensor.start + tensor.nbytes > len(content):
            raise ValueError(f"it ends within {name}")
    return metadata, {name: tensor._replace(start=data_start + tensor.start) for name, tensor in tensors.items()}
