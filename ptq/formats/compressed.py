"""The compressed-tensors layout, in both directions: `quantization_config` and each layer's tensors."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ptq.errors import PtqError
from ptq.formats.grid import Quantized, code_dtype
from ptq.formats.packing import pack, unpack
from ptq.formats.scheme import ELEMENTS, Grid, Scheme

# compressed-tensors takes every 8-bit float for E4M3. Under another name, E5M2 is refused there, not misread.
OWN_METHOD, OWN_VERSION = "ptq", 1
SUFFIXES = (
    "weight",
    "weight_packed",
    "weight_shape",
    "weight_scale",
    "weight_zero_point",
    "weight_g_idx",
    "input_scale",
    "input_zero_point",
)


@dataclass(frozen=True)
class Layer:
    """All that is stored for a quantized Linear, except its bias."""

    scheme: Scheme
    weight: Quantized
    input_scale: Tensor | None = None
    input_zero: Tensor | None = None


def format_name(scheme: Scheme) -> str:
    element = scheme.weights.element
    if element.is_float:
        return "float-quantized"
    return "int-quantized" if element.bits == 8 and scheme.activations else "pack-quantized"


def is_standard(scheme: Scheme) -> bool:
    return all(grid.element.name != "fp8_e5m2" for grid in (scheme.weights, scheme.activations) if grid)


def _arguments(grid: Grid, row_name: str, dynamic: bool) -> dict[str, Any]:
    arguments: dict[str, Any] = {
        "num_bits": grid.element.bits,
        "type": "float" if grid.element.is_float else "int",
        "symmetric": grid.symmetric,
        "strategy": row_name if grid.granularity == "channel" else grid.granularity,
        "dynamic": dynamic,
    }
    if grid.granularity == "group":
        arguments["group_size"] = grid.group_size
    if grid.granularity == "block":
        arguments["block_structure"] = [grid.group_size, grid.group_size]
    if grid.element.name == "fp8_e5m2":
        arguments["exponent_bits"] = 5
    return arguments


def write_config(scheme: Scheme, ignore: Sequence[str], kv_cache: bool) -> dict[str, Any]:
    inputs = scheme.activations and _arguments(scheme.activations, "token", not scheme.static)
    group = {
        "targets": ["Linear"],
        "format": format_name(scheme),
        "weights": _arguments(scheme.weights, "channel", False),
        "input_activations": inputs,
    }
    config = {
        "quant_method": "compressed-tensors" if is_standard(scheme) else OWN_METHOD,
        "format": format_name(scheme),
        "quantization_status": "compressed",
        "ignore": list(ignore),
        "config_groups": {"group_0": group},
        "kv_cache_scheme": _arguments(Grid(ELEMENTS["fp8"], "tensor"), "", False) if kv_cache else None,
    }
    return config if is_standard(scheme) else config | {"ptq_version": OWN_VERSION}


def _read_grid(arguments: Mapping[str, Any]) -> Grid:
    kind, bits = arguments.get("type", "int"), arguments.get("num_bits", 8)
    name = f"int{bits}" if kind == "int" else f"fp{bits}" + ("_e5m2" if arguments.get("exponent_bits") == 5 else "")
    strategy = arguments.get("strategy")
    sides = set(arguments.get("block_structure") or ())
    if name not in ELEMENTS or strategy not in ("tensor", "channel", "token", "group", "block") or len(sides) > 1:
        raise PtqError(f"ptq cannot run {name} with the strategy {strategy!r}. Use the tool that wrote the checkpoint.")
    size = arguments.get("group_size") if strategy == "group" else sides.pop() if strategy == "block" else None
    granularity = "channel" if strategy == "token" else strategy
    return Grid(ELEMENTS[name], granularity, size, arguments.get("symmetric", True))


def check_config(config: Mapping[str, Any]) -> None:
    method = config.get("quant_method")
    if method not in ("compressed-tensors", OWN_METHOD):
        raise PtqError(f"The checkpoint is in the {method!r} format. ptq runs compressed-tensors checkpoints.")
    if config.get("ptq_version", OWN_VERSION) > OWN_VERSION:
        raise PtqError("A newer ptq wrote this checkpoint. Upgrade ptq.")
    if config.get("quantization_status") != "compressed":
        raise PtqError("The checkpoint's weights are not stored compressed. Save it again with compression on.")
    for feature in ("transform_config", "sparsity_config"):
        if config.get(feature):
            raise PtqError(f"The checkpoint has a {feature}, which ptq cannot run. Use the tool that wrote it.")
    cache = config.get("kv_cache_scheme")
    if cache and (_read_grid(cache) != Grid(ELEMENTS["fp8"], "tensor") or cache.get("dynamic")):
        raise PtqError("ptq runs a quantized KV cache only as FP8 with one stored scale per tensor.")


def matches(pattern: str, names: Sequence[str]) -> bool:
    return any(re.match(pattern[3:], name) if pattern.startswith("re:") else pattern == name for name in names)


def read_scheme(config: Mapping[str, Any], names: Sequence[str]) -> Scheme | None:
    """The scheme of the Linear that goes by `names`. Names come before classes, and `ignore` before both."""
    if any(matches(pattern, names) for pattern in config.get("ignore") or ()):
        return None
    for candidates in (names, ["Linear"]):
        for group in config.get("config_groups", {}).values():
            if group.get("weights") and any(matches(target, candidates) for target in group["targets"]):
                if group.get("output_activations"):
                    raise PtqError(f"{names[0]} quantizes its outputs, which ptq cannot run.")
                inputs = group.get("input_activations")
                static = bool(inputs) and not inputs.get("dynamic")
                return Scheme(_read_grid(group["weights"]), _read_grid(inputs) if inputs else None, static)
    return None


def _pack_signed(values: Tensor, bits: int) -> Tensor:
    return pack(values.to(torch.int8).view(torch.uint8) + 2 ** (bits - 1), bits)


def _unpack_signed(words: Tensor, bits: int, count: int) -> Tensor:
    return (unpack(words, bits, count) - 2 ** (bits - 1)).view(torch.int8)


def write_layer(layer: Layer, dtype: torch.dtype) -> dict[str, Tensor]:
    weight, bits = layer.weight, layer.weight.grid.element.bits
    scales = weight.scales.to(dtype)
    tensors = {"weight_scale": scales.reshape(1) if weight.grid.granularity == "tensor" else scales}
    if format_name(layer.scheme) == "pack-quantized":
        tensors["weight_packed"] = _pack_signed(weight.codes, bits)
        tensors["weight_shape"] = torch.tensor(weight.codes.shape)
        if weight.zeros is not None:
            tensors["weight_zero_point"] = _pack_signed(weight.zeros.T, bits).T  # packed down the rows
    else:
        tensors["weight"] = weight.codes
    if layer.input_scale is not None:
        tensors["input_scale"] = layer.input_scale.to(dtype).reshape(1)
    if layer.input_zero is not None:
        tensors["input_zero_point"] = layer.input_zero.to(torch.int8).reshape(1)
    return tensors


def stored_bits(scheme: Scheme, rows: int, columns: int, dtype: torch.dtype) -> int:
    """The size of a layer's codes, scales and zero points."""
    grid, bits = scheme.weights, scheme.weights.element.bits
    height, width = grid.scale_shape(rows, columns)
    return rows * columns * bits + height * width * (8 * dtype.itemsize + (0 if grid.symmetric else bits))


