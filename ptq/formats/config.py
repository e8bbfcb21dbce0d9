"""compressed-tensors' `quantization_config`, in both directions."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from ptq.errors import PtqError
from ptq.formats.scheme import ELEMENTS, Grid, Scheme

# compressed-tensors would take these for other types of the same width. Under another name, it cannot misread them.
OWN_ELEMENTS = ("fp8_e5m2", "fp6", "binary")
OWN_METHOD, OWN_VERSION = "ptq", 1
SCALE_DTYPES = {"nvfp4": "torch.float8_e4m3fn", "mxfp4": "torch.uint8"}
CACHE_GRID = Grid(ELEMENTS["fp8"], "tensor")


def format_name(scheme: Scheme) -> str:
    element = scheme.weights.element
    if element.scale_type:
        return f"{element.name}-pack-quantized"
    if element.is_fp8:
        return "float-quantized"
    return "int-quantized" if scheme.is_eight_bit else "pack-quantized"


def _arguments(grid: Grid, row_name: str, dynamic: bool | str) -> dict[str, Any]:
    element = grid.element
    strategy = row_name if grid.granularity == "channel" else grid.granularity
    arguments: dict[str, Any] = {
        "num_bits": element.bits,
        "type": "float" if element.is_float else "int",
        "symmetric": grid.symmetric,
        "strategy": "tensor_group" if element.has_global_scale else strategy,
        "dynamic": dynamic,
    }
    if grid.granularity == "group":
        arguments["group_size"] = grid.group_size
    if grid.granularity == "block":
        arguments["block_structure"] = [grid.group_size, grid.group_size]
    if element.scale_type:
        arguments["scale_dtype"] = SCALE_DTYPES[element.name]
    if element.name in OWN_ELEMENTS:
        arguments["element"] = element.name
    return arguments


def _group(scheme: Scheme, targets: Sequence[str]) -> dict[str, Any]:
    inputs = scheme.activations
    dynamic = "local" if inputs and inputs.element.has_global_scale else not scheme.static
    return {
        "targets": list(targets),
        "format": format_name(scheme),
        "weights": _arguments(scheme.weights, "channel", False),
        "input_activations": inputs and _arguments(inputs, "token", dynamic),
    }


def write_config(targets: Mapping[Scheme, Sequence[str]], ignore: Sequence[str], kv_cache: bool) -> dict[str, Any]:
    formats = {format_name(scheme) for scheme in targets}
    config = {
        "quant_method": "compressed-tensors",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "ignore": list(ignore),
        "config_groups": {f"group_{index}": _group(*pair) for index, pair in enumerate(targets.items())},
        "kv_cache_scheme": _arguments(CACHE_GRID, "", False) if kv_cache else None,
    }
    if any(scheme.weights.element.name in OWN_ELEMENTS for scheme in targets):
        return config | {"quant_method": OWN_METHOD, "ptq_version": OWN_VERSION}
    return config


def _read_grid(arguments: Mapping[str, Any]) -> Grid:
    kind, bits, strategy = arguments.get("type", "int"), arguments.get("num_bits", 8), arguments.get("strategy")
    name = arguments.get("element") or f"{'fp' if kind == 'float' else kind}{bits}"
    if name == "fp4":
        name, strategy = ("nvfp4", "group") if strategy == "tensor_group" else ("mxfp4", strategy)
    elif arguments.get("scale_dtype") == SCALE_DTYPES["mxfp4"]:
        name = f"mx{name}"
    sides = set(arguments.get("block_structure") or ())
    size = arguments.get("group_size") if strategy == "group" else max(sides, default=None)
    known = name in ELEMENTS and strategy in ("tensor", "channel", "token", "group", "block") and len(sides) < 2
    if not known or (strategy in ("group", "block") and not (type(size) is int and size > 0)):
        raise PtqError(f"ptq cannot run {name} with the strategy {strategy!r}. Use the tool that wrote the checkpoint.")
    if (fixed := ELEMENTS[name].group_size) and (strategy, size) != ("group", fixed):
        raise PtqError(f"ptq runs {name} only in groups of {fixed}. Use the tool that wrote the checkpoint.")
    granularity = "channel" if strategy == "token" else str(strategy)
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
    if cache and (_read_grid(cache) != CACHE_GRID or cache.get("dynamic")):
        raise PtqError("ptq runs a quantized KV cache only as FP8 with one stored scale per tensor.")


def _matches(pattern: str, names: Sequence[str]) -> bool:
    return any(re.match(pattern[3:], name) for name in names) if pattern.startswith("re:") else pattern in names


def read_scheme(config: Mapping[str, Any], names: Sequence[str]) -> Scheme | None:
    """The scheme of the Linear that goes by `names`. Names come before classes, and `ignore` before both."""
    if any(_matches(pattern, names) for pattern in config.get("ignore") or ()):
        return None
    for candidates in (names, ["Linear"]):
        for group in config.get("config_groups", {}).values():
            if group.get("weights") and any(_matches(target, candidates) for target in group["targets"]):
                if group.get("output_activations"):
                    raise PtqError(f"{names[0]} quantizes its outputs, which ptq cannot run.")
                arguments = group.get("input_activations")
                inputs = _read_grid(arguments) if arguments else None
                if inputs and inputs.element.name == "mxfp4":
                    raise PtqError(f"{names[0]} has mxfp4 activations, which ptq cannot run.")
                static = bool(arguments) and arguments.get("dynamic") is not True
                return Scheme(_read_grid(group["weights"]), inputs, static)
    return None
