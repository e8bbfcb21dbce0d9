"""A stand-in for transformers' attention, which sees keys and values as the KV cache would hold them."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, cat, nn
from transformers import AttentionInterface, AttentionMaskInterface, masking_utils

from ptq.formats.grid import fake_quantize
from ptq.formats.scheme import KV_CACHE_GRID
from ptq.kernels import cpu_attention
from ptq.util.messages import PtqError

PREFIX = "ptq_"
WRAPPED = ("sdpa", "eager")  # the latter is each model's own, with its soft cap or sinks
KV_SCALES = ("k_scale", "v_scale")
# Latent attention caches one vector for all heads, under one scale. vLLM looks for that scale by these names.
LATENT_SCALES = ("k_proj.k_scale", "v_proj.v_scale")
LATENT_NORM = "kv_a_layernorm"


def _as_cached(x: Tensor, scale: Tensor) -> Tensor:
    return fake_quantize(x.float(), scale.float(), None, KV_CACHE_GRID.element).to(x.dtype)


def has_latent(attention: nn.Module) -> bool:
    return hasattr(attention, LATENT_NORM) and hasattr(attention, "qk_rope_head_dim")


def round_latent_from_now_on(attention: Any, scale: Tensor) -> None:
    attention.register_buffer("latent_scale", scale)
    attention.get_submodule(LATENT_NORM).register_forward_hook(lambda _, __, x: _as_cached(x, attention.latent_scale))


def _through_cache(module: Any, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    if watch := getattr(module, "watch_cache", None):
        watch(key, value)
    if hasattr(module, "k_scale"):
        return _as_cached(key, module.k_scale), _as_cached(value, module.v_scale)
    if hasattr(module, "latent_scale"):  # the keys' rotary channels are cached beside the latent
        start = key.shape[-1] - module.qk_rope_head_dim
        return cat([key[..., :start], _as_cached(key[..., start:], module.latent_scale)], -1), value
    return key, value


def _attend_eager(module: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
    own_attention = sys.modules[type(module).__module__].eager_attention_forward
    return own_attention(module, query, *_through_cache(module, key, value), *args, **kwargs)


def _attend_on_cpu(query: Tensor, key: Any, value: Any, is_causal: bool, scale: float) -> Tensor | None:
    if query.shape[2] == 1 and hasattr(key, "whole_cache") and hasattr(value, "whole_cache"):
        return cpu_attention.attend_to_cache(query, key.whole_cache, value.whole_cache, key.shape[2], scale)
    if is_causal and query.shape[2] == key.shape[2]:
        return cpu_attention.causal_attention(query, key, value, scale)
    return None


def _attend_sdpa(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **kwargs: Any
) -> Any:
    key, value = _through_cache(module, key, value)
    if attention_mask is None and cpu_attention.gains(query) and kwargs.get("position_bias") is None:
        is_causal = getattr(module, "is_causal", True) if kwargs.get("is_causal") is None else kwargs["is_causal"]
        output = _attend_on_cpu(query, key, value, is_causal, kwargs.get("scaling") or query.shape[-1] ** -0.5)
        if output is not None:
            return output.transpose(1, 2).contiguous(), None
    heads_share_mask = attention_mask is None or attention_mask.shape[1:] == (1, 1, key.shape[2])
    is_plain_decoding = query.shape[2] == 1 and heads_share_mask and kwargs.get("position_bias") is None
    if is_plain_decoding:
        # The heads that share a key come as one sequence of queries, so that the cache is read only once.
        grouped = query.reshape(*key.shape[:2], -1, query.shape[-1])
        output = nn.functional.scaled_dot_product_attention(
            grouped, key, value, attention_mask, scale=kwargs.get("scaling")
        )
        return output.reshape(len(query), 1, query.shape[1], -1), None
    return AttentionInterface()["sdpa"](module, query, key, value, attention_mask, **kwargs)


def _implementation(model: Any) -> str:
    return str(model.config.get_text_config()._attn_implementation).removeprefix(PREFIX)


def is_intercepted(model: Any) -> bool:
    return str(model.config.get_text_config()._attn_implementation).startswith(PREFIX)


def can_intercept(model: Any) -> bool:
    """Whether the decoder's code looks its attention function up by name."""
    config = model.config.get_text_config()
    users = {type(module) for module in model.modules() if getattr(module, "config", None) is config}
    sources = [inspect.getsource(user.forward) for user in users]
    looks_it_up = any("ALL_ATTENTION_FUNCTIONS" in source for source in sources)
    return _implementation(model) in WRAPPED and looks_it_up


def intercept_attention(model: Any) -> None:
    if not can_intercept(model):
        raise PtqError(f"ptq cannot reach the keys and values of {type(model).__name__}, so it has no FP8 KV cache.")
    for name, attend in zip(WRAPPED, (_attend_sdpa, _attend_eager), strict=True):
        AttentionInterface.register(PREFIX + name, attend)
        AttentionMaskInterface.register(PREFIX + name, AttentionMaskInterface()[name])
    model.config.get_text_config()._attn_implementation_internal = PREFIX + _implementation(model)


def use_quicker_attention(model: Any) -> None:
    """For decoding on any device, and for whole sequences on a CPU."""
    if _implementation(model) == "sdpa" and can_intercept(model):
        intercept_attention(model)


@contextmanager
def masks_as_outside_graphs() -> Iterator[None]:
    """For a CUDA graph, transformers would make a full mask in case sequences were packed, and round otherwise."""
    functions = vars(masking_utils)
    saved = {name: functions[name] for name in ("is_tracing", "find_packed_sequence_indices")}
    functions.update(is_tracing=lambda *_: False, find_packed_sequence_indices=lambda *_: None)
    try:
        yield
    finally:
        functions.update(saved)


@contextmanager
def on_kv_cache(block: nn.Module, watch: Callable[[str, Tensor], None]) -> Iterator[None]:
    """Call `watch(name of a scale, what it would cover)` from each attention module, once attention is intercepted."""
    latents: list[Tensor] = []

    def watch_attention(name: str, module: Any, key: Tensor, value: Tensor) -> None:
        if not has_latent(module):
            for leaf, x in zip(KV_SCALES, (key, value), strict=True):
                watch(f"{name}.{leaf}", x)
            return
        rotary = key[:, 0, :, key.shape[-1] - module.qk_rope_head_dim :]
        cached = cat([latents.pop().flatten(0, -2), rotary.flatten(0, -2)], -1)
        for leaf in LATENT_SCALES:
            watch(f"{name}.{leaf}", cached)

    with ExitStack() as stack:
        for name, module in block.named_modules():
            vars(module)["watch_cache"] = partial(watch_attention, name, module)
            stack.callback(vars(module).pop, "watch_cache")
            if has_latent(module):
                norm = module.get_submodule(LATENT_NORM)
                stack.enter_context(norm.register_forward_hook(lambda _, __, x: latents.append(x)))
        yield
