"""From a recipe to the scheme of some layers."""

import math
from dataclasses import replace

from ptq.formats.scheme import ELEMENTS, NVFP4, Element, Grid, Scheme, Shapes, weight_count
from ptq.recipe import Recipe, as_requested, format_of
from ptq.util.messages import Notes, PtqError
from ptq.util.numbers import examples

PRESETS = ("fp8", "int8")
DEFAULT_WEIGHTS = "int4"
GROUP_SIZES = (128, 64, 32)  # the first that divides every layer
BLOCK_SIDE = 128
SUGGESTED_GROUP_SIZES = (128, 64, 32, 16, 8)
MAX_MISFIT_SHARE = 0.05  # of the weights
WEIGHTS_FOR_ACTIVATIONS = {
    "int8": ("int8", "int4", "int2", "ternary"),
    "fp8": ("fp8", "int4", "fp8_e5m2"),
    "nvfp4": ("nvfp4",),
    "binary": ("binary",),
}


def _misfits(shapes: Shapes, group_size: int) -> list[str]:
    return [f"{name} ({columns})" for name, (_, columns) in shapes.items() if columns % group_size]


def tiny_misfits(recipe: Recipe, shapes: Shapes) -> set[str]:
    """Layers that fit no group, if they are too few to be worth stopping for. A record's group size is no request."""
    is_integer = (recipe.weights or "int").startswith("int") and recipe.method not in PRESETS
    was_requested = as_requested(recipe).group_size or recipe.granularity not in (None, "group")
    if was_requested or not is_integer or (recipe.activations not in (None, "none") and recipe.weights != "int4"):
        return set()
    misfits = {name for name, (_, columns) in shapes.items() if columns % GROUP_SIZES[-1]}
    return misfits if weight_count(shapes, misfits) <= MAX_MISFIT_SHARE * weight_count(shapes) else set()


def _choose_group_size(recipe: Recipe, shapes: Shapes, notes: Notes) -> int:
    common_divisor = math.gcd(*(columns for _, columns in shapes.values()))
    size = recipe.group_size or next((size for size in GROUP_SIZES if common_divisor % size == 0), GROUP_SIZES[-1])
    if misfits := _misfits(shapes, size):
        fitting = " or ".join(str(size) for size in SUGGESTED_GROUP_SIZES if common_divisor % size == 0)
        suggestion = f"--group-size {fitting}, " if fitting else ""
        raise PtqError(
            f"Groups of {size} do not divide the input size of {examples(misfits)}. "
            f"Use {suggestion}--granularity channel, or --ignore those layers."
        )
    if not recipe.group_size and size != GROUP_SIZES[0]:
        notes.add(f"The group size is {size}, since {GROUP_SIZES[0]} does not divide every layer's input size.")
    return size


def _check_fixed_groups(recipe: Recipe, element: Element, size: int, shapes: Shapes) -> None:
    if recipe.granularity not in (None, "group") or recipe.group_size not in (None, size):
        raise PtqError(f"{element.name} always has groups of {size}. Leave --granularity and --group-size out.")
    if misfits := _misfits(shapes, size):
        raise PtqError(f"{element.name}'s groups of {size} do not divide {examples(misfits)}. --ignore them.")


def _choose_granularity(recipe: Recipe, element: Element, has_activations: bool, has_experts: bool) -> str:
    if recipe.granularity:
        if recipe.group_size and recipe.granularity in ("channel", "tensor"):
            raise PtqError(f"--granularity {recipe.granularity} has no groups. Leave --group-size out.")
        return recipe.granularity
    if not element.is_fp8:
        is_w8a8_or_w1a1 = has_activations and element.bits in (1, 8)
        return "channel" if is_w8a8_or_w1a1 and not recipe.group_size else "group"
    if recipe.group_size:
        return "block"
    if recipe.static:
        return "tensor" if has_experts else "channel"  # vLLM loads static experts in no other way
    return "block" if has_activations else "channel"  # and it fails on blocks without FP8 activations


def _weight_grid(
    recipe: Recipe, element: Element, has_activations: bool, shapes: Shapes, has_experts: bool, notes: Notes
) -> Grid:
    if element.group_size:
        _check_fixed_groups(recipe, element, element.group_size, shapes)
        return Grid(element, "group", element.group_size)
    granularity = _choose_granularity(recipe, element, has_activations, has_experts)
    is_open = not (recipe.granularity or recipe.group_size)
    if granularity == "block" and is_open and any(size % BLOCK_SIDE for shape in shapes.values() for size in shape):
        notes.add(f"Scales are per channel, since {BLOCK_SIDE}x{BLOCK_SIDE} blocks do not fit every layer.")
        granularity = "channel"
    size = None
    if granularity == "group":
        size = _choose_group_size(recipe, shapes, notes)
    elif granularity == "block":
        size = recipe.group_size or BLOCK_SIDE
    # 8-bit tensor cores take symmetric weights, so --asym then speaks of the activations.
    return Grid(element, granularity, size, symmetric=recipe.symmetric or has_activations)


def _activation_grid(recipe: Recipe, element: Element, weights: Grid, shapes: Shapes, notes: Notes) -> Grid:
    suitable = WEIGHTS_FOR_ACTIVATIONS[element.name]
    if weights.element.name not in suitable:
        wanted = " or ".join(suitable)
        raise PtqError(f"{element.name} activations need --weights {wanted}, not {weights.element.name}.")
    if element.group_size:
        return Grid(element, "group", element.group_size)
    if recipe.static:
        return Grid(element, "tensor", None, recipe.symmetric)
    side = weights.group_size
    if weights.granularity == "block" and side:
        if not _misfits(shapes, side):
            return Grid(element, "group", side)
        notes.add(f"Activations are scaled per token, since groups of {side} do not divide every layer.")
    return Grid(element, "channel", None, recipe.symmetric)


def choose_scheme(recipe: Recipe, shapes: Shapes, notes: Notes, has_experts: bool = False) -> Scheme:
    """One scheme for all of these layers. The notes say where a default was adapted to them."""
    if recipe.weights and recipe.weights not in ELEMENTS:
        raise PtqError(f"{recipe.weights} weights need --format {format_of(replace(recipe, format=None))}.")
    preset = recipe.method if recipe.method in PRESETS else None
    activations = None if recipe.activations == "none" else recipe.activations or preset
    element = ELEMENTS[recipe.weights or preset or activations or DEFAULT_WEIGHTS]
    if not recipe.symmetric and (element.is_float or element.is_ternary_or_binary):
        raise PtqError(f"{element.name} has no zero point. Leave --asym out.")
    if recipe.has_target and (activations or preset):
        raise PtqError("A target mixes integer weights of several bit widths. Leave --activations and the preset out.")
    if recipe.static and activations == "binary":
        raise PtqError("Binary activations take their scale from each token. Leave --static out.")
    if recipe.static and not activations:
        raise PtqError("--static is about activation scales. Add --activations int8 or fp8.")
    weight_grid = _weight_grid(recipe, element, bool(activations), shapes, has_experts, notes)
    if not activations:
        return Scheme(weight_grid)
    activation_grid = _activation_grid(recipe, ELEMENTS[activations], weight_grid, shapes, notes)
    return Scheme(weight_grid, activation_grid, static=recipe.static or activation_grid.element == NVFP4)
