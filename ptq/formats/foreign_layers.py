"""One layer's tensors in the layouts of GPTQ, AWQ and MLX. All three hold unsigned codes in 32-bit words."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from ptq.formats.grid import QuantizedTensor, expand_to_groups
from ptq.formats.packing import pack, to_fields, unpack

AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]  # which of eight neighbouring outputs each of a word's nibbles holds
EXPERT_KEY = re.compile(r"(.*)\.experts\.(\d+)\.((?:gate|up|down)_proj\.\w+)")
MLX_STACK = ".switch_mlp."


class Unsigned(NamedTuple):
    """weight = (codes - zeros) * scales"""

    codes: Tensor  # uint8 [out, in]
    zeros: Tensor  # uint8 [out, groups]
    scales: Tensor  # [out, groups]
    bits: int


def to_unsigned(weight: QuantizedTensor, group_size: int | None = None) -> Unsigned:
    """Of integer weights. Their scales are repeated for each `group_size` columns, which must divide their own."""
    rows, columns = weight.codes.shape
    element = weight.grid.element
    zeros = torch.zeros_like(weight.scales) if weight.zeros is None else weight.zeros
    group_size = group_size or weight.grid.columns_per_scale(columns)
    zeros = expand_to_groups(zeros, weight.grid, rows, columns, group_size)
    scales = expand_to_groups(weight.scales, weight.grid, rows, columns, group_size)
    return Unsigned(to_fields(weight.codes, element), to_fields(zeros, element), scales, element.bits)


def encode_gptq(weight: Unsigned) -> dict[str, Tensor]:
    """No zero point may be 0, since the layout stores one less."""
    columns = weight.codes.shape[1]
    return {
        "qweight": pack(weight.codes, weight.bits).T,
        "qzeros": pack(weight.zeros.T - 1, weight.bits),
        "scales": weight.scales.T,
        "g_idx": torch.arange(columns, dtype=torch.int32) // (columns // weight.scales.shape[1]),
    }


def dequantize_gptq(tensors: Mapping[str, Tensor], stores_one_less: bool) -> Tensor:
    groups = tensors["g_idx"].long()
    scales = tensors["scales"].float()
    bits = 32 * len(tensors["qweight"]) // len(groups)
    codes = unpack(tensors["qweight"].T, bits, len(groups))
    zeros = (unpack(tensors["qzeros"], bits, scales.shape[1]).int() + stores_one_less) % 2**bits
    return (codes - zeros[groups].T) * scales[groups].T


def encode_awq(weight: Unsigned) -> dict[str, Tensor]:
    def pack_outputs(fields: Tensor) -> Tensor:
        return pack(fields.T.unflatten(1, (-1, 8))[..., AWQ_ORDER].flatten(1), 4)

    return {"qweight": pack_outputs(weight.codes), "qzeros": pack_outputs(weight.zeros), "scales": weight.scales.T}


def dequantize_awq(tensors: Mapping[str, Tensor]) -> Tensor:
    scales = tensors["scales"].float()

    def unpack_outputs(words: Tensor) -> Tensor:
        fields = unpack(words, 4, scales.shape[1]).unflatten(1, (-1, 8))
        return fields[..., torch.tensor(AWQ_ORDER).argsort()].flatten(1).float()

    codes = unpack_outputs(tensors["qweight"]).unflatten(0, (len(scales), -1))
    return ((codes - unpack_outputs(tensors["qzeros"])[:, None]) * scales[:, None]).flatten(0, 1).T


def encode_mlx(weight: Unsigned) -> dict[str, Tensor]:
    return {
        "weight": pack(weight.codes, weight.bits).view(torch.uint32),
        "scales": weight.scales,
        "biases": (-weight.scales.float() * weight.zeros).to(weight.scales.dtype),
    }


def dequantize_mlx(tensors: Mapping[str, Tensor], bits: int) -> Tensor:
    words = tensors["weight"].view(torch.int32)
    codes = unpack(words, bits, 32 * words.shape[1] // bits).unflatten(1, (tensors["scales"].shape[1], -1))
    return (codes * tensors["scales"].float()[..., None] + tensors["biases"].float()[..., None]).flatten(1)


def stack_experts(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """As mlx-lm has them. It stacks experts of other names itself."""
    others = {}
    stacks: dict[str, dict[int, Tensor]] = defaultdict(dict)
    for key, tensor in tensors.items():
        if match := EXPERT_KEY.fullmatch(key):
            stacks[match[1] + MLX_STACK + match[3]][int(match[2])] = tensor
        else:
            others[key] = tensor
    return others | {key: torch.stack([stack[index] for index in sorted(stack)]) for key, stack in stacks.items()}
