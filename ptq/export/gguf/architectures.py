"""The architectures that ptq can write without a template: llama.cpp's names and settings for each."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ptq.export.gguf.moves import Moves, gpt_oss_moves, latent_attention_moves, qwen3_5_moves, qwen3_next_moves

Settings = Callable[[Any], dict[str, Any]]  # of a transformers config

GEMMA_WINDOW_PERIOD = 6  # each sixth block attends to everything
GEMMA_27B_BLOCKS = 62
SIGMOID_GATING = 2
QWEN_ROPE_SECTIONS = [11, 11, 10]
LITE_DEEPSEEK_BLOCKS = (26, 27)


class Architecture(NamedTuple):
    name: str
    assumes: Settings  # what llama.cpp builds in, by the config's names; any other value would be ignored
    metadata: Settings = lambda _: {}  # besides the sizes that all have
    rope_types: tuple[str, ...] = ("default", "linear", "yarn")
    interleaves_rope: bool = False  # llama.cpp rotates neighbouring channels, and transformers a head's two halves
    norm_offset: float = 0.0
    trims_vocabulary: bool = False
    has_sliding_window: bool = False
    renames: tuple[tuple[str, str], ...] = ()  # parts of parameters' names, to those that the gguf package knows
    names: Mapping[
        str, str
    ] = {}  # in a block, by the end of a parameter's name, where that package has none or another
    moves: Callable[[Any], Moves] = lambda _: {}
    yarn_setting: str | None = None  # that it takes beyond the usual ones
    drafts: bool = False  # whether llama.cpp can draft tokens with its multi-token-prediction layer


def _llama_assumes(_: Any) -> dict[str, Any]:
    return {"hidden_act": "silu"}


def _even_heads_assumes(config: Any) -> dict[str, Any]:
    return {"hidden_act": "silu", "head_dim": config.hidden_size // config.num_attention_heads}


def _qwen3_assumes(_: Any) -> dict[str, Any]:
    return {"hidden_act": "silu", "attention_bias": False}


def _qwen3_moe_assumes(config: Any) -> dict[str, Any]:
    return _qwen3_assumes(config) | {"norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": []}


def _gemma3_assumes(config: Any) -> dict[str, Any]:
    depth = config.num_hidden_layers
    kinds = [
        "sliding_attention" if number % GEMMA_WINDOW_PERIOD else "full_attention" for number in range(1, depth + 1)
    ]
    is_27b = depth == GEMMA_27B_BLOCKS
    return {
        "hidden_activation": "gelu_pytorch_tanh",
        "attention_bias": False,
        "attn_logit_softcapping": None,
        "query_pre_attn_scalar": config.hidden_size // config.num_attention_heads if is_27b else config.head_dim,
        "layer_types": kinds,
    }


def _gpt2_assumes(_: Any) -> dict[str, Any]:
    return {"activation_function": "gelu_new", "scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False}


def _attention_interval(config: Any) -> int:
    return config.layer_types.index("full_attention") + 1 if "full_attention" in config.layer_types else 4


def _qwen3_5_assumes(config: Any) -> dict[str, Any]:
    numbers = range(1, config.num_hidden_layers + 1)
    kinds = ["linear_attention" if number % _attention_interval(config) else "full_attention" for number in numbers]
    return _qwen3_moe_assumes(config) | {"layer_types": kinds, "linear_value_head_dim": config.linear_key_head_dim}


def _gemma4_assumes(config: Any) -> dict[str, Any]:
    """Blocks without a cache share those of the last two that have one."""
    kinds = list(config.layer_types)
    if shared := config.num_kv_shared_layers:
        kinds[-shared - 2 : -shared] = ["sliding_attention", "full_attention"]
    return {"hidden_activation": "gelu_pytorch_tanh", "attention_bias": False, "layer_types": kinds}


def _gpt_oss_assumes(config: Any) -> dict[str, Any]:
    kinds = ["full_attention" if index % 2 else "sliding_attention" for index in range(config.num_hidden_layers)]
    return {"layer_types": kinds, "attention_bias": True, "swiglu_alpha": 1.702, "swiglu_limit": 7.0}


def _deepseek_assumes(config: Any) -> dict[str, Any]:
    """llama.cpp tells by the depth whether the queries have a low rank."""
    rank = None if config.num_hidden_layers in LITE_DEEPSEEK_BLOCKS else config.q_lora_rank or "a rank"
    return _qwen3_assumes(config) | {"rope_interleave": True, "q_lora_rank": rank}


def _granite_metadata(config: Any) -> dict[str, Any]:
    return {
        "attention.scale": float(config.attention_multiplier),
        "embedding_scale": float(config.embedding_multiplier),
        "residual_scale": float(config.residual_multiplier),
        "logit_scale": float(config.logits_scaling),
    }


def _granite_moe_metadata(config: Any) -> dict[str, Any]:
    experts = {"expert_count": config.num_local_experts, "expert_used_count": config.num_experts_per_tok}
    return _granite_metadata(config) | experts


def _qwen3_moe_metadata(config: Any) -> dict[str, Any]:
    return {
        "expert_count": config.num_experts,
        "expert_used_count": config.num_experts_per_tok,
        "expert_feed_forward_length": config.moe_intermediate_size,
    }


def _recurrent_metadata(config: Any) -> dict[str, Any]:
    return {
        "ssm.conv_kernel": config.linear_conv_kernel_dim,
        "ssm.state_size": config.linear_key_head_dim,
        "ssm.group_count": config.linear_num_key_heads,
        "ssm.time_step_rank": config.linear_num_value_heads,
        "ssm.inner_size": config.linear_value_head_dim * config.linear_num_value_heads,
        "attention.recurrent_layers": [kind == "linear_attention" for kind in config.layer_types],
        "full_attention_interval": _attention_interval(config),
    }


def _qwen3_next_metadata(config: Any) -> dict[str, Any]:
    shared = {"expert_shared_feed_forward_length": config.shared_expert_intermediate_size}
    return _recurrent_metadata(config) | _qwen3_moe_metadata(config) | shared


def _qwen3_5_metadata(config: Any) -> dict[str, Any]:
    sections = config.rope_parameters.get("mrope_section", QWEN_ROPE_SECTIONS)
    return _recurrent_metadata(config) | {"rope.dimension_sections": [*sections, 0][:4]}


def _qwen3_5_moe_metadata(config: Any) -> dict[str, Any]:
    return _qwen3_next_metadata(config) | _qwen3_5_metadata(config)


def _routed_metadata(config: Any) -> dict[str, Any]:
    """Of DeepSeek V3's kind of router, which GLM has too."""
    return {
        "expert_count": config.n_routed_experts,
        "expert_used_count": config.num_experts_per_tok,
        "expert_group_count": config.n_group,
        "expert_group_used_count": config.topk_group,
        "expert_feed_forward_length": config.moe_intermediate_size,
        "expert_shared_count": config.n_shared_experts,
        "expert_gating_func": SIGMOID_GATING,
        "expert_weights_scale": float(config.routed_scaling_factor),
        "expert_weights_norm": bool(config.norm_topk_prob),
        "leading_dense_block_count": config.first_k_dense_replace,
    }


