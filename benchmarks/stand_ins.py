"""Tiny random checkpoints with the parts that decide whether a runtime loads a scheme."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from shapes import SMALL_VOCABULARY, plain_tokenizer
from tiny_models import auto_class
from transformers import AutoConfig

HIDDEN_SIZE = 512
COMMON = {
    "vocab_size": SMALL_VOCABULARY,
    "hidden_size": HIDDEN_SIZE,
    "intermediate_size": 1024,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "initializer_range": 0.05,  # wide enough for a wrong weight to show in the perplexity
}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
MROPE = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [24, 20, 20], "mrope_interleaved": True}
VISION = {
    "depth": 2,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_heads": 2,
    "out_hidden_size": HIDDEN_SIZE,
    "deepstack_visual_indexes": [0],
}
STAND_INS: dict[str, dict[str, Any]] = {
    "dense": COMMON | {"model_type": "llama"},
    "gpt2": {"model_type": "gpt2", "vocab_size": SMALL_VOCABULARY, "n_embd": HIDDEN_SIZE, "n_layer": 2, "n_head": 4},
    "moe": COMMON | EXPERTS | {"model_type": "qwen3_moe"},
    "gpt-oss": COMMON | {"model_type": "gpt_oss", "head_dim": 64, "num_local_experts": 8, "num_experts_per_tok": 2},
    "llama4": COMMON | {"model_type": "llama4_text", "num_local_experts": 4, "intermediate_size_mlp": 1024},
    "qwen3-vl-moe": {
        "model_type": "qwen3_vl_moe",
        "text_config": COMMON | EXPERTS | {"rope_parameters": MROPE, "norm_topk_prob": True},
        "vision_config": VISION,
    },
    "qwen3.5-mtp": COMMON
    | {
        "model_type": "qwen3_5_text",
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 4,
        "linear_num_value_heads": 16,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
    },
}


def _add_prediction_layer(folder: Path) -> None:
    """As Qwen3.5 stores its multi-token-prediction layer, which transformers neither builds nor saves."""
    path = folder / "model.safetensors"
    tensors = load_file(path)
    added = {"mtp.fc.weight": 0.05 * torch.randn(HIDDEN_SIZE, 2 * HIDDEN_SIZE)}
    for norm in ("norm", "pre_fc_norm_hidden", "pre_fc_norm_embedding"):
        added[f"mtp.{norm}.weight"] = torch.zeros(HIDDEN_SIZE)
    for key, tensor in tensors.items():
        if ".layers.1." in key:
            added[f"mtp.layers.0.{key.partition('.layers.1.')[2]}"] = tensor
    save_file({key: value.bfloat16().clone() for key, value in (tensors | added).items()}, path, {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"mtp_num_hidden_layers": 1}))


def saved_stand_in(root: Path, name: str) -> Path:
    folder = root / name
    if not folder.exists():
        torch.manual_seed(0)
        config = AutoConfig.for_model(**STAND_INS[name])
        auto_class(config.model_type).from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        plain_tokenizer().save_pretrained(folder)
        if name.endswith("-mtp"):
            _add_prediction_layer(folder)
    return folder
