"""From a recipe to the steps of the solver."""

from collections.abc import Collection
from dataclasses import dataclass

from ptq.calibrate.file import Calibration
from ptq.formats.scheme import NVFP4, Scheme
from ptq.methods.rounding import RoundingConfig
from ptq.planning.layers import LayerPlan
from ptq.recipe import Recipe, defaults_of
from ptq.util.errors import PtqError

MAX_EFFORT_TUNING_STEPS = 400
ROTATION_STEPS = {"low": 0, "default": 48, "max": 240}


@dataclass(frozen=True)
class Method:
    """How weights are prepared and rounded. docs/solver.md explains each step."""

    scaling: str | None  # "awq" or "smooth"
    rounding: RoundingConfig
    track: bool
    output_weighting: bool
    tune: int  # steps
    rotation_steps: int  # of learning, if the model is rotated
    weight_calibrator: str
    activation_calibrator: str
    kv_calibrator: str | None  # None without a quantized KV cache
    percentile: float
    block_scales: str | None  # None unless some weights are in FP8 blocks

    @property
    def gptq(self) -> bool:
        return self.rounding.gptq

    def __str__(self) -> str:
        steps = {
            "AWQ scaling": self.scaling == "awq",
            "smoothing": self.scaling == "smooth",
            f"{self.weight_calibrator} ranges": True,
            "GPTQ": self.gptq,
            "rounding to nearest": not self.gptq,
            "tracking": self.track,
            "output weighting": self.output_weighting,
            "refinement": self.rounding.refine,
            f"{self.tune} steps of tuning": self.tune > 0,
        }
        return ", ".join(step for step, is_used in steps.items() if is_used)


def _choose_scaling(method: str, scheme: Scheme) -> str | None:
    element = scheme.weights.element
    if method in ("auto", "int8") and scheme.is_w8a8:
        return None if element.is_float else "smooth"  # a float's relative error ignores scale
    if method == "awq":
        return "awq"
    if method == "auto" and not element.is_fp8:
        return "awq"
    if method == "int8" and scheme.activations:  # W4A8
        return "awq"
    return None


def _choose_calibrator(recipe: Recipe, scheme: Scheme, calibration: Calibration | None) -> str:
    if recipe.calibrator:
        return recipe.calibrator
    if scheme.static and calibration:
        return calibration.method
    if scheme.static and scheme.weights.element == NVFP4:
        return "minmax"  # each group has a scale of its own, so clipping would gain nothing
    return defaults_of(recipe).calibrator


def _check_works_from_file(recipe: Recipe, scaling: str | None) -> None:
    if recipe.tune or recipe.has_target or (scaling == "awq" and recipe.method == "int8"):
        raise PtqError("Tuning, a target and AWQ scaling need text, not a calibration file.")
    if recipe.method not in ("rtn", "fp8", "int8"):
        raise PtqError(f"--method {recipe.method} needs text, not a calibration file. Use --method rtn, fp8 or int8.")


def _choose_block_scales(recipe: Recipe, schemes: Collection[Scheme]) -> str | None:
    if not any(scheme.weights.granularity == "block" for scheme in schemes):
        if recipe.block_scales:
            raise PtqError("--block-scales is about FP8 blocks, and this run has none. Leave it out.")
        return None
    if recipe.tune:  # it moves every scale a little
        if recipe.block_scales == "power-of-two":
            raise PtqError("--tune cannot keep scales at powers of two. Use --block-scales free.")
        return "free"
    return recipe.block_scales or defaults_of(recipe).block_scales


def _choose_tuning(recipe: Recipe, layers: LayerPlan, is_language_model: bool) -> tuple[int, list[str]]:
    """Its steps, and notes."""
    schemes = layers.schemes.values()
    stops_gradient = recipe.kv_cache or any(scheme.activations for scheme in schemes)
    if recipe.tune and stops_gradient:
        raise PtqError("--tune needs weight-only quantization: no --activations or --kv-cache.")
    if recipe.tune or recipe.effort != "max":
        return recipe.tune, []
    has_fp8_blocks = any(scheme.weights.granularity == "block" for scheme in schemes)
    reasons = {
        "its gradient cannot pass rounded activations": stops_gradient,
        "a calibration file holds no text": recipe.calibration,
        "this model predicts no tokens": not is_language_model,
        "8-bit weights leave it nothing to gain": has_fp8_blocks or layers.default_scheme.weights.element.bits == 8,
    }
    if reason := next((reason for reason, holds in reasons.items() if holds), None):
        return 0, [f"--effort max leaves tuning out, since {reason}."]
    return MAX_EFFORT_TUNING_STEPS, []


def choose_method(
    recipe: Recipe,
    layers: LayerPlan,
    calibration: Calibration | None,
    scaling_obstacle: str | None,
    is_language_model: bool,
) -> tuple[Method, list[str]]:
    """The notes say which steps a calibration file or the format rules out."""
    scheme = layers.default_scheme
    schemes = set(layers.schemes.values())
    defaults = defaults_of(recipe)
    gptq = recipe.method in ("auto", "gptq", "int8")
    scaling = _choose_scaling(recipe.method, scheme)
    calibrator = _choose_calibrator(recipe, scheme, calibration)
    kv_calibrator = None
    if recipe.kv_cache:
        kv_calibrator = recipe.kv_calibrator or recipe.calibrator or defaults.kv_calibrator
    elif recipe.kv_calibrator:
        raise PtqError("--kv-calibrator needs --kv-cache fp8.")
    if recipe.percentile is not None and "percentile" not in (calibrator, kv_calibrator):
        raise PtqError("--percentile needs --calibrator percentile.")

    tune, notes = _choose_tuning(recipe, layers, is_language_model)
    if scaling and scaling_obstacle:
        if recipe.method == "awq":
            raise PtqError(f"AWQ cannot scale this model: {scaling_obstacle}. Use --method auto.")
        scaling = None
        notes.append(f"There is no AWQ scaling, since {scaling_obstacle}.")
    if calibration:
        _check_works_from_file(recipe, scaling)
        if gptq:
            gptq = False
            notes.append("Weights are rounded to nearest: GPTQ needs text, and a calibration file holds only ranges.")
        if scaling and scheme.static and calibrator != "minmax":
            scaling = None
            notes.append(
                f"Nothing is smoothed: the file's histograms could not give {calibrator} ranges after smoothing. "
                "Use --calibrator minmax, or text in place of the file."
            )
    if not gptq and (not recipe.track or not recipe.act_order or recipe.damp is not None):
        raise PtqError("--no-track, --no-act-order and --damp are settings of GPTQ, which this run does not use.")

    is_quick = recipe.effort == "low"
    is_full_solver = recipe.method == "auto" and not is_quick
    track = gptq and recipe.track and not is_quick
    damp = defaults.damp if recipe.damp is None else recipe.damp
    method = Method(
        scaling=scaling,
        rounding=RoundingConfig(gptq, refine=is_full_solver, act_order=recipe.act_order, damp=damp),
        track=track,
        output_weighting=is_full_solver and track,
        tune=tune,
        rotation_steps=ROTATION_STEPS[recipe.effort] if track and scheme.weights.element.bits < 8 else 0,
        weight_calibrator="mse" if scheme.static else calibrator,
        activation_calibrator=calibrator,
        kv_calibrator=kv_calibrator,
        percentile=recipe.percentile or (calibration.percentile if calibration else defaults.percentile),
        block_scales=_choose_block_scales(recipe, schemes),
    )
    return method, notes
