"""What the user asked for: one frozen, validated object, from flags or a file. None means "choose for me"."""

import difflib
import json
import os
import re
import reprlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from functools import wraps
from itertools import islice
from pathlib import Path
from typing import Any

import click
import yaml

from ptq.formats.registry import DEFAULT_FORMAT, FORMATS
from ptq.formats.scheme import ELEMENTS
from ptq.migrations import current_record, current_settings
from ptq.util.files import load_settings, without_repeats
from ptq.util.messages import PtqError, first_line
from ptq.util.numbers import parse_size
from ptq.util.privacy import map_texts, recall

RECIPE_VERSION = 1
CALIBRATORS = ("minmax", "percentile", "mse", "kl")
EFFORTS = ("low", "default", "max")
WEIGHTS = (*ELEMENTS, *(name for format in FORMATS.values() for name in format.weights))
# The command line parses its flags with these too.
TYPES: dict[str, click.ParamType[Any]] = {
    "method": click.Choice(["auto", "gptq", "awq", "rtn", "fp8", "int8"]),
    "effort": click.Choice(EFFORTS),
    "weights": click.Choice(WEIGHTS, case_sensitive=False),  # GGUF's names are usually written in capitals
    "embeddings": click.Choice(["int8", "int4"]),
    "activations": click.Choice(["none", "int8", "fp8", "nvfp4", "binary"]),
    "kv_cache": click.Choice(["fp8"]),
    "granularity": click.Choice(["group", "channel", "tensor", "block"]),
    "block_scales": click.Choice(["power-of-two", "free"]),
    "calibrator": click.Choice(CALIBRATORS),
    "kv_calibrator": click.Choice(CALIBRATORS),
    "dtype": click.Choice(["auto", "float32", "bfloat16", "float16"]),
    "group_size": click.IntRange(1, 2**20),
    "samples": click.IntRange(1, 2**30),
    "seq_len": click.IntRange(2, 2**30),
    "seed": click.IntRange(0, 2**63 - 1),
    "tune": click.IntRange(0, 2**20),
    "tensor_parallel": click.IntRange(1, 2**20),
    "percentile": click.FloatRange(50, 100),
    "damp": click.FloatRange(0, 1),
    "context": click.IntRange(1, 2**30),
    "max_kl": click.FloatRange(0),
    "target_kl": click.FloatRange(0, min_open=True),
    "target_bits": click.FloatRange(1, 16),
    **dict.fromkeys(("static", "symmetric", "rotate", "track", "act_order", "validate"), click.BOOL),
}
LAYER_SETTINGS = ("weights", "bits", "granularity", "group_size", "symmetric", "activations")
PATH_SETTINGS = ("base", "calibration", "gguf_template", "llama_cpp")
GOALS = ("target_kl", "fit")  # which come down to a target_size
SIZE_SETTINGS = ("weights", "target_bits", "target_size", *GOALS)
DATASET_SETTINGS = ("dataset", "datasets", "eval_dataset")
# What ptq chooses for the open settings depends on these.
DECIDING_SETTINGS = {
    *LAYER_SETTINGS,
    *SIZE_SETTINGS,
    *("tune", "format", "gguf_template", "rotate", "effort", "embeddings"),
    *("method", "static", "kv_cache", "ignore", "layers", "calibrator", "calibration"),
}
# Flags that are not named as their settings are.
FLAG_SETTINGS = {"asym": "symmetric", "sym": "symmetric", "dynamic": "static", "bits": "weights"}
MAX_JSON_PIECES = 10**6
PLAIN_NAME = re.compile(r"(?!.*mmproj)[A-Za-z0-9][A-Za-z0-9._+-]{0,99}")


