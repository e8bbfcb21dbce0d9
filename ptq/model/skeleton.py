"""A model without its weights, and which tensor of the checkpoint belongs to each parameter.

This file and loader.py lean on transformers' internals. The tested versions are in pyproject.toml.
"""

import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.pytorch_utils import Conv1D

from ptq.errors import PtqError, first_line
from ptq.formats.compressed import SUFFIXES
from ptq.model.experts import Experts, can_split, is_fused_experts
from ptq.model.source import Source

FLOATS = (torch.bfloat16, torch.float16, torch.float32)


@dataclass(frozen=True)
class Skeleton:
    source: Source
    model: Any  # parameters on the meta device; Conv1D and fused experts replaced by Linears
    blocks_name: str
    stored: dict[str, str]  # parameter -> the checkpoint's key, where they correspond one to one
    converted: dict[str, str]  # key -> the parameter that transformers converts it into
    transposed: frozenset[str]  # weights that the checkpoint holds as [in, out]
    quantization: dict[str, Any] | None
    stored_dtype: torch.dtype

    @property
    def blocks(self) -> nn.ModuleList:
        return self.model.get_submodule(self.blocks_name)

    @property
    def dtype(self) -> torch.dtype:
        """What it computes in."""
        return self.model.config.dtype

    @property
    def text_config(self) -> Any:
        return self.model.config.get_text_config()

    @property
    def tied(self) -> dict[str, str]:
        """Parameters that are another parameter, which they map to."""
        return dict(self.model.all_tied_weights_keys or {})

    @cached_property
    def head_name(self) -> str | None:
        head = self.model.get_output_embeddings()
        return next((name for name, module in self.model.named_modules() if module is head), None)

    def is_in_block(self, name: str) -> bool:
        return name.startswith(f"{self.blocks_name}.")

    def prefix(self, block: int) -> str:
        return f"{self.blocks_name}.{block}."

    def stored_name(self, module: str) -> str:
        """What the checkpoint calls a module that has a weight."""
        return self.stored.get(f"{module}.weight", f"{module}.weight").removesuffix(".weight")

    def keys_under(self, prefix: str) -> list[str]:
        direct = [key for name, key in self.stored.items() if name.startswith(prefix)]
        return direct + [key for key, name in self.converted.items() if name.startswith(prefix)]


