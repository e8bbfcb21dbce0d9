"""The compressed-tensors format, which transformers and vLLM load. The work shards are its weight files."""

from collections.abc import Iterable
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor

from ptq.export.exporter import FOLDER, SAMPLE_PROMPT, SERVE_IT, TRY_IT, Exporter, Runtime, config_to_write, copy_assets
from ptq.export.plugin_rules import with_own_kernels
from ptq.export.shards import ShardSource, SolvedModel
from ptq.export.transformers_rules import (
    dequantizes_on_loading,
    transformers_obstacle,
    transformers_refusal,
    transformers_runtime,
)
from ptq.export.vllm_rules import (
    BLOCK_SIDE,
    may_serve,
    split_obstacles,
    vllm_fault,
    vllm_refusal,
    vllm_runtime,
    with_scales_for_vllm,
)
from ptq.formats import compressed_layer
from ptq.formats.compressed_config import PTQ_ONLY_ELEMENTS
from ptq.formats.grid import QuantizedTensor, QuantSpec, minmax_qparams, quantize_matrix
from ptq.formats.scales import PowerOfTwoScales, RowE4m3Scales
from ptq.formats.scheme import FP8, MXFP4, Grid, Scheme, Schemes
from ptq.layers.layer_plan import ALWAYS_FUSED, LayerPlan, Readers, fused_sets, join_overlapping, siblings
from ptq.sources.source import Source, WrappedSource
from ptq.util.files import write_json
from ptq.util.messages import Notes, PtqError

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
    """The checkpoint as vLLM changes it on some GPUs, so that validation can score that too."""
    grids = {scheme.weights for scheme in schemes.values()}
    variants: dict[str, Source] = {}
    if any(grid.element == MXFP4 for grid in grids):
        variants["On Blackwell, where vLLM rounds the activations to MXFP4 too"] = _WithMxfp4Activations(written)
    if DEEP_GEMM_GRID in grids and _has_free_scales(written):
        variants["Under vLLM's DeepGEMM kernels, which round the weights again"] = _WithPowerOfTwoScales(written)
    return variants


def _check_scheme(scheme: Scheme) -> None:
    grid = scheme.weights
    element = grid.element
    if not element.is_fp8 and (grid.granularity == "block" or (grid.granularity == "tensor" and not scheme.is_w8a8)):
        raise PtqError(f"No runtime takes these {element.name} weights per {grid.granularity}. Use group or channel.")
    size = grid.group_size or 0
    if grid.granularity == "group" and size % 8:
        raise PtqError(f"No runtime takes groups of {size}. Use a multiple of 8, usually 32, 64 or 128.")
    if grid.granularity == "block" and size % 32:
        raise PtqError(f"A block's side must be a multiple of 32, not {size}.")
    inputs = scheme.activations
    if inputs and inputs.element.bits == 8:
        if element.bits == 4 and (scheme.static or not inputs.symmetric):
            raise PtqError("No runtime takes W4A8 with --static or --asym. Leave them out.")
        if size and (size % 32 or not inputs.symmetric):
            raise PtqError("With 8-bit activations, groups and blocks must be symmetric and a multiple of 32.")


class CompressedTensors(Exporter):
    publishes_shards = True
    holds_tower = True
    fused_layers = ALWAYS_FUSED

    def plan_layers(self, notes: Notes) -> LayerPlan:
        self.recipe = with_scales_for_vllm(self.skeleton, self.recipe, notes)
        return super().plan_layers(notes)

    def check(self, layers: LayerPlan) -> None:
        for scheme in dict.fromkeys(layers.schemes.values()):
            _check_scheme(scheme)

    def quant_spec(self, scheme: Scheme) -> QuantSpec:
        if scheme.is_w4a8_fp8 and scheme.weights.granularity == "group":
            return QuantSpec(scheme.weights, RowE4m3Scales(self.skeleton.stored_dtype))
        return super().quant_spec(scheme)

    def scheme_sets(self, names: Iterable[str], readers: Readers = ()) -> list[list[str]]:
        return join_overlapping(fused_sets(self.skeleton, names), siblings(readers))

    def layer_bits(self, scheme: Scheme, shape: tuple[int, int]) -> int:
        return compressed_layer.layer_bits(scheme, *shape, self.skeleton.stored_dtype)

    def layer_bytes(self, scheme: Scheme, shape: tuple[int, int]) -> int:
        return compressed_layer.layer_bytes(scheme, *shape, self.skeleton.stored_dtype)

    def runtimes(self, layers: LayerPlan) -> list[Runtime]:
        elements = {scheme.weights.element.name for scheme in layers.schemes.values()}
        unknown = next((f"it has no {name} format" for name in PTQ_ONLY_ELEMENTS if name in elements), None)
        vllm = vllm_runtime(self.skeleton, layers, unknown, self.recipe.context)
        vllm = with_own_kernels(vllm, self.skeleton, layers)
        stock = transformers_runtime(self.skeleton, layers, unknown)
        own = Runtime("ptq", "ptq.load", "runs it packed")
        if self.skeleton.is_language_model:
            own = own._replace(commands=[(TRY_IT, ["ptq", "generate", FOLDER, "--prompt", SAMPLE_PROMPT])])
            if vllm.obstacle:
                stock = stock._replace(commands=[(SERVE_IT, ["transformers", "serve", FOLDER])])
        return [own, vllm, stock] if may_serve(self.skeleton) else [own, stock]

    def split_obstacles(self, layers: LayerPlan) -> dict[int, str | None]:
        return split_obstacles(self.skeleton, layers, self.recipe.tensor_parallel) if self.skeleton.is_decoder else {}

    def write(self, solved: SolvedModel) -> None:
        source = solved.skeleton.source
        copy_assets(source, solved.folder)
        shards = ShardSource(solved)
        weight_map = {key: path.name for key, path in shards.files.items()}
        index = {"metadata": {"total_size": shards.size}, "weight_map": weight_map}
        write_json(solved.folder / "model.safetensors.index.json", index)
        config = config_to_write(solved.skeleton) | {"quantization_config": shards.quantization}
        if dequantizes_on_loading(solved.skeleton, solved.schemes):
            config["quantization_config"]["dequantize"] = True
        config |= transformers_refusal(transformers_obstacle(solved.skeleton, solved.schemes, solved.has_kv_scales))
        config |= vllm_refusal(vllm_fault(solved.skeleton, solved.schemes))
        write_json(solved.folder / "config.json", config)

    def variants(self, solved: SolvedModel, written: Source) -> dict[str, Source]:
        return vllm_variants(written, solved.schemes)
