"""From a recipe to the scheme of some layers."""

import math

from ptq.formats.gguf_types import GGUF_NAMES
from ptq.formats.scheme import ELEMENTS, NVFP4, Element, Grid, Scheme
from ptq.formats.shapes import Shapes, weight_count
from ptq.recipe import Recipe, defaults_of, request_behind
from ptq.util.errors import PtqError
from ptq.util.text import examples

PRESETS = ("fp8", "int8")
SUGGESTED_GROUP_SIZES = (128, 64, 32, 16, 8)
MAX_MISFIT_SHARE = 0.05  # of the weights
EMBEDDING_GROUP_SIZES = {"int8": (128, 64, 32), "int4": (32,)}
MLX_EMBEDDING_GROUP_SIZES = (64, 32)  # each of its groups has an offset too
WEIGHTS_FOR_ACTIVATIONS = {
    "int8": ("int8", "int4", "int2", "ternary"),
    "fp8": ("fp8", "int4", "fp8_e5m2"),
    "nvfp4": ("nvfp4",),
    "binary": ("binary",),
}

Notes = list[str]


def _misfits(shapes: Shapes, group_size: int) -> list[str]:
    return [f"{name} ({columns})" for name, (_, columns) in shapes.items() if columns % group_size]


def tiny_misfits(recipe: Recipe, shapes: Shapes) -> set[str]:
    """Layers that fit no group, if they are too few to be worth stopping for. A record's group size is no request."""
    is_integer = (recipe.weights or "int").startswith("int") and recipe.method not in PRESETS
    was_requested = request_behind(recipe).group_size or recipe.granularity not in (None, "group")
    if was_requested or not is_integer or (recipe.activations not in (None, "none") and recipe.weights != "int4"):
        return set()
    misfits = {name for name, (_, columns) in shapes.items() if columns % defaults_of(recipe).group_sizes[-1]}
    return misfits if weight_count(shapes, misfits) <= MAX_MISFIT_SHARE * weight_count(shapes) else set()


def embedding_scheme(recipe: Recipe, columns: int) -> Scheme:
    """Small groups at 4 bits, since no later column can make up for an error in a row that is looked up."""
    if columns % 32:
        raise PtqError(f"Groups of 32 do not divide the embeddings' size of {columns}. Leave --embeddings out.")
    element = str(recipe.embeddings)
    sizes = MLX_EMBEDDING_GROUP_SIZES if recipe.format == "mlx" else EMBEDDING_GROUP_SIZES[element]
    size = next(size for size in sizes if columns % size == 0)
    return Scheme(Grid(ELEMENTS[element], "group", size))


def _choose_group_size(recipe: Recipe, shapes: Shapes) -> tuple[int, Notes]:
    defaults = defaults_of(recipe).group_sizes
    common_divisor = math.gcd(*(columns for _, columns in shapes.values()))
    size = recipe.group_size or next((size for size in defaults if common_divisor % size == 0), defaults[-1])
    if misfits := _misfits(shapes, size):
        fitting = " or ".join(str(size) for size in SUGGESTED_GROUP_SIZES if common_divisor % size == 0)
        suggestion = f"--group-size {fitting}, " if fitting else ""
        raise PtqError(
            f"Groups of {size} do not divide the input size of {examples(misfits)}. "
            f"Use {suggestion}--granularity channel, or --ignore those layers."
        )
    if recipe.group_size or size == defaults[0]:
        return size, []
    return size, [f"The group size is {size}, since {defaults[0]} does not divide every layer's input size."]


def _check_fixed_groups(recipe: Recipe, element: Element, size: int, shapes: Shapes) -> None:
    if recipe.granularity not in (None, "group") or recipe.group_size not in (None, size):
        raise PtqError(f"{element.name} always has groups of {size}. Leave --granularity and --group-size out.")
    if misfits := _misfits(shapes, size):
        raise PtqError(f"{element.name}'s groups of {size} do not divide {examples(misfits)}. --ignore them.")


