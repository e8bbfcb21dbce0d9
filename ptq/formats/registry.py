"""The output formats. No torch here: an exporter is imported on first use, and may need an optional package."""

import pkgutil
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from ptq.formats.gguf_types import GGUF_NAMES
from ptq.formats.scheme import TRELLISES


class Format(NamedTuple):
    exporter: str  # MODULE:CLASS
    entry_file: str = "config.json"  # what a runtime opens; a pattern if that file is the whole model
    weights: tuple[str, ...] = ()  # the values of --weights that it alone holds
    settings: tuple[str, ...] = ()  # that it alone takes
    config_key: str = ""  # that marks its checkpoints, if their quant_method is not its name
    bits_prefix: str = "int"  # of the weights that --bits stands for


DEFAULT_FORMAT = "compressed-tensors"
FORMATS = {
    DEFAULT_FORMAT: Format("ptq.export.compressed_tensors:CompressedTensors"),
    "gguf": Format(
        "ptq.export.gguf.gguf_exporter:Gguf", "*.gguf", weights=GGUF_NAMES, settings=("gguf_template", "llama_cpp")
    ),
    "exl3": Format("ptq.export.exl3:Exl3", weights=tuple(TRELLISES), bits_prefix="trellis"),
    "gptq": Format("ptq.export.gptq_awq:Gptq"),
    "awq": Format("ptq.export.gptq_awq:Awq"),
    "mlx": Format("ptq.export.mlx:Mlx", config_key="quantization"),
    "onnx": Format("ptq.export.onnx.genai:OnnxGenai", "genai_config.json"),
    "onnx-qdq": Format("ptq.export.onnx.qdq:OnnxQdq"),
}


def exporter_class(name: str) -> Any:
    return pkgutil.resolve_name(FORMATS[name].exporter)


def stored_format(config: Mapping[str, Any]) -> str | None:
    """Of a quantized checkpoint, by its config.json."""
    for name, format in FORMATS.items():
        if isinstance(config.get(format.config_key), dict):
            return name
    method = str((config.get("quantization_config") or {}).get("quant_method"))
    return method if method in FORMATS else None


def is_entry_file(name: str) -> bool:
    return any(fnmatchcase(name, format.entry_file) for format in FORMATS.values())


def is_whole_model(name: str) -> bool:
    """Several such files may share a folder."""
    return any(fnmatchcase(name, format.entry_file) for format in FORMATS.values() if "*" in format.entry_file)
