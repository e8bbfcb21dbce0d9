"""Read any tool's GGUF file, and check it for damage.

The gguf package's reader makes an array of each token, which takes 300 MB and seconds for one vocabulary, and it
believes any length that a damaged file states.
"""

import math
import struct
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
import torch
from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFReader, GGUFValue, GGUFValueType
from torch import Tensor

from ptq.export.gguf.placement import Metadata
from ptq.formats.file_names import NO_NEED_OF_IMATRIX, split_names, unsplit_name
from ptq.formats.gguf_blocks import dequantize_blocks
from ptq.formats.gguf_types import GGUF_TYPES
from ptq.util.devices import CPU
from ptq.util.messages import PtqError, first_line, progress
from ptq.util.numbers import padding_to

VERSIONS = (2, 3)
MAX_ITEMS = 2**22  # of any list; many times the largest vocabulary
MAX_TEXT_BYTES = 2**26
MAX_DIMENSIONS = 4
FLOAT_TYPES = {
    GGMLQuantizationType.F32: torch.float32,
    GGMLQuantizationType.F16: torch.float16,
    GGMLQuantizationType.BF16: torch.bfloat16,
}
ROWS_AT_ONCE = 2**12
NO_MODELS = {  # by general.type
    "imatrix": NO_NEED_OF_IMATRIX,
    "mmproj": "a vision or audio tower. Pass the language model's file",
    "adapter": "a LoRA adapter in GGUF. Pass the adapter's folder, as PEFT saved it",
}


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


def _read_part(path: Path) -> tuple[Metadata, dict[str, TensorEntry]]:
    if not path.is_file():
        raise PtqError(f"{path} is missing, and is a part of the model. Keep all parts in one folder.")
    try:
        return read_header(np.memmap(path, mode="r").data)
    except ValueError as error:
        raise PtqError(f"{path} is damaged, or is no GGUF file: {first_line(error)}. Copy it again.") from error


class GgufFile:
    """Any part of a split file stands for the whole."""

    def __init__(self, path: Path) -> None:
        self.metadata, self.tensors = _read_part(path)
        self.parts = [path]
        self.part_of = dict.fromkeys(self.tensors, path)
        if (count := self.value("split.count")) not in (None, 0, 1):
            self._join_parts(path, count)
        self.path = self.parts[0]
        if remedy := NO_MODELS.get(str(self.value("general.type"))):
            raise PtqError(f"{path} is {remedy}.")

    def _join_parts(self, path: Path, count: Any) -> None:
        whole = unsplit_name(path.name)
        if whole == path.name or type(count) is not int or not 1 < count < 2**16:
            raise PtqError(f"{path} is one part of a model, but is not named as one, such as NAME-00001-of-00002.gguf.")
        self.parts = [path.with_name(name) for name in split_names(whole, count)]
        headers = [_read_part(part) for part in self.parts]
        self.metadata = headers[0][0]
        self.tensors = {name: tensor for _, tensors in headers for name, tensor in tensors.items()}
        self.part_of = {name: part for part, (_, tensors) in zip(self.parts, headers, strict=True) for name in tensors}
        if len(self.tensors) != self.value("split.tensors.count"):
            raise PtqError(f"The parts of {self.parts[0]} do not belong together. Copy them again.")

    def value(self, key: str) -> Any:
        return self.metadata[key].value if key in self.metadata else None

    @property
    def architecture(self) -> str:
        return str(self.value("general.architecture"))

    @property
    def tensor_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    def stored_rows(self, name: str) -> Tensor:
        """[rows, bytes of a row]. A vector has a row for each value. Its pages are released along with it."""
        tensor = self.tensors[name]
        data = torch.from_numpy(np.memmap(self.part_of[name], np.uint8, "c", tensor.start, tensor.nbytes))
        is_vector = len(tensor.shape) == 1 and tensor.kind in FLOAT_TYPES
        return data.view(tensor.shape[0] if is_vector else math.prod(tensor.shape[:-1]), -1)

    def dequantize(self, name: str, rows: Tensor | slice, device: torch.device) -> Tensor:
        """Some of `stored_rows`, as floats."""
        stored = self.stored_rows(name)[rows]
        kind = self.tensors[name].kind
        if kind in FLOAT_TYPES:
            return stored.view(FLOAT_TYPES[kind]).to(device)
        if kind.name.lower() in GGUF_TYPES:
            return dequantize_blocks(stored.to(device), GGUF_TYPES[kind.name.lower()])
        try:
            return torch.from_numpy(gguf.dequantize(stored.numpy(), kind)).to(device)
        except NotImplementedError as error:
            raise PtqError(f"{self.path} has {name} in {kind.name}, which ptq cannot read.") from error


def _is_finite(file: GgufFile, name: str) -> bool:
    starts = range(0, len(file.stored_rows(name)), ROWS_AT_ONCE)
    parts = (file.dequantize(name, slice(start, start + ROWS_AT_ONCE), CPU) for start in starts)
    return all(torch.isfinite(part).all() for part in parts)


def inspect_gguf(path: Path) -> dict[str, Any]:
    file = GgufFile(path)
    schemes: dict[str, dict[str, int]] = {}
    damage = []
    unchecked = []
    for name, tensor in progress(list(file.tensors.items()), "Checking tensors"):
        if tensor.kind not in FLOAT_TYPES:
            totals = schemes.setdefault(f"{tensor.kind.name} weights", {"layers": 0, "weights": 0, "bytes": 0})
            totals["layers"] += 1
            totals["weights"] += math.prod(tensor.shape)
            totals["bytes"] += tensor.nbytes
        try:
            if not _is_finite(file, name):
                damage.append(f"{name} holds inf or NaN.")
        except PtqError as error:
            unchecked.append(str(error))
    return {
        "architecture": file.architecture,
        "bytes": sum(part.stat().st_size for part in file.parts),
        "schemes": schemes,
        "kv_cache": False,
        "damage": damage,
        "unchecked": unchecked,
    }
