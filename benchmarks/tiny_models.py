"""A tiny random model of any type that transformers has: its default config, with the known size names shrunk."""

from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, PretrainedConfig, PreTrainedTokenizerFast
from transformers.models.auto import modeling_auto

VOCABULARY = 256
MAX_SIZE = 1024  # any other size above this is shrunk too
MAX_PARAMETERS = 30_000_000
NAMES_BY_SIZE = {
    VOCABULARY: (
        "vocab_size unpadded_vocab_size vocab_size_per_layer_input "
        "max_position_embeddings n_positions max_seq_len context_length"
    ),
    128: (
        "hidden_size n_embd d_model n_embed emb_dim embedding_size word_embed_proj_dim lru_width attention_hidden_size "
        "out_hidden_size text_hidden_size projection_dim embedding_dim embed_dim "
        "intermediate_size ffn_dim n_inner dff d_ff ffn_hidden_size decoder_ffn_dim dense_intermediate_size "
        "intermediate_size_mlp shared_intermediate_size prefix_dense_intermediate_size"
    ),
    64: (
        "moe_intermediate_size shared_expert_intermediate_size moe_shared_expert_intermediate_size "
        "expert_ffn_hidden_size expert_intermediate_size share_expert_dim q_lora_rank kv_lora_rank o_lora_rank "
        "moe_latent_size"
    ),
    32: (
        "head_dim global_head_dim swa_head_dim v_head_dim swa_v_head_dim kv_channels attention_head_dim index_head_dim "
        "linear_key_head_dim linear_value_head_dim linear_head_dim hidden_size_per_layer_input laurel_rank"
    ),
    16: (
        "qk_rope_head_dim qk_nope_head_dim rotary_dim state_size ssm_state_size mamba_d_state "
        "chunk_size mamba_chunk_size"
    ),
    4: (
        "num_hidden_layers n_layer n_layers num_layers decoder_layers "
        "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads swa_num_attention_heads "
        "num_key_value_heads num_global_key_value_heads swa_num_key_value_heads kv_n_heads index_n_heads "
        "linear_num_key_heads linear_num_value_heads linear_num_heads "
        "num_experts num_local_experts n_routed_experts moe_num_experts"
    ),
    2: "num_experts_per_tok num_experts_per_token moe_top_k moe_topk moe_k top_k_experts depth o_groups",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace num_dense_layers",
}
SIZES = {name: size for size, names in NAMES_BY_SIZE.items() for name in names.split()}
SPECIAL_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
NEEDED = ("head_dim", "num_key_value_heads")  # which some defaults leave out
DEPTH_NAMES = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
# What some types need besides, for their text config.
MAMBA2 = {"mamba_n_heads": 8, "mamba_d_head": 32}
INKLING = {"n_routed_experts": 24}  # so that its stacked shared experts stay a small share, as they are of 256
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [4, 6, 6]}}
EXTRA_SETTINGS: dict[str, dict[str, Any]] = {
    "bamba": MAMBA2 | {"attn_layer_indices": [1, 3]},
    "falcon_h1": MAMBA2 | {"mamba_d_ssm": 256},
    "granitemoehybrid": MAMBA2 | {"layer_types": ["mamba", "attention"] * 2},
    "mamba2": {"num_heads": 8},
    "nemotron_h": {"mamba_num_heads": 8, "mamba_head_dim": 32},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "gemma3n_text": {"num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "dots1": {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_shared_experts": 1},
    "qwen2_vl_text": MROPE,
    "qwen2_5_vl_text": MROPE,
    "glm4v_text": MROPE,
    "zamba2": {"attention_hidden_size": 256, "attention_head_dim": 64, "n_mamba_heads": 8, "mamba_headdim": 32},
    "inkling_text": INKLING,
    "inkling2_text": INKLING,
    "inkling2_loop_text": INKLING,
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 10000.0, "clip_qkv": 8.0}},
}


