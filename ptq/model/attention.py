"""A stand-in for transformers' attention, which sees keys and values as the KV cache would hold them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from ptq.formats.grid import fake_quantize
from ptq.formats.scheme import KV_CACHE_GRID
from ptq.util.errors import PtqError

IMPLEMENTATION = "ptq_sdpa"
KV_SCALES = ("k_scale", "v_scale")


def _as_cached(x: Tensor, scale: Tensor) -> Tensor:
    return fake_quantize(x.float(), scale.float(), None, KV_CACHE_GRID.element).to(x.dtype)


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **kwargs: Any
) -> Any:
    if watch := getattr(module, "watch_cache", None):
        watch(key, value)
    if hasattr(module, "k_scale"):
        key = _as_cached(key, module.k_scale)
        value = _as_cached(value, module.v_scale)
    is_plain_decoding = query.shape[2] == 1 and attention_mask is None and kwargs.get("position_bias") is None
    if is_plain_decoding:
        # The heads that share a key come as one sequence of queries, so that the cache is read only once.
        grouped = query.reshape(*key.shape[:2], -1, query.shape[-1])
        output = nn.functional.scaled_dot_product_attention(grouped, key, value, scale=kwargs.get("scaling"))
        return output.reshape(len(query), 1, query.shape[1], -1), None
    return AttentionInterface()["sdpa"](module, query, key, value, attention_mask, **kwargs)


def can_intercept(model: Any) -> bool:
    uses_sdpa = model.config.get_text_config()._attn_implementation in ("sdpa", IMPLEMENTATION)
    return uses_sdpa and model._supports_attention_backend


def intercept_attention(model: Any) -> None:
    if not can_intercept(model):
        raise PtqError(f"ptq cannot reach the keys and values of {type(model).__name__}, so it has no FP8 KV cache.")
    AttentionInterface.register(IMPLEMENTATION, _attend)
    AttentionMaskInterface.register(IMPLEMENTATION, AttentionMaskInterface()["sdpa"])
    model.config.get_text_config()._attn_implementation_internal = IMPLEMENTATION


@contextmanager
def on_kv_cache(block: nn.Module, watch: Callable[[str, Tensor, Tensor], None]) -> Iterator[None]:
    """Call `watch(name, keys, values)` from each attention module, once attention is intercepted."""
    for name, module in block.named_modules():
        vars(module)["watch_cache"] = partial(watch, name)
    try:
        yield
    finally:
        for module in block.modules():
            del vars(module)["watch_cache"]
