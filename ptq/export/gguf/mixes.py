"""The type that llama-quantize gives each tensor in each of its mixes.

Some of its choices depend on whether it has an importance matrix. The smaller is taken, so no file is larger than its.
"""

import math
from dataclasses import dataclass
from typing import Any

from ptq.export.gguf.placement import EMBEDDING, HEAD, Layout, block_of
from ptq.formats.gguf_types import GGUF_TYPES, SUPER_BLOCK, GgufType

VALUE_ROLES = ("attn_v", "attn_qkv", "attn_qkv_gate", "attn_kv_b")
TABLES = (EMBEDDING, "per_layer_token_embd.weight")
# Parts of the names of matrices that llama-quantize leaves alone: small ones, and those that must be floats.
NEVER_QUANTIZED = (
    *("_norm.weight", "ffn_gate_inp.weight", "ffn_gate_tid2eid", "ffn_router_", "engram_gate", "hc_", "mudd_"),
    *("altup", "laurel", "per_layer_model_proj", "position_embd", "token_types", "attn_rel_b", "indexer.k_proj"),
    *("indexer.q_proj", "ssm_conv1d", "conv.weight", "cca_conv_grp", "time_mix_first", "time_mix_lerp_fused"),
    *(
        f"time_mix_{name}.weight"
        for name in ["w0", "w1", "w2", "v0", "v1", "v2", "a0", "a1", "a2", "g1", "g2", "decay_w1", "decay_w2"]
    ),
)
# For input sizes that a super-block does not divide.
FALLBACKS = {"q2_k": "q4_0", "q3_k": "q4_0", "q4_k": "q5_0", "q5_k": "q5_1", "q6_k": "q8_0"}
FALLBACKS |= {name: "iq4_nl" for name in GGUF_TYPES if name.startswith("iq")}
WIDE_GROUPING = 4  # query heads to a KV head, from which the values are cheap to store well
FEW_EXPERTS = 8  # beside which attention is cheap to store well
MANY_EXPERTS = 4  # from which the values are, in the smallest mixes
SMALLEST_MIXES = ("iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq2_m")
# The mixes whose commonest type is not the one in their name.
BASE_TYPES = {"iq2_s": "iq2_xs", "iq2_m": "iq2_s", "iq3_xs": "iq3_s", "iq3_m": "iq3_s"}
EMBEDDING_TYPES = dict.fromkeys(SMALLEST_MIXES, "q2_k") | dict.fromkeys(("iq2_s", "iq2_m", "iq3_xxs"), "iq3_s")
QUERY_AND_KEY_TYPES = {"iq3_xxs": "iq2_s", "iq3_xs": "iq3_xxs"}


