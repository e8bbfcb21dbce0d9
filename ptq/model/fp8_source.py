"""A checkpoint that is already FP8, seen as the plain one that it stands for."""

from dataclasses import replace

import torch

from ptq.errors import PtqError
from ptq.model.source import Source, Widening

FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)
SCALE_SUFFIXES = ("_scale_inv", "_scale")  # DeepSeek's, a multiplier despite its name, and compressed-tensors'
OTHER_SCALES = ("input_scale", "activation_scale", "input_scale_ub", "k_scale", "v_scale", "kv_scale")


def widened(source: Source) -> Source:
    """The source itself, unless its only quantized tensors are FP8 with a scale."""
    headers, config = source.headers, source.config
    quantization = config.get("quantization_config") or {}
    narrow = [key for key, header in headers.items() if header.dtype in FLOAT8 and "_scale" not in key]
    if not narrow or any(key.endswith("_packed") for key in headers):
        return source
    groups = quantization.get("config_groups", {}).values()
    blocks = [quantization.get("weight_block_size"), *((g.get("weights") or {}).get("block_structure") for g in groups)]
    block, widening = next(filter(None, blocks), None), {}
    for key in narrow:
        scale = next((key + suffix for suffix in SCALE_SUFFIXES if key + suffix in headers), None)
        if scale is None or headers[key].dim() != 2 or not headers[scale].is_floating_point():
            raise PtqError(f"{key} is FP8, but not a matrix with a scale that ptq knows. Start from the original.")
        (rows, columns), table = headers[key].shape, headers[scale]
        height, width = table.shape if table.dim() == 2 else (table.numel(), 1)
        if block and [height, width] == [-(-rows // block[0]), -(-columns // block[1])]:
            widening[key] = Widening(scale, *block)
        elif rows % height == 0 and columns % width == 0:
            widening[key] = Widening(scale, rows // height, columns // width)
        else:
            raise PtqError(f"{scale} is {list(table.shape)}, which does not fit its weight. The checkpoint is damaged.")
    dtype = {"float32": torch.float32, "float16": torch.float16}.get(
        config.get("dtype") or config.get("torch_dtype") or "", torch.bfloat16
    )
    spent = {each.scale for each in widening.values()}
    plain = {
        key: header.to(dtype) if key in widening else header
        for key, header in headers.items()
        if key not in spent and key.rpartition(".")[2] not in OTHER_SCALES
    }
    config = {key: value for key, value in config.items() if key != "quantization_config"}
    return replace(source, config=config, headers=plain, widening=widening)
