"""How llama.cpp wants some architectures' tensors split or reordered."""

from typing import Any, NamedTuple

import torch
from torch import Tensor


class Move(NamedTuple):
    """One tensor that is made of a parameter. See Placement."""

    rows: Tensor | None = None
    columns: Tensor | None = None
    role: str | None = None  # in its name, if not the parameter's usual one
    heads: int | None = None  # if it is a stack of matrices, one for each
    is_transposed: bool = False


Moves = dict[str, list[Move]]  # by the end of a parameter's name


def _heads_in_turn(config: Any, size: int) -> Tensor:
    """transformers keeps the value heads of one key head together. In llama.cpp the key heads take turns."""
    by_key_head = torch.arange(config.linear_num_value_heads * size).view(config.linear_num_key_heads, -1, size)
    return by_key_head.transpose(0, 1).flatten()


def qwen3_5_moves(config: Any) -> Moves:
    heads = _heads_in_turn(config, 1)
    values = _heads_in_turn(config, config.linear_value_head_dim)
    ahead = 2 * config.linear_num_key_heads * config.linear_key_head_dim
    with_queries_and_keys = torch.cat([torch.arange(ahead), ahead + values])
    return {
        **{name: [Move(with_queries_and_keys)] for name in ("in_proj_qkv.weight", "conv1d.weight")},
        **{name: [Move(heads)] for name in ("in_proj_a.weight", "in_proj_b.weight", "A_log", "dt_bias")},
        "in_proj_z.weight": [Move(values)],
        "linear_attn.out_proj.weight": [Move(columns=values)],
    }


def qwen3_next_moves(config: Any) -> Moves:
    """Each key head has its query, key, values and gates together."""
    heads = config.linear_num_key_heads
    values = config.linear_num_value_heads // heads * config.linear_value_head_dim
    sizes = [config.linear_key_head_dim, config.linear_key_head_dim, values, values]
    *inputs, gates = (part.flatten() for part in torch.arange(heads * sum(sizes)).view(heads, -1).split(sizes, 1))
    return {"in_proj_qkvz.weight": [Move(torch.cat(inputs), role="attn_qkv"), Move(gates, role="attn_gate")]}


def latent_attention_moves(config: Any) -> Moves:
    """llama.cpp multiplies the queries by the keys' matrix, and so never expands the latent."""
    heads = config.num_attention_heads
    sizes = [config.qk_nope_head_dim, config.v_head_dim]
    keys, values = (part.flatten() for part in torch.arange(heads * sum(sizes)).view(heads, -1).split(sizes, 1))
    return {
        "kv_b_proj.weight": [
            Move(keys, role="attn_k_b", heads=heads, is_transposed=True),
            Move(values, role="attn_v_b", heads=heads),
        ]
    }


def gpt_oss_moves(config: Any) -> Moves:
    gates, values = torch.arange(2 * config.intermediate_size).view(-1, 2).T
    moves = [Move(gates, role="ffn_gate_exps"), Move(values, role="ffn_up_exps")]
    return {"gate_up_proj.weight": moves, "gate_up_proj.bias": moves}


def stacked_expert_moves(config: Any) -> Moves:
    """For a layer that ptq has not split, as transformers does not load it."""
    gates, values = torch.arange(2 * config.moe_intermediate_size).view(2, -1)
    return {"experts.gate_up_proj": [Move(gates, role="ffn_gate_exps"), Move(values, role="ffn_up_exps")]}
