"""What the user asked for: one frozen, validated object, from flags or a file. None means "choose for me"."""

import difflib
import json
import os
import re
import reprlib
import types
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from itertools import islice
from pathlib import Path
from typing import Any, get_args

import yaml

from ptq.formats.gguf_types import GGUF_NAMES
from ptq.formats.scheme import ELEMENTS
from ptq.util.errors import PtqError, first_line
from ptq.util.privacy import map_texts, recall
from ptq.util.settings_files import load_json, load_yaml, without_repeats
from ptq.util.text import parse_size

RECIPE_VERSION = 1
RECORD_VERSION = 2
CALIBRATORS = ("minmax", "percentile", "mse", "kl")
CHOICES = {
    "method": ("auto", "gptq", "awq", "rtn", "fp8", "int8"),
    "effort": ("low", "default", "max"),
    "self_text": ("varied", "plain"),
    "format": ("compressed-tensors", "gguf", "gptq", "awq", "mlx", "onnx", "onnx-qdq"),
    "weights": (*ELEMENTS, *GGUF_NAMES),
    "embeddings": ("int8", "int4"),
    "activations": ("none", "int8", "fp8", "nvfp4", "binary"),
    "kv_cache": ("fp8",),
    "granularity": ("group", "channel", "tensor", "block"),
    "block_scales": ("power-of-two", "free"),
    "calibrator": CALIBRATORS,
    "kv_calibrator": CALIBRATORS,
    "dtype": ("auto", "float32", "bfloat16", "float16"),
}
LIMITS = {
    "group_size": (1, 2**20),
    "percentile": (50, 100),
    "samples": (1, 2**30),
    "seq_len": (2, 2**30),
    "seed": (0, 2**63 - 1),
    "damp": (0, 1),
    "max_kl": (0, float("inf")),
    "target_bits": (1, 16),
    "tune": (0, 2**20),
    "tensor_parallel": (1, 2**20),
    "defaults_version": (1, 1),
}
TYPE_NAMES = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}
LAYER_SETTINGS = ("weights", "bits", "granularity", "group_size", "symmetric", "activations")
# What ptq chooses for the open settings depends on these.
DECIDING_SETTINGS = {
    *LAYER_SETTINGS,
    *("tune", "format", "gguf_template", "rotate", "effort", "embeddings"),
    *("method", "static", "kv_cache", "ignore", "layers", "target_bits", "target_size", "calibrator", "calibration"),
}
# Flags that are not named as their settings are.
FLAG_SETTINGS = {"asym": "symmetric", "sym": "symmetric", "dynamic": "static", "bits": "weights"}
MAX_JSON_PIECES = 10**6


@dataclass(frozen=True)
class Defaults:
    """What ptq takes for the settings that a recipe leaves open."""

    weights: str
    group_sizes: tuple[int, ...]  # the first that divides every layer
    block_side: int
    block_scales: str
    static_fp8_with_experts: str  # the weights' granularity
    weight_only_fp8: str  # likewise
    calibrator: str
    kv_calibrator: str
    percentile: float
    damp: float
    seq_len: int
    tokens_per_column: int  # of the largest input size; this sets `samples`
    fewest_tokens_on_gpu: int  # likewise
    self_text: str
    rotate: bool  # where it helps and is free


