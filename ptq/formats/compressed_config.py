"""compressed-tensors' `quantization_config`, in both directions."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from ptq.formats.scheme import ELEMENTS, KV_CACHE_GRID, MXFP4, NVFP4, Grid, Scheme
from ptq.util.messages import PtqError

# compressed-tensors would take these for other types of the same bit width, so they get a `quant_method` of our own.
PTQ_ONLY_ELEMENTS = ("fp8_e5m2", "fp6", "binary")
PTQ_METHOD = "ptq"
PTQ_CONFIG_VERSION = 1
READABLE_METHODS = ("compressed-tensors", PTQ_METHOD)
SCALE_DTYPES = {"nvfp4": "torch.float8_e4m3fn", "mxfp4": "torch.uint8"}
EMBEDDING_CLASS = "Embedding"
REFUSAL = "This checkpoint is not for"  # opens a value of config.json that stops a runtime
USE_ITS_TOOL = "Use the tool that wrote the checkpoint."


def format_name(scheme: Scheme) -> str:
    element = scheme.weights.element
    if element.is_fp4:
        return f"{element.name}-pack-quantized"
    if element.is_fp8:
        return "float-quantized"
    if scheme.is_w8a8:
        return "int-quantized"
    return "pack-quantized"


def is_packed(scheme: Scheme) -> bool:
    """Whether the codes are stored as `weight_packed`, and not as `weight`."""
    return format_name(scheme).endswith("pack-quantized")


def _encode_grid(grid: Grid, dynamic: bool | str, row_strategy: str = "channel") -> dict[str, Any]:
    element = grid.element
    if element == NVFP4:
        strategy = "tensor_group"
    elif grid.granularity == "channel":
        strategy = row_strategy
    else:
        strategy = grid.granularity
    arguments: dict[str, Any] = {
        "num_bits": element.bits,
        "type": "float" if element.is_float else "int",
        "symmetric": grid.symmetric,
        "strategy": strategy,
        "dynamic": dynamic,
    }
    if grid.granularity == "group":
        arguments["group_size"] = grid.group_size
    if grid.granularity == "block":
        arguments["block_structure"] = [grid.group_size, grid.group_size]
    if element.name in SCALE_DTYPES:
        arguments["scale_dtype"] = SCALE_DTYPES[element.name]
    if element.name in PTQ_ONLY_ELEMENTS:
        arguments["element"] = element.name
    return arguments


def _encode_group(scheme: Scheme, targets: Sequence[str]) -> dict[str, Any]:
    activations = None
    if scheme.activations:
        dynamic = "local" if scheme.activations.element == NVFP4 else not scheme.static
        activations = _encode_grid(scheme.activations, dynamic, row_strategy="token")
    return {
        "targets": list(targets),
        "format": format_name(scheme),
        "weights": _encode_grid(scheme.weights, dynamic=False),
        "input_activations": activations,
    }


def encode_config(targets: Mapping[Scheme, Sequence[str]], ignore: Sequence[str], kv_cache: bool) -> dict[str, Any]:
    formats = {format_name(scheme) for scheme in targets}
    groups = {f"group_{index}": _encode_group(scheme, targets[scheme]) for index, scheme in enumerate(targets)}
    config = {
        "quant_method": "compressed-tensors",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "ignore": list(ignore),
        "config_groups": groups,
        "kv_cache_scheme": _encode_grid(KV_CACHE_GRID, dynamic=False) if kv_cache else None,
    }
    if any(scheme.weights.element.name in PTQ_ONLY_ELEMENTS for scheme in targets):
        return config | {"quant_method": PTQ_METHOD, "ptq_version": PTQ_CONFIG_VERSION}
    return config


def is_refusal(value: Any) -> bool:
    return isinstance(value, str) and value.startswith(REFUSAL)


def _element_name(arguments: Mapping[str, Any]) -> str:
    kind = arguments.get("type", "int")
    prefix = "fp" if kind == "float" else kind
    name = arguments.get("element") or f"{prefix}{arguments.get('num_bits', 8)}"
    if name == "fp4":
        return "nvfp4" if arguments.get("strategy") == "tensor_group" else "mxfp4"
    if arguments.get("scale_dtype") == SCALE_DTYPES["mxfp4"]:
        return f"mx{name}"
    return str(name)


def _decode_grid(arguments: Mapping[str, Any]) -> Grid:
    name = _element_name(arguments)
    strategy = arguments.get("strategy")
    if name == "nvfp4" and strategy == "tensor_group":
        strategy = "group"
    block_sides = set(arguments.get("block_structure") or ())
    size = arguments.get("group_size") if strategy == "group" else max(block_sides, default=None)

    is_known = name in ELEMENTS and strategy in ("tensor", "channel", "token", "group", "block")
    lacks_size = strategy in ("group", "block") and not (type(size) is int and size > 0)
    if not is_known or lacks_size or len(block_sides) > 1:
        raise PtqError(f"ptq cannot run {name} with the strategy {strategy!r}. {USE_ITS_TOOL}")
    element = ELEMENTS[name]
    if element.group_size and (strategy, size) != ("group", element.group_size):
        raise PtqError(f"ptq runs {name} only in groups of {element.group_size}. {USE_ITS_TOOL}")
    granularity = "channel" if strategy == "token" else str(strategy)
    return Grid(element, granularity, size, arguments.get("symmetric", True))


def _is_list_of_patterns(value: Any) -> bool:
    if not isinstance(value, list) or not all(isinstance(pattern, str) for pattern in value):
        return False
    try:
        for pattern in value:
            if pattern.startswith("re:"):
                re.compile(pattern.removeprefix("re:"))
    except re.error:
        return False
    return True


def _is_grid_or_none(value: Any) -> bool:
    if not isinstance(value, dict):
        return value is None
    sides = value.get("block_structure") or []
    return isinstance(sides, list) and all(type(number) is int for number in (*sides, value.get("num_bits")))


def _is_group(value: Any) -> bool:
    if not isinstance(value, dict) or not _is_list_of_patterns(value.get("targets")):
        return False
    return _is_grid_or_none(value.get("weights")) and _is_grid_or_none(value.get("input_activations"))


def check_well_formed(config: Mapping[str, Any]) -> None:
    groups = config.get("config_groups", {})
    is_sound = {
        "config_groups": isinstance(groups, dict) and all(map(_is_group, groups.values())),
        "ignore": _is_list_of_patterns(config.get("ignore") or []),
        "kv_cache_scheme": _is_grid_or_none(config.get("kv_cache_scheme") or None),
        "ptq_version": type(config.get("ptq_version", PTQ_CONFIG_VERSION)) is int,
    }
    for key, holds in is_sound.items():
        if not holds:
            raise PtqError(f"{key} in the checkpoint's quantization_config is malformed. Copy its config.json again.")


def check_config(config: Mapping[str, Any]) -> None:
    """Refuse a checkpoint that needs something which ptq's runtime lacks."""
    method = config.get("quant_method")
    if method not in READABLE_METHODS:
        raise PtqError(f"The checkpoint is in the {method!r} format. ptq runs compressed-tensors checkpoints.")
    check_well_formed(config)
    if config.get("ptq_version", PTQ_CONFIG_VERSION) > PTQ_CONFIG_VERSION:
        raise PtqError("A newer ptq wrote this checkpoint. Upgrade ptq.")
    if config.get("quantization_status") != "compressed":
        raise PtqError("The checkpoint's weights are not stored compressed. Save it again with compression on.")
    for feature in ("transform_config", "sparsity_config"):
        if config.get(feature):
            raise PtqError(f"The checkpoint has a {feature}, which ptq cannot run. {USE_ITS_TOOL}")
    cache = config.get("kv_cache_scheme")
    if cache and (_decode_grid(cache) != KV_CACHE_GRID or cache.get("dynamic")):
        raise PtqError("ptq runs a quantized KV cache only as FP8 with one stored scale per tensor.")


