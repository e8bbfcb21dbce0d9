"""Read any tool's GGUF file."""

import math
import warnings
from pathlib import Path
from typing import Any

import gguf
import torch
from gguf import GGMLQuantizationType, GGUFValue, GGUFValueType, ReaderTensor
from torch import Tensor

from ptq.export.gguf.layout import Metadata
from ptq.formats.gguf_blocks import dequantize_blocks
from ptq.formats.gguf_types import GGUF_TYPES
from ptq.util.errors import PtqError, first_line

FLOAT_TYPES = {
    GGMLQuantizationType.F32: torch.float32,
    GGMLQuantizationType.F16: torch.float16,
    GGMLQuantizationType.BF16: torch.bfloat16,
}


def shape_of(tensor: ReaderTensor) -> tuple[int, ...]:
    """In torch's order, which is the reverse of the file's."""
    return tuple(map(int, reversed(tensor.shape)))


class GgufFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self.reader = gguf.GGUFReader(path)
        except (ValueError, IndexError, KeyError, OverflowError) as error:
            raise PtqError(f"{path} is truncated, or is no GGUF file ({first_line(error)}). Copy it again.") from error
        self.tensors = {tensor.name: tensor for tensor in self.reader.tensors}
        if (self.value("split.count") or 1) > 1:
            raise PtqError(f"{path} is one part of a model. Join the parts with `llama-gguf-split --merge`.")

    def value(self, key: str) -> Any:
        field = self.reader.get_field(key)
        return field.contents() if field else None

    @property
    def architecture(self) -> str:
        return str(self.value("general.architecture"))

    @property
    def tensor_bytes(self) -> int:
        return sum(int(tensor.n_bytes) for tensor in self.tensors.values())

    def metadata(self) -> Metadata:
        found = {}
        for key, field in self.reader.fields.items():
            if not key.startswith("GGUF."):  # which the reader makes of the file's first bytes
                item_type = field.types[-1] if field.types[0] == GGUFValueType.ARRAY else None
                found[key] = GGUFValue(field.contents(), field.types[0], item_type)
        return found

    def stored_rows(self, name: str) -> Tensor:
        """[rows, bytes of a row], mapped from the file. A vector has a row for each value."""
        tensor = self.tensors[name]
        shape = shape_of(tensor)
        with warnings.catch_warnings(action="ignore"):  # that the mapping is read-only
            data = torch.from_numpy(tensor.data).flatten().view(torch.uint8)
        return data.view(math.prod(shape[:-1]) if len(shape) > 1 else shape[0], -1)

    def dequantize(self, name: str, rows: Tensor | slice, device: torch.device) -> Tensor:
        """Some of `stored_rows`, as floats."""
        stored = self.stored_rows(name)[rows]
        kind = self.tensors[name].tensor_type
        if kind in FLOAT_TYPES:
            return stored.view(FLOAT_TYPES[kind]).to(device)
        if kind.name.lower() in GGUF_TYPES:
            return dequantize_blocks(stored.to(device), GGUF_TYPES[kind.name.lower()])
        try:
            return torch.from_numpy(gguf.dequantize(stored.numpy(), kind)).to(device)
        except NotImplementedError as error:
            raise PtqError(f"{self.path} has {name} in {kind.name}, which ptq cannot read.") from error