# Records leave settings to these, so they never change.
DEFAULTS_V1 = Defaults(
    weights="int4",
    group_sizes=(128, 64, 32),
    block_side=128,
    block_scales="free",
    static_fp8_with_experts="channel",
    weight_only_fp8="block",
    calibrator="mse",
    kv_calibrator="minmax",  # a clipped key or value spoils every later token, and FP8 gains little from clipping
    percentile=99.99,
    damp=0.08,  # results at 3 and 4 bits hardly depend on it; at 2 bits, 0.03 and 0.2 are both worse
    seq_len=512,
    tokens_per_column=20,
    fewest_tokens_on_gpu=0,
    self_text="plain",
    rotate=False,
)
DEFAULTS = replace(
    DEFAULTS_V1,
    block_scales="power-of-two",  # DeepGEMM would round the weights a second time under any others
    static_fp8_with_experts="tensor",  # vLLM loads static experts in no other way
    weight_only_fp8="channel",  # vLLM fails on blocks without FP8 activations
    tokens_per_column=18,
    fewest_tokens_on_gpu=2**18,
    self_text="varied",
    rotate=True,
)


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The settings of `ptq quantize`, named as its flags are."""

    base: str | None = None
    method: str = "auto"
    effort: str = "default"
    format: str | None = None
    gguf_template: str | None = None
    weights: str | None = None
    embeddings: str | None = None
    activations: str | None = None
    static: bool = False
    kv_cache: str | None = None
    granularity: str | None = None
    group_size: int | None = None
    block_scales: str | None = None
    symmetric: bool = True
    ignore: tuple[str, ...] = ()
    layers: dict[str, dict[str, Any]] = field(default_factory=dict, hash=False)
    target_bits: float | None = None
    target_size: str | int | None = None
    calibrator: str | None = None
    kv_calibrator: str | None = None
    percentile: float | None = None
    calibration: str | None = None
    dataset: str = "self"
    datasets: tuple[str, ...] = ()  # several, in place of that one
    samples: int | None = None
    seq_len: int | None = None
    seed: int = 0
    self_text: str | None = None
    chat_options: dict[str, Any] = field(default_factory=dict, hash=False)
    rotate: bool | None = None
    track: bool = True
    act_order: bool = True
    damp: float | None = None
    tune: int = 0
    tensor_parallel: int | None = None
    validate: bool = True
    eval_dataset: str | None = None
    max_kl: float | None = None
    device: str = "auto"
    dtype: str = "auto"
    max_memory: str | int | None = None
    defaults_version: int | None = None  # 1 leaves open settings to DEFAULTS_V1

    def __new__(cls, **settings: Any) -> "Recipe":
        _check_names(settings)
        return super().__new__(cls)

    def __post_init__(self) -> None:
        for setting in fields(self):
            value = _validated(setting.name, getattr(self, setting.name), setting.type)
            object.__setattr__(self, setting.name, value)
        for pattern in _patterns(list(self.layers)):
            self.layers[pattern] = _layer_settings(pattern, self.layers[pattern])
            recipe_for_layers(self, self.layers[pattern])  # which validates them
        if self.has_target and (self.weights or (self.target_bits and self.target_size)):
            raise PtqError("--target-bits, --target-size and --bits each set the bit widths. Give one of them.")
        if self.datasets and self.dataset != "self":
            raise PtqError("Give one source as dataset, or several as datasets, but not both.")
        if self.self_text and "self" not in sources_of(self):
            raise PtqError("--self-text is about the model's own samples. Leave it or --dataset out.")
        if not self.validate and (self.max_kl is not None or self.eval_dataset):
            raise PtqError("--max-kl and --eval-dataset need validation. Leave --no-validate out.")

    @property
    def has_target(self) -> bool:
        return self.target_bits is not None or self.target_size is not None

    @classmethod
    def from_yaml(cls, path: str | Path) -> "Recipe":
        """Read a recipe file, the record of an earlier run, or a recipe that ships with ptq, by its name."""
        file = _find_recipe(path)
        content = _parse(file)
        if "recipe" not in content:
            return _from_settings(content, file)
        if content.get("version", 1) not in range(1, RECORD_VERSION + 1):
            raise PtqError(f"A newer ptq wrote {file}. Upgrade ptq.")
        withheld = recall(content)
        content = map_texts(content, lambda text: withheld.get(text, text))
        # A record leaves open only what its release chose by default, or did not have yet.
        recipe = replace(_from_settings(content["recipe"], file), defaults_version=1)
        if "requested" in content:
            _remember_request(recipe, _from_settings(content["requested"], file))
        return recipe


def sources_of(recipe: Recipe) -> tuple[str, ...]:
    """Of the calibration text."""
    return recipe.datasets or (recipe.dataset,)


def defaults_of(recipe: Recipe) -> Defaults:
    return DEFAULTS_V1 if recipe.defaults_version == 1 else DEFAULTS


def _remember_request(recipe: Recipe, request: Recipe) -> None:
    object.__setattr__(recipe, "_request", request)  # no field: it is not a setting


def request_behind(recipe: Recipe) -> Recipe:
    """For a recipe read from a record, the settings before ptq resolved them. Otherwise the recipe itself."""
    return getattr(recipe, "_request", recipe)


def with_overrides(recipe: Recipe, settings: Mapping[str, Any]) -> Recipe:
    """Flags on top of a recipe. If they change a record's method or scheme, what ptq chose is chosen anew."""
    changes = expand_bits(settings)
    _check_names(changes)
    changes_text = not changes.keys().isdisjoint({"dataset", "datasets"})
    request = request_behind(recipe)
    if changes_text:
        changes = {"dataset": "self", "datasets": (), "self_text": request.self_text} | changes
    if request is recipe or any(changes[name] != getattr(recipe, name) for name in changes.keys() & DECIDING_SETTINGS):
        return replace(request, **changes)
    changed = replace(recipe, **changes)
    _remember_request(changed, replace(request, **changes))
    return changed


