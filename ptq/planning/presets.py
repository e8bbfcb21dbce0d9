"""Fill in what a recipe leaves open, and refuse what contradicts itself. Defaults adapt; requests do not."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from ptq.errors import PtqError
from ptq.formats.scheme import ELEMENTS, Element, Grid, Scheme
from ptq.recipe import Recipe
from ptq.words import examples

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
    tune: int  # steps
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
            f"{self.tune} steps of tuning": self.tune,
        }
        return ", ".join(stage for stage, used in stages.items() if used)


def weight_count(shapes: Shapes, names: Iterable[str] | None = None) -> int:
    return sum(math.prod(shapes[name]) for name in (shapes if names is None else names))


def widest_input(shapes: Shapes) -> int:
    return max(columns for _, columns in shapes.values())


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


def _granularity(recipe: Recipe, element: Element, rounds_inputs: bool, shapes: Shapes, notes: list[str]) -> str:
    if size := element.group_size:
        if recipe.granularity not in (None, "group") or recipe.group_size not in (None, size):
            raise PtqError(f"{element.name} always has groups of {size}. Leave --granularity and --group-size out.")
        if misfits := [f"{name} ({columns})" for name, (_, columns) in shapes.items() if columns % size]:
            raise PtqError(f"{element.name}'s groups of {size} do not divide {examples(misfits)}. --ignore them.")
        return "group"
    if recipe.granularity:
        if recipe.group_size and recipe.granularity in ("channel", "tensor"):
            raise PtqError(f"--granularity {recipe.granularity} has no groups. Leave --group-size out.")
        return recipe.granularity
    if recipe.group_size:
        return "block" if element.is_fp8 else "group"
    if not element.is_fp8:
        return "channel" if rounds_inputs and element.bits == 8 else "group"
    if recipe.static:
        return "channel"
    if any(side % BLOCK_SIDE for shape in shapes.values() for side in shape):
        notes.append(f"Scales are per channel, since {BLOCK_SIDE}x{BLOCK_SIDE} blocks do not fit every layer.")
        return "channel"
    return "block"


def _activation_grid(recipe: Recipe, name: str, weights: Grid, shapes: Shapes, notes: list[str]) -> Grid:
    element, size = ELEMENTS[name], weights.group_size
    suitable = {"int8": ("int8", "int4"), "fp8": ("fp8", "int4", "fp8_e5m2"), "nvfp4": ("nvfp4",)}[name]
    if weights.element.name not in suitable:
        raise PtqError(f"{name} activations need --weights {' or '.join(suitable[:2])}, not {weights.element.name}.")
    if element.has_global_scale:
        return Grid(element, "group", element.group_size)
    if weights.element.bits == 4 and (recipe.static or not recipe.symmetric):
        raise PtqError("No runtime takes W4A8 with --static or --asym. Leave them out.")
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
    if (element.is_float or element.lowest == -1) and not recipe.symmetric:
        raise PtqError(f"{element.name} has no zero point. Leave --asym out.")
    if recipe.has_target and (inputs or preset):
        raise PtqError("A target mixes integer weights of several widths. Leave --activations and the preset out.")
    if recipe.static and not inputs:
        raise PtqError("--static is about activation scales. Add --activations int8 or fp8.")
    granularity = _granularity(recipe, element, bool(inputs), shapes, notes)
    is_eight_bit = element.bits == 8 and inputs
    if not element.is_fp8 and (granularity == "block" or (granularity == "tensor" and not is_eight_bit)):
        raise PtqError(f"No runtime takes these {element.name} weights per {granularity}. Use group or channel.")
    size = None
    if granularity == "group":
        size = element.group_size or _group_size(recipe.group_size, shapes, notes)
    elif granularity == "block":
        size = recipe.group_size or BLOCK_SIDE
        if size % 32:
            raise PtqError(f"A block's side must be a multiple of 32, not {size}.")
    # 8-bit tensor cores take symmetric weights, so --asym then speaks of the activations.
    weights = Grid(element, granularity, size, recipe.symmetric or bool(inputs))
    activations = _activation_grid(recipe, inputs, weights, shapes, notes) if inputs else None
    return Scheme(weights, activations, recipe.static or inputs == "nvfp4")


def choose_method(recipe: Recipe, scheme: Scheme, stored: tuple[str, float] | None, notes: list[str]) -> Method:
    """`stored` is the calibrator and percentile of a calibration file, if there is one."""
    usual_calibrator, usual_percentile = stored or (STATIC_CALIBRATOR, PERCENTILE)
    name, element = recipe.method, scheme.weights.element
    if element.has_global_scale and not stored:
        usual_calibrator = "minmax"  # each group has a scale of its own, so clipping would gain nothing
    gptq = name in ("auto", "gptq", "int8")
    scaling = None
    if name in ("auto", "int8") and scheme.is_eight_bit:
        scaling = None if element.is_float else "smooth"  # a float's relative error ignores scale
    elif name == "awq" or (name == "auto" and not element.is_fp8) or (name == "int8" and scheme.activations):
        scaling = "awq"
    calibrator = recipe.calibrator or (usual_calibrator if scheme.static else "mse")
    if recipe.percentile is not None and calibrator != "percentile":
        raise PtqError("--percentile needs --calibrator percentile.")
    if recipe.tune and (scheme.activations or recipe.kv_cache or element.scale_type):
        raise PtqError(
            "--tune needs finely stored scales and unrounded activations: no FP4, --activations or --kv-cache."
        )
    if recipe.calibration:
        if recipe.tune or recipe.has_target or (scaling == "awq" and name == "int8"):
            raise PtqError("Tuning, a target and AWQ scaling need text, not a calibration file.")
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
        tune=recipe.tune,
        weight_calibrator="mse" if scheme.static else calibrator,
        activation_calibrator=calibrator,
        percentile=recipe.percentile or usual_percentile,
    )