def read_layer(name: str, tensors: Mapping[str, Tensor], scheme: Scheme, rows: int, columns: int) -> Layer:
    """Every shape is checked here, since the kernels trust them."""
    grid, bits = scheme.weights, scheme.weights.element.bits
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

    table = grid.scale_shape(rows, columns)
    scales, zeros = take("weight_scale", table), None
    if "weight_packed" in unread:
        unread.pop("weight_shape", None)
        codes = _unpack_signed(take("weight_packed", (rows, -(-columns * bits // 32)), torch.int32), bits, columns)
        if not grid.symmetric:
            words = take("weight_zero_point", (-(-table[0] * bits // 32), table[1]), torch.int32)
            zeros = _unpack_signed(words.T, bits, table[0]).T
    else:
        codes = take("weight", (rows, columns), code_dtype(grid.element))
        zeros = None if grid.symmetric else take("weight_zero_point", table)
    input_scale = input_zero = None
    if scheme.activations and scheme.static:
        input_scale = take("input_scale", (1,))
        input_zero = None if scheme.activations.symmetric else take("input_zero_point", (1,))
    # Some writers store zero points of zero for symmetric grids.
    if extra := [suffix for suffix, tensor in unread.items() if "zero_point" not in suffix or tensor.float().any()]:
        raise PtqError(f"{name}.{extra[0]} has no place in {scheme}, so ptq cannot run this checkpoint.")
    return Layer(scheme, Quantized(grid, codes, scales, zeros), input_scale, input_zero)
