"""What each block remembers of a text while the model generates."""

from typing import Any, NamedTuple

from torch import nn

from ptq.model.architecture import head_size
from ptq.model.skeleton import Skeleton

STATE_SIZES = ("linear_key_head_dim", "state_size", "mamba_d_state", "ssm_state_size")
WINDOWS = {"sliding_attention": "sliding_window", "chunked_attention": "attention_chunk_size"}


class BlockCache(NamedTuple):
    values_per_token: int
    window: int | None  # of the tokens that it keeps, if not all
    state_values: int  # of a recurrent layer, however long the text


def _first_set(config: Any, *names: str) -> Any:
    return next((value for name in names if (value := getattr(config, name, None))), None)


def _values_per_token(config: Any) -> int:
    if rank := getattr(config, "kv_lora_rank", None):
        return rank + config.qk_rope_head_dim
    is_single = getattr(config, "multi_query", False) and not getattr(config, "new_decoder_architecture", False)
    heads = 1 if is_single else _first_set(config, "num_key_value_heads", "num_kv_heads", "num_attention_heads")
    return heads * (head_size(config) + (_first_set(config, "v_head_dim") or head_size(config)))


def _state_values(mixer: nn.Module, config: Any) -> int:
    """The last inputs of its convolutions, and a vector for each channel that it puts out."""
    filters = [each for each in mixer.children() if isinstance(each, nn.Conv1d)]
    inputs = sum(each.in_channels * (each.kernel_size[0] - 1) for each in filters)
    linears = [each for each in mixer.children() if isinstance(each, nn.Linear)]
    channels = next((each.in_features for each in reversed(linears) if each.out_features == config.hidden_size), 0)
    return int(inputs + channels * (_first_set(config, *STATE_SIZES) or 0))


def block_caches(skeleton: Skeleton) -> list[BlockCache]:
    config = skeleton.text_config
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * skeleton.depth
    own_caches = skeleton.depth - (getattr(config, "num_kv_shared_layers", None) or 0)
    caches = []
    for index, (block, kind) in enumerate(zip(skeleton.blocks, kinds, strict=False)):
        own = config.per_layer_config[index] if config.is_heterogeneous else config
        mixers = [each for each in block.modules() if any(isinstance(child, nn.Conv1d) for child in each.children())]
        attends = any(type(each).__name__.endswith("Attention") and each not in mixers for each in block.modules())
        has_cache = attends and index < own_caches and _first_set(own, "num_attention_heads")
        window = getattr(own, WINDOWS[kind], None) if kind in WINDOWS else None
        state_values = sum(_state_values(mixer, own) for mixer in mixers)
        caches.append(BlockCache(_values_per_token(own) if has_cache else 0, window, state_values))
    return caches