def _choose_granularity(
    recipe: Recipe, element: Element, has_activations: bool, shapes: Shapes, has_experts: bool
) -> tuple[str, Notes]:
    if recipe.granularity:
        if recipe.group_size and recipe.granularity in ("channel", "tensor"):
            raise PtqError(f"--granularity {recipe.granularity} has no groups. Leave --group-size out.")
        return recipe.granularity, []
    if not element.is_fp8:
        is_w8a8_or_w1a1 = has_activations and element.bits in (1, 8)
        return ("channel" if is_w8a8_or_w1a1 and not recipe.group_size else "group"), []
    if recipe.group_size:
        return "block", []
    if recipe.static:
        return (defaults_of(recipe).static_fp8_with_experts if has_experts else "channel"), []
    if not has_activations and defaults_of(recipe).weight_only_fp8 == "channel":
        return "channel", []
    side = defaults_of(recipe).block_side
    if any(rows % side or columns % side for rows, columns in shapes.values()):
        return "channel", [f"Scales are per channel, since {side}x{side} blocks do not fit every layer."]
    return "block", []


def _weight_grid(
    recipe: Recipe, element: Element, has_activations: bool, shapes: Shapes, has_experts: bool
) -> tuple[Grid, Notes]:
    if element.group_size:
        _check_fixed_groups(recipe, element, element.group_size, shapes)
        return Grid(element, "group", element.group_size), []
    granularity, notes = _choose_granularity(recipe, element, has_activations, shapes, has_experts)
    size = None
    if granularity == "group":
        size, notes = _choose_group_size(recipe, shapes)
    elif granularity == "block":
        size = recipe.group_size or defaults_of(recipe).block_side
    # 8-bit tensor cores take symmetric weights, so --asym then speaks of the activations.
    return Grid(element, granularity, size, symmetric=recipe.symmetric or has_activations), notes


def _activation_grid(recipe: Recipe, element: Element, weights: Grid, shapes: Shapes) -> tuple[Grid, Notes]:
    suitable = WEIGHTS_FOR_ACTIVATIONS[element.name]
    if weights.element.name not in suitable:
        wanted = " or ".join(suitable)
        raise PtqError(f"{element.name} activations need --weights {wanted}, not {weights.element.name}.")
    if element.group_size:
        return Grid(element, "group", element.group_size), []
    if recipe.static:
        return Grid(element, "tensor", None, recipe.symmetric), []
    per_token = Grid(element, "channel", None, recipe.symmetric)
    side = weights.group_size
    if weights.granularity != "block" or not side:
        return per_token, []
    if _misfits(shapes, side):
        return per_token, [f"Activations are scaled per token, since groups of {side} do not divide every layer."]
    return Grid(element, "group", side), []


def choose_scheme(recipe: Recipe, shapes: Shapes, has_experts: bool = False) -> tuple[Scheme, Notes]:
    """One scheme for all of these layers. The notes say where a default was adapted to them."""
    if recipe.weights in GGUF_NAMES:
        raise PtqError(f"{recipe.weights} is one of GGUF's types, which no other format holds. Use --format gguf.")
    preset = recipe.method if recipe.method in PRESETS else None
    activations = None if recipe.activations == "none" else recipe.activations or preset
    element = ELEMENTS[recipe.weights or preset or activations or defaults_of(recipe).weights]
    if not recipe.symmetric and (element.is_float or element.is_ternary_or_binary):
        raise PtqError(f"{element.name} has no zero point. Leave --asym out.")
    if recipe.has_target and (activations or preset):
        raise PtqError("A target mixes integer weights of several bit widths. Leave --activations and the preset out.")
    if recipe.static and activations == "binary":
        raise PtqError("Binary activations take their scale from each token. Leave --static out.")
    if recipe.static and not activations:
        raise PtqError("--static is about activation scales. Add --activations int8 or fp8.")
    weight_grid, notes = _weight_grid(recipe, element, bool(activations), shapes, has_experts)
    if not activations:
        return Scheme(weight_grid), notes
    activation_grid, more_notes = _activation_grid(recipe, ELEMENTS[activations], weight_grid, shapes)
    static = recipe.static or activation_grid.element == NVFP4
    return Scheme(weight_grid, activation_grid, static), notes + more_notes