def recipe_for_layers(recipe: Recipe, own_settings: Mapping[str, Any]) -> Recipe:
    """The recipe of layers that have settings of their own. They inherit the rest, and no target applies to them."""
    return replace(recipe, layers={}, target_bits=None, target_size=None, **expand_bits(own_settings))


def expand_bits(settings: Mapping[str, Any]) -> dict[str, Any]:
    """`bits: N` is short for `weights: intN`."""
    expanded = dict(settings)
    if "bits" in expanded:
        bits = expanded.pop("bits")
        if expanded.setdefault("weights", f"int{bits}") != f"int{bits}":
            raise PtqError(f"--bits {bits} contradicts --weights {expanded['weights']}. Give one of them.")
    return expanded


def bundled_recipes() -> dict[str, Path]:
    """The recipes that ship with ptq: inside the package when it is installed, beside it in a checkout."""
    package = Path(__file__).parent
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def _find_recipe(path: str | Path) -> Path:
    if Path(path).is_file():
        return Path(path)
    bundled = bundled_recipes()
    name = str(path).lower().removesuffix(".yaml")
    if name not in bundled:
        raise PtqError(f"There is no recipe {path}. Pass a YAML file, or one of: {', '.join(bundled)}.")
    return bundled[name]


def _parse(file: Path) -> dict[Any, Any]:
    is_json = file.suffix == ".json"
    try:
        content = load_json(file.read_bytes()) if is_json else load_yaml(file.read_bytes())
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        cause = " ".join(str(error).split())[:200]
        raise PtqError(f"{file} is not valid {'JSON' if is_json else 'YAML'}: {cause}") from error
    return _settings_in(content, file)


def _settings_in(content: Any, file: Path) -> dict[str, Any]:
    if not isinstance(content, dict):
        raise PtqError(f"{file} should hold settings such as `method: awq`, one to a line.")
    return _with_underscores(content)


def _with_underscores(settings: Mapping[Any, Any]) -> dict[str, Any]:
    return without_repeats([(str(key).replace("-", "_"), value) for key, value in settings.items()])


def _from_settings(content: Any, file: Path) -> Recipe:
    settings = _settings_in(content, file)
    version = settings.pop("version", RECIPE_VERSION)
    if type(version) is int and version > RECIPE_VERSION:
        raise PtqError(f"{file} is a version {version} recipe, and this ptq reads {RECIPE_VERSION}. Upgrade ptq.")
    if version not in (RECIPE_VERSION, str(RECIPE_VERSION)):
        raise PtqError(f"{file} gives its version as {reprlib.repr(version)}. Write `version: {RECIPE_VERSION}`.")
    _check_names(expand_bits(settings), f"{file} has an")
    return Recipe(**expand_bits(settings))


