"""4-bit weights beside FP8 activations, as vLLM's kernel computes them: it rounds each code times its scale to E4M3.

ptq does the same wherever it runs such a layer, so that what it tracks and validates is what is served.
"""

import torch
from torch import Tensor

from ptq.formats.grid import QuantizedLayer, QuantizedTensor, expand_to_values
from ptq.formats.scheme import FP8, Scheme

GROUP_SIZE = 128
LARGEST_CODE = 8
SMALLEST_UNIT = 1 / (FP8.highest * 512)


def rounds_products(scheme: Scheme, scale_dtype: torch.dtype) -> bool:
    """That kernel takes no other groups, and no other dtype."""
    return scheme.is_w4a8_fp8 and scheme.weights.group_size == GROUP_SIZE and scale_dtype == torch.bfloat16


def _to_e4m3(values: Tensor) -> Tensor:
    return values.clamp(FP8.lowest, FP8.highest).to(torch.float8_e4m3fn).float()


def split_scales(scales: Tensor) -> tuple[Tensor, Tensor]:
    """E4M3 multiples, small enough for any code times one to fit E4M3, and each row's unit."""
    units = (scales.float().abs().amax(1, keepdim=True) / FP8.highest).clamp(min=SMALLEST_UNIT)
    return _to_e4m3(_to_e4m3(scales.float() / units) / LARGEST_CODE), LARGEST_CODE * units


def rounded_products(weight: QuantizedTensor) -> Tensor:
    multiples, units = split_scales(weight.scales)
    return _to_e4m3(weight.codes * expand_to_values(multiples, weight.grid, *weight.codes.shape)) * units


def served_weight(layer: QuantizedLayer, dtype: torch.dtype = torch.float32) -> Tensor:
    """What a stored layer of any scheme multiplies by."""
    if rounds_products(layer.scheme, layer.weight.scales.dtype):
        return rounded_products(layer.weight).to(dtype)
    return layer.weight.dequantize(dtype)
