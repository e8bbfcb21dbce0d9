"""A layer's tensors in the compressed-tensors layout, in both directions."""

from collections.abc import Container, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from ptq.errors import PtqError
from ptq.formats.config import format_name
from ptq.formats.grid import Quantized, code_dtype, scale_dtype
from ptq.formats.packing import from_fields, pack, to_fields, unpack
from ptq.formats.scheme import Scheme

SUFFIXES = (
    "weight",
    "weight_packed",
    "weight_shape",
    "weight_scale",
    "weight_global_scale",
    "weight_zero_point",
    "weight_g_idx",
    "input_scale",
    "input_global_scale",
    "input_zero_point",
)


@dataclass(frozen=True)
class Layer:
    """All that is stored for a quantized Linear, except its bias."""

    scheme: Scheme
    weight: Quantized
    input_scale: Tensor | None = None  # for NVFP4, the global scale
    input_zero: Tensor | None = None


def layer_keys(name: str, stored: Container[str]) -> dict[str, str]:
    """By suffix, those of a layer's keys that are stored."""
    return {suffix: f"{name}.{suffix}" for suffix in SUFFIXES if f"{name}.{suffix}" in stored}


def _input_scale_key(scheme: Scheme) -> str:
    return "input_global_scale" if scheme.activations and scheme.activations.element.has_global_scale else "input_scale"


def write_layer(layer: Layer, dtype: torch.dtype) -> dict[str, Tensor]:
    weight, element = layer.weight, layer.weight.grid.element
    tensors = {}
    if weight.global_scale is not None:
        tensors["weight_global_scale"] = weight.global_scale.float().reshape(1)
        tensors["weight_scale"] = (weight.scales * weight.global_scale).to(scale_dtype(element, dtype))
    elif element.scale_type:
        tensors["weight_scale"] = (weight.scales.float().view(torch.int32) >> 23).to(torch.uint8)  # the exponents
    else:
        tensors["weight_scale"] = weight.scales.to(dtype).reshape(
            1 if weight.grid.granularity == "tensor" else weight.scales.shape
        )
    if "pack" not in format_name(layer.scheme):
        tensors["weight"] = weight.codes
    elif element.scale_type:
        tensors["weight_packed"] = pack(to_fields(weight.codes, element), element.bits).view(torch.uint8)
    else:
        tensors["weight_packed"] = pack(to_fields(weight.codes, element), element.bits)
        tensors["weight_shape"] = torch.tensor(weight.codes.shape)
        if weight.zeros is not None:
            tensors["weight_zero_point"] = pack(to_fields(weight.zeros.T, element), element.bits).T  # down the rows
    if layer.input_scale is not None:
        key = _input_scale_key(layer.scheme)
        tensors[key] = layer.input_scale.to(torch.float32 if "global" in key else dtype).reshape(1)
    if layer.input_zero is not None:
        tensors["input_zero_point"] = layer.input_zero.to(torch.int8).reshape(1)
    return tensors


def stored_bits(scheme: Scheme, rows: int, columns: int, dtype: torch.dtype) -> int:
    """The size of a layer's codes, scales and zero points."""
    grid, element = scheme.weights, scheme.weights.element
    height, width = grid.scale_shape(rows, columns)
    per_range = 8 * scale_dtype(element, dtype).itemsize + (0 if grid.symmetric else element.bits)
    return rows * columns * element.bits + height * width * per_range + 32 * element.has_global_scale


def stored_bytes(scheme: Scheme, rows: int, columns: int, dtype: torch.dtype) -> int:
    """The size of all that `write_layer` gives: also the padding of words, the shape and any input scale."""
    grid, bits, inputs = scheme.weights, scheme.weights.element.bits, scheme.activations
    height, width = grid.scale_shape(rows, columns)
    size = stored_bits(scheme, rows, columns, dtype)
    if format_name(scheme) == "pack-quantized":
        size += 128 + rows * (-columns * bits % 32) + (0 if grid.symmetric else width * (-height * bits % 32))
    if inputs and scheme.static:
        size += 32 if inputs.element.has_global_scale else 8 * (dtype.itemsize + (not inputs.symmetric))
    return size // 8


def read_layer(name: str, tensors: Mapping[str, Tensor], scheme: Scheme, rows: int, columns: int) -> Layer:
    """Every shape is checked here, since the kernels trust them."""
    grid, element, bits = scheme.weights, scheme.weights.element, scheme.weights.element.bits
    unread = dict(tensors)

    def take(suffix: str, shape: tuple[int, ...], dtype: torch.dtype | None = None) -> Tensor:
        tensor = unread.pop(suffix, None)
        if tensor is not None and tensor.numel() == 1 and set(shape) == {1}:
            tensor = tensor.reshape(shape)
        if tensor is None or tensor.shape != shape or tensor.dtype != (dtype or tensor.dtype):
            found = "is missing" if tensor is None else f"is {tensor.dtype} {list(tensor.shape)}"
            raise PtqError(
                f"{name}.{suffix} {found}, but {scheme} need {list(shape)}. The checkpoint does not match its config."
            )
        return tensor

    table, words = grid.scale_shape(rows, columns), -(-columns * bits // 32)
    zeros = global_scale = None
    if element.has_global_scale:
        global_scale = take("weight_global_scale", (1,))
        scales = take("weight_scale", table, torch.float8_e4m3fn).float() / global_scale
    elif element.scale_type:
        scales = take("weight_scale", table, torch.uint8).float().sub_(127).exp2_()
    else:
        scales = take("weight_scale", table)
    if element.scale_type:
        packed = take("weight_packed", (rows, 4 * words), torch.uint8).view(torch.int32)
        codes = from_fields(unpack(packed, bits, columns), element)
    elif "weight_packed" in unread or bits < 8:
        unread.pop("weight_shape", None)
        codes = from_fields(unpack(take("weight_packed", (rows, words), torch.int32), bits, columns), element)
        if not grid.symmetric:
            packed = take("weight_zero_point", (-(-table[0] * bits // 32), table[1]), torch.int32)
            zeros = from_fields(unpack(packed.T, bits, table[0]), element).T
    else:
        codes = take("weight", (rows, columns), code_dtype(element))
        zeros = None if grid.symmetric else take("weight_zero_point", table)
    input_scale = input_zero = None
    if scheme.activations and scheme.static:
        input_scale = take(_input_scale_key(scheme), (1,))
        input_zero = None if scheme.activations.symmetric else take("input_zero_point", (1,))
    # Some writers store zero points of zero for symmetric grids.
    if extra := [suffix for suffix, tensor in unread.items() if "zero_point" not in suffix or tensor.float().any()]:
        raise PtqError(f"{name}.{extra[0]} has no place in {scheme}, so ptq cannot run this checkpoint.")
    return Layer(scheme, Quantized(grid, codes, scales, zeros, global_scale), input_scale, input_zero)
