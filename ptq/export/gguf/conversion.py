"""The layout and the metadata of a model whose architecture is listed, as llama.cpp's converter would have them."""

import re
from collections import defaultdict
from typing import Any

import gguf
import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from ptq.export.gguf.architectures import ARCHITECTURES, Architecture
from ptq.export.gguf.moves import Move, stacked_expert_moves
from ptq.export.gguf.placement import (
    EMBEDDING,
    HEAD,
    LONG_FACTORS,
    Layout,
    NotListedError,
    Placement,
    constant,
    is_in_language_model,
    row_count,
    stored_shapes,
    to_metadata,
)
from ptq.model.architecture import head_size, rope_settings, sliding_window
from ptq.model.skeleton import Skeleton
from ptq.util.messages import PtqError

EXPERT_NUMBER = re.compile(r"(?<=\.experts)\.(\d+)(?=\.)")
ALWAYS_FLOAT32 = ("ffn_gate_inp.weight", "position_embd.weight", "ssm_conv1d.weight")
# llama.cpp computes YaRN with these values alone, unless an architecture says otherwise.
YARN_DEFAULTS = {"beta_fast": 32, "beta_slow": 1, "truncate": True, "attention_factor": None, "mscale": None}
UNUSED_FREQUENCY = 1e30  # what divides one that is not to turn
# Of a multi-token-prediction layer, which llama.cpp takes as one more block.
DRAFT_PREFIX = "mtp."
DRAFT_NAMES = {
    "mtp.fc.weight": "eh_proj",
    "mtp.pre_fc_norm_embedding.weight": "enorm",
    "mtp.pre_fc_norm_hidden.weight": "hnorm",
    "mtp.norm.weight": "shared_head_norm",
}


def _architecture_of(skeleton: Skeleton) -> Architecture:
    config = skeleton.text_config
    if config.model_type not in ARCHITECTURES:
        raise NotListedError(f"ptq does not know the GGUF form of {config.model_type} by itself.")
    architecture = ARCHITECTURES[config.model_type]
    for setting, assumed in architecture.assumes(config).items():
        if (value := getattr(config, setting, assumed)) != assumed:
            raise PtqError(
                f"llama.cpp runs {architecture.name} only with {setting} = {assumed}, and this model has {value}. "
                "Choose another --format."
            )
    return architecture


def usual_name(parameter: str, name_map: gguf.TensorNameMap) -> str | None:
    """What llama.cpp's converter would call a parameter. All of a block's experts share a name."""
    plain = EXPERT_NUMBER.sub("", parameter).replace("language_model.", "")
    name = name_map.get_name(plain, try_suffixes=(".weight", ".bias"))
    return name if name is None or name.endswith((".weight", ".bias")) else f"{name}.weight"


def tensor_name_map(architecture: str, depth: int) -> gguf.TensorNameMap | None:
    """None if the gguf package is older than the architecture."""
    known = {name: member for member, name in gguf.MODEL_ARCH_NAMES.items()}
    return gguf.get_tensor_name_map(known[architecture], depth) if architecture in known else None


