"""Checkpoints whose config says that they are quantized, read as the unquantized ones that they stand for."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ptq.formats.packing import from_fields, unpack
from ptq.formats.scales import scale_codec
from ptq.formats.scheme import MXFP4
from ptq.sources.source import Source, WithoutQuantization, fingerprint_of
from ptq.util.devices import DTYPES
from ptq.util.messages import PtqError
from ptq.util.numbers import ceil_div

FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)
SCALE_SUFFIXES = ("_scale_inv", "_scale")  # DeepSeek's, a multiplier despite its name, and compressed-tensors'
ACTIVATION_SCALES = ("input_scale", "activation_scale", "input_scale_ub", "k_scale", "v_scale", "kv_scale")
CODES = "_blocks"  # uint8 [experts, out, groups, bytes of a group]
SCALES = "_scales"  # uint8 [experts, out, groups]
GROUP_SIZE = 32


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


class Fp8Source(WithoutQuantization):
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

    def fingerprint(self) -> str:
        return fingerprint_of(self.inner.read(self.headers))  # of the codes, which spares dequantizing them all


def is_mxfp4(source: Source) -> bool:
    return (source.config.get("quantization_config") or {}).get("quant_method") == "mxfp4"


def _unquantized_header(source: Source, key: str) -> Tensor:
    codes = source.headers[key + CODES]
    scales = source.headers.get(key + SCALES)
    if scales is None or codes.shape != (*scales.shape, GROUP_SIZE // 2) or codes.dim() != 4:
        raise PtqError(f"{key}{CODES} has no scales that fit it. The checkpoint is damaged.")
    experts, rows, groups = scales.shape
    return torch.empty(experts, groups * GROUP_SIZE, rows, dtype=torch.bfloat16, device="meta")


def _dequantize(packed: Tensor, scales: Tensor) -> Tensor:
    """One expert's matrix, [out, in]. bfloat16 holds it exactly."""
    columns = scales.shape[1] * GROUP_SIZE
    codes = from_fields(unpack(packed.flatten(1).view(torch.int32), MXFP4.bits, columns), MXFP4)
    groups = codes.float().unflatten(1, (-1, GROUP_SIZE))
    return (groups * scale_codec(MXFP4).decode(scales, None)[..., None]).flatten(1).bfloat16()


class Mxfp4Source(WithoutQuantization):
    """As gpt-oss is published."""

    def __init__(self, inner: Source) -> None:
        super().__init__(inner)
        self.packed = [key.removesuffix(CODES) for key in inner.headers if key.endswith(CODES)]
        self.dropped_keys += tuple(key + SCALES for key in self.packed)
        replaced = {key + suffix for key in self.packed for suffix in (CODES, SCALES)}
        self.headers = {key: header for key, header in inner.headers.items() if key not in replaced}
        self.headers |= {key: _unquantized_header(inner, key) for key in self.packed}
        self.notes += ("The source's MXFP4 experts are dequantized first. At 4 bits, they will hardly shrink.",)

    def stored_size(self, key: str) -> int:
        parts = (key + CODES, key + SCALES) if key in self.packed else (key,)
        return sum(map(self.inner.stored_size, parts))

    def read(self, keys: Iterable[str]) -> dict[str, Tensor]:
        keys = list(keys)
        tensors = self.inner.read(key for key in keys if key not in self.packed)
        for key in filter(self.packed.__contains__, keys):
            stored = self.inner.read([key + CODES, key + SCALES])
            experts = torch.empty(self.headers[key].mT.shape, dtype=torch.bfloat16)
            for expert, packed, scales in zip(experts, stored[key + CODES], stored[key + SCALES], strict=True):
                expert.copy_(_dequantize(packed, scales))
            tensors[key] = experts.mT
        return tensors

    def fingerprint(self) -> str:
        return fingerprint_of(self.inner.read(self.inner.headers))


def has_stale_quantization(source: Source) -> bool:
    """Plain weights under a config that still speaks of bitsandbytes, as a merged QLoRA leaves them."""
    settings = source.config.get("quantization_config") or {}
    is_bitsandbytes = settings.get("quant_method") == "bitsandbytes" or {"load_in_4bit", "load_in_8bit"} & set(settings)
    has_codes = any(header.element_size() == 1 for key, header in source.headers.items() if "weight" in key)
    return bool(is_bitsandbytes) and not has_codes
