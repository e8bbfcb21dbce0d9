"""Which layers of a GGUF file are quantized, and to which type each."""

from collections.abc import Mapping
from typing import Any

from ptq.export.gguf.exporter import Gguf
from ptq.export.gguf.mixes import base_type, fitting_type, wanted_types
from ptq.formats.gguf_types import GGUF_MIXES, GGUF_NAMES, GGUF_TYPES, SUPER_BLOCK, GgufType
from ptq.formats.shapes import Shapes
from ptq.model.linears import block_linears, weight_of
from ptq.model.skeleton import Skeleton
from ptq.planning.layers import LayerPlan, claim, without_ignored
from ptq.recipe import Recipe
from ptq.util.errors import PtqError
from ptq.util.text import counted, examples

DEFAULT_MIX = "q4_k_m"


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


def _choose_mix(recipe: Recipe) -> str | None:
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
        rows, columns = weight_of(skeleton.model, name).shape
        shapes[name] = (rows, columns)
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


def _plan_layers(skeleton: Skeleton, recipe: Recipe, exporter: Gguf) -> tuple[LayerPlan, list[str]]:
    mix = exporter.mix or DEFAULT_MIX
    wanted = wanted_types(mix, exporter.layout)
    shapes, notes = without_ignored(skeleton, recipe, _quantizable(skeleton))
    if unmatched := [name for name in shapes if name not in wanted]:
        notes.append(f"The template has these in another form, which is copied unquantized: {examples(unmatched)}.")
    fitting = {name: fitting_type(wanted[name], columns) for name, (_, columns) in shapes.items() if name in wanted}
    if misfits := [name for name, kind in fitting.items() if kind is None]:
        notes.append(f"No block of GGUF's divides the input size of {examples(misfits)}, so they stay unquantized.")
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
    if exporter.mix and (fallen_back := [name for name in unclaimed if types[name] != wanted[name]]):
        names = ", ".join(sorted({types[name].name.upper() for name in fallen_back}))
        layers = counted(len(fallen_back), "layer")
        notes.append(f"{SUPER_BLOCK} does not divide the input size of {layers}. As in llama.cpp, they get {names}.")
    if skeleton.is_multimodal:
        notes.append("The GGUF file holds the language model alone. For images, llama.cpp needs its own mmproj file.")
    schemes = {name: kind.scheme for name, kind in types.items()}
    return LayerPlan(shapes, schemes, base_type(mix).scheme, pattern_schemes, list(unclaimed), exporter.mix), notes


def plan_gguf(skeleton: Skeleton, recipe: Recipe) -> tuple[Gguf, LayerPlan, list[str]]:
    """Also returns notes."""
    if not skeleton.is_language_model:
        raise PtqError(f"ptq writes GGUF files of language models, and this is a {type(skeleton.model).__name__}.")
    exporter = Gguf(skeleton, _choose_mix(recipe), recipe.gguf_template)
    return exporter, *_plan_layers(skeleton, recipe, exporter)