def parameter_count(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def load_config(source: Source, trust_remote_code: bool) -> Any:
    kind = source.config.get("model_type")
    try:
        config = transformers.AutoConfig.from_pretrained(source.folder, trust_remote_code=trust_remote_code)
    except Exception as error:  # configs validate themselves with errors of many types
        remedy = "Upgrade transformers, or pass --trust-remote-code if the model brings code that you trust"
        raise PtqError(f"transformers cannot read this {kind!r} config ({first_line(error)}). {remedy}.") from error
    if source.widening:
        vars(config).pop("quantization_config", None)
    return config


def load_tokenizer(source: Source, trust_remote_code: bool = False) -> Any:
    remedy = "Copy the original model's tokenizer files into its folder."
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(source.folder, trust_remote_code=trust_remote_code)
    except Exception as error:  # likewise
        raise PtqError(f"{source.name} has no usable tokenizer ({first_line(error)}). {remedy}") from error
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # transformers makes an empty one up
        raise PtqError(f"{source.name} has no tokenizer. {remedy}")
    return tokenizer


def stored_dtype(source: Source, config: Any) -> torch.dtype:
    """The dtype that loaders will give the model, and so its scales."""
    for declared in (config.dtype, config.get_text_config().dtype):
        if declared in FLOATS:
            return declared
    counts: Counter[torch.dtype] = Counter()
    for header in source.headers.values():
        counts[header.dtype] += header.numel()
    return max(FLOATS, key=counts.__getitem__)


def _empty_model(config: Any, dtype: torch.dtype, trust_remote_code: bool) -> Any:
    sees_images = config.get_text_config() is not config and type(config) in (
        transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    )
    auto: Any = transformers.AutoModelForImageTextToText if sees_images else transformers.AutoModelForCausalLM
    refusal = f"{config.model_type} is not a decoder-only language model, which is what ptq works on."
    if getattr(config, "is_encoder_decoder", False):
        raise PtqError(refusal)
    try:
        # Buffers stay real: rotary tables and the like are computed, not stored.
        with init_empty_weights(include_buffers=False):
            return auto.from_config(config, dtype=dtype, trust_remote_code=trust_remote_code).eval()
    except ValueError as error:
        raise PtqError(f"{refusal} ({first_line(error)})") from error


def _find_blocks(model: Any) -> str:
    depth = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    sizes = {
        name: parameter_count(module)
        for name, module in model.named_modules()
        if isinstance(module, nn.ModuleList) and len(module) == depth
    }
    if not sizes:
        raise PtqError(f"{type(model).__name__} has no list of decoder blocks, so ptq cannot stream it.")
    return str(max(sizes, key=sizes.__getitem__))


def _replace_conv1d(model: Any) -> frozenset[str]:
    found = {name: module for name, module in model.named_modules() if isinstance(module, Conv1D)}
    for name, module in found.items():
        columns, rows = module.weight.shape
        model.set_submodule(name, nn.Linear(columns, rows, device="meta", dtype=module.weight.dtype))
    return frozenset(f"{name}.weight" for name in found)


def _match_keys(model: Any, source: Source) -> tuple[dict[str, str], dict[str, tuple[str, int]]]:
    """Parameter -> key for plain renamings; key -> (parameter, position among its converter's inputs) otherwise."""
    transforms = get_model_conversion_mapping(model)
    renamings = [entry for entry in transforms if isinstance(entry, WeightRenaming)]
    converters = [entry for entry in transforms if isinstance(entry, WeightConverter)]
    positions = {pattern: index for entry in converters for index, pattern in enumerate(entry.source_patterns)}
    state = model.state_dict()
    # A quantized layer's tensors go wherever its weight would.
    parts = re.compile(rf"\.({'|'.join(SUFFIXES)})$")
    stored, converted = {}, {}
    for key in dict.fromkeys(parts.sub(".weight", key) for key in source.headers):
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, state)
        if name not in state and key in state:
            name, pattern = key, None
        if name in state and pattern is None:
            stored[name] = key
        elif name in state and pattern is not None:
            converted[key] = name, positions[pattern]
    return stored, converted


def _split_experts(model: Any, stored: dict[str, str], converted: dict[str, tuple[str, int]]) -> None:
    """Replace fused experts by Linears wherever the checkpoint holds a matrix per expert."""
    members: dict[str, list[tuple[str, int, str]]] = {}
    for key, (name, _) in converted.items():
        if match := re.search(r"\.(\d+)\.(\w+)\.weight$", key):
            members.setdefault(name.rpartition(".")[0], []).append((key, int(match[1]), match[2]))
    for owner, keys in members.items():
        fused = model.get_submodule(owner)
        if not (is_fused_experts(fused) and can_split(fused)):
            continue
        places = {part: (converted[key][0].endswith("down_proj"), converted[key][1]) for key, _, part in keys}
        projections = sorted(places, key=places.__getitem__)
        count, *down = fused.down_proj.shape
        down_shape = torch.Size(down[::-1] if fused.is_transposed else down)
        shapes = [down_shape[::-1]] * (len(projections) - 1) + [down_shape]
        model.set_submodule(owner, Experts(fused, projections, shapes, count))
        for key, expert, part in keys:
            stored[f"{owner}.{expert}.{part}.weight"] = key
            del converted[key]


def build_skeleton(source: Source, dtype: torch.dtype | None = None, trust_remote_code: bool = False) -> Skeleton:
    config = load_config(source, trust_remote_code)
    quantization = vars(config).pop("quantization_config", None)
    on_disk = stored_dtype(source, config)
    model = _empty_model(config, dtype or on_disk, trust_remote_code).requires_grad_(False)
    transposed = _replace_conv1d(model)
    stored, converted = _match_keys(model, source)
    _split_experts(model, stored, converted)
    targets = {key: name for key, (name, _) in converted.items()}
    return Skeleton(source, model, _find_blocks(model), stored, targets, transposed, quantization, on_disk)


def window_length(skeleton: Skeleton, request: int | None, usual: int) -> int:
    limit = getattr(skeleton.text_config, "max_position_embeddings", None)
    if request is None:
        return min(usual, limit or usual)
    if request < 2 or (limit and request > limit):
        raise PtqError(f"--seq-len must be from 2 to the model's limit of {limit} tokens, not {request}.")
    return request