def _check_names(names: Iterable[str], subject: str = "There is an") -> None:
    known = [setting.name for setting in fields(Recipe)]
    for name in names:
        if name not in known:
            near = [FLAG_SETTINGS[name]] if name in FLAG_SETTINGS else difflib.get_close_matches(name, known, 1)
            hint = f"Did you mean {near[0]!r}?" if near else f"The settings are: {', '.join(known)}."
            raise PtqError(f"{subject} unknown setting {name!r}. {hint}")


def _layer_settings(pattern: str, value: Any) -> dict[str, Any]:
    settings = _with_underscores(_plain_mapping(pattern, value))
    for key in settings:
        if key not in LAYER_SETTINGS:
            raise PtqError(f"Layers cannot have their own {key}, only {', '.join(LAYER_SETTINGS)}.")
    return settings


def _patterns(value: Any) -> tuple[str, ...]:
    patterns = [value] if isinstance(value, str) else value
    if not isinstance(patterns, list | tuple) or not all(isinstance(pattern, str) for pattern in patterns):
        raise PtqError(f"ignore must be a list of patterns, not {reprlib.repr(value)}.")
    for pattern in patterns:
        if pattern.startswith("re:"):
            try:
                re.compile(pattern.removeprefix("re:"))
            except re.error as error:
                raise PtqError(f"{pattern} is not a regular expression ({first_line(error)}).") from error
    return tuple(patterns)


def _dataset_names(value: Any) -> tuple[str, ...]:
    if not isinstance(value, list | tuple) or not all(isinstance(name, str | os.PathLike) for name in value):
        raise PtqError(f"datasets must be a list of files, folders or Hub datasets, not {reprlib.repr(value)}.")
    return tuple(dict.fromkeys(map(os.fspath, value)))


def _plain_mapping(name: str, value: Any) -> dict[str, Any]:
    """A copy, of only such values as a run's record can hold."""
    problem = f"{name} must be a mapping of names to plain values."
    if not isinstance(value, dict) or not all(isinstance(key, str) for key in value):
        raise PtqError(problem)
    try:
        # Piece by piece, since YAML's aliases can stand for an enormous value.
        return json.loads("".join(islice(json.JSONEncoder().iterencode(value), MAX_JSON_PIECES)))
    except (TypeError, ValueError, RecursionError) as error:
        raise PtqError(problem) from error


def _check_type(name: str, value: Any, annotation: Any) -> None:
    allowed = get_args(annotation) if isinstance(annotation, types.UnionType) else (annotation,)
    is_whole_float = type(value) is int and float in allowed
    if type(value) not in allowed and not is_whole_float:
        raise PtqError(f"{name} must be {TYPE_NAMES[allowed[0]]}, not {reprlib.repr(value)}.")


def _check_limits(name: str, value: float) -> None:
    low, high = LIMITS[name]
    if not low <= value <= high:
        wanted = f"from {low} to {high:,}" if high <= 100 or value > high else f"at least {low}"
        raise PtqError(f"{name} must be {wanted}, not {reprlib.repr(value)}.")


def _validated(name: str, value: Any, annotation: Any) -> Any:
    """The value as a recipe keeps it."""
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if name == "datasets":
        return _dataset_names(value)
    if name == "ignore":
        return _patterns(value)
    if name in ("layers", "chat_options"):
        return _plain_mapping(name, value)
    _check_type(name, value, annotation)
    if value is None:
        return None
    if name == "weights":
        value = value.lower()  # GGUF's names are usually written in capitals
    if name in CHOICES and value not in CHOICES[name]:
        raise PtqError(f"{name} must be one of {', '.join(CHOICES[name])}, not {value!r}.")
    if name in LIMITS:
        _check_limits(name, value)
    if name in ("target_size", "max_memory"):
        parse_size(name, value)
    return value
