"""Which of a checkpoint's tensors belongs to each of a model's parameters."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from ptq.formats.compressed_layer import SUFFIXES
from ptq.model.experts import Experts, can_split, is_fused_experts

LAYER_SUFFIX = re.compile(rf"\.({'|'.join(SUFFIXES)})$")
EXPERT_KEY = re.compile(r"\.(\d+)\.(\w+)\.weight$")


class Conversion(NamedTuple):
    """What transformers makes of a tensor that it does not just rename."""

    parameter: str
    position: int  # among the converter's inputs


class ExpertKey(NamedTuple):
    key: str
    expert: int
    projection: str


def _match(model: Any, keys: Iterable[str]) -> tuple[dict[str, str], dict[str, Conversion]]:
    transforms = get_model_conversion_mapping(model)
    renamings = [entry for entry in transforms if isinstance(entry, WeightRenaming)]
    converters = [entry for entry in transforms if isinstance(entry, WeightConverter)]
    positions = {pattern: index for entry in converters for index, pattern in enumerate(entry.source_patterns)}
    state = model.state_dict()
    direct = {}
    converted = {}
    # A quantized layer's tensors go wherever its weight would.
    for key in dict.fromkeys(LAYER_SUFFIX.sub(".weight", key) for key in keys):
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, state)
        if name in state and pattern is not None:
            converted[key] = Conversion(name, positions[pattern])
        elif name in state:
            direct[name] = key
        elif key in state:
            direct[key] = key
    return direct, converted


def _expert_keys(converted: dict[str, Conversion]) -> dict[str, list[ExpertKey]]:
    """By the module that transformers would fuse them into."""
    found = defaultdict(list)
    for key, conversion in converted.items():
        if match := EXPERT_KEY.search(key):
            owner = conversion.parameter.rpartition(".")[0]
            found[owner].append(ExpertKey(key, int(match[1]), match[2]))
    return found


def _separate_experts(fused: Any, keys: list[ExpertKey], converted: dict[str, Conversion]) -> Experts:
    running_order = {}
    for key, _, projection in keys:
        is_down = converted[key].parameter.endswith("down_proj")
        running_order[projection] = (is_down, converted[key].position)
    projections = sorted(running_order, key=lambda projection: running_order[projection])
    count, *down = fused.down_proj.shape
    down_shape = torch.Size(down[::-1] if fused.is_transposed else down)
    up_shapes = [down_shape[::-1]] * (len(projections) - 1)
    return Experts(fused, projections, [*up_shapes, down_shape], count)


def map_keys(model: Any, keys: Iterable[str]) -> tuple[dict[str, str], dict[str, str]]:
    """Parameter -> key where they match one to one, and key -> parameter where transformers converts.

    Where the checkpoint holds a matrix for each expert, the model's fused experts are replaced by Linears.
    """
    direct, converted = _match(model, keys)
    for owner, expert_keys in _expert_keys(converted).items():
        fused = model.get_submodule(owner)
        if not (is_fused_experts(fused) and can_split(fused)):
            continue
        model.set_submodule(owner, _separate_experts(fused, expert_keys, converted))
        for key, expert, projection in expert_keys:
            direct[f"{owner}.{expert}.{projection}.weight"] = key
            del converted[key]
    return direct, {key: conversion.parameter for key, conversion in converted.items()}