def _glm_metadata(config: Any) -> dict[str, Any]:
    return _routed_metadata(config) | {"nextn_predict_layers": 0}


def _deepseek_metadata(config: Any) -> dict[str, Any]:
    """The latent is cached as one wide head."""
    mscale = config.rope_parameters.get("mscale_all_dim")
    return _routed_metadata(config) | {
        "attention.head_count_kv": 1,
        "attention.q_lora_rank": config.q_lora_rank,
        "attention.kv_lora_rank": config.kv_lora_rank,
        "attention.key_length": config.kv_lora_rank + config.qk_rope_head_dim,
        "attention.value_length": config.kv_lora_rank,
        "attention.key_length_mla": config.qk_nope_head_dim + config.qk_rope_head_dim,
        "attention.value_length_mla": config.v_head_dim,
        "rope.scaling.yarn_log_multiplier": 0.1 * mscale if mscale else None,
    }


def _ministral_metadata(config: Any) -> dict[str, Any]:
    rope = config.rope_parameters
    return {
        "rope.scaling.original_context_length": rope["original_max_position_embeddings"],
        "rope.scaling.yarn_log_multiplier": float(rope.get("mscale_all_dim") or 0),
        "attention.temperature_scale": float(rope["llama_4_scaling_beta"]),
    }


def _gpt_oss_metadata(config: Any) -> dict[str, Any]:
    return {
        "attention.sliding_window": config.sliding_window,
        "expert_count": config.num_local_experts,
        "expert_used_count": config.num_experts_per_tok,
        "expert_feed_forward_length": config.intermediate_size,
    }


def _gemma3_metadata(config: Any) -> dict[str, Any]:
    cap = config.final_logit_softcapping
    return {
        "attention.sliding_window": config.sliding_window,
        "rope.freq_base_swa": float(config.rope_parameters["sliding_attention"]["rope_theta"]),
        "final_logit_softcapping": float(cap) if cap else None,
    }


def _one_or_each(values: list[int]) -> int | list[int]:
    return values[0] if len(set(values)) == 1 else values


