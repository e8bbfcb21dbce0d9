"""Over how many GPUs a runtime can split the result."""

import math
from typing import Any

from ptq.model.linears import output_projections
from ptq.model.skeleton import Skeleton
from ptq.planning.layers import LayerPlan

USUAL_GPU_COUNTS = (1, 2, 4, 8, 16)


def _layer_configs(config: Any) -> list[Any]:
    return list(config.per_layer_config) if getattr(config, "is_heterogeneous", False) else [config]


def _low_rank_sizes(config: Any) -> tuple[int | None, int]:
    """The outputs of latent attention's down projections, which every GPU holds whole."""
    kv_rank = getattr(config, "kv_lora_rank", None) or 0
    rope_size = getattr(config, "qk_rope_head_dim", None) or 0
    return getattr(config, "q_lora_rank", None), kv_rank + rope_size


def _head_count(config: Any, name: str) -> int:
    """Where it varies by layer, what they all have in common."""
    counts = [getattr(layer, name, None) or 0 for layer in _layer_configs(config)]
    return math.gcd(*(each for count in counts for each in (count if isinstance(count, list) else [count])))


def tensor_parallel_obstacle(skeleton: Skeleton, layers: LayerPlan, gpus: int) -> str | None:
    """Why so many GPUs cannot share each layer: the heads, or a group or block, would be cut."""
    config = skeleton.text_config
    heads = _head_count(config, "num_attention_heads") or gpus
    kv_heads = _head_count(config, "num_key_value_heads") or heads
    if heads % gpus or max(kv_heads, gpus) % min(kv_heads, gpus):
        return f"{gpus} does not divide the {heads} attention heads, or does not suit the {kv_heads} KV heads"
    low_rank_sizes = {size for layer in _layer_configs(config) for size in _low_rank_sizes(layer)}
    split_by_input = output_projections(layers.shapes, config.hidden_size)
    for name, (rows, columns) in layers.shapes.items():
        grid = layers.schemes[name].weights
        if not skeleton.is_in_block(name):
            continue
        if name in split_by_input:
            size = columns
            unit = grid.group_size or 1
        elif rows in low_rank_sizes:
            continue
        else:
            size = rows
            unit = grid.rows_per_scale(rows) if grid.granularity == "block" else 1
        # Every GPU holds at least one head of keys and values.
        shards = min(gpus, kv_heads) if name.endswith(("k_proj", "v_proj")) else gpus
        if shards == 1 or size % (shards * unit) == 0:
            continue
        cause = f"each GPU would get {size / shards:g} of {name}'s {size} channels"
        if size % shards:
            return cause
        return f"{cause}, not a multiple of {unit}. Try smaller groups, or --granularity channel"
    return None
