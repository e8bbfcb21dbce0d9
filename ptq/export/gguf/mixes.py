"""Which layers of a GGUF file are quantized, and to which type each, as in llama-quantize's mixes.

Some of its choices depend on whether it has an importance matrix. The smaller is taken, so no file is larger than its.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ptq.export.gguf.placement import EMBEDDING, HEAD, Layout
from ptq.formats.gguf_types import GGUF_MIXES, GGUF_NAMES, GGUF_TYPES, SUPER_BLOCK, GgufType
from ptq.formats.scheme import Shapes
from ptq.layers.layer_plan import LayerPlan, claim, without_ignored
from ptq.model.linears import block_linears, shape_of
from ptq.model.skeleton import Skeleton
from ptq.recipe import Recipe
from ptq.util.messages import Notes, PtqError
from ptq.util.numbers import counted, examples

VALUE_ROLES = ("attn_v", "attn_qkv", "attn_kv_b")
# For input sizes that a super-block does not divide.
FALLBACKS = {"q2_k": "q4_0", "q3_k": "q4_0", "iq4_xs": "iq4_nl", "q4_k": "q5_0", "q5_k": "q5_1", "q6_k": "q8_0"}
WIDE_GROUPING = 4  # query heads to a KV head, from which the values are cheap to store well
FEW_EXPERTS = 8  # beside which attention is cheap to store well
DEFAULT_MIX = "q4_k_m"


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


def _check_settings(recipe: Recipe) -> None:
    flags = {
        "--activations": recipe.activations not in (None, "none"),
        "--embeddings": recipe.embeddings,
        "--static": recipe.static,
        "--kv-cache": recipe.kv_cache,
        "--granularity": recipe.granularity,
        "--group-size": recipe.group_size,
        "--asym": not recipe.symmetric,
        "--tensor-parallel": recipe.tensor_parallel,
        f"--method {recipe.method}": recipe.method in ("fp8", "int8"),
    }
    for flag, is_given in flags.items():
        if is_given:
            raise PtqError(f"{flag} does not apply to GGUF's types. Leave it out.")


def choose_mix(recipe: Recipe) -> str | None:
    """None under a target. As in llama-quantize, q4_k is short for q4_k_m."""
    _check_settings(recipe)
    if recipe.has_target:
        return None
    name = recipe.weights or DEFAULT_MIX
    if name not in GGUF_NAMES:
        raise PtqError(f"GGUF has no {name} weights. Give --weights one of: {', '.join(GGUF_MIXES)}.")
    return name if name in GGUF_MIXES else f"{name}_m"


def _quantizable(skeleton: Skeleton) -> dict[str, tuple[int, int]]:
    shapes = block_linears(skeleton)
    for name in filter(None, (skeleton.embedding_matrix, skeleton.head_matrix)):
        shapes[name] = shape_of(skeleton.model, name)
    return shapes


def _pattern_type(pattern: str, settings: Mapping[str, Any], claimed: Shapes) -> GgufType:
    if settings.keys() != {"weights"} or str(settings["weights"]).lower() not in GGUF_TYPES:
        raise PtqError(f"In a GGUF file, {pattern} can only be given `weights`, one of: {', '.join(GGUF_TYPES)}.")
    kind = GGUF_TYPES[settings["weights"].lower()]
    if misfits := [f"{name} ({columns})" for name, (_, columns) in claimed.items() if columns % kind.block_size]:
        raise PtqError(
            f"{kind.name}'s blocks of {kind.block_size} do not divide {examples(misfits)}. Choose another type."
        )
    return kind


def plan_mix(skeleton: Skeleton, recipe: Recipe, mix: str | None, layout: Layout, notes: Notes) -> LayerPlan:
    wanted = wanted_types(mix or DEFAULT_MIX, layout)
    shapes = without_ignored(skeleton, recipe, _quantizable(skeleton), notes)
    if unmatched := [name for name in shapes if name not in wanted]:
        notes.add(f"The template has these in another form, which is copied unquantized: {examples(unmatched)}.")
    fitting = {name: fitting_type(wanted[name], columns) for name, (_, columns) in shapes.items() if name in wanted}
    if misfits := [name for name, kind in fitting.items() if kind is None]:
        notes.add(f"No block of GGUF's divides the input size of {examples(misfits)}, so they stay unquantized.")
    types = {name: kind for name, kind in fitting.items() if kind}
    shapes = {name: shapes[name] for name in types}
    if not any(map(skeleton.is_in_block, shapes)):
        raise PtqError(f"No layer of {skeleton.source.name}'s blocks fits a GGUF type. Choose another --format.")

    unclaimed = dict(shapes)
    pattern_schemes = {}
    for pattern, settings in recipe.layers.items():
        claimed = claim(skeleton, pattern, unclaimed)
        kind = _pattern_type(pattern, settings, claimed)
        pattern_schemes[pattern] = kind.scheme
        types |= dict.fromkeys(claimed, kind)
    if mix and (fallen_back := [name for name in unclaimed if types[name] != wanted[name]]):
        names = ", ".join(sorted({types[name].name.upper() for name in fallen_back}))
        layers = counted(len(fallen_back), "layer")
        notes.add(f"{SUPER_BLOCK} does not divide the input size of {layers}. As in llama.cpp, they get {names}.")
    if skeleton.is_multimodal:
        notes.add("The file holds the language model alone. For images, llama.cpp needs an mmproj.", for_readers=True)
    schemes = {name: kind.scheme for name, kind in types.items()}
    default_scheme = base_type(mix or DEFAULT_MIX).scheme
    return LayerPlan(shapes, schemes, default_scheme, False, pattern_schemes, list(unclaimed), mix)