def _matches_any(patterns: Sequence[str], names: Sequence[str]) -> bool:
    for pattern in patterns:
        if pattern in names:
            return True
        if pattern.startswith("re:") and any(re.match(pattern.removeprefix("re:"), name) for name in names):
            return True
    return False


def decode_group(group: Mapping[str, Any], layer: str) -> Scheme:
    if group.get("output_activations"):
        raise PtqError(f"{layer} quantizes its outputs, which ptq cannot run.")
    arguments = group.get("input_activations")
    if not arguments:
        return Scheme(_decode_grid(group["weights"]))
    activations = _decode_grid(arguments)
    if activations.element == MXFP4 and arguments.get("dynamic") is not True:
        raise PtqError(f"{layer} has static mxfp4 activations, which ptq cannot run.")
    return Scheme(_decode_grid(group["weights"]), activations, static=arguments.get("dynamic") is not True)


def find_scheme(config: Mapping[str, Any], names: Sequence[str], class_name: str = "Linear") -> Scheme | None:
    """The scheme of the layer that goes by `names`. `ignore` comes first, then targets by name, then by class."""
    if _matches_any(config.get("ignore") or (), names):
        return None
    for candidates in (names, [class_name]):
        for group in config.get("config_groups", {}).values():
            if group.get("weights") and _matches_any(group["targets"], candidates):
                return decode_group(group, names[0])
    return None
