"""One layer's tensors in the compressed-tensors layout, in both directions."""

from collections.abc import Container, Mapping

import torch
from torch import Tensor

from ptq.formats.compressed_config import format_name, is_packed
from ptq.formats.grid import QuantizedLayer, QuantizedTensor, code_dtype
from ptq.formats.packing import from_fields, pack, to_fields, unpack
from ptq.formats.scales import scale_codec
from ptq.formats.scheme import NVFP4, Scheme
from ptq.util.messages import PtqError
from ptq.util.numbers import ceil_div, padding_to

QUANTIZED_SUFFIXES = (
    "weight_packed",
    "weight_shape",
    "weight_scale",
    "weight_global_scale",
    "weight_zero_point",
    "weight_g_idx",
    "input_scale",
    "input_global_scale",
    "input_zero_point",
    "input_gains",  # ptq's own, and only in work shards
)
SUFFIXES = ("weight", *QUANTIZED_SUFFIXES)
GPT_OSS_PROJECTIONS = {"gate_up_proj": "w13", "down_proj": "w2"}
SHAPE_BITS = 128  # weight_shape is two int64


def gpt_oss_codes_key(name: str) -> str:
    """vLLM finds a gpt-oss expert's other tensors under the layer's name, and its packed codes only under this."""
    expert, _, projection = name.rpartition(".")
    return f"{expert}.{GPT_OSS_PROJECTIONS.get(projection, projection)}_weight_packed"


def layer_keys(name: str, stored: Container[str]) -> dict[str, str]:
    """By suffix, those of a layer's keys that are stored."""
    keys = {suffix: f"{name}.{suffix}" for suffix in SUFFIXES if f"{name}.{suffix}" in stored}
    if "weight_scale" in keys and (key := gpt_oss_codes_key(name)) in stored:
        keys["weight_packed"] = key
    return keys


def _has_nvfp4_inputs(scheme: Scheme) -> bool:
    return scheme.activations is not None and scheme.activations.element == NVFP4


def _encode_scales(weight: QuantizedTensor, dtype: torch.dtype) -> dict[str, Tensor]:
    tensors = {}
    if weight.global_scale is not None:
        tensors["weight_global_scale"] = weight.global_scale.float().reshape(1)
    scales = scale_codec(weight.grid.element, dtype).encode(weight.scales, weight.global_scale)
    tensors["weight_scale"] = scales.reshape(1) if weight.grid.granularity == "tensor" else scales
    return tensors


def _encode_codes(layer: QuantizedLayer) -> dict[str, Tensor]:
    weight = layer.weight
    element = weight.grid.element
    if not is_packed(layer.scheme):
        return {"weight": weight.codes}
    packed = pack(to_fields(weight.codes, element), element.bits)
    if element.is_fp4:
        return {"weight_packed": packed.view(torch.uint8)}
    tensors = {"weight_packed": packed, "weight_shape": torch.tensor(weight.codes.shape)}
    if weight.zeros is not None:
        # Zero points are packed down the rows.
        tensors["weight_zero_point"] = pack(to_fields(weight.zeros.T, element), element.bits).T
    return tensors


def encode_layer(layer: QuantizedLayer, dtype: torch.dtype) -> dict[str, Tensor]:
    """The layer's tensors, by suffix. `dtype` is the model's."""
    tensors = _encode_scales(layer.weight, dtype) | _encode_codes(layer)
    if layer.input_scale is not None and _has_nvfp4_inputs(layer.scheme):
        tensors["input_global_scale"] = layer.input_scale.float().reshape(1)
    elif layer.input_scale is not None:
        tensors["input_scale"] = layer.input_scale.to(dtype).reshape(1)
    if layer.input_zero is not None:
        tensors["input_zero_point"] = layer.input_zero.to(torch.int8).reshape(1)
    if layer.input_gains is not None:
        tensors["input_gains"] = layer.input_gains.to(dtype)
    return tensors


def layer_bits(scheme: Scheme, rows: int, columns: int, dtype: torch.dtype) -> int:
    """The size of a layer's codes, scales and zero points."""
    grid = scheme.weights
    scale_rows, scale_columns = grid.scale_shape(rows, columns)
    scale_count = scale_rows * scale_columns
    bits = rows * columns * grid.element.bits
    bits += scale_codec(grid.element, dtype).bits(scale_count)
    if not grid.symmetric:
        bits += scale_count * grid.element.bits
    return bits


