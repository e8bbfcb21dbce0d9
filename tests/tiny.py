"""Tiny random checkpoints, and stock transformers as the independent reader."""

import json

import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

SPECIAL = ["<unk>", "<s>", "</s>", "<user>", "<assistant>"]
WORDS = [f"w{number}" for number in range(256 - len(SPECIAL))]
BASE = {
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
HEAD = {"head_dim": 32}
EXPERTS = {"moe_intermediate_size": 64, "num_experts_per_tok": 2}
ROUTED = EXPERTS | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
SLIDING = HEAD | {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
SHARED = EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 64}
RECURRENT = HEAD | {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
FAMILIES = {
    "llama": {"attention_bias": True},
    "mistral": {"sliding_window": 8},
    "qwen2": {},
    "qwen3": HEAD | {"tie_word_embeddings": True},
    "gemma": HEAD,
    "gemma2": SLIDING,
    "gemma3_text": SLIDING,
    "gemma4_text": SLIDING
    | {
        "num_hidden_layers": 4,
        "layer_types": SLIDING["layer_types"] * 2,
        "num_kv_shared_layers": 2,
        "global_head_dim": 32,
        "vocab_size_per_layer_input": 256,
        "hidden_size_per_layer_input": 32,
    },
    "phi": {},
    "phi3": {},
    "olmo2": {},
    "granite": {"residual_multiplier": 0.5},
    "cohere": {},
    "stablelm": {},
    "starcoder2": {},
    "gpt2": {},
    "gpt_neox": {},
    "gpt_bigcode": {},
    "gptj": {"rotary_dim": 16},
    "opt": {"ffn_dim": 256, "word_embed_proj_dim": 128},
    "bloom": {},
    "falcon": {},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen2_moe": SHARED,
    "qwen3_moe": HEAD | EXPERTS | {"num_experts": 8},
    "glm4_moe": HEAD | ROUTED | {"num_hidden_layers": 3},
    "deepseek_v3": ROUTED
    | {
        "num_key_value_heads": 4,
        "q_lora_rank": 64,
        "kv_lora_rank": 64,
        "qk_rope_head_dim": 16,
        "qk_nope_head_dim": 32,
        "v_head_dim": 32,
    },
    "qwen3_next": RECURRENT | SHARED,
    "granitemoe": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "llama4_text": HEAD | {"num_local_experts": 4, "intermediate_size_mlp": 256, "use_qk_norm": False},
    "gpt_oss": SLIDING | {"num_local_experts": 4, "num_experts_per_tok": 2},
}
# Those above are tried with every feature, and these where their format differs.
RELATIVES = {"ministral3": HEAD, "qwen3_5_text": RECURRENT, "qwen3_5_moe_text": RECURRENT | SHARED}


def tiny_tokenizer():
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(SPECIAL + WORDS)}, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return PreTrainedTokenizerFast(tokenizer_object=core, unk_token="<unk>", bos_token="<s>", eos_token="</s>")


@torch.no_grad()
def tiny_model(family="llama", dtype=torch.float32, **overrides):
    """Norms and biases are random too, and channels uneven: ones and zeros would hide scaling faults."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **BASE | (FAMILIES | RELATIVES)[family] | overrides)
    model = AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.normal_(0, 0.1)
        elif parameter.dim() == 1:
            parameter.add_(torch.randn_like(parameter).mul(0.5).exp() - 1)
        else:
            parameter.normal_(0, 0.06)
    return model.to(dtype).eval()


def save_tiny(folder, family="llama", model=None, **overrides):
    (model or tiny_model(family, **overrides)).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def stock(folder, dtype=torch.float32):
    model, report = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, output_loading_info=True)
    assert not any(report.values()), report
    return model.eval()


def some_tokens(rows=2, length=24):
    return torch.randint(len(SPECIAL), 256, (rows, length), generator=torch.Generator().manual_seed(1))


def logits(model):
    return model(input_ids=some_tokens().to(model.device)).logits.float().cpu()


def gap(found, expected):
    return ((found.double() - expected.double()).norm() / expected.double().norm()).item()


def tensors_in(folder):
    return {key: value for path in sorted(folder.glob("*.safetensors")) for key, value in load_file(path).items()}


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def update_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
