"""Checkpoints of real models' shapes with random weights, and random token ids to calibrate them on."""

import json
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

LLAMA = {"model_type": "llama", "num_key_value_heads": 8, "max_position_embeddings": 8192}
SMALL = LLAMA | {"hidden_size": 512, "intermediate_size": 1536, "num_attention_heads": 8}
SHAPES: dict[str, dict[str, Any]] = {
    "small": SMALL,
    "small-olmo2": SMALL | {"model_type": "olmo2"},  # which takes llama.cpp's converter to write as GGUF
    "medium": LLAMA | {"hidden_size": 1024, "intermediate_size": 2816, "num_attention_heads": 16},
    "llama-3-8b": LLAMA | {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32},
    "llama-3-70b": LLAMA | {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64},
    "qwen3-30b-a3b": {
        "model_type": "qwen3_moe",
        "hidden_size": 2048,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
    },
    "deepseek-v3": {"model_type": "deepseek_v3", "first_k_dense_replace": 0},
}
SMALL_VOCABULARY = 4096


def random_model(shape: str, blocks: int, vocabulary: int = SMALL_VOCABULARY) -> Any:
    torch.manual_seed(0)
    config = AutoConfig.for_model(**SHAPES[shape], num_hidden_layers=blocks, vocab_size=vocabulary)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def plain_tokenizer() -> Any:
    """Of a kind that every format takes."""
    core = Tokenizer(models.BPE({str(index): index for index in range(SMALL_VOCABULARY)}, [("1", "0")], unk_token="0"))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    return PreTrainedTokenizerFast(tokenizer_object=core, unk_token="0", pad_token="0")


def random_ids(samples: int, seq_len: int) -> torch.Tensor:
    return torch.randint(1, SMALL_VOCABULARY, (samples, seq_len), generator=torch.Generator().manual_seed(0))


def saved_model(root: Path, shape: str, blocks: int, vocabulary: int = SMALL_VOCABULARY) -> Path:
    folder = root / f"{shape}-{blocks}-{vocabulary}"
    if not folder.exists():
        random_model(shape, blocks, vocabulary).save_pretrained(folder, max_shard_size="5GB")
        plain_tokenizer().save_pretrained(folder)
    return folder


def saved_ids(root: Path, samples: int, seq_len: int) -> Path:
    path = root / f"ids-{samples}-{seq_len}.jsonl"
    path.write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in random_ids(samples, seq_len).tolist()))
    return path