@dataclass(frozen=True)
class Position:
    """Of a tensor among those of its role."""

    index: int
    count: int

    def is_in_first(self, fraction: int) -> bool:
        return self.index < self.count // fraction

    @property
    def is_at_an_end(self) -> bool:
        """The first eighth and the last."""
        return self.is_in_first(8) or self.index >= 7 * self.count // 8

    @property
    def is_favoured(self) -> bool:
        """The ends, and every third between."""
        return self.is_at_an_end or (self.index - self.count // 8) % 3 == 2


def base_type(mix: str) -> GgufType:
    mix = BASE_TYPES.get(mix, mix)
    return GGUF_TYPES[mix if mix in GGUF_TYPES else mix.rpartition("_")[0]]


def _value_upgrades(position: Position, is_widely_grouped: bool) -> dict[str, str]:
    upgrades = {"q2_k": "q3_k", "q3_k_m": "q5_k" if position.index < 2 else "q4_k", "q3_k_l": "q5_k", "iq3_m": "q4_k"}
    if is_widely_grouped:
        upgrades |= dict.fromkeys(("q2_k", "iq3_xxs", "iq3_xs", "iq3_s"), "q4_k")
        upgrades |= {"iq4_nl": "q5_k", "iq4_xs": "q5_k"}
    if position.is_favoured:
        upgrades |= {"q4_k_m": "q6_k", "q5_k_m": "q6_k"}
    if position.index < 4:
        upgrades["q4_k_s"] = "q5_k"
    return upgrades


def _down_upgrades(position: Position, has_few_experts: bool) -> dict[str, str]:
    upgrades = {"q2_k": "q3_k", "q3_k_m": "q5_k" if position.is_in_first(16) else "q4_k", "q3_k_l": "q5_k"}
    if position.is_favoured:
        upgrades |= {"q4_k_m": "q6_k", "q5_k_m": "q6_k"}
    if position.is_in_first(8):
        upgrades |= {"q4_k_s": "q5_k", "iq3_m": "q4_k"}
    if position.is_favoured and has_few_experts:
        upgrades["iq3_m"] = "q4_k"
    return upgrades


def _output_upgrades(has_few_experts: bool) -> dict[str, str]:
    if has_few_experts:
        k_mixes = ("q2_k", "q3_k_s", "q3_k_m", "q4_k_s", "q4_k_m")
        return dict.fromkeys((*k_mixes, "iq3_xxs", "iq3_xs", "iq3_s", "iq3_m", "iq4_xs", "iq4_nl"), "q5_k")
    return {"q2_k": "q3_k", "q3_k_m": "q4_k", "q3_k_l": "q5_k", "iq3_xxs": "iq3_s", "iq3_m": "q4_k"}


def _setting(layout: Layout, key: str) -> Any:
    """Of the first block, if each has its own."""
    entry = layout.metadata.get(f"{layout.architecture}.{key}")
    value = entry.value if entry else None
    return value[0] if isinstance(value, list) else value


def _role(name: str) -> str:
    return name.split(".")[-2]


def _position(name: str, layout: Layout, names: list[str]) -> Position:
    """`names` are those of all matrices, in the blocks' order. llama-quantize counts some tensors, and else blocks."""
    depth = _setting(layout, "block_count")
    if _role(name) in VALUE_ROLES:
        values = [each for each in names if _role(each) in VALUE_ROLES]
        return Position(values.index(name), len(values))
    if not _setting(layout, "expert_count"):
        return Position([each for each in names if _role(each) == _role(name)].index(name), depth)
    return Position(block_of(name, "blk") or 0, depth)


def _is_widely_grouped(layout: Layout) -> bool:
    heads = _setting(layout, "attention.head_count")
    kv_heads = _setting(layout, "attention.head_count_kv")
    return bool(heads and kv_heads and heads // kv_heads >= WIDE_GROUPING)


def _head_type(mix: str, columns: int) -> str:
    if mix == "q8_0":
        return mix
    return "q5_k" if mix in (*SMALLEST_MIXES, "iq3_xxs") and columns % SUPER_BLOCK == 0 else "q6_k"


def _type_in_smallest_mix(role: str, position: Position, mix: str, layout: Layout) -> str | None:
    experts = _setting(layout, "expert_count") or 0
    upgrade = "iq3_s" if mix in ("iq2_s", "iq2_m") else "q2_k"
    if role in VALUE_ROLES:
        return "q4_k" if _is_widely_grouped(layout) or experts >= MANY_EXPERTS else upgrade
    if role.startswith("ffn_down") and position.is_in_first(8):
        return upgrade
    if experts == FEW_EXPERTS:
        return {"attn_k": "q4_k", "attn_output": "q5_k"}.get(role)
    if role == "attn_output":
        return {"iq1_s": "iq2_xxs", "iq1_m": "iq2_xxs", "iq2_s": "iq3_s", "iq2_m": "iq3_s"}.get(mix)
    return None


def _type_in_block(role: str, position: Position, mix: str, layout: Layout) -> str | None:
    has_few_experts = _setting(layout, "expert_count") == FEW_EXPERTS
    if has_few_experts and role in (*VALUE_ROLES, "attn_k"):
        return "q8_0"
    if role in VALUE_ROLES:
        return _value_upgrades(position, _is_widely_grouped(layout)).get(mix)
    if role in ("attn_q", "attn_k"):
        return QUERY_AND_KEY_TYPES.get(mix)
    if role.startswith(("ffn_gate", "ffn_up")) and mix == "iq3_xs":
        return None if position.is_at_an_end else "iq3_xxs"
    if layout.architecture == "falcon":  # whose other tensors llama-quantize favours less
        return None
    if role.startswith("ffn_down"):
        return _down_upgrades(position, has_few_experts).get(mix)
    if role == "attn_output":
        return _output_upgrades(has_few_experts).get(mix)
    return None


def _wanted_type(name: str, mix: str, layout: Layout, names: list[str]) -> str | None:
    """None for the mix's own type."""
    if base_type(mix).grid.element.is_half:
        return None
    if name == HEAD or (name in TABLES and HEAD not in layout.tensors):
        return _head_type(mix, layout.tensors[name].shape[-1])
    if not name.startswith("blk."):
        return EMBEDDING_TYPES.get(mix) if name in TABLES else None
    choose = _type_in_smallest_mix if mix in SMALLEST_MIXES else _type_in_block
    return choose(_role(name), _position(name, layout, names), mix, layout)


def fitting_type(kind: GgufType, columns: int) -> GgufType | None:
    """The type or its fallback. None if no block divides the input size."""
    if columns % kind.block_size:
        kind = GGUF_TYPES[FALLBACKS.get(kind.name, kind.name)]
    return None if columns % kind.block_size else kind


def _is_quantized(name: str, shape: tuple[int, ...]) -> bool:
    is_matrix = math.prod(shape[:-1]) > 1
    return is_matrix and name.endswith(".weight") and not any(part in name for part in NEVER_QUANTIZED)


def wanted_types(mix: str, layout: Layout) -> dict[str, GgufType]:
    """By the file's names, for each tensor that llama-quantize would quantize, before any fallback."""
    names = [name for name, tensor in layout.tensors.items() if _is_quantized(name, tensor.shape)]
    names.sort(key=lambda name: block_of(name, "blk") or 0)
    wanted = {name: _wanted_type(name, mix, layout, names) for name in names}
    return {name: GGUF_TYPES[kind] if kind else base_type(mix) for name, kind in wanted.items()}