def _naming_unknown_settings(init: Callable[..., None]) -> Callable[..., None]:
    @wraps(init)
    def checked_init(recipe: "Recipe", **settings: Any) -> None:
        _check_names(settings)
        init(recipe, **settings)

    return checked_init


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The settings of `ptq quantize`, named as its flags are."""

    base: str | None = None
    method: str = "auto"
    effort: str = "default"
    name: str | None = None
    format: str | None = None
    gguf_template: str | None = None
    llama_cpp: str | None = None
    max_shard_size: str | int | None = None
    weights: str | None = None  # several, with commas between, make a ladder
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
    target_kl: float | None = None
    fit: str | int | None = None
    context: int | None = None
    calibrator: str | None = None
    kv_calibrator: str | None = None
    percentile: float | None = None
    calibration: str | None = None
    dataset: str = "self"
    datasets: tuple[str, ...] = ()  # several, in place of that one
    samples: int | None = None
    seq_len: int | None = None
    seed: int = 0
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
    # Of a recipe that was read from a record: where ptq chose a setting, what had been asked for.
    requested: dict[str, Any] = field(default_factory=dict, hash=False, repr=False)

    def __post_init__(self) -> None:
        for setting in fields(self):
            if (value := getattr(self, setting.name)) is not setting.default:
                object.__setattr__(self, setting.name, _validated(setting.name, value))
        _check_patterns([*self.ignore, *self.layers])
        for pattern, settings in self.layers.items():
            self.layers[pattern] = _layer_settings(pattern, settings)
            recipe_for_layers(self, self.layers[pattern])  # which validates them
        if len(given := [name for name in SIZE_SETTINGS if getattr(self, name)]) > 1:
            flags = " and ".join("--bits" if name == "weights" else f"--{name.replace('_', '-')}" for name in given)
            raise PtqError(f"{flags} each set the bit widths. Give one of them.")
        if self.target_kl and (self.max_kl is not None or not self.validate):
            raise PtqError("--target-kl validates against its own limit. Leave --max-kl and --no-validate out.")
        if self.datasets and self.dataset != "self":
            raise PtqError("Give one source as dataset, or several as datasets, but not both.")
        if self.rotate and (self.calibration or self.gguf_template):
            flag = "--calibration" if self.calibration else "--gguf-template"
            raise PtqError(f"{flag} describes the original's channels, which --rotate would mix. Give one of them.")
        if not self.validate and (self.max_kl is not None or self.eval_dataset):
            raise PtqError("--max-kl and --eval-dataset need validation. Leave --no-validate out.")

    @property
    def has_target(self) -> bool:
        return self.target_bits is not None or self.target_size is not None

    @property
    def rungs(self) -> list[str]:
        """The weights that it names."""
        return self.weights.split(",") if self.weights else []

    @classmethod
    def from_yaml(cls, path: str | Path) -> "Recipe":
        """Read a recipe file, the record of an earlier run, or a recipe that ships with ptq, by its name."""
        file = _find_recipe(path)
        content = _parse(file)
        if "recipe" not in content:
            return _from_settings(content, file)
        withheld = recall(content)
        record = map_texts(current_record(content, file), lambda text: withheld.get(text, text))
        used = _from_settings(record["recipe"], file)
        asked = settings_of(_from_settings(record.get("requested", record["recipe"]), file))
        return replace(used, requested={name: value for name, value in asked.items() if value != getattr(used, name)})


Recipe.__init__ = _naming_unknown_settings(Recipe.__init__)  # type: ignore[method-assign]


def settings_of(recipe: Recipe) -> dict[str, Any]:
    return {name: value for name, value in asdict(recipe).items() if name != "requested"}


def sources_of(recipe: Recipe) -> tuple[str, ...]:
    """Of the calibration text."""
    return recipe.datasets or (recipe.dataset,)


def format_of(recipe: Recipe) -> str:
    """A weight type or a setting that only one format has implies that format."""
    for name, format in FORMATS.items():
        own = [f"--{setting.replace('_', '-')}" for setting in format.settings if getattr(recipe, setting)]
        own += [f"--weights {weights}" for weights in recipe.rungs if weights in format.weights]
        if own and recipe.format not in (None, name):
            raise PtqError(f"{own[0]} needs --format {name}.")
        if own:
            return name
    return recipe.format or DEFAULT_FORMAT


def as_requested(recipe: Recipe) -> Recipe:
    """Without what ptq chose in an earlier run."""
    return replace(recipe, requested={}, **recipe.requested)


def with_goal_met_by(recipe: Recipe, size: int) -> Recipe:
    """What the pipeline runs for a recipe with a goal. `with_goal` leads back."""
    settings: dict[str, Any] = {"target_size": size, "max_kl": recipe.target_kl or recipe.max_kl} | dict.fromkeys(GOALS)
    return replace(recipe, **settings, requested=recipe.requested | {name: getattr(recipe, name) for name in settings})


def with_goal(recipe: Recipe) -> Recipe:
    if not recipe.requested.keys() >= set(GOALS):
        return recipe
    return replace(recipe, **{name: recipe.requested[name] for name in (*GOALS, "target_size", "max_kl")})


def with_overrides(recipe: Recipe, settings: Mapping[str, Any]) -> Recipe:
    """Flags on top of a recipe. If they change a record's method or scheme, what ptq chose is chosen anew."""
    changes = expand_bits(settings, recipe)
    _check_names(changes)
    if "dataset" in changes or "datasets" in changes:
        changes = {"dataset": "self", "datasets": ()} | changes
    if any(changes.get(name) for name in SIZE_SETTINGS):
        changes = dict.fromkeys(SIZE_SETTINGS) | changes
    if changes.get("target_kl"):
        changes = {"max_kl": None} | changes
    if any(changes[name] != getattr(recipe, name) for name in changes.keys() & DECIDING_SETTINGS):
        recipe = as_requested(recipe)
    requested = {name: value for name, value in recipe.requested.items() if name not in changes}
    changes.setdefault("requested", requested)
    return replace(recipe, **changes)