def _gemma4_metadata(config: Any) -> dict[str, Any]:
    blocks = [config.per_layer_config[index] for index in range(config.num_hidden_layers)]
    is_sliding = [kind == "sliding_attention" for kind in config.layer_types]
    sliding_head = blocks[is_sliding.index(True)].head_dim
    first_wide = len(blocks) - config.num_kv_shared_layers * config.use_double_wide_mlp
    widths = [config.intermediate_size * (1 + (index >= first_wide)) for index in range(len(blocks))]
    return _gemma3_metadata(config) | {
        "feed_forward_length": _one_or_each(widths),
        "attention.head_count_kv": _one_or_each([block.num_key_value_heads for block in blocks]),
        "attention.shared_kv_layers": config.num_kv_shared_layers,
        "attention.sliding_window_pattern": is_sliding,
        "attention.key_length_swa": sliding_head,
        "attention.value_length_swa": sliding_head,
        "rope.dimension_count_swa": sliding_head,
        "embedding_length_per_layer_input": config.hidden_size_per_layer_input or 0,
        "final_logit_softcapping": float(config.final_logit_softcapping or 0),  # llama.cpp has a default
        "expert_count": config.num_experts if config.enable_moe_block else None,
        "expert_used_count": config.top_k_experts if config.enable_moe_block else None,
        "expert_feed_forward_length": config.moe_intermediate_size if config.enable_moe_block else None,
    }


def _phi3_metadata(config: Any) -> dict[str, Any]:
    return {"attention.sliding_window": config.sliding_window or 0}


def _gpt2_metadata(config: Any) -> dict[str, Any]:
    return {
        "feed_forward_length": config.n_inner or 4 * config.n_embd,
        "attention.head_count_kv": config.n_head,
        "attention.layer_norm_epsilon": float(config.layer_norm_epsilon),
    }


LLAMA = Architecture("llama", _llama_assumes, rope_types=("default", "linear", "yarn", "llama3"), interleaves_rope=True)
RECURRENT_NAMES = {"A_log": "ssm_a", "dt_bias": "ssm_dt.bias"}
ROUTED_NAMES = {"e_score_correction_bias": "exp_probs_b.bias"}
GEMMA4_NAMES = {
    "layer_scalar": "layer_output_scale.weight",
    "router.scale": "ffn_gate_inp.scale",
    "per_expert_scale": "ffn_down_exps.scale",
    "experts.gate_proj.weight": "ffn_gate_up_exps.weight",
    "experts.up_proj.weight": "ffn_gate_up_exps.weight",
}
QWEN3_5 = Architecture(
    "qwen35",
    _qwen3_5_assumes,
    _qwen3_5_metadata,
    norm_offset=1.0,
    names=RECURRENT_NAMES,
    moves=qwen3_5_moves,
    drafts=True,
)
# By the model_type of the text config.
ARCHITECTURES = {
    "llama": LLAMA,
    "mistral": LLAMA,
    "ministral3": Architecture(
        "mistral3", _llama_assumes, _ministral_metadata, interleaves_rope=True, yarn_setting="mscale"
    ),
    "granite": Architecture("granite", _even_heads_assumes, _granite_metadata, interleaves_rope=True),
    "granitemoe": Architecture(
        "granitemoe",
        _even_heads_assumes,
        _granite_moe_metadata,
        interleaves_rope=True,
        renames=(("block_sparse_moe.router", "mlp.gate"), ("block_sparse_moe", "mlp")),
    ),
    "qwen2": Architecture("qwen2", _even_heads_assumes),
    "qwen3": Architecture("qwen3", _qwen3_assumes),
    "qwen3_moe": Architecture("qwen3moe", _qwen3_moe_assumes, _qwen3_moe_metadata),
    "qwen3_next": QWEN3_5._replace(
        name="qwen3next", metadata=_qwen3_next_metadata, moves=qwen3_next_moves, drafts=False
    ),
    "qwen3_5_text": QWEN3_5,
    "qwen3_5_moe_text": QWEN3_5._replace(name="qwen35moe", metadata=_qwen3_5_moe_metadata),
    "gemma3_text": Architecture(
        "gemma3", _gemma3_assumes, _gemma3_metadata, norm_offset=1.0, trims_vocabulary=True, has_sliding_window=True
    ),
    "gemma4_text": Architecture(
        "gemma4", _gemma4_assumes, _gemma4_metadata, ("proportional",), has_sliding_window=True, names=GEMMA4_NAMES
    ),
    "gpt_oss": Architecture(
        "gpt-oss",
        _gpt_oss_assumes,
        _gpt_oss_metadata,
        has_sliding_window=True,
        moves=gpt_oss_moves,
        yarn_setting="truncate",
    ),
    "deepseek_v3": Architecture(
        "deepseek2",
        _deepseek_assumes,
        _deepseek_metadata,
        names=ROUTED_NAMES,
        moves=latent_attention_moves,
        yarn_setting="mscale",
    ),
    "glm4_moe": Architecture("glm4moe", _llama_assumes, _glm_metadata, names=ROUTED_NAMES),
    "phi3": Architecture("phi3", _even_heads_assumes, _phi3_metadata, rope_types=("default", "longrope")),
    "gpt2": Architecture("gpt2", _gpt2_assumes, _gpt2_metadata, rope_types=()),
}
