"""What the user asked for: one frozen, validated object, from flags or YAML. None means "choose for me"."""

import difflib
import json
import os
import re
import reprlib
import types
from dataclasses import dataclass, field, fields, replace
from itertools import islice
from pathlib import Path
from typing import Any, get_args

import yaml

from ptq.errors import PtqError, first_line
from ptq.formats.scheme import ELEMENTS

VERSION = 1
CHOICES = {
    "method": ("auto", "gptq", "awq", "rtn", "fp8", "int8"),
    "weights": tuple(ELEMENTS),
    "activations": ("none", "int8", "fp8", "nvfp4"),
    "kv_cache": ("fp8",),
    "granularity": ("group", "channel", "tensor", "block"),
    "calibrator": ("minmax", "percentile", "mse", "kl"),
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
}
LAYER_SETTINGS = ("weights", "bits", "granularity", "group_size", "symmetric", "activations")
UNITS = {"": 1, "K": 10**3, "M": 10**6, "G": 10**9, "T": 10**12, "KI": 2**10, "MI": 2**20, "GI": 2**30, "TI": 2**40}


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The settings of `ptq quantize`, named as its flags are."""

    method: str = "auto"
    weights: str | None = None
    activations: str | None = None
    static: bool = False
    kv_cache: str | None = None
    granularity: str | None = None
    group_size: int | None = None
    symmetric: bool = True
    ignore: tuple[str, ...] = ()
    layers: dict[str, dict[str, Any]] = field(default_factory=dict, hash=False)
    target_bits: float | None = None
    target_size: str | int | None = None
    calibrator: str | None = None
    percentile: float | None = None
    calibration: str | None = None
    dataset: str = "self"
    samples: int | None = None
    seq_len: int | None = None
    seed: int = 0
    chat_options: dict[str, Any] = field(default_factory=dict, hash=False)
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

    def __post_init__(self) -> None:
        for setting in fields(self):
            name, value = setting.name, getattr(self, setting.name)
            if isinstance(value, os.PathLike):
                value = os.fspath(value)
            if name == "ignore":
                value = _patterns(value)
            elif name in ("layers", "chat_options"):
                value = _mapping(name, value)
            else:
                _check(name, value, setting.type)
            if name in ("target_size", "max_memory") and value is not None:
                byte_count(name, value)
            object.__setattr__(self, name, value)
        for pattern in _patterns(list(self.layers)):
            own = {key.replace("-", "_"): value for key, value in _mapping(pattern, self.layers[pattern]).items()}
            if wrong := own.keys() - LAYER_SETTINGS:
                raise PtqError(f"Layers cannot have their own {wrong.pop()}, only {', '.join(LAYER_SETTINGS)}.")
            replace(self, layers={}, target_bits=None, target_size=None, **expand_bits(own))
            self.layers[pattern] = own
        if self.has_target and (self.weights or (self.target_bits and self.target_size)):
            raise PtqError("--target-bits, --target-size and --bits each set the widths. Give one of them.")
        if not self.validate and (self.max_kl is not None or self.eval_dataset):
            raise PtqError("--max-kl and --eval-dataset need validation. Leave --no-validate out.")

    @property
    def has_target(self) -> bool:
        return self.target_bits is not None or self.target_size is not None

    @classmethod
    def from_yaml(cls, path: str | Path) -> "Recipe":
        """Read a recipe file, the record of an earlier run, or a recipe that ships with ptq, by its name."""
        file = Path(path) if Path(path).is_file() else bundled().get(str(path).removesuffix(".yaml"))
        if file is None:
            raise PtqError(f"There is no recipe {path}. Pass a YAML file, or one of: {', '.join(bundled())}.")
        try:
            content = (json.loads if file.suffix == ".json" else yaml.safe_load)(file.read_bytes())
        except (yaml.YAMLError, ValueError, RecursionError) as error:
            kind = "JSON" if file.suffix == ".json" else "YAML"
            raise PtqError(f"{file} is not valid {kind}: {' '.join(str(error).split())[:200]}") from error
        content = content.get("recipe", content) if isinstance(content, dict) else content
        if not isinstance(content, dict):
            raise PtqError(f"{file} should hold settings such as `method: awq`, one to a line.")
        settings = {str(key).replace("-", "_"): value for key, value in content.items()}
        if (version := settings.pop("version", 1)) != VERSION:
            raise PtqError(f"{file} is a version {version} recipe, and this ptq reads {VERSION}. Upgrade ptq.")
        known = [setting.name for setting in fields(cls)]
        for key in settings.keys() - {*known, "bits"}:
            near = difflib.get_close_matches(key, known, 1)
            hint = f"Did you mean {near[0]!r}?" if near else f"The settings are: {', '.join(known)}."
            raise PtqError(f"{file} has an unknown setting {key!r}. {hint}")
        return cls(**expand_bits(settings))


def expand_bits(settings: dict[str, Any]) -> dict[str, Any]:
    """`bits: N` is short for `weights: intN`."""
    if "bits" not in settings:
        return settings
    rest = {key: value for key, value in settings.items() if key != "bits"}
    if rest.setdefault("weights", f"int{settings['bits']}") != f"int{settings['bits']}":
        raise PtqError(f"--bits {settings['bits']} contradicts --weights {rest['weights']}. Give one of them.")
    return rest


def byte_count(name: str, size: str | int) -> int:
    match = re.fullmatch(r"(\d+\.?\d*) *([KMGT]I?)?B?", str(size).strip().upper())
    if not match or float(match[1]) == 0:
        raise PtqError(f"{name} must be a size such as 5GB or 24GiB, not {size!r}.")
    return int(float(match[1]) * UNITS[match[2] or ""])


def bundled() -> dict[str, Path]:
    """The recipes that ship with ptq: inside the package when installed, beside it in a checkout."""
    package = Path(__file__).parent
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def _patterns(value: Any) -> tuple[str, ...]:
    patterns = [value] if isinstance(value, str) else value
    if not isinstance(patterns, list | tuple) or not all(isinstance(pattern, str) for pattern in patterns):
        raise PtqError(f"ignore must be a list of patterns, not {reprlib.repr(value)}.")
    for pattern in patterns:
        try:
            re.compile(pattern[3:] if pattern.startswith("re:") else "")
        except re.error as error:
            raise PtqError(f"{pattern} is not a regular expression ({first_line(error)}).") from error
    return tuple(patterns)


def _mapping(name: str, value: Any) -> dict[str, Any]:
    """A copy, of what a run's record can hold."""
    try:
        if isinstance(value, dict) and all(isinstance(key, str) for key in value):
            # Piece by piece, since YAML's aliases can stand for an enormous value.
            pieces = list(islice(json.JSONEncoder().iterencode(value), 10**6))
            return json.loads("".join(pieces))
    except (TypeError, ValueError, RecursionError):
        pass
    raise PtqError(f"{name} must be a mapping of names to plain values.")


def _check(name: str, value: Any, annotation: Any) -> None:
    allowed = get_args(annotation) if isinstance(annotation, types.UnionType) else (annotation,)
    if type(value) not in allowed and not (type(value) is int and float in allowed):
        kind = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}[allowed[0]]
        raise PtqError(f"{name} must be {kind}, not {reprlib.repr(value)}.")
    if value is None:
        return
    if name in CHOICES and value not in CHOICES[name]:
        raise PtqError(f"{name} must be one of {', '.join(CHOICES[name])}, not {value!r}.")
    if name in LIMITS and not LIMITS[name][0] <= value <= LIMITS[name][1]:
        low, high = LIMITS[name]
        raise PtqError(f"{name} must be {f'from {low} to {high}' if high <= 100 else f'at least {low}'}, not {value}.")