def layer_bytes(scheme: Scheme, rows: int, columns: int, dtype: torch.dtype) -> int:
    """The size of all that `encode_layer` gives: also the padding of words, the shape and any input scale."""
    grid = scheme.weights
    bits = layer_bits(scheme, rows, columns, dtype)
    if format_name(scheme) == "pack-quantized":
        bits += SHAPE_BITS
        bits += rows * padding_to(columns * grid.element.bits, 32)
        if not grid.symmetric:
            scale_rows, scale_columns = grid.scale_shape(rows, columns)
            bits += scale_columns * padding_to(scale_rows * grid.element.bits, 32)
    if scheme.activations and scheme.static:
        bits += 32 if _has_nvfp4_inputs(scheme) else 8 * dtype.itemsize
        if not scheme.activations.symmetric:
            bits += 8
    return bits // 8


class _LayerReader:
    """Hands out a layer's tensors. It checks every shape, since the kernels trust them."""

    def __init__(self, name: str, tensors: Mapping[str, Tensor], scheme: Scheme) -> None:
        self.name = name
        self.unread = dict(tensors)
        self.scheme = scheme

    def take(self, suffix: str, shape: tuple[int, ...], dtype: torch.dtype | None = None) -> Tensor:
        tensor = self.unread.pop(suffix, None)
        if tensor is None:
            raise self._mismatch(f"{suffix} is missing", shape)
        if tensor.numel() == 1 and set(shape) == {1}:
            tensor = tensor.reshape(shape)
        if tensor.shape != shape or dtype not in (None, tensor.dtype):
            raise self._mismatch(f"{suffix} is {tensor.dtype} {list(tensor.shape)}", shape)
        return tensor

    def _mismatch(self, problem: str, shape: tuple[int, ...]) -> PtqError:
        return PtqError(
            f"{self.name}.{problem}, but {self.scheme} need {list(shape)}. The checkpoint does not match its config."
        )

    def check_nothing_is_left(self) -> None:
        for suffix, tensor in self.unread.items():
            # Some writers store zero points of zero for symmetric grids.
            if "zero_point" not in suffix or tensor.float().any():
                raise PtqError(f"{self.name}.{suffix} has no place in {self.scheme}, so ptq cannot run the checkpoint.")


def _decode_codes(reader: _LayerReader, rows: int, columns: int) -> tuple[Tensor, Tensor | None]:
    """The codes and the zero points."""
    grid = reader.scheme.weights
    element = grid.element
    scale_rows, scale_columns = grid.scale_shape(rows, columns)
    if element.bits == 8 and "weight_packed" not in reader.unread:
        codes = reader.take("weight", (rows, columns), code_dtype(element))
        if grid.symmetric:
            return codes, None
        return codes, reader.take("weight_zero_point", (scale_rows, scale_columns))

    words = ceil_div(columns * element.bits, 32)
    if element.is_fp4:
        packed = reader.take("weight_packed", (rows, 4 * words), torch.uint8).view(torch.int32)
    else:
        reader.unread.pop("weight_shape", None)
        packed = reader.take("weight_packed", (rows, words), torch.int32)
    codes = from_fields(unpack(packed, element.bits, columns), element)
    if grid.symmetric or element.is_fp4:
        return codes, None
    zero_words = ceil_div(scale_rows * element.bits, 32)
    packed_zeros = reader.take("weight_zero_point", (zero_words, scale_columns), torch.int32)
    return codes, from_fields(unpack(packed_zeros.T, element.bits, scale_rows), element).T


def decode_layer(name: str, tensors: Mapping[str, Tensor], scheme: Scheme, rows: int, columns: int) -> QuantizedLayer:
    """The inverse of `encode_layer`. `name` is for messages."""
    reader = _LayerReader(name, tensors, scheme)
    grid = scheme.weights
    codec = scale_codec(grid.element)
    global_scale = reader.take("weight_global_scale", (1,)) if codec.has_global_scale else None
    stored_scales = reader.take("weight_scale", grid.scale_shape(rows, columns), codec.required_dtype)
    codes, zeros = _decode_codes(reader, rows, columns)
    weight = QuantizedTensor(grid, codes, codec.decode(stored_scales, global_scale), zeros, global_scale)

    input_scale = None
    input_zero = None
    if scheme.activations and scheme.static:
        input_scale = reader.take("input_global_scale" if _has_nvfp4_inputs(scheme) else "input_scale", (1,))
        if not scheme.activations.symmetric:
            input_zero = reader.take("input_zero_point", (1,))
    input_gains = reader.take("input_gains", (columns,)) if "input_gains" in tensors else None
    reader.check_nothing_is_left()
    return QuantizedLayer(scheme, weight, input_scale, input_zero, input_gains)