def auto_class(model_type: str) -> Any:
    if model_type in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def all_types() -> list[str]:
    """Causal and image-text types, without the encoders and encoder-decoders that those lists also hold."""
    names = {
        *modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        *modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    }
    names -= {
        *modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
        *modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    }
    return sorted(names)


def _one_for_each_block(values: list[Any]) -> list[Any]:
    """Every kind that there was, as far as they fit, and the same kind last."""
    depth = SIZES["num_hidden_layers"]
    kinds = [value for index, value in enumerate(values) if value not in values[:index]]
    return [*(kinds * depth)[: depth - 1], values[-1]]


def _shrunk(config: PretrainedConfig, is_text: bool) -> dict[str, Any]:
    """The settings that differ from the default's."""
    depth = next((getattr(config, name) for name in DEPTH_NAMES if getattr(config, name, None)), None)
    settings: dict[str, Any] = {}
    for name, value in vars(config).items():
        if isinstance(value, PretrainedConfig):
            is_text_part = value is config.get_text_config()
            defaults = {key: each for key, each in value.to_dict().items() if key != "per_layer_config"}
            settings[name] = defaults | _shrunk(value, is_text_part)
        elif isinstance(value, list) and len(value) == depth and not name.endswith("token_id"):
            settings[name] = [SIZES.get(name, each) for each in _one_for_each_block(value)]
        elif name in SIZES and ((type(value) is int and value > 0) or (value is None and name in NEEDED)):
            settings[name] = SIZES[name]
        elif name.endswith(("_size", "_dim")) and type(value) is int and value > MAX_SIZE and "image" not in name:
            settings[name] = SIZES["hidden_size"]
        elif name in SPECIAL_TOKENS:
            settings[name] = SPECIAL_TOKENS[name]
        elif name == "mrope_section" or (isinstance(value, dict) and "mrope_section" in value):
            settings[name] = value | {"mrope_section": [4, 6, 6]} if isinstance(value, dict) else [4, 6, 6]
    if "qk_rope_head_dim" in settings:
        settings |= {name: 16 for name in ("head_dim",) if getattr(config, name, None) == config.qk_rope_head_dim}
        settings |= {name: 32 for name in ("qk_head_dim",) if name in vars(config)}
    return settings | (EXTRA_SETTINGS.get(config.model_type, {}) if is_text else {})


def tiny_settings(model_type: str) -> dict[str, Any]:
    default = AutoConfig.for_model(model_type)
    return _shrunk(default, default.get_text_config() is default)


def tiny_model(model_type: str) -> Any:
    """Raises whatever transformers does if the shrunken config makes no model."""
    config = AutoConfig.for_model(model_type, **tiny_settings(model_type))
    if config.is_encoder_decoder:
        raise ValueError("it is an encoder-decoder")
    return random_model(auto_class(model_type), config)


@torch.no_grad()
def random_model(loader: Any, config: Any) -> Any:
    with torch.device("meta"):
        size = loader.from_config(config).num_parameters()
    if size > MAX_PARAMETERS:
        raise ValueError(f"it still has {size:,} parameters")
    torch.manual_seed(0)
    model = loader.from_config(config, dtype=torch.float32)
    # Ones and zeros would hide faults in scaling.
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad:  # a table that is computed, and not saved
            continue
        if parameter.dim() > 1 and "A_log" not in name:
            parameter.normal_(0, 0.06)
        elif "norm" in name.lower() or name.endswith("bias"):
            parameter.add_(0.1 * torch.randn_like(parameter))
    return model.eval()


def save_with_tokenizer(model: Any, folder: Path) -> None:
    model.save_pretrained(folder)
    core = Tokenizer(models.WordLevel({f"w{index}": index for index in range(VOCABULARY)}, "w0"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=core, unk_token="w0", bos_token="w1", eos_token="w2").save_pretrained(
        folder
    )
