"""Which of a checkpoint's tensors belongs to each of a model's parameters."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from ptq.formats.compressed_layer import SUFFIXES
from ptq.formats.exl3_layer import EXL3_SUFFIXES
from ptq.model.experts import fused_form, separate_experts
from ptq.model.unusual_experts import rebuild_unusual_layers

LAYER_SUFFIX = re.compile(rf"\.({'|'.join(SUFFIXES + EXL3_SUFFIXES)})$")
EXPERT_KEY = re.compile(r"\.(\d+)\.(\w+)\.weight$")


class Conversion(NamedTuple):
    """What transformers makes of a tensor that it does not just rename."""

    parameter: str
    position: int  # among the converter's inputs
    pattern: str  # of the converter's, that matched the key


class ExpertKey(NamedTuple):
    key: str
    expert: int
    projection: str


class KeyMap(NamedTuple):
    direct: dict[str, str]  # parameter -> key, where they match one to one
    converted: dict[str, str]  # key -> the parameter that transformers converts it into
    foreign_experts: frozenset[str]  # modules whose experts are stored one by one, which transformers cannot load


def _match(model: Any, keys: Iterable[str]) -> tuple[dict[str, str], dict[str, Conversion], dict[str, str]]:
    """The last is for the keys that match nothing: what each is renamed to."""
    transforms = get_model_conversion_mapping(model)
    renamings = [entry for entry in transforms if isinstance(entry, WeightRenaming)]
    converters = [entry for entry in transforms if isinstance(entry, WeightConverter)]
    positions = {pattern: index for entry in converters for index, pattern in enumerate(entry.source_patterns)}
    state = model.state_dict()
    direct = {}
    converted = {}
    unmatched = {}
    # A quantized layer's tensors go wherever its weight would.
    for key in dict.fromkeys(LAYER_SUFFIX.sub(".weight", key) for key in keys):
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, state)
        if name in state and pattern is not None:
            converted[key] = Conversion(name, positions[pattern], pattern)
        elif name in state:
            direct[name] = key
        elif key in state:
            direct[key] = key
        else:
            unmatched[key] = name
    return direct, converted, unmatched


def parameter_names(model: Any, names: Iterable[str]) -> dict[str, str]:
    """What the model now calls each of these, which may be from an older version of it. Unknown ones are left out."""
    names = list(names)
    state = model.state_dict()
    renamed = {key: name for name, key in _match(model, names)[0].items()}
    return renamed | {name: name for name in names if name in state}


def is_converted(model: Any, key: str) -> bool:
    return bool(_match(model, [key])[1])


def conversion_patterns(model: Any, keys: Iterable[str]) -> dict[str, str]:
    return {key: conversion.pattern for key, conversion in _match(model, keys)[1].items()}


def split_patterns(model: Any) -> list[str]:
    """Of the tensors that transformers would cut into several, whether or not this model has any."""
    converters = [entry for entry in get_model_conversion_mapping(model) if isinstance(entry, WeightConverter)]
    return [pattern for entry in converters if len(entry.target_patterns) > 1 for pattern in entry.source_patterns]


def _expert_keys(converted: dict[str, Conversion]) -> dict[str, list[ExpertKey]]:
    """By the module that transformers would fuse them into."""
    found = defaultdict(list)
    for key, conversion in converted.items():
        if match := EXPERT_KEY.search(key):
            owner = conversion.parameter.rpartition(".")[0]
            found[owner].append(ExpertKey(key, int(match[1]), match[2]))
    return found


def _running_order(keys: list[ExpertKey], converted: dict[str, Conversion]) -> list[str]:
    """The projections' names."""
    order = {}
    for key, _, projection in keys:
        is_down = converted[key].parameter.endswith("down_proj")
        order[projection] = (is_down, converted[key].position)
    return sorted(order, key=lambda projection: order[projection])


def _separate_foreign_experts(model: Any, unmatched_names: Iterable[str]) -> frozenset[str]:
    prefix = f"{model.base_model_prefix}."
    names = {name.removeprefix(prefix) for name in unmatched_names}
    owners = rebuild_unusual_layers(model, names | {prefix + name for name in names})
    for owner, module in list(model.named_modules()):
        form = fused_form(module)
        if form and f"{owner.removeprefix(prefix)}.0.down_proj.weight" in names:
            separate_experts(model, owner, form, form.projections)
            owners.append(owner)
    return frozenset(owners)


def map_keys(model: Any, keys: Iterable[str]) -> KeyMap:
    """Where the checkpoint holds a matrix for each expert, the model's fused experts are replaced by Linears."""
    direct, converted, unmatched = _match(model, keys)
    for owner, expert_keys in _expert_keys(converted).items():
        form = fused_form(model.get_submodule(owner))
        if form is None or form.has_bias or form.is_interleaved:
            continue
        separate_experts(model, owner, form, _running_order(expert_keys, converted))
        for key, expert, projection in expert_keys:
            direct[f"{owner}.{expert}.{projection}.weight"] = key
            del converted[key]
    if foreign_experts := _separate_foreign_experts(model, unmatched.values()):
        direct |= _match(model, unmatched)[0]
    return KeyMap(direct, {key: conversion.parameter for key, conversion in converted.items()}, foreign_experts)
