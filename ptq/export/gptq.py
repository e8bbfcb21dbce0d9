"""The layouts of GPTQ and AWQ, which older servers ask for. They say nothing of how the weights were rounded."""

import math
import re
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ptq.export.refusals import vllm_refusal
from ptq.export.repacking import MisfitError, Repacker, with_scales_in, write_checkpoint
from ptq.export.shards import Schemes, SolvedModel, unquantized_matrices
from ptq.export.vllm_rules import MARLIN_GROUP_SIZES, vllm_conditions, vllm_fault, vllm_obstacle
from ptq.formats.foreign_layers import encode_awq, encode_gptq, to_unsigned
from ptq.formats.grid import QuantSpec
from ptq.formats.scales import Float16Scales
from ptq.formats.scheme import Scheme
from ptq.formats.shapes import Shapes
from ptq.model.skeleton import Skeleton
from ptq.util.errors import PtqError

G_IDX_BYTES = 4  # for each column


def _layout_settings(scheme: Scheme) -> dict[str, Any]:
    grid = scheme.weights
    return {"bits": grid.element.bits, "group_size": grid.group_size or -1}


def gptq_scale_codec(dtype: torch.dtype) -> Float16Scales:
    return Float16Scales(dtype, keeps_a_level_below_zero=True)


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


def gptq_tensors(solved: SolvedModel, name: str) -> dict[str, Tensor]:
    weight = to_unsigned(with_scales_in(torch.float16, name, solved.read_layer(name)).weight)
    if not weight.zeros.all():
        reason = f"{name} has a zero point of 0, which the GPTQ layout stores as -1 and runtimes read differently"
        raise MisfitError(reason, f"--bits {weight.bits} --asym")
    return encode_gptq(weight)


class Gptq(Repacker):
    name = "gptq"
    title = "The GPTQ layout"
    bit_widths: tuple[int, ...] = (2, 3, 4, 8)

    def quant_spec(self, scheme: Scheme, dtype: torch.dtype) -> QuantSpec:
        return replace(super().quant_spec(scheme, dtype), codec=gptq_scale_codec(dtype))

    def check_model(self, schemes: Schemes, shapes: Shapes, has_kv_scales: bool) -> None:
        super().check_model(schemes, shapes, has_kv_scales)
        if self.skeleton.embedding_matrix in schemes:
            raise MisfitError(f"{self.title} has no place for what --embeddings quantizes", "")
        if len(set(schemes.values())) > 1:
            raise MisfitError(f"{self.title} has one scheme for all layers", "--bits 4")
        for name, shape in shapes.items():
            per_word = 32 // math.gcd(schemes[name].weights.element.bits, 32)
            if any(size % per_word for size in shape):
                raise MisfitError(
                    f"{self.title} packs in runs of {per_word}, and {name} is {list(shape)}", f"--ignore {name}"
                )

    def target_options(self, default: Scheme, columns: int) -> list[Scheme]:
        raise PtqError(f"{self.title} has one scheme for all layers, and a target mixes them. Give --bits instead.")

    def layer_bits(self, scheme: Scheme, shape: tuple[int, int], dtype: torch.dtype) -> int:
        bits = scheme.weights.element.bits
        return math.prod(shape) * bits + math.prod(scheme.weights.scale_shape(*shape)) * (16 + bits)

    def layer_bytes(self, scheme: Scheme, shape: tuple[int, int], dtype: torch.dtype) -> int:
        return super().layer_bytes(scheme, shape, dtype) + G_IDX_BYTES * shape[1]

    def _scheme_obstacle(self, scheme: Scheme) -> str | None:
        if scheme.weights.element.bits not in (4, 8) or not scheme.weights.symmetric:
            return "it takes the GPTQ layout only in 4 or 8 bits, without zero points"
        return None

    def obstacles(
        self, skeleton: Skeleton, schemes: Schemes, shapes: Shapes, has_kv_scales: bool
    ) -> dict[str, str | None]:
        scheme = next(iter(schemes.values()))
        obstacle = self._scheme_obstacle(scheme)
        if scheme.weights.group_size not in MARLIN_GROUP_SIZES:
            obstacle = "it takes this layout in groups of 32, 64 or 128, or whole channels"
        return {"vllm": obstacle or vllm_obstacle(skeleton, schemes, shapes)}

    def conditions(self, skeleton: Skeleton, schemes: Schemes) -> dict[str, list[str]]:
        return {"vllm": vllm_conditions(skeleton, schemes)}

    def _config(self, solved: SolvedModel, quantization: dict[str, Any]) -> dict[str, Any]:
        return {"quantization_config": quantization} | vllm_refusal(vllm_fault(solved.skeleton, solved.schemes))

    def write(self, solved: SolvedModel) -> None:
        config = self._config(solved, gptq_config(solved))
        write_checkpoint(solved, solved.folder, lambda name: gptq_tensors(solved, name), config)


class Awq(Gptq):
    name = "awq"
    title = "The AWQ layout"
    bit_widths = (4,)

    def quant_spec(self, scheme: Scheme, dtype: torch.dtype) -> QuantSpec:
        return replace(super().quant_spec(scheme, dtype), codec=Float16Scales(dtype))

    def check_model(self, schemes: Schemes, shapes: Shapes, has_kv_scales: bool) -> None:
        super().check_model(schemes, shapes, has_kv_scales)
        if self.skeleton.head_name in schemes:
            raise MisfitError(f"{self.title} has no place for a quantized head", "")

    def layer_bytes(self, scheme: Scheme, shape: tuple[int, int], dtype: torch.dtype) -> int:
        return self.layer_bits(scheme, shape, dtype) // 8

    def _scheme_obstacle(self, scheme: Scheme) -> str | None:
        return None

    def write(self, solved: SolvedModel) -> None:
        def encode(name: str) -> dict[str, Tensor]:
            return encode_awq(to_unsigned(with_scales_in(torch.float16, name, solved.read_layer(name)).weight))

        config = {"quant_method": "awq", "version": "gemm", "zero_point": True}
        config |= _layout_settings(next(iter(solved.schemes.values())))
        config["modules_to_not_convert"] = unquantized_matrices(solved.skeleton, solved.schemes)
        write_checkpoint(solved, solved.folder, encode, self._config(solved, config))
