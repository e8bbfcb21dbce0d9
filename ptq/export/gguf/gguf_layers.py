"""Which layers of a GGUF file are quantized, and which types each may have."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from ptq.export.gguf.mixes import TABLES, base_type, fitting_type, wanted_types
from ptq.export.gguf.placement import Layout, Placement, block_of
from ptq.formats.gguf_types import GGUF_MIXES, GGUF_NAMES, GGUF_TYPES, SUPER_BLOCK, GgufType
from ptq.formats.scheme import MXFP4, Shapes
from ptq.layers.layer_plan import LayerPlan, claim, ignored_modules, without_ignored
from ptq.model.linears import block_linears, shape_of
from ptq.model.skeleton import Skeleton
from ptq.recipe import Recipe, check_no_grid_settings
from ptq.sources.dequantized import Mxfp4Source
from ptq.sources.regrouped import SplitExpertsSource, UntiedSource
from ptq.util.messages import Notes, PtqError
from ptq.util.numbers import counted, examples

Types = Mapping[str, GgufType]  # by the file's names

MXFP4_BITS = 4.25
DEFAULT_MIX = "q4_k_m"
# These names promise a type, for which some hardware has kernels of its own. Any other promises a size.
FIXED_MIXES = ("q4_0", "q4_1", "iq4_nl", "q5_0", "q5_1", "q6_k", "q8_0", "bf16", "f16")
# What measurement chooses among, smallest first: at each size, the family's most accurate type.
CODEBOOK_TYPES = ("iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s")
SMALL_K_TYPES = ("q2_k", "q3_k")
LARGE_TYPES = ("q4_k", "q5_k", "q6_k", "q8_0")
LARGE_TYPES_WITHOUT_SUPER_BLOCKS = ("q4_1", "q5_0", "q5_1", "q8_0")


def type_options(mix: str | None, columns: int, calibrator: str | None) -> list[GgufType]:
    """A K mix keeps to K types, which a CPU decodes faster. A target, which has no mix, takes IQ types too."""
    takes_iq = mix is None or mix.startswith("iq")
    if columns % SUPER_BLOCK:
        names = ["iq4_nl" if takes_iq else "q4_0", *LARGE_TYPES_WITHOUT_SUPER_BLOCKS]
    elif takes_iq:
        names = [*(CODEBOOK_TYPES if calibrator in (None, "mse") else SMALL_K_TYPES), "iq4_xs", *LARGE_TYPES]
    else:
        names = [*SMALL_K_TYPES, *LARGE_TYPES]
    return [GGUF_TYPES[name] for name in names]


def choose_mix(recipe: Recipe) -> str | None:
    """None under a target. As in llama-quantize, q4_k is short for q4_k_m."""
    check_no_grid_settings(recipe, "GGUF's types")
    if recipe.tensor_parallel:
        raise PtqError("--tensor-parallel does not apply to GGUF's types. Leave it out.")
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


class MixPlan(NamedTuple):
    layers: LayerPlan  # for the solver
    late_types: dict[str, str]  # by the file's names, of the tensors that are rounded as they are written


def _bits(kind: GgufType) -> float:
    return 8 * kind.block_bytes / kind.block_size


def _kept_in_mxfp4(skeleton: Skeleton, recipe: Recipe, mix: str | None, layout: Layout, wanted: Types) -> set[str]:
    """The stacks of experts that came in MXFP4, if they would not be smaller in any type that they may have."""
    source = skeleton.source
    while isinstance(source, SplitExpertsSource | UntiedSource):
        source = source.inner
    if not isinstance(source, Mxfp4Source) or recipe.rotate:
        return set()
    kept = set()
    for name in (name for name in wanted if "_exps." in name):
        columns = layout.tensors[name].shape[-1]
        kind = fitting_type(wanted[name], columns) if mix else type_options(None, columns, recipe.calibrator)[0]
        if kind and MXFP4_BITS <= _bits(kind) < 16:
            kept.add(name)
    return kept


def _layer_types(layout: Layout, wanted: Types, layers: Collection[str]) -> dict[str, GgufType]:
    """For those that the solver can round: all tensors that they are in hold only such layers' rows."""
    late = set()
    for placement in layout.placements:
        if placement.name not in wanted or placement.is_transposed or not set(placement.layers) <= set(layers):
            late.update(placement.layers)
    types: dict[str, GgufType] = {}
    for placement in layout.placements:
        for layer in placement.layers if late.isdisjoint(placement.layers) else ():
            kind = wanted[placement.name]
            types[layer] = min(kind, types.get(layer, kind), key=_bits)  # one layer may be several tensors
    return types