def recipe_for_layers(recipe: Recipe, own_settings: Mapping[str, Any]) -> Recipe:
    """The recipe of layers that have settings of their own. They inherit the rest, and no target applies to them."""
    no_targets: dict[str, Any] = dict.fromkeys(("target_bits", "target_size", *GOALS))
    return replace(recipe, layers={}, **no_targets, **expand_bits(own_settings, recipe))


def _items(value: Any) -> list[str]:
    """Of a list, or of text with commas between."""
    return [item.strip() for each in (value if isinstance(value, list) else [value]) for item in str(each).split(",")]


def expand_bits(settings: Mapping[str, Any], recipe: Recipe | None = None) -> dict[str, Any]:
    """`bits: N` is short for `weights: intN`, or for what the format has in its place. `recipe` is what they change."""
    expanded = dict(settings)
    if "bits" in expanded:
        bits = expanded.pop("bits")
        format = str(settings.get("format") or (recipe and format_of(recipe)))
        prefix = FORMATS.get(format, FORMATS[DEFAULT_FORMAT]).bits_prefix
        rungs = [f"{prefix}{each}" for each in _items(_as_json("bits", bits))]
        if not rungs or not set(rungs) <= set(WEIGHTS):
            known = ", ".join(name.removeprefix(prefix) for name in WEIGHTS if name.startswith(prefix))
            raise PtqError(f"bits must be one of {known}, not {reprlib.repr(bits)}.")
        if _items(expanded.setdefault("weights", ",".join(rungs))) != rungs:
            raise PtqError(f"--bits {bits} contradicts --weights {expanded['weights']}. Give one of them.")
    return expanded


def check_no_grid_settings(recipe: Recipe, kind: str) -> None:
    """For a `kind` of weights that fixes its own scales, beside activations that stay as they are."""
    flags = {
        "--activations": recipe.activations not in (None, "none"),
        "--embeddings": recipe.embeddings,
        "--static": recipe.static,
        "--kv-cache": recipe.kv_cache,
        "--granularity": recipe.granularity,
        "--group-size": recipe.group_size,
        "--asym": not recipe.symmetric,
        f"--method {recipe.method}": recipe.method in ("fp8", "int8"),
    }
    for flag, is_given in flags.items():
        if is_given:
            raise PtqError(f"{flag} does not apply to {kind}. Leave it out.")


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
    try:
        content = load_settings(file)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        cause = " ".join(str(error).split())[:200]
        raise PtqError(f"{file} is not valid {'JSON' if file.suffix == '.json' else 'YAML'}: {cause}") from error
    return _settings_in(content, file)


def _settings_in(content: Any, file: Path) -> dict[str, Any]:
    if not isinstance(content, dict):
        raise PtqError(f"{file} should hold settings such as `method: awq`, one to a line.")
    return _with_underscores(content)


