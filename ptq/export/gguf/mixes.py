"""Which type each tensor gets in llama-quantize's mixes.

Some of its choices depend on whether it has an importance matrix. The smaller is taken, so no file is larger than its.
"""

from dataclasses import dataclass
from typing import Any

from ptq.export.gguf.layout import EMBEDDING, HEAD, Layout
from ptq.formats.gguf_types import GGUF_TYPES, GgufType

VALUE_ROLES = ("attn_v", "attn_qkv", "attn_kv_b")
# For input sizes that a super-block does not divide.
FALLBACKS = {"q2_k": "q4_0", "q3_k": "q4_0", "iq4_xs": "iq4_nl", "q4_k": "q5_0", "q5_k": "q5_1", "q6_k": "q8_0"}
WIDE_GROUPING = 4  # query heads to a KV head, from which the values are cheap to store well
FEW_EXPERTS = 8  # beside which attention is cheap to store well


@dataclass(frozen=True)
class Position:
    """Of a tensor among those of its role."""

    index: int
    count: int

    def is_in_first(self, fraction: int) -> bool:
        return self.index < self.count // fraction

    @property
    def is_favoured(self) -> bool:
        """The first eighth, the last eighth, and every third between."""
        return self.is_in_first(8) or self.index >= 7 * self.count // 8 or (self.index - self.count // 8) % 3 == 2


def base_type(mix: str) -> GgufType:
    return GGUF_TYPES[mix if mix in GGUF_TYPES else mix.rpartition("_")[0]]


def _value_upgrades(position: Position, is_widely_grouped: bool) -> dict[str, str]:
    upgrades = {"q2_k": "q3_k", "q3_k_m": "q5_k" if position.index < 2 else "q4_k", "q3_k_l": "q5_k"}
    if is_widely_grouped:
        upgrades |= {"q2_k": "q4_k", "iq4_nl": "q5_k", "iq4_xs": "q5_k"}
    if position.is_favoured:
        upgrades |= {"q4_k_m": "q6_k", "q5_k_m": "q6_k"}
    if position.index < 4:
        upgrades["q4_k_s"] = "q5_k"
    return upgrades


def _down_upgrades(position: Position) -> dict[str, str]:
    upgrades = {"q2_k": "q3_k", "q3_k_m": "q5_k" if position.is_in_first(16) else "q4_k", "q3_k_l": "q5_k"}
    if position.is_favoured:
        upgrades |= {"q4_k_m": "q6_k", "q5_k_m": "q6_k"}
    if position.is_in_first(8):
        upgrades["q4_k_s"] = "q5_k"
    return upgrades


def _output_upgrades(has_few_experts: bool) -> dict[str, str]:
    if has_few_experts:
        return dict.fromkeys(("q2_k", "q3_k_s", "q3_k_m", "iq4_xs", "iq4_nl", "q4_k_s", "q4_k_m"), "q5_k")
    return {"q2_k": "q3_k", "q3_k_m": "q4_k", "q3_k_l": "q5_k"}


def _setting(layout: Layout, key: str) -> Any:
    """Of the first block, if each has its own."""
    entry = layout.metadata.get(f"{layout.architecture}.{key}")
    value = entry.value if entry else None
    return value[0] if isinstance(value, list) else value


def _role(name: str) -> str:
    return name.split(".")[-2]


def _wanted_type(name: str, mix: str, layout: Layout, value_names: list[str]) -> str | None:
    """None for the mix's own type."""
    role = _role(name)
    has_few_experts = _setting(layout, "expert_count") == FEW_EXPERTS
    is_tied_embedding = name == EMBEDDING and all(placement.name != HEAD for placement in layout.placements)
    if name == HEAD or is_tied_embedding:
        return "q8_0" if mix == "q8_0" else "q6_k"
    if has_few_experts and role in (*VALUE_ROLES, "attn_k"):
        return "q8_0"
    if role in VALUE_ROLES:
        heads = _setting(layout, "attention.head_count")
        kv_heads = _setting(layout, "attention.head_count_kv")
        is_widely_grouped = bool(heads and kv_heads and heads // kv_heads >= WIDE_GROUPING)
        return _value_upgrades(Position(value_names.index(name), len(value_names)), is_widely_grouped).get(mix)
    if layout.architecture == "falcon":  # whose other tensors llama-quantize favours less
        return None
    if role.startswith("ffn_down"):
        return _down_upgrades(Position(int(name.split(".")[1]), _setting(layout, "block_count"))).get(mix)
    if role == "attn_output":
        return _output_upgrades(has_few_experts).get(mix)
    return None


def fitting_type(kind: GgufType, columns: int) -> GgufType | None:
    """The type or its fallback. None if no block divides the input size."""
    if columns % kind.block_size:
        kind = GGUF_TYPES[FALLBACKS.get(kind.name, kind.name)]
    return None if columns % kind.block_size else kind


def wanted_types(mix: str, layout: Layout) -> dict[str, GgufType]:
    """For each layer that is a matrix, before any fallback."""
    matrices = [placement for placement in layout.placements if len(placement.shape) > 1]
    value_names = [placement.name for placement in matrices if _role(placement.name) in VALUE_ROLES]
    value_names.sort(key=lambda name: int(name.split(".")[1]))
    types: dict[str, GgufType] = {}
    for placement in matrices:
        wanted = _wanted_type(placement.name, mix, layout, value_names)
        kind = GGUF_TYPES[wanted] if wanted else base_type(mix)
        for layer in placement.layers:  # a template may have a tied matrix twice
            if layer not in types or placement.name == HEAD:
                types[layer] = kind
    return types
