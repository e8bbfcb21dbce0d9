"""The layouts of GPTQ and AWQ, which older servers ask for. They say nothing of how the weights were rounded."""

import math
import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ptq.export.exporter import MisfitError, Runtime
from ptq.export.repacking import RepackedSource, Repacker, Unsigned, read_unsigned, write_checkpoint
from ptq.export.shards import SolvedModel, unquantized_matrices
from ptq.export.vllm_rules import (
    MARLIN_GROUP_SIZES,
    split_obstacles,
    vllm_fault,
    vllm_refusal,
    vllm_runtime,
)
from ptq.formats.packing import pack, unpack
from ptq.formats.scales import Float16Scales, ScaleCodec
from ptq.formats.scheme import Element, Grid, Scheme
from ptq.layers.layer_plan import ALWAYS_FUSED, LayerPlan
from ptq.sources.source import Source
from ptq.util.messages import PtqError

G_IDX_BYTES = 4  # for each column
AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]  # which of eight neighbouring outputs each of a word's nibbles holds


def _layout_settings(scheme: Scheme) -> dict[str, Any]:
    grid = scheme.weights
    return {"bits": grid.element.bits, "group_size": grid.group_size or -1}


def gptq_config(solved: SolvedModel) -> dict[str, Any]:
    skeleton = solved.skeleton
    first = next(iter(solved.schemes.values()))
    overrides: dict[str, Any] = {}
    for name, scheme in solved.schemes.items():
        if scheme != first:
            overrides[rf"+:{re.escape(skeleton.stored_name(name))}\b"] = _layout_settings(scheme)
    for name in unquantized_matrices(skeleton, solved.schemes):
        if skeleton.is_in_block(name):
            overrides[rf"-:{re.escape(name)}\b"] = {}
    config = {"quant_method": "gptq", "checkpoint_format": "gptq", **_layout_settings(first)}
    config |= {"sym": first.weights.symmetric, "desc_act": False, "lm_head": skeleton.head_name in solved.schemes}
    return config | ({"dynamic": overrides} if overrides else {})


def encode_gptq(weight: Unsigned) -> dict[str, Tensor]:
    """No zero point may be 0, since the layout stores one less."""
    columns = weight.codes.shape[1]
    return {
        "qweight": pack(weight.codes, weight.bits).T,
        "qzeros": pack(weight.zeros.T - 1, weight.bits),
        "scales": weight.scales.T,
        "g_idx": torch.arange(columns, dtype=torch.int32) // (columns // weight.scales.shape[1]),
    }


def gptq_tensors(solved: SolvedModel, name: str) -> dict[str, Tensor]:
    weight = read_unsigned(solved, name, torch.float16)
    if not weight.zeros.all():
        reason = f"{name} has a zero point of 0, which the GPTQ layout stores as -1 and runtimes read differently"
        raise MisfitError(reason, f"--bits {weight.bits} --asym")
    return encode_gptq(weight)


class _GptqSource(RepackedSource):
    suffixes = ("qweight", "qzeros", "scales", "g_idx")

    def shape(self, layer: str, headers: Mapping[str, Tensor]) -> tuple[int, int]:
        return headers["scales"].shape[1], len(headers["g_idx"])

    def dequantize(self, layer: str, tensors: Mapping[str, Tensor]) -> Tensor:
        stores_one_less = self.settings.get("checkpoint_format") != "gptq_v2"
        groups = tensors["g_idx"].long()
        scales = tensors["scales"].float()
        bits = 32 * len(tensors["qweight"]) // len(groups)
        codes = unpack(tensors["qweight"].T, bits, len(groups))
        zeros = (unpack(tensors["qzeros"], bits, scales.shape[1]).int() + stores_one_less) % 2**bits
        return (codes - zeros[groups].T) * scales[groups].T


