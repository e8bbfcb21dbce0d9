"""The architectures that ptq can write without a template: llama.cpp's names and settings for each."""

from collections.abc import Callable
from typing import Any, NamedTuple

Settings = Callable[[Any], dict[str, Any]]  # of a transformers config

GEMMA_WINDOW_PERIOD = 6  # each sixth block attends to everything
GEMMA_27B_BLOCKS = 62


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


def _gemma3_metadata(config: Any) -> dict[str, Any]:
    cap = config.final_logit_softcapping
    return {
        "attention.sliding_window": config.sliding_window,
        "rope.freq_base_swa": float(config.rope_parameters["sliding_attention"]["rope_theta"]),
        "final_logit_softcapping": float(cap) if cap else None,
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
# By the model_type of the text config.
ARCHITECTURES = {
    "llama": LLAMA,
    "mistral": LLAMA,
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
    "gemma3_text": Architecture(
        "gemma3", _gemma3_assumes, _gemma3_metadata, norm_offset=1.0, trims_vocabulary=True, has_sliding_window=True
    ),
    "phi3": Architecture("phi3", _even_heads_assumes, _phi3_metadata, rope_types=("default", "longrope")),
    "gpt2": Architecture("gpt2", _gpt2_assumes, _gpt2_metadata, rope_types=()),
}