def _interleaved(rows: int, size: int) -> Tensor:
    """Within each head, the two halves' rows take turns."""
    return torch.arange(rows).view(-1, 2, size // 2).mT.flatten()


def _as_in_a_text_model(skeleton: Skeleton, parameter: str) -> str:
    if parameter.startswith(DRAFT_PREFIX):
        return parameter.replace(f"{DRAFT_PREFIX}layers.0.", f"model.layers.{skeleton.depth}.")
    parameter = skeleton.tied.get(parameter, parameter)
    if not skeleton.is_multimodal:
        return parameter
    decoder = skeleton.blocks_name.rpartition(".")[0]
    return parameter.replace(f"{decoder}.", "model.", 1).replace(f"{skeleton.head_name}.", "lm_head.", 1)


def _name_of(parameter: str, move: Move, architecture: Architecture, name_map: gguf.TensorNameMap) -> str | None:
    """`parameter` is named as in a text model."""
    block = re.match(r"model\.layers\.(\d+)\.", parameter)
    own = next(
        (name for end, name in architecture.names.items() if EXPERT_NUMBER.sub("", parameter).endswith(end)), None
    )
    if move.role:
        own = f"{move.role}.{'bias' if parameter.endswith('.bias') else 'weight'}"
    if own and block:
        return f"blk.{block[1]}.{own}"
    for own, known in architecture.renames:
        parameter = parameter.replace(own, known)
    return usual_name(parameter, name_map)


def _place(
    skeleton: Skeleton, architecture: Architecture, name: str, move: Move, shapes: dict[str, tuple[int, ...]]
) -> Placement:
    """`shapes` are those of its parameters."""
    first = next(iter(shapes.values()))
    total = sum(map(row_count, shapes.values()))
    experts = len({match[1] for parameter in shapes if (match := EXPERT_NUMBER.search(parameter))})
    if "_exps." in name and len(first) == 3:
        experts = first[0]
    rows = move.rows
    if architecture.interleaves_rope and re.search(r"\.attn_[qk]\.", name):
        rows = _interleaved(total, head_size(skeleton.text_config))
    elif architecture.trims_vocabulary and name in (EMBEDDING, HEAD):
        rows = torch.arange(min(total, len(skeleton.source.load_tokenizer())))
    elif rows is not None and experts:
        rows = torch.arange(total).view(experts, -1)[:, rows].flatten()
    count = total if rows is None else len(rows)
    stacked = experts or move.heads
    shape = (*((stacked, count // stacked) if stacked else (count,)), *first[1:][-1:])
    if move.is_transposed:
        shape = (*shape[:-2], shape[-1], shape[-2])
    is_float32 = len(first) == 1 or name.endswith(ALWAYS_FLOAT32)
    has_offset = name.endswith("norm.weight") and not name.endswith("ssm_norm.weight")
    return Placement(
        name,
        shape,
        tuple(shapes),
        torch.float32 if is_float32 else skeleton.stored_dtype,
        rows,
        offset=architecture.norm_offset if has_offset else 0.0,
        columns=move.columns,
        is_transposed=move.is_transposed,
        is_decay=name.endswith(".ssm_a"),
    )


def _draft_shapes(skeleton: Skeleton, architecture: Architecture) -> dict[str, tuple[int, ...]]:
    """Empty unless there is one layer, and llama.cpp can draft with it. Experts are in their order."""
    headers = skeleton.source.headers
    keys = [key for key in headers if key.startswith(DRAFT_PREFIX)]
    if not architecture.drafts or any(key.startswith(f"{DRAFT_PREFIX}layers.1.") for key in keys):
        return {}
    return {key: tuple(headers[key].shape) for key in sorted(keys, key=lambda key: (len(key), key))}


def _placements(
    skeleton: Skeleton, architecture: Architecture, draft_shapes: dict[str, tuple[int, ...]]
) -> list[Placement]:
    config = skeleton.text_config
    name_map = tensor_name_map(architecture.name, skeleton.depth + 1)
    assert name_map
    shapes = {name: shape for name, shape in stored_shapes(skeleton).items() if is_in_language_model(skeleton, name)}
    converted = [name for name in skeleton.converted.values() if is_in_language_model(skeleton, name)]
    moves = architecture.moves(config)
    if any(key.endswith("experts.gate_up_proj") for key in draft_shapes):
        moves |= stacked_expert_moves(config)
    shapes |= draft_shapes
    found: dict[str, dict[str, tuple[int, ...]]] = defaultdict(dict)
    move_of = {}
    for parameter in (*converted, *shapes):
        for move in next((own for end, own in moves.items() if parameter.endswith(end)), [Move()]):
            name = _name_of(_as_in_a_text_model(skeleton, parameter), move, architecture, name_map)
            if parameter in DRAFT_NAMES:
                name = f"blk.{skeleton.depth}.nextn.{DRAFT_NAMES[parameter]}.weight"
            is_left_stacked = parameter in skeleton.keys and parameter.endswith("up_proj")
            if name is None or parameter in converted or is_left_stacked:
                raise NotListedError(f"ptq knows no place for {parameter} in a GGUF file.")
            found[name][parameter] = shapes[parameter]
            move_of[name] = move
    return [_place(skeleton, architecture, name, move_of[name], own) for name, own in found.items()]


def _sizes(config: Any) -> dict[str, Any]:
    epsilon = getattr(config, "rms_norm_eps", None)
    return {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": getattr(config, "intermediate_size", None),
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": getattr(config, "num_key_value_heads", None),
        "attention.key_length": head_size(config),
        "attention.value_length": head_size(config),
        "attention.layer_norm_rms_epsilon": None if epsilon is None else float(epsilon),
    }


def _check_rope(rope: dict[str, Any], architecture: Architecture) -> None:
    kind = rope.get("rope_type", "default")
    unusual = [name for name, value in YARN_DEFAULTS.items() if rope.get(name) not in (None, value)]
    if rope.get("truncate") is False and architecture.yarn_setting == "truncate":
        unusual.remove("truncate")
    if architecture.yarn_setting == "mscale":  # which llama.cpp takes for one, wherever its partner is set
        unusual = [name for name in unusual if name != "mscale"]
        unusual += ["mscale"] * (bool(rope.get("mscale_all_dim")) and rope.get("mscale") != 1)
    if kind not in architecture.rope_types or (kind == "yarn" and unusual):
        detail = f" with its own {unusual[0]}" if unusual else ""
        raise PtqError(
            f"llama.cpp would not run {architecture.name} with {kind} rope scaling{detail}. Choose another --format."
        )


def _rope(config: Any, architecture: Architecture) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Metadata, and tables of what to divide each frequency by."""
    if not architecture.rope_types:
        return {}, {}
    rope = rope_settings(config)
    _check_rope(rope, architecture)
    kind = rope.get("rope_type", "default")
    dimensions = int(head_size(config) * rope.get("partial_rotary_factor", 1.0))
    metadata: dict[str, Any] = {"rope.freq_base": float(rope["rope_theta"]), "rope.dimension_count": dimensions}
    tables = {}
    if kind in ("linear", "yarn"):
        metadata |= {"rope.scaling.type": kind, "rope.scaling.factor": float(rope["factor"])}
    if kind in ("yarn", "longrope"):
        metadata["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
    if kind == "yarn":
        metadata |= {
            f"rope.scaling.yarn_{name}": float(rope[name]) for name in ("beta_fast", "beta_slow") if rope.get(name)
        }
        metadata["rope.scaling.yarn_truncate"] = rope.get("truncate")
    if kind == "proportional":  # the whole head has frequencies, and only the first of them turn
        metadata["rope.dimension_count"] = head_size(config)
        turns = torch.arange(head_size(config) // 2) < dimensions // 2
        tables["rope_freqs.weight"] = torch.where(turns, rope.get("factor", 1.0), UNUSED_FREQUENCY)
    if kind == "llama3":
        unscaled = rope["rope_theta"] ** -(torch.arange(0, dimensions, 2) / dimensions)
        tables["rope_freqs.weight"] = unscaled / ROPE_INIT_FUNCTIONS[kind](config)[0]
    if kind == "longrope":
        metadata["rope.scaling.attn_factor"] = float(ROPE_INIT_FUNCTIONS[kind](config)[1])
        tables[LONG_FACTORS] = torch.tensor(rope["long_factor"], dtype=torch.float32)
        tables["rope_factors_short.weight"] = torch.tensor(rope["short_factor"], dtype=torch.float32)
    return metadata, tables


def listed_layout(skeleton: Skeleton) -> Layout:
    """Without the tokenizer."""
    architecture = _architecture_of(skeleton)
    config = skeleton.text_config
    last = config.per_layer_config[skeleton.depth - 1]  # which attends to everything, where blocks differ
    rope_metadata, tables = _rope(last, architecture)
    settings = _sizes(last) | rope_metadata | architecture.metadata(config)
    conditions = []
    if draft_shapes := _draft_shapes(skeleton, architecture):
        settings |= {"block_count": skeleton.depth + 1, "nextn_predict_layers": 1}
        settings["attention.recurrent_layers"].append(False)
    if settings.get("rope.scaling.yarn_truncate") is False:
        conditions.append(
            "Older builds of llama.cpp round the ends of YaRN's ramp, as they do for any file of this model."
        )
    if (window := sliding_window(config)) and not architecture.has_sliding_window:
        settings["context_length"] = window
        conditions.append(f"The file claims a context of {window:,} tokens, as llama.cpp ignores this sliding window.")
    if LONG_FACTORS in tables:
        conditions.append("At its full context llama.cpp takes the long rope factors for any text, as validation does.")
    metadata = to_metadata({f"{architecture.name}.{key}": value for key, value in settings.items()})
    constants = {name: constant(values) for name, values in tables.items()}
    return Layout(architecture.name, _placements(skeleton, architecture, draft_shapes), constants, metadata, conditions)
