"""A checkpoint as vLLM changes it on some GPUs, so that validation can score that too."""

from collections.abc import Iterable
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor

from ptq.export.shards import Schemes
from ptq.export.vllm_rules import BLOCK_SIDE
from ptq.formats.grid import QuantizedTensor, minmax_qparams, quantize_matrix
from ptq.formats.scales import PowerOfTwoScales
from ptq.formats.scheme import FP8, MXFP4, Grid
from ptq.sources.source import Source, WrappedSource

DEEP_GEMM_GRID = Grid(FP8, "block", BLOCK_SIDE)


class _WithMxfp4Activations(WrappedSource):
    def load_config(self) -> Any:
        config = self.inner.load_config()
        config.quantization_config = deepcopy(config.quantization_config)
        for group in config.quantization_config["config_groups"].values():
            if group["format"].startswith(MXFP4.name):
                group["input_activations"] = group["weights"] | {"dynamic": True}
        return config


def _block_layers(source: Source) -> list[str]:
    layers = []
    for key, scales in source.headers.items():
        layer, _, suffix = key.rpartition(".")
        codes = source.headers.get(f"{layer}.weight")
        is_fp8 = suffix == "weight_scale" and codes is not None and codes.dtype == torch.float8_e4m3fn
        if is_fp8 and codes is not None and scales.shape == DEEP_GEMM_GRID.scale_shape(*codes.shape):
            layers.append(layer)
    return layers


def _has_free_scales(source: Source) -> bool:
    scales = source.read(f"{layer}.weight_scale" for layer in _block_layers(source))
    return any((table.float().frexp().mantissa != 0.5).any() for table in scales.values())


class _WithPowerOfTwoScales(WrappedSource):
    def __init__(self, inner: Source) -> None:
        super().__init__(inner)
        self.layers = set(_block_layers(inner))

    def read(self, keys: Iterable[str]) -> dict[str, Tensor]:
        """A layer's codes and scales are read together."""
        tensors = self.inner.read(keys)
        for layer in self.layers.intersection(key.removesuffix(".weight_scale") for key in tensors):
            codes, scales = f"{layer}.weight", f"{layer}.weight_scale"
            values = QuantizedTensor(DEEP_GEMM_GRID, tensors[codes], tensors[scales]).dequantize()
            qparams = minmax_qparams(values, DEEP_GEMM_GRID, PowerOfTwoScales(torch.float32))
            again = quantize_matrix(values, DEEP_GEMM_GRID, *qparams)
            tensors |= {codes: again.codes, scales: again.scales}
        return tensors


def vllm_variants(written: Source, schemes: Schemes) -> dict[str, Source]:
    grids = {scheme.weights for scheme in schemes.values()}
    variants: dict[str, Source] = {}
    if any(grid.element == MXFP4 for grid in grids):
        variants["On Blackwell, where vLLM rounds the activations to MXFP4 too"] = _WithMxfp4Activations(written)
    if DEEP_GEMM_GRID in grids and _has_free_scales(written):
        variants["Under vLLM's DeepGEMM kernels, which round the weights again"] = _WithPowerOfTwoScales(written)
    return variants
