"""A checkpoint that is already FP8, read as the unquantized one that it stands for."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ptq.sources.source import Source, WrappedSource, fingerprint_of
from ptq.util.arithmetic import ceil_div
from ptq.util.dtypes import DTYPES
from ptq.util.errors import PtqError

FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)
SCALE_SUFFIXES = ("_scale_inv", "_scale")  # DeepSeek's, a multiplier despite its name, and compressed-tensors'
ACTIVATION_SCALES = ("input_scale", "activation_scale", "input_scale_ub", "k_scale", "v_scale", "kv_scale")


class WeightScales(NamedTuple):
    """The key of an FP8 weight's scales, and how many rows and columns each covers."""

    key: str
    height: int
    width: int


def _fp8_keys(source: Source) -> list[str]:
    return [key for key, header in source.headers.items() if header.dtype in FLOAT8 and "_scale" not in key]


def is_fp8(source: Source) -> bool:
    """Whether it has FP8 weights, and none that are quantized otherwise."""
    has_packed_weights = any(key.endswith("_packed") for key in source.headers)
    return bool(_fp8_keys(source)) and not has_packed_weights


def _declared_block(config: dict[str, Any]) -> list[int] | None:
    quantization = config.get("quantization_config") or {}
    if block := quantization.get("weight_block_size"):
        return block
    for group in quantization.get("config_groups", {}).values():
        if block := (group.get("weights") or {}).get("block_structure"):
            return block
    return None


def _find_scales(source: Source, key: str) -> WeightScales:
    headers = source.headers
    scale_key = next((key + suffix for suffix in SCALE_SUFFIXES if key + suffix in headers), None)
    if scale_key is None or headers[key].dim() != 2 or not headers[scale_key].is_floating_point():
        raise PtqError(f"{key} is FP8, but not a matrix with a scale that ptq knows. Start from the original.")
    rows, columns = headers[key].shape
    table = headers[scale_key]
    scale_rows, scale_columns = table.shape if table.dim() == 2 else (table.numel(), 1)
    block = _declared_block(source.config)
    if block and (scale_rows, scale_columns) == (ceil_div(rows, block[0]), ceil_div(columns, block[1])):
        return WeightScales(scale_key, *block)
    if rows % scale_rows == 0 and columns % scale_columns == 0:
        return WeightScales(scale_key, rows // scale_rows, columns // scale_columns)
    raise PtqError(f"{scale_key} is {list(table.shape)}, which does not fit its weight. The checkpoint is damaged.")


class Fp8Source(WrappedSource):
    def __init__(self, inner: Source) -> None:
        super().__init__(inner)
        self.scales = {key: _find_scales(inner, key) for key in _fp8_keys(inner)}
        declared_dtype = inner.config.get("dtype") or inner.config.get("torch_dtype") or ""
        dtype = DTYPES.get(declared_dtype, torch.bfloat16)
        scale_keys = {scales.key for scales in self.scales.values()}
        self.headers = {}
        for key, header in inner.headers.items():
            if key in scale_keys or key.rpartition(".")[2] in ACTIVATION_SCALES:
                self.dropped_keys += (key,)
            else:
                self.headers[key] = header.to(dtype) if key in self.scales else header
        self.config = {key: value for key, value in inner.config.items() if key != "quantization_config"}
        self.notes += ("The source's FP8 weights are dequantized first. Its activation and KV scales are dropped.",)

    def read(self, keys: Iterable[str]) -> dict[str, Tensor]:
        tensors = self.inner.read(keys)
        for key in tensors.keys() & self.scales.keys():
            rows, columns = tensors[key].shape
            scale_key, height, width = self.scales[key]
            table = self.inner.read([scale_key])[scale_key].float().reshape(ceil_div(rows, height), -1)
            scales = table.repeat_interleave(height, 0).repeat_interleave(width, 1)[:rows, :columns]
            tensors[key] = scales.mul_(tensors[key].float()).to(self.headers[key].dtype)
        return tensors

    def load_config(self) -> Any:
        config = self.inner.load_config()
        vars(config).pop("quantization_config", None)
        return config

    def fingerprint(self) -> str:
        return fingerprint_of(self.inner.read(self.headers))  # of the codes, which spares dequantizing them all
