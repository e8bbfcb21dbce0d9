"""A small random model with another's architecture and settings, for trying another program on."""

from typing import Any

import torch

from ptq.model.architecture import head_size
from ptq.model.heads import language_model_class
from ptq.model.skeleton import Skeleton

DEPTH = 6  # enough for each kind of block that takes turns with others
WIDTH = 256  # which every group size divides
EXPERTS = 16
WINDOW = 16
WEIGHT_SIZE = 0.05  # large enough for attention, and so for positions, to matter


def _shrunk(config: Any) -> dict[str, Any]:
    depth = config.num_hidden_layers
    heads = max(2, WIDTH // head_size(config))
    small = {"num_hidden_layers": min(depth, DEPTH), "hidden_size": heads * head_size(config)}
    if small["hidden_size"] % 32:
        heads = config.num_attention_heads
        small["hidden_size"] = config.hidden_size
    is_grouped = getattr(config, "num_key_value_heads", None) not in (None, config.num_attention_heads)
    small |= {"num_attention_heads": heads, "num_key_value_heads": 1 if is_grouped else heads}
    settings = config.to_dict()
    for name, value in settings.items():
        if isinstance(value, list) and len(value) == depth and ("layer" in name or "block" in name):
            small[name] = value[:DEPTH]
        elif type(value) is int and name.endswith("intermediate_size"):
            small[name] = min(value, WIDTH)
        elif type(value) is int and name in ("num_experts", "num_local_experts", "n_routed_experts"):
            small[name] = min(value, EXPERTS)
        elif type(value) is int and name == "sliding_window" and value < config.max_position_embeddings:
            small[name] = min(value, WINDOW)
    return settings | {name: value for name, value in small.items() if name in settings}


def make_stand_in(skeleton: Skeleton) -> Any:
    """It keeps the vocabulary, and the size of a head."""
    config = skeleton.source.load_config()
    vars(config).pop("quantization_config", None)
    settings = _shrunk(config.get_text_config())
    if skeleton.is_multimodal:
        settings = config.to_dict() | {"text_config": settings}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = language_model_class(config).from_config(
            type(config).from_dict(settings), dtype=torch.float32, trust_remote_code=skeleton.source.trust_remote_code
        )
        for parameter in model.parameters():
            parameter.data += WEIGHT_SIZE * torch.randn_like(parameter)
    return model.eval()
