"""From a recipe to the solver's steps, the text that they read, and whether the weights are rotated first."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import torch

from ptq.calibrate.calibration_file import Calibration
from ptq.data.dataset import Dataset, open_dataset
from ptq.data.reading import can_read_ahead
from ptq.export.exporter import Exporter
from ptq.formats.scheme import NVFP4, Scheme, Shapes, largest_input_size, weight_count
from ptq.layers.layer_plan import LayerPlan
from ptq.methods.rounding import RoundingConfig
from ptq.model.skeleton import Skeleton
from ptq.probing.rotation_search import NotRotatableError, find_rotation
from ptq.recipe import Recipe, sources_of
from ptq.sources.rotated import RotatedSource
from ptq.tasks.task import Task
from ptq.util.messages import Notes, PtqError
from ptq.util.numbers import ceil_div

TOKENS_PER_COLUMN = 18  # of the largest input size
FEWEST_TOKENS_ON_GPU = 2**18
LONG_SEQ_LEN = 2048
LOW_EFFORT_SHARE = 4  # it takes one part in so many of the default's text
MAX_EFFORT_TOKENS = 2**20
COPY_TEXT_BITS = 3.5  # of the codes, on average
MAX_SEQUENCES_PER_STEP = 4
MAX_TOKENS_PER_STEP = 2048
MAX_TUNING_TOKENS = 2**20
MAX_EFFORT_STEP_FACTOR = 4
MAX_EFFORT_TUNING_TEXT_FACTOR = 2
CALIBRATOR = "mse"
KV_CALIBRATOR = "minmax"  # a clipped key or value spoils every later token, and FP8 gains little from clipping
PERCENTILE = 99.99
MAX_EFFORT_TUNING_STEPS = 400
ROTATION_STEPS = {"low": 0, "default": 48, "max": 240}
METHODS_THAT_RESCALE = ("auto", "int8")  # the others keep the original's channels, which an adapter relies on


@dataclass(frozen=True)
class TextSize:
    samples: int  # sequences for the solver; 0 if it needs no text
    seq_len: int
    tuning_steps: int = 0
    is_max_effort: bool = False
    held_out_parts: int = 1  # each enough to validate on

    @property
    def tokens(self) -> int:
        return self.samples * self.seq_len

    @property
    def sequences_per_step(self) -> int:
        """Sequences per tuning step."""
        sequences = max(1, min(MAX_SEQUENCES_PER_STEP, MAX_TOKENS_PER_STEP // self.seq_len))
        return MAX_EFFORT_STEP_FACTOR * sequences if self.is_max_effort else sequences

    @property
    def tokens_per_step(self) -> int:
        return self.sequences_per_step * self.seq_len

    @property
    def sequences_to_draw(self) -> int:
        """Tuning would memorize the solver's few sequences, so it gets new ones for every step, up to a limit."""
        limit = MAX_EFFORT_TUNING_TEXT_FACTOR * MAX_TUNING_TOKENS if self.is_max_effort else MAX_TUNING_TOKENS
        return max(self.samples, min(limit // self.seq_len, self.tuning_steps * self.sequences_per_step))


def calibration_samples(recipe: Recipe, task: Task, shapes: Shapes, seq_len: int, device: torch.device) -> int:
    if recipe.samples:
        return recipe.samples
    tokens = max(TOKENS_PER_COLUMN * largest_input_size(shapes), task.fewest_samples(device) * seq_len)
    if device.type == "cuda":
        tokens = max(tokens, FEWEST_TOKENS_ON_GPU)
    if recipe.effort == "low":
        tokens //= LOW_EFFORT_SHARE
    elif recipe.effort == "max":
        tokens = max(tokens, MAX_EFFORT_TOKENS)
    return ceil_div(tokens, seq_len)


def open_datasets(recipe: Recipe, given: Mapping[str, Dataset], task: Task) -> dict[str, Dataset]:
    """By label, all but the model's own samples. `given` are records from Python. One in no known form is refused."""
    datasets = {}
    for label, split in ({recipe.eval_dataset: "test"} | dict.fromkeys(sources_of(recipe), "train")).items():
        if label and label != "self":
            datasets[label] = given.get(label) or open_dataset(label)
            if can_read_ahead(datasets[label]):
                task.check_dataset(datasets[label], split)
    return datasets


@dataclass(frozen=True)
class Method:
    """How weights are prepared and rounded. docs/solver.md explains each step."""

    scaling: str | None  # "awq" or "smooth"
    rounding: RoundingConfig
    track: bool
    output_weighting: bool
    chooses_schemes: bool  # whether each layer's is chosen by its measured sensitivity
    tune: int  # steps
    rotation_steps: int  # of learning, if the model is rotated
    weight_calibrator: str | None  # None for a trellis, which has no ranges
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
            f"{self.weight_calibrator} ranges": self.weight_calibrator is not None,
            "GPTQ": self.gptq,
            "rounding to nearest": not self.gptq,
            "tracking": self.track,
            "output weighting": self.output_weighting,
            "refinement": self.rounding.refine,
            f"{self.tune} steps of tuning": self.tune > 0,
        }
        return ", ".join(step for step, is_used in steps.items() if is_used)


def adds_copy_text(method: Method, layers: LayerPlan) -> bool:
    """It gains nothing at 4 bits, and would widen the ranges of calibrated activations."""
    bits = sum(scheme.weights.element.bits * math.prod(layers.shapes[name]) for name, scheme in layers.schemes.items())
    has_ranges = layers.has_kv_scales or any(scheme.static for scheme in layers.schemes.values())
    return method.output_weighting and not has_ranges and bits <= COPY_TEXT_BITS * weight_count(layers.shapes)


def _method_name(recipe: Recipe, layers: LayerPlan) -> str:
    if not all(scheme.weights.element.is_half for scheme in layers.schemes.values()):
        return recipe.method
    if recipe.method not in ("auto", "rtn") or recipe.tune:
        flag = "--tune" if recipe.tune else f"--method {recipe.method}"
        raise PtqError(f"16-bit weights are only cast, so {flag} does not apply. Leave it out.")
    return "rtn"


def _choose_scaling(method: str, scheme: Scheme) -> str | None:
    element = scheme.weights.element
    if method in ("auto", "int8") and scheme.is_w8a8:
        return None if element.is_float else "smooth"  # a float's relative error ignores scale
    if method == "awq":
        return "awq"
    if method == "auto" and not (element.is_fp8 or element.is_trellis):
        return "awq"
    if method == "int8" and scheme.activations:  # W4A8
        return "awq"
    return None


def activation_calibrator(skeleton: Skeleton) -> str:
    """The default. An encoder's few huge values steer its attention, and the mean squared error would clip them."""
    return CALIBRATOR if skeleton.is_decoder else "minmax"


def _choose_calibrator(recipe: Recipe, skeleton: Skeleton, scheme: Scheme, calibration: Calibration | None) -> str:
    if recipe.calibrator:
        return recipe.calibrator
    if scheme.static and calibration:
        return calibration.method
    if scheme.static and scheme.weights.element == NVFP4:
        return "minmax"  # each group has a scale of its own, so clipping would gain nothing
    return activation_calibrator(skeleton) if scheme.static else CALIBRATOR


def _check_works_from_file(recipe: Recipe, scaling: str | None) -> None:
    if recipe.tune or recipe.has_target or (scaling == "awq" and recipe.method == "int8"):
        raise PtqError("Tuning, a target and AWQ scaling need text, not a calibration file.")
    if recipe.method not in ("rtn", "fp8", "int8"):
        raise PtqError(f"--method {recipe.method} needs text, not a calibration file. Use --method rtn, fp8 or int8.")


def _choose_block_scales(recipe: Recipe, schemes: Collection[Scheme], notes: Notes) -> str | None:
    if not any(scheme.weights.granularity == "block" for scheme in schemes):
        if recipe.block_scales:
            raise PtqError("--block-scales is about FP8 blocks, and this run has none. Leave it out.")
        return None
    if recipe.tune and recipe.block_scales == "power-of-two":
        raise PtqError("--tune cannot keep scales at powers of two. Use --block-scales free.")
    if recipe.tune or recipe.block_scales == "free":
        notes.add("DeepGEMM's kernels round these weights again, which validation scores apart.", for_readers=True)
        return "free"
    return "power-of-two"


def _choose_tuning(recipe: Recipe, layers: LayerPlan, is_language_model: bool, notes: Notes) -> int:
    """Its steps."""
    schemes = layers.schemes.values()
    stops_gradient = recipe.kv_cache or any(scheme.activations for scheme in schemes)
    if recipe.tune and stops_gradient:
        raise PtqError("--tune needs weight-only quantization: no --activations or --kv-cache.")
    if recipe.tune or recipe.effort != "max":
        return recipe.tune
    has_fp8_blocks = any(scheme.weights.granularity == "block" for scheme in schemes)
    bits = 8 if has_fp8_blocks else layers.default_scheme.weights.element.bits
    reasons = {
        "its gradient cannot pass rounded activations": stops_gradient,
        "a calibration file holds no text": recipe.calibration,
        "this is no decoder-only language model": not is_language_model,
        f"{bits}-bit weights leave it nothing to gain": bits >= 8,
    }
    if reason := next((reason for reason, holds in reasons.items() if holds), None):
        notes.add(f"--effort max leaves tuning out, since {reason}.")
        return 0
    return MAX_EFFORT_TUNING_STEPS


def choose_method(
    recipe: Recipe, exporter: Exporter, layers: LayerPlan, calibration: Calibration | None, notes: Notes
) -> Method:
    """The notes say which steps a calibration file or the format rules out."""
    scheme = layers.default_scheme
    method = _method_name(recipe, layers)
    gptq = method in ("auto", "gptq", "int8")
    scaling = _choose_scaling(method, scheme)
    calibrator = _choose_calibrator(recipe, exporter.skeleton, scheme, calibration)
    kv_calibrator = None
    if recipe.kv_cache:
        kv_calibrator = recipe.kv_calibrator or recipe.calibrator or KV_CALIBRATOR
    elif recipe.kv_calibrator:
        raise PtqError("--kv-calibrator needs --kv-cache fp8.")
    if recipe.percentile is not None and "percentile" not in (calibrator, kv_calibrator):
        raise PtqError("--percentile needs --calibrator percentile.")

    tune = _choose_tuning(recipe, layers, exporter.skeleton.is_language_model, notes)
    if scaling and (scaling_obstacle := exporter.scaling_obstacle):
        if recipe.method == "awq":
            raise PtqError(f"AWQ cannot scale this model: {scaling_obstacle}. Use --method auto.")
        scaling = None
        notes.add(f"There is no AWQ scaling, since {scaling_obstacle}.")
    if calibration:
        _check_works_from_file(recipe, scaling)
        if gptq:
            gptq = False
            notes.add("Weights are rounded to nearest: GPTQ needs text, and a calibration file holds only ranges.")
        if scaling and scheme.static and calibrator != "minmax":
            scaling = None
            notes.add(
                f"Nothing is smoothed: the file's histograms could not give {calibrator} ranges after smoothing. "
                "Use --calibrator minmax, or text in place of the file."
            )
    if not gptq and (not recipe.track or not recipe.act_order or recipe.damp is not None):
        raise PtqError("--no-track, --no-act-order and --damp are settings of GPTQ, which this run does not use.")

    weight_calibrator = "mse" if scheme.static else calibrator
    is_quick = recipe.effort == "low"
    is_full_solver = method == "auto" and not is_quick
    track = gptq and recipe.track and not is_quick
    return Method(
        scaling=scaling,
        rounding=RoundingConfig(gptq, refine=is_full_solver, act_order=recipe.act_order, damp=recipe.damp),
        track=track,
        output_weighting=is_full_solver and track,
        chooses_schemes=recipe.has_target or (layers.is_open and is_full_solver and gptq),
        tune=tune,
        rotation_steps=ROTATION_STEPS[recipe.effort] if track and scheme.weights.element.bits < 8 else 0,
        weight_calibrator=None if scheme.weights.element.is_trellis else weight_calibrator,
        activation_calibrator=calibrator,
        kv_calibrator=kv_calibrator,
        percentile=recipe.percentile or (calibration.percentile if calibration else PERCENTILE),
        block_scales=_choose_block_scales(recipe, layers.schemes.values(), notes),
    )


def _scheme_gains(scheme: Scheme) -> bool:
    """A float's error does not depend on outliers, ternary weights would not stay so, and a trellis mixes its own."""
    element = scheme.weights.element
    return not (element.is_float or element.is_ternary_or_binary or element.is_gguf or element.is_trellis)


def plan_rotation(skeleton: Skeleton, recipe: Recipe, scheme: Scheme, device: torch.device, notes: Notes) -> Skeleton:
    """The skeleton to quantize, which is the same one unless it is rotated. By default it is, where that is free."""
    is_free = skeleton.is_decoder and not skeleton.tied and not recipe.calibration
    is_default = recipe.method in METHODS_THAT_RESCALE and is_free and _scheme_gains(scheme)
    if not (is_default if recipe.rotate is None else recipe.rotate):
        return skeleton
    try:
        rotation = find_rotation(skeleton)
    except NotRotatableError as error:
        if recipe.rotate:
            raise PtqError(f"{skeleton.source.name} cannot be rotated, since {error}. Leave --rotate out.") from error
        notes.add(f"The model is not rotated, since {error}.")
        return skeleton
    return replace(skeleton, source=RotatedSource(skeleton.source, rotation, device))