def _with_underscores(settings: Mapping[Any, Any]) -> dict[str, Any]:
    return without_repeats([(str(key).replace("-", "_"), value) for key, value in settings.items()])


def _from_settings(content: Any, file: Path) -> Recipe:
    settings = current_settings(_settings_in(content, file))
    version = settings.pop("version", RECIPE_VERSION)
    if type(version) is int and version > RECIPE_VERSION:
        raise PtqError(f"{file} is a version {version} recipe, and this ptq reads {RECIPE_VERSION}. Upgrade ptq.")
    if version not in (RECIPE_VERSION, str(RECIPE_VERSION)):
        raise PtqError(f"{file} gives its version as {reprlib.repr(version)}. Write `version: {RECIPE_VERSION}`.")
    _check_names(expand_bits(settings), f"{file} has an")
    return Recipe(**expand_bits(settings))


def _check_names(names: Iterable[str], subject: str = "There is an") -> None:
    known = [setting.name for setting in fields(Recipe) if setting.repr]
    for name in names:
        if name not in (*known, "requested"):
            near = [FLAG_SETTINGS[name]] if name in FLAG_SETTINGS else difflib.get_close_matches(name, known, 1)
            hint = f"Did you mean {near[0]!r}?" if near else f"The settings are: {', '.join(known)}."
            raise PtqError(f"{subject} unknown setting {name!r}. {hint}")


def _layer_settings(pattern: str, value: Any) -> dict[str, Any]:
    settings = _with_underscores(_as_mapping(pattern, value))
    for key in settings:
        if key not in LAYER_SETTINGS:
            raise PtqError(f"Layers cannot have their own {key}, only {', '.join(LAYER_SETTINGS)}.")
        if len(_items(settings[key])) > 1:
            raise PtqError(f"{pattern} can have only one value of {key}.")
    return settings


def _check_patterns(patterns: Iterable[str]) -> None:
    for pattern in patterns:
        try:
            re.compile(pattern.removeprefix("re:") if pattern.startswith("re:") else "")
        except re.error as error:
            raise PtqError(f"{pattern} is not a regular expression ({first_line(error)}).") from error


def _as_json(name: str, value: Any) -> Any:
    """A copy, as a run's record would hold it. It is made in pieces, since YAML's aliases can make a value enormous."""
    try:
        return json.loads("".join(islice(json.JSONEncoder(default=os.fspath).iterencode(value), MAX_JSON_PIECES)))
    except (TypeError, ValueError, RecursionError) as error:
        raise PtqError(f"{name} must be made of plain values, not {reprlib.repr(value)}.") from error


def _as_mapping(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise PtqError(f"{name} must be a mapping of names to values, not {reprlib.repr(value)}.")
    return value


def _validated(name: str, value: Any) -> Any:
    """The value as a recipe keeps it."""
    value = _as_json(name, value)
    if name in ("layers", "chat_options", "requested"):
        return _as_mapping(name, value)
    if name in ("ignore", "datasets"):
        items = [value] if isinstance(value, str) and name == "ignore" else value
        if not isinstance(items, list) or not all(isinstance(item, str) for item in items):
            raise PtqError(f"{name} must be a list of names, not {reprlib.repr(value)}.")
        return tuple(dict.fromkeys(items))
    if name in ("target_size", "fit", "max_memory", "max_shard_size"):
        parse_size(name, value)
        return value
    if name == "weights" and value:
        return ",".join(dict.fromkeys(_converted(name, item) for item in _items(value)))
    if name == "name" and not (isinstance(value, str) and PLAIN_NAME.fullmatch(value)):
        raise PtqError(f"name must be letters, digits and ._+- without `mmproj`, not {reprlib.repr(value)}.")
    return _converted(name, value)


def _converted(name: str, value: Any) -> Any:
    kind = click.Choice(FORMATS) if name == "format" else TYPES.get(name)
    if str(value).lower() == "nan" or not (kind or isinstance(value, str)):
        raise PtqError(f"{name} cannot be {reprlib.repr(value)}.")
    try:
        return kind.convert(str(value), None, None) if kind else value  # as text, or 4.5 would pass for 4
    except click.BadParameter as error:
        raise PtqError(f"{name}: {first_line(error, 400)}.") from error
