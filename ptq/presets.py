"""Fill in what a recipe leaves open, and refuse what contradicts itself. Defaults adapt; requests do not."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from ptq.errors import PtqError
from ptq.formats.scheme import ELEMENTS, Grid, Scheme
from ptq.recipe import Recipe

GROUP_SIZES = (128, 64, 32)
BLOCK_SIDE = 128
PERCENTILE = 99.99
STATIC_CALIBRATOR = "mse"

Shapes = Mapping[str, tuple[int, int]]  # layer -> (out, in)


@dataclass(frozen=True)
class Method:
    """How weights are prepared and rounded."""

    scaling: str | None  # "awq" or "smooth"
    gptq: bool
    track: bool
    weigh: bool  # errors by their effect on the block's output
    refine: bool
    weight_calibrator: str
    activation_calibrator: str
    percentile: float

    def __str__(self) -> str:
        stages = {
            "AWQ scaling": self.scaling == "awq",
            "smoothing": self.scaling == "smooth",
            f"{self.weight_calibrator} ranges": True,
            "GPTQ": self.gptq,
            "rounding to nearest": not self.gptq,
            "tracking": self.track,
            "output weighting": self.weigh,
            "refinement": self.refine,
        }
        return ", ".join(stage for stage, used in stages.items() if used)


def examples(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _group_size(request: int | None, shapes: Shapes, notes: list[str]) -> int:
    common = math.gcd(*(columns for _, columns in shapes.values()))
    size = request or next((size for size in GROUP_SIZES if common % size == 0), GROUP_SIZES[-1])
    if misfits := [f"{name} ({columns})" for name, (_, columns) in shapes.items() if columns % size]:
        fitting = " or ".join(str(size) for size in (*GROUP_SIZES, 16, 8) if common % size == 0)
        raise PtqError(
            f"Groups of {size} do not divide the input width of {examples(misfits)}. "
            f"Use {f'--group-size {fitting}, ' if fitting else ''}--granularity channel, or --ignore those layers."
        )
    if size % 8:
        raise PtqError(f"No runtime takes groups of {size}. Use a multiple of 8, usually 32, 64 or 128.")
    if not request and size != GROUP_SIZES[0]:
        notes.append(f"Groups are {size} wide, since {GROUP_SIZES[0]} does not divide every layer.")
    return size


def _granularity(recipe: Recipe, is_float: bool, rounds_inputs: bool, shapes: Shapes, notes: list[str]) -> str:
    if recipe.granularity:
        if recipe.group_size and recipe.granularity in ("channel", "tensor"):
            raise PtqError(f"--granularity {recipe.granularity} has no groups. Leave --group-size out.")
        return recipe.granularity
    if recipe.group_size:
        return "block" if is_float else "group"
    if not is_float:
        return "channel" if rounds_inputs else "group"
    if recipe.static:
        return "channel"
    if any(side % BLOCK_SIDE for shape in shapes.values() for side in shape):
        notes.append(f"Scales are per channel, since {BLOCK_SIDE}x{BLOCK_SIDE} blocks do not fit every layer.")
        return "channel"
    return "block"


def _activation_grid(recipe: Recipe, name: str, weights: Grid, shapes: Shapes, notes: list[str]) -> Grid:
    element, size = ELEMENTS[name], weights.group_size
    if weights.element.bits != 8 or weights.element.is_float != element.is_float:
        raise PtqError(f"{name} activations need {name} weights, not {weights.element.name}. Pass --weights {name}.")
    if size and (size % 32 or not recipe.symmetric):
        raise PtqError("With 8-bit activations, groups and blocks must be symmetric and a multiple of 32 wide.")
    if recipe.static:
        return Grid(element, "tensor", None, recipe.symmetric)
    if weights.granularity == "block" and size:
        if all(columns % size == 0 for _, columns in shapes.values()):
            return Grid(element, "group", size)
        notes.append(f"Activations are scaled per token, since groups of {size} do not divide every layer.")
    return Grid(element, "channel", None, recipe.symmetric)


def choose_scheme(recipe: Recipe, shapes: Shapes, notes: list[str]) -> Scheme:
    preset = recipe.method if recipe.method in ("fp8", "int8") else None
    inputs = None if recipe.activations == "none" else recipe.activations or preset
    element = ELEMENTS[recipe.weights or preset or inputs or "int4"]
    if element.is_float and not recipe.symmetric:
        raise PtqError("Floating-point grids have no zero point. Leave --asym out.")
    if recipe.static and not inputs:
        raise PtqError("--static is about activation scales. Add --activations int8 or fp8.")
    granularity = _granularity(recipe, element.is_float, bool(inputs), shapes, notes)
    if not element.is_float and (granularity == "block" or (granularity == "tensor" and not inputs)):
        raise PtqError(f"No runtime takes these {element.name} weights per {granularity}. Use group or channel.")
    size = None
    if granularity == "group":
        size = _group_size(recipe.group_size, shapes, notes)
    elif granularity == "block":
        size = recipe.group_size or BLOCK_SIDE
        if size % 32:
            raise PtqError(f"A block's side must be a multiple of 32, not {size}.")
    # 8-bit tensor cores take symmetric weights, so --asym then speaks of the activations.
    weights = Grid(element, granularity, size, recipe.symmetric or bool(inputs))
    return Scheme(weights, _activation_grid(recipe, inputs, weights, shapes, notes) if inputs else None, recipe.static)


def choose_method(recipe: Recipe, scheme: Scheme, stored: tuple[str, float] | None, notes: list[str]) -> Method:
    """`stored` is the calibrator and percentile of a calibration file, if there is one."""
    usual_calibrator, usual_percentile = stored or (STATIC_CALIBRATOR, PERCENTILE)
    name, inputs = recipe.method, scheme.activations
    gptq = name in ("auto", "gptq", "int8")
    scaling = None
    if name in ("auto", "int8") and inputs:
        scaling = None if inputs.element.is_float else "smooth"  # a float's relative error ignores scale
    elif name == "awq" or (name == "auto" and not scheme.weights.element.is_float):
        scaling = "awq"
    calibrator = recipe.calibrator or (usual_calibrator if scheme.static else "mse")
    if recipe.percentile is not None and calibrator != "percentile":
        raise PtqError("--percentile needs --calibrator percentile.")
    if recipe.calibration:
        if name not in ("rtn", "fp8", "int8"):
            raise PtqError(f"--method {name} needs text, not a calibration file. Use --method rtn, fp8 or int8.")
        if gptq:
            notes.append("Weights are rounded to nearest: GPTQ needs text, and a calibration file holds only ranges.")
        gptq = False
        if scaling and scheme.static and calibrator != "minmax":
            scaling = None
            notes.append(
                f"Nothing is smoothed: the file's histograms could not give {calibrator} ranges after smoothing. "
                "Use --calibrator minmax, or text in place of the file."
            )
    if not gptq and (not recipe.track or not recipe.act_order or recipe.damp is not None):
        raise PtqError("--no-track, --no-act-order and --damp are settings of GPTQ, which this run does not use.")
    return Method(
        scaling=scaling,
        gptq=gptq,
        track=gptq and recipe.track,
        weigh=name == "auto" and recipe.track,
        refine=name == "auto",
        weight_calibrator="mse" if scheme.static else calibrator,
        activation_calibrator=calibrator,
        percentile=recipe.percentile or usual_percentile,
    )
