"""What a GGUF file holds, whoever wrote it, and whether it is damaged."""

import math
from pathlib import Path
from typing import Any

import torch

from ptq.export.gguf.file import FLOAT_TYPES, GgufFile
from ptq.util.devices import CPU
from ptq.util.errors import PtqError
from ptq.util.progress import progress

ROWS_AT_ONCE = 2**12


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
        "bytes": path.stat().st_size,
        "schemes": schemes,
        "kv_cache": False,
        "damage": damage,
        "unchecked": unchecked,
    }
