"""Read any tool's GGUF file."""

import math
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType
from torch import Tensor

from ptq.export.gguf.header import read_header
from ptq.formats.gguf_blocks import dequantize_blocks
from ptq.formats.gguf_types import GGUF_TYPES
from ptq.util.errors import PtqError, first_line

FLOAT_TYPES = {
    GGMLQuantizationType.F32: torch.float32,
    GGMLQuantizationType.F16: torch.float16,
    GGMLQuantizationType.BF16: torch.bfloat16,
}


class GgufFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self.metadata, self.tensors = read_header(np.memmap(path, mode="r").data)
        except ValueError as error:
            raise PtqError(f"{path} is damaged, or is no GGUF file: {first_line(error)}. Copy it again.") from error
        if self.value("split.count") not in (None, 0, 1):
            raise PtqError(f"{path} is one part of a model. Join the parts with `llama-gguf-split --merge`.")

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
        data = torch.from_numpy(np.memmap(self.path, np.uint8, "c", tensor.start, tensor.nbytes))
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
