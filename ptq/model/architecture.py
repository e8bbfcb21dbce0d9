"""Build a transformers model on the meta device, and find its blocks and its limits."""

from collections import Counter
from itertools import accumulate
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from ptq.sources.source import Source
from ptq.util.messages import PtqError, first_line

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
SMALLEST_STACK_SHARE = 0.05  # of the largest stack; below it are lists of heads and adapters


def parameter_count(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def stored_dtype(source: Source) -> torch.dtype:
    """The dtype that loaders will give the model, and so its scales."""
    config = source.load_config()
    for declared in (config.dtype, config.get_text_config().dtype):
        if declared in FLOATS:
            return declared
    counts: Counter[torch.dtype] = Counter()
    for header in source.headers.values():
        counts[header.dtype] += header.numel()
    return max(FLOATS, key=lambda dtype: counts[dtype])


def _set_what_ptq_relies_on(config: Any) -> None:
    """These say how to run a model, and nothing of what it computes. The output's config keeps the source's."""
    if config._attn_implementation not in ("eager", "sdpa"):
        config._attn_implementation = None
    for part in (config, config.get_text_config()):
        part.return_dict = True
        part.output_attentions = False
        part.output_hidden_states = False


def empty_model(auto_class: Any, config: Any, dtype: torch.dtype, trust_remote_code: bool) -> Any:
    _set_what_ptq_relies_on(config)
    try:
        # Buffers stay real: rotary tables and the like are computed, not stored.
        with init_empty_weights(include_buffers=False):
            model = auto_class.from_config(config, dtype=dtype, trust_remote_code=trust_remote_code)
    except Exception as error:  # a model's constructor raises whatever its config makes it
        if "Unrecognized configuration class" in str(error):
            message = f"transformers has no {auto_class.__name__} for a {config.model_type}, so ptq cannot build it."
        else:
            cause = f"{type(error).__name__}: {first_line(error)}"
            message = f"transformers cannot build this {config.model_type} ({cause}). Check config.json."
        raise PtqError(message) from error
    return model.eval().requires_grad_(False)


def find_blocks(model: Any) -> str:
    """The name of the list of decoder blocks: the largest list that has one module for each layer."""
    # Where a block holds two layers, the second name counts the blocks.
    depths = [getattr(model.config.get_text_config(), name, None) for name in ("num_hidden_layers", "num_layers")]
    own_configs = (type(model.config), type(model.config.get_text_config()))
    other_parts = tuple(  # such as a vision tower, which may be as deep
        f"{name}."
        for name, module in model.named_modules()
        if isinstance(module, PreTrainedModel) and type(module.config) not in own_configs
    )
    sizes = {
        name: parameter_count(module)
        for name, module in model.named_modules()
        if isinstance(module, nn.ModuleList) and len(module) in depths and not name.startswith(other_parts)
    }
    if not sizes:
        raise PtqError(f"{type(model).__name__} has no list of decoder blocks, so ptq cannot stream it.")
    return str(max(sizes, key=lambda name: sizes[name]))


def _linears(module: nn.Module) -> list[nn.Linear]:
    return [each for each in module.modules() if isinstance(each, nn.Linear)]


def lists_of_blocks(model: nn.Module) -> dict[str, int]:
    """The outermost lists whose modules each have several Linears, with the number of weights in those."""
    sizes: dict[str, int] = {}
    for name, module in model.named_modules():
        is_outermost = isinstance(module, nn.ModuleList) and not name.startswith(tuple(f"{each}." for each in sizes))
        if is_outermost and min((len(_linears(block)) for block in module.children()), default=0) > 1:
            sizes[name] = sum(map(parameter_count, _linears(module)))
    return sizes


def find_stacks(model: Any) -> tuple[str, ...]:
    """The names of the lists of blocks, in a model that is no decoder."""
    sizes = lists_of_blocks(model)
    if not sizes:
        raise PtqError(
            f"{type(model).__name__} has no list of blocks with Linear layers, which are what ptq quantizes."
        )
    return tuple(name for name, size in sizes.items() if size >= SMALLEST_STACK_SHARE * max(sizes.values()))


def owner_of(model: Any, name: str) -> Any:
    """The innermost PreTrainedModel around a module."""
    modules = [model.get_submodule(path) for path in accumulate(name.split("."), "{}.{}".format)]
    return next((module for module in reversed(modules) if isinstance(module, PreTrainedModel)), model)


def replace_conv1d(model: Any) -> frozenset[str]:
    """GPT-2's Conv1D is a Linear that stores its weight transposed. Returns the names of those weights."""
    found = {name: module for name, module in model.named_modules() if isinstance(module, Conv1D)}
    for name, module in found.items():
        in_features, out_features = module.weight.shape
        model.set_submodule(name, nn.Linear(in_features, out_features, device="meta", dtype=module.weight.dtype))
    return frozenset(f"{name}.weight" for name in found)


def position_limit(model: Any) -> int | None:
    """Scaled rotary embeddings reach further than a config may say."""
    config = model.config.get_text_config()
    limit = getattr(config, "max_position_embeddings", None)
    if not limit or limit < 0:  # some write -1 for none
        return None
    rope = rope_settings(config)
    if rope.get("rope_type") in ("yarn", "linear", "dynamic") and rope.get("factor"):
        return max(limit, int(rope["factor"] * (rope.get("original_max_position_embeddings") or limit)))
    return limit


def rope_settings(config: Any) -> dict[str, Any]:
    """Of the layers that attend to everything, if the others have their own."""
    rope = getattr(config, "rope_parameters", None) or {}
    return rope.get("full_attention", rope) or {}


def sliding_window(config: Any) -> int | None:
    """None unless some layers have one that a text could exceed."""
    window = getattr(config, "sliding_window", None)
    is_used = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    return window if window and is_used and window < config.max_position_embeddings else None


def choose_seq_len(model: Any, request: int | None, default: int) -> int:
    limit = position_limit(model)
    if request is None:
        return min(default, limit or default)
    if request < 2 or (limit and request > limit):
        raise PtqError(f"--seq-len must be from 2 to the model's limit of {limit} tokens, not {request}.")
    return request


def head_size(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
