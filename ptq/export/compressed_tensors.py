"""The compressed-tensors format, which transformers and vLLM load. The work shards are its weight files."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch

from ptq.export.exporter import Exporter, copy_assets
from ptq.export.fused_layers import ALWAYS_FUSED, Readers, fused_sets, join_overlapping, siblings
from ptq.export.refusals import transformers_refusal, vllm_refusal
from ptq.export.shards import Schemes, ShardSource, SolvedModel
from ptq.export.transformers_rules import transformers_conditions, transformers_obstacle
from ptq.export.vllm_rules import vllm_conditions, vllm_fault, vllm_flags, vllm_obstacle
from ptq.export.vllm_variants import vllm_variants
from ptq.formats import compressed_layer
from ptq.formats.compressed_config import PTQ_ONLY_ELEMENTS, is_refusal
from ptq.formats.grid import QuantSpec
from ptq.formats.scales import RowE4m3Scales, scale_codec
from ptq.formats.scheme import ELEMENTS, INTEGER_BIT_WIDTHS, Scheme
from ptq.formats.shapes import Shapes
from ptq.model.skeleton import Skeleton, stored_twice
from ptq.sources.folder import FolderSource
from ptq.sources.source import Source
from ptq.util.dtypes import dtype_name
from ptq.util.errors import PtqError
from ptq.util.files import write_json

HEADER_ENTRY_BYTES = 120  # at most, for a tensor's entry in its shard, besides its name
EXTRA_TENSORS = 3  # at most, that quantizing adds to a layer, and to a block
OUTDATED_CONFIG_KEYS = ("torch_dtype", "transformers_weights", "quantization_config")


def config_to_write(skeleton: Skeleton) -> dict[str, Any]:
    stored = skeleton.source.config
    config = {key: value for key, value in stored.items() if key not in OUTDATED_CONFIG_KEYS and not is_refusal(value)}
    return config | {"dtype": dtype_name(skeleton.stored_dtype)}


class CompressedTensors(Exporter):
    name = "compressed-tensors"
    fused_layers: Sequence[Sequence[str]] = ALWAYS_FUSED

    def check_scheme(self, scheme: Scheme) -> None:
        grid = scheme.weights
        element = grid.element
        if not element.is_fp8 and (
            grid.granularity == "block" or (grid.granularity == "tensor" and not scheme.is_w8a8)
        ):
            raise PtqError(
                f"No runtime takes these {element.name} weights per {grid.granularity}. Use group or channel."
            )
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

    def quant_spec(self, scheme: Scheme, dtype: torch.dtype) -> QuantSpec:
        grid = scheme.weights
        if scheme.is_w4a8_fp8 and grid.granularity == "group":
            return QuantSpec(grid, RowE4m3Scales(dtype))
        has_longer_side = grid.symmetric and grid.element.lowest != -grid.element.highest
        # Weight-only kernels multiply by whatever they are given; 8-bit ones may compare scales.
        signed_scales = has_longer_side and scheme.activations is None
        return QuantSpec(grid, scale_codec(grid.element, dtype), signed_scales)

    def scheme_sets(self, skeleton: Skeleton, names: Iterable[str], readers: Readers = ()) -> list[list[str]]:
        return join_overlapping(fused_sets(skeleton, names), siblings(readers))

    def target_options(self, default: Scheme, columns: int) -> list[Scheme]:
        grids = [replace(default.weights, element=ELEMENTS[f"int{bits}"]) for bits in INTEGER_BIT_WIDTHS]
        return [replace(default, weights=grid) for grid in grids]

    def layer_bits(self, scheme: Scheme, shape: tuple[int, int], dtype: torch.dtype) -> int:
        return compressed_layer.layer_bits(scheme, *shape, dtype)

    def layer_bytes(self, scheme: Scheme, shape: tuple[int, int], dtype: torch.dtype) -> int:
        return compressed_layer.layer_bytes(scheme, *shape, dtype)

    def unquantized_bytes(self, skeleton: Skeleton) -> dict[str, int]:
        left_out = {copy for copy, _ in stored_twice(skeleton)}
        return {key: header.nbytes for key, header in skeleton.source.headers.items() if key not in left_out}

    def header_bytes(self, skeleton: Skeleton, shapes: Shapes) -> int:
        keys = skeleton.source.headers.keys()
        entries = len(keys) + EXTRA_TENSORS * (len(shapes) + skeleton.depth)
        return entries * (HEADER_ENTRY_BYTES + max(map(len, keys)))

    def obstacles(
        self, skeleton: Skeleton, schemes: Schemes, shapes: Shapes, has_kv_scales: bool
    ) -> dict[str, str | None]:
        elements = {scheme.weights.element.name for scheme in schemes.values()}
        if unknown := sorted(elements.intersection(PTQ_ONLY_ELEMENTS)):
            obstacle = f"it has no {unknown[0]} format"
            return {"transformers": obstacle, "vllm": obstacle, "ptq": None}
        return {
            "transformers": transformers_obstacle(skeleton, schemes, has_kv_scales),
            "vllm": vllm_obstacle(skeleton, schemes, shapes),
            "ptq": None,
        }

    def conditions(self, skeleton: Skeleton, schemes: Schemes) -> dict[str, list[str]]:
        return {"transformers": transformers_conditions(skeleton, schemes), "vllm": vllm_conditions(skeleton, schemes)}

    def serve_flags(self, skeleton: Skeleton, schemes: Schemes) -> list[str]:
        return vllm_flags(skeleton, schemes)

    def write(self, solved: SolvedModel) -> None:
        source = solved.skeleton.source
        copy_assets(source, solved.folder)
        shards = ShardSource(solved)
        weight_map = {key: path.name for key, path in shards.files.items()}
        index = {"metadata": {"total_size": shards.size}, "weight_map": weight_map}
        write_json(solved.folder / "model.safetensors.index.json", index)
        config = config_to_write(solved.skeleton) | {"quantization_config": shards.quantization}
        config |= transformers_refusal(transformers_obstacle(solved.skeleton, solved.schemes, solved.has_kv_scales))
        config |= vllm_refusal(vllm_fault(solved.skeleton, solved.schemes))
        write_json(solved.folder / "config.json", config)

    def read_back(self, solved: SolvedModel, device: torch.device) -> Source:
        return FolderSource(str(solved.folder), solved.folder, solved.skeleton.source.trust_remote_code)

    def variants(self, solved: SolvedModel, written: Source) -> dict[str, Source]:
        return vllm_variants(written, solved.schemes)
