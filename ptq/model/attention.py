"""A stand-in for transformers' attention, which sees keys and values as the cache would hold them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from ptq.errors import PtqError
from ptq.formats.grid import decode, encode
from ptq.formats.scheme import ELEMENTS

NAME = "ptq_sdpa"
SCALES = ("k_scale", "v_scale")


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **kwargs: Any
) -> Any:
    if watch := getattr(module, "watch_cache", None):
        watch(key, value)
    if hasattr(module, "k_scale"):
        key, value = (
            decode(encode(x.float(), scale.float(), None, ELEMENTS["fp8"]), scale.float(), None).to(x.dtype)
            for x, scale in ((key, module.k_scale), (value, module.v_scale))
        )
    if query.is_cpu and query.shape[2] == 1 and attention_mask is None and kwargs.get("position_bias") is None:
        # In bfloat16, a CPU is several times faster on the heads that share a key as one query than one by one.
        together = query.reshape(*key.shape[:2], -1, query.shape[-1])
        output = nn.functional.scaled_dot_product_attention(together, key, value, scale=kwargs.get("scaling"))
        return output.reshape(len(query), 1, query.shape[1], -1), None
    return AttentionInterface()["sdpa"](module, query, key, value, attention_mask, **kwargs)


def can_intercept(model: Any) -> bool:
    return model.config.get_text_config()._attn_implementation in ("sdpa", NAME) and model._supports_attention_backend


def intercept_attention(model: Any) -> None:
    if not can_intercept(model):
        raise PtqError(f"ptq cannot reach the keys and values of {type(model).__name__}, so it has no FP8 KV cache.")
    AttentionInterface.register(NAME, _attend)
    AttentionMaskInterface.register(NAME, AttentionMaskInterface()["sdpa"])
    model.config.get_text_config()._attn_implementation_internal = NAME


@contextmanager
def on_cache(block: nn.Module, watch: Callable[[str, Tensor, Tensor], None]) -> Iterator[None]:
    """Call `watch(name, keys, values)` from each attention module, once attention is intercepted."""
    for name, module in block.named_modules():
        vars(module)["watch_cache"] = partial(watch, name)
    try:
        yield
    finally:
        for module in block.modules():
            del vars(module)["watch_cache"]