class Gptq(Repacker):
    title = "The GPTQ layout"
    bit_widths: Sequence[int] = (2, 3, 4, 8)
    fused_layers = ALWAYS_FUSED

    @staticmethod
    def open(stored: Source) -> Source:
        return _GptqSource(stored, stored.config["quantization_config"], "checkpoint_format", ("gptq", "gptq_v2"))

    def scale_codec(self, element: Element) -> ScaleCodec:
        return Float16Scales(self.skeleton.stored_dtype, keeps_a_level_below_zero=True)

    def check(self, layers: LayerPlan) -> None:
        super().check(layers)
        if len(set(layers.schemes.values())) > 1:
            raise MisfitError(f"{self.title} has one scheme for all layers", "--bits 4")
        for name, shape in layers.shapes.items():
            run = 32 // math.gcd(layers.schemes[name].weights.element.bits, 32)
            if any(size % run for size in shape):
                raise MisfitError(f"{self.title} packs runs of {run}, and {name} is {list(shape)}", f"--ignore {name}")

    def target_options(self, default: Scheme, columns: int) -> list[Scheme]:
        raise PtqError(f"{self.title} has one scheme for all layers, and a target mixes them. Give --bits instead.")

    def layer_bits(self, scheme: Scheme, shape: tuple[int, int]) -> int:
        bits = scheme.weights.element.bits
        return math.prod(shape) * bits + math.prod(scheme.weights.scale_shape(*shape)) * (16 + bits)

    def layer_bytes(self, scheme: Scheme, shape: tuple[int, int]) -> int:
        return super().layer_bytes(scheme, shape) + G_IDX_BYTES * shape[1]

    def _obstacle(self, grid: Grid) -> str | None:
        if grid.element.bits not in (4, 8) or not grid.symmetric:
            return "it takes the GPTQ layout only in 4 or 8 bits, without zero points"
        return None

    def runtimes(self, layers: LayerPlan) -> list[Runtime]:
        grid = next(iter(layers.schemes.values())).weights
        obstacle = self._obstacle(grid)
        if grid.group_size not in MARLIN_GROUP_SIZES:
            obstacle = "it takes this layout in groups of 32, 64 or 128, or whole channels"
        return [vllm_runtime(self.skeleton, layers, obstacle, self.recipe.context)]

    def split_obstacles(self, layers: LayerPlan) -> dict[int, str | None]:
        return split_obstacles(self.skeleton, layers, self.recipe.tensor_parallel)

    def _config(self, solved: SolvedModel, quantization: dict[str, Any]) -> dict[str, Any]:
        return {"quantization_config": quantization} | vllm_refusal(vllm_fault(solved.skeleton, solved.schemes))

    def write(self, solved: SolvedModel) -> None:
        config = self._config(solved, gptq_config(solved))
        write_checkpoint(solved, solved.folder, partial(gptq_tensors, solved), config)


def encode_awq(weight: Unsigned) -> dict[str, Tensor]:
    def pack_outputs(fields: Tensor) -> Tensor:
        return pack(fields.T.unflatten(1, (-1, 8))[..., AWQ_ORDER].flatten(1), 4)

    return {"qweight": pack_outputs(weight.codes), "qzeros": pack_outputs(weight.zeros), "scales": weight.scales.T}


class _AwqSource(RepackedSource):
    suffixes = ("qweight", "qzeros", "scales")

    def shape(self, layer: str, headers: Mapping[str, Tensor]) -> tuple[int, int]:
        return headers["scales"].shape[1], len(headers["qweight"])

    def dequantize(self, layer: str, tensors: Mapping[str, Tensor]) -> Tensor:
        scales = tensors["scales"].float()

        def unpack_outputs(words: Tensor) -> Tensor:
            fields = unpack(words, 4, scales.shape[1]).unflatten(1, (-1, 8))
            return fields[..., torch.tensor(AWQ_ORDER).argsort()].flatten(1).float()

        codes = unpack_outputs(tensors["qweight"]).unflatten(0, (len(scales), -1))
        return ((codes - unpack_outputs(tensors["qzeros"])[:, None]) * scales[:, None]).flatten(0, 1).T


class Awq(Gptq):
    title = "The AWQ layout"
    bit_widths = (4,)

    @staticmethod
    def open(stored: Source) -> Source:
        return _AwqSource(stored, stored.config["quantization_config"], "version", ("gemm",))

    def scale_codec(self, element: Element) -> ScaleCodec:
        return Float16Scales(self.skeleton.stored_dtype)

    def check(self, layers: LayerPlan) -> None:
        super().check(layers)
        if self.skeleton.head_name in layers.schemes:
            raise MisfitError(f"{self.title} has no place for a quantized head")

    def layer_bytes(self, scheme: Scheme, shape: tuple[int, int]) -> int:
        return self.layer_bits(scheme, shape) // 8

    def _obstacle(self, grid: Grid) -> str | None:
        return None

    def write(self, solved: SolvedModel) -> None:
        def encode(name: str) -> dict[str, Tensor]:
            return encode_awq(read_unsigned(solved, name, torch.float16))

        config = {"quant_method": "awq", "version": "gemm", "zero_point": True}
        config |= _layout_settings(next(iter(solved.schemes.values())))
        config["modules_to_not_convert"] = unquantized_matrices(solved.skeleton, solved.schemes)
        write_checkpoint(solved, solved.folder, encode, self._config(solved, config))