def _late_types(layout: Layout, wanted: Types, solved: Collection[str], ignored: Collection[str]) -> dict[str, str]:
    types = {}
    for name, kind in wanted.items():
        tensor = layout.tensors[name]
        layers = tensor.layers if isinstance(tensor, Placement) else []
        if any(layer in solved or layer in ignored for layer in layers):
            continue
        if fitting := fitting_type(kind, tensor.shape[-1]):
            types[name] = fitting.name
        elif tensor.dtype.itemsize > 2:
            types[name] = "f16"
    return types


def finer_late_types(layout: Layout, late_types: Mapping[str, str]) -> dict[str, str]:
    """Nothing tells which of their errors matter, so those in the blocks get four bits, if the size allows."""
    coarse = [name for name, kind in late_types.items() if kind in (*CODEBOOK_TYPES, *SMALL_K_TYPES)]
    return {**late_types, **{name: "q4_k" for name in coarse if name not in TABLES and "_exps." not in name}}


def plan_mix(skeleton: Skeleton, recipe: Recipe, mix: str | None, layout: Layout, notes: Notes) -> MixPlan:
    by_tensor = wanted_types(mix or DEFAULT_MIX, layout)
    quantizable = _quantizable(skeleton)
    shapes = without_ignored(skeleton, recipe, quantizable, notes)
    ignored = (
        ignored_modules(skeleton, recipe, dict(skeleton.model.named_modules())) | quantizable.keys() - shapes.keys()
    )
    in_mxfp4 = _kept_in_mxfp4(skeleton, recipe, mix, layout, by_tensor)
    if in_mxfp4:
        notes.add("The experts stay in MXFP4, exactly as they came.", for_readers=True)
    to_round = {name: kind for name, kind in by_tensor.items() if name not in in_mxfp4}
    wanted = _layer_types(layout, to_round, quantizable)
    fitting = {name: fitting_type(wanted[name], columns) for name, (_, columns) in shapes.items() if name in wanted}
    if misfits := [name for name, kind in fitting.items() if kind is None]:
        notes.add(f"No block of GGUF's divides the input size of {examples(misfits)}, so they stay in 16 bits.")
    types = {name: kind for name, kind in fitting.items() if kind}
    shapes = {name: shapes[name] for name in types}
    late_types = _late_types(layout, by_tensor, types, ignored) | dict.fromkeys(in_mxfp4, MXFP4.name)
    if rounded := [name for name, kind in late_types.items() if kind not in (MXFP4.name, "f16", "bf16")]:
        notes.add(f"{counted(len(rounded), 'tensor')} are rounded to nearest as they are written: {examples(rounded)}.")
    if unseen := [
        name for name in rounded if name in layout.constants and (block_of(name, "blk") or 0) < skeleton.depth
    ]:
        notes.add(f"ptq cannot follow {examples(unseen)} back, so the verdict leaves their loss out.", for_readers=True)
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
        count = counted(len(fallen_back), "layer")
        notes.add(f"{SUPER_BLOCK} does not divide the input size of {count}. As in llama.cpp, they get {names}.")
    if recipe.calibrator not in (None, "mse") and any(kind.name in CODEBOOK_TYPES for kind in types.values()):
        raise PtqError(f"--calibrator {recipe.calibrator} does not apply to IQ1, IQ2 and IQ3 types. Leave it out.")
    orders = {layer: each.columns for each in layout.placements if each.columns is not None for layer in each.layers}
    schemes = {name: kind.scheme for name, kind in types.items()}
    for name in schemes.keys() & orders:
        schemes[name] = replace(schemes[name], column_order=tuple(orders[name].tolist()))
    default_scheme = base_type(mix or DEFAULT_MIX).scheme
    is_open = bool(mix and unclaimed) and mix not in FIXED_MIXES
    layers = LayerPlan(shapes, schemes, default_scheme, False, pattern_schemes, list(unclaimed), mix, is_open)
    return MixPlan(layers, late_types)
