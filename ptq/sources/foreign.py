"""A checkpoint in the layout of GPTQ, AWQ or MLX, dequantized as it is read."""

import re
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ptq.formats.foreign_layers import MLX_STACK, dequantize_awq, dequantize_gptq, dequantize_mlx
from ptq.sources.source import Source, WrappedSource
from ptq.util.errors import PtqError, first_line

SUFFIXES = {
    "gptq": ("qweight", "qzeros", "scales", "g_idx"),
    "awq": ("qweight", "qzeros", "scales"),
    "mlx": ("weight", "scales", "biases"),
}
CONFIG_KEYS = ("quantization", "quantization_config")


def foreign_layout(source: Source) -> str | None:
    if isinstance(source.config.get("quantization"), dict):
        return "mlx"
    method = (source.config.get("quantization_config") or {}).get("quant_method")
    return method if method in ("gptq", "awq") else None


def _variant_obstacle(layout: str, settings: dict[str, Any]) -> str | None:
    variant, known = {
        "gptq": (settings.get("checkpoint_format", "gptq"), ("gptq", "gptq_v2")),
        "awq": (settings.get("version", "gemm"), ("gemm",)),
        "mlx": (settings.get("mode", "affine"), ("affine",)),
    }[layout]
    return None if str(variant).lower() in known else f"it is of the {variant} variant"


class _Unstacked(WrappedSource):
    """MLX's stacks of experts, under a key for each."""

    def __init__(self, inner: Source) -> None:
        super().__init__(inner)
        self.places = {
            key.replace(MLX_STACK, f".experts.{index}."): (key, index)
            for key, header in inner.headers.items()
            if MLX_STACK in key
            for index in range(len(header))
        }
        self.headers = {key: header for key, header in inner.headers.items() if MLX_STACK not in key}
        self.headers |= {key: inner.headers[stack][index] for key, (stack, index) in self.places.items()}

    def read(self, keys: Iterable[str]) -> dict[str, Tensor]:
        places = {key: self.places.get(key, (key, ...)) for key in keys}
        stored = self.inner.read({key for key, _ in places.values()})
        return {key: stored[stack][index] for key, (stack, index) in places.items()}


class ForeignSource(WrappedSource):
    def __init__(self, inner: Source) -> None:
        inner = _Unstacked(inner)
        super().__init__(inner)
        self.layout = str(foreign_layout(inner))
        self.settings = inner.config["quantization" if self.layout == "mlx" else "quantization_config"]
        self.config = {key: value for key, value in inner.config.items() if key not in CONFIG_KEYS}
        if obstacle := _variant_obstacle(self.layout, self.settings):
            raise self._unreadable(obstacle)
        self.layers = {key.removesuffix(".scales") for key in inner.headers if key.endswith(".scales")}
        packed = {key for layer in self.layers for key in self._keys(layer).values()}
        if missing := sorted(packed - inner.headers.keys()):
            raise self._unreadable(f"{missing[0]} is missing")
        self.headers = {key: header for key, header in inner.headers.items() if key not in packed}
        dtype = next((header.dtype for header in self.headers.values() if header.is_floating_point()), torch.float16)
        for layer in sorted(self.layers):
            self.headers[f"{layer}.weight"] = torch.empty(self._shape(layer), dtype=dtype, device="meta")

    def _unreadable(self, reason: str) -> PtqError:
        return PtqError(f"ptq cannot read {self.name} in the {self.layout.upper()} layout: {reason}.")

    def _keys(self, layer: str) -> dict[str, str]:
        return {suffix: f"{layer}.{suffix}" for suffix in SUFFIXES[self.layout]}

    def _mlx_bits(self, layer: str) -> int:
        own = self.settings.get(re.sub(r"\.experts\.\d+\.", MLX_STACK, layer))
        bits = (own if isinstance(own, dict) else self.settings).get("bits")
        if type(bits) is not int or not 1 <= bits <= 8:
            raise self._unreadable(f"its config gives {layer} no bits from 1 to 8")
        return bits

    def _shape(self, layer: str) -> tuple[int, int]:
        stored = {suffix: self.inner.headers[key] for suffix, key in self._keys(layer).items()}
        if stored["scales"].dim() != 2:
            raise self._unreadable(f"{layer} has scales that are no matrix")
        if self.layout == "mlx":
            return len(stored["weight"]), 32 * stored["weight"].shape[1] // self._mlx_bits(layer)
        return stored["scales"].shape[1], len(stored["g_idx" if self.layout == "gptq" else "qweight"])

    def _dequantize(self, layer: str) -> Tensor:
        keys = self._keys(layer)
        stored = self.inner.read(keys.values())
        tensors = {suffix: stored[key] for suffix, key in keys.items()}
        try:
            if self.layout == "mlx":
                return dequantize_mlx(tensors, self._mlx_bits(layer))
            if self.layout == "awq":
                return dequantize_awq(tensors)
            return dequantize_gptq(tensors, stores_one_less=self.settings.get("checkpoint_format") != "gptq_v2")
        except (RuntimeError, IndexError) as error:
            raise self._unreadable(f"the tensors of {layer} do not fit together ({first_line(error)})") from error

    def read(self, keys: Iterable[str]) -> dict[str, Tensor]:
        """The quantized weights come in float32."""
        keys = list(keys)
        quantized = {key for key in keys if key.endswith(".weight") and key.removesuffix(".weight") in self.layers}
        tensors = self.inner.read(key for key in keys if key not in quantized)
        return tensors | {key: self._dequantize(key.removesuffix(".weight")) for key in quantized}

    def load_config(self) -> Any:
        config = self.inner.load_config()
        for key in CONFIG_KEYS:
            vars(config).pop(key, None)
        return config
