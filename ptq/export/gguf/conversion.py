"""The layout and the metadata of a model whose architecture is listed, as llama.cpp's converter would have them."""

import math
import re
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

import gguf
import torch
import yaml
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from ptq.export.gguf.architectures import ARCHITECTURES, Architecture
from ptq.export.gguf.placement import (
    EMBEDDING,
    HEAD,
    LONG_FACTORS,
    Layout,
    Metadata,
    Placement,
    is_in_language_model,
    stored_shapes,
    to_metadata,
)
from ptq.model.architecture import head_size, rope_settings, sliding_window
from ptq.model.skeleton import Skeleton
from ptq.sources.source import Source
from ptq.sources.terms import card_metadata
from ptq.util.files import write_json
from ptq.util.messages import PtqError

EXPERT_NUMBER = re.compile(r"(?<=\.experts)\.\d+(?=\.)")
ALWAYS_FLOAT32 = ("ffn_gate_inp.weight", "position_embd.weight")
TEMPLATE_REMEDY = "Convert the model with llama.cpp, and pass that file as --gguf-template."
# llama.cpp computes YaRN with these values alone.
YARN_DEFAULTS = {"beta_fast": 32, "beta_slow": 1, "truncate": True, "attention_factor": None, "mscale": None}
HUB = "https://huggingface.co"


def _architecture_of(skeleton: Skeleton) -> Architecture:
    config = skeleton.text_config
    if config.model_type not in ARCHITECTURES:
        known = ", ".join(ARCHITECTURES)
        raise PtqError(f"ptq knows the GGUF form of {known}, but not of {config.model_type}. {TEMPLATE_REMEDY}")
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
    return name_map.get_name(plain, try_suffixes=(".weight", ".bias"))


def tensor_name_map(architecture: str, depth: int) -> gguf.TensorNameMap | None:
    """None if the gguf package is older than the architecture."""
    known = {name: member for member, name in gguf.MODEL_ARCH_NAMES.items()}
    return gguf.get_tensor_name_map(known[architecture], depth) if architecture in known else None


def _interleaved(rows: int, size: int) -> Tensor:
    """Within each head, the two halves' rows take turns."""
    return torch.arange(rows).view(-1, 2, size // 2).mT.flatten()


def _place(
    skeleton: Skeleton, architecture: Architecture, name: str, parameters: list[str], shape: tuple[int, ...]
) -> Placement:
    is_float32 = len(shape) == 1 or name.endswith(ALWAYS_FLOAT32)
    rows = None
    if architecture.interleaves_rope and re.search(r"\.attn_[qk]\.", name):
        rows = _interleaved(shape[0], head_size(skeleton.text_config))
    elif architecture.trims_vocabulary and name in (EMBEDDING, HEAD):
        rows = torch.arange(min(shape[0], len(skeleton.source.load_tokenizer())))
        shape = (len(rows), *shape[1:])
    elif "_exps." in name:
        shape = (len(parameters), *shape)
    offset = architecture.norm_offset if name.endswith("norm.weight") else 0.0
    return Placement(
        name, shape, tuple(parameters), torch.float32 if is_float32 else skeleton.stored_dtype, rows, offset
    )


def _placements(skeleton: Skeleton, architecture: Architecture) -> list[Placement]:
    name_map = tensor_name_map(architecture.name, skeleton.depth)
    assert name_map
    shapes = {name: shape for name, shape in stored_shapes(skeleton).items() if is_in_language_model(skeleton, name)}
    converted = [name for name in skeleton.converted.values() if is_in_language_model(skeleton, name)]
    parameters_of = defaultdict(list)
    for parameter in (*converted, *shapes):
        known_as = skeleton.tied.get(parameter, parameter)
        for own, known in architecture.renames:
            known_as = known_as.replace(own, known)
        name = usual_name(known_as, name_map)
        if name is None or parameter in converted:
            raise PtqError(f"ptq knows no place for {parameter} in a GGUF file. {TEMPLATE_REMEDY}")
        parameters_of[name].append(parameter)
    return [_place(skeleton, architecture, name, names, shapes[names[0]]) for name, names in parameters_of.items()]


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
    if kind not in architecture.rope_types or (kind == "yarn" and unusual):
        detail = f" with its own {unusual[0]}" if unusual else ""
        raise PtqError(f"ptq cannot write {kind} rope scaling{detail} for {architecture.name}. {TEMPLATE_REMEDY}")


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
    rope_metadata, tables = _rope(config, architecture)
    settings = _sizes(config) | rope_metadata | architecture.metadata(config)
    conditions = []
    if (window := sliding_window(config)) and not architecture.has_sliding_window:
        settings["context_length"] = window
        conditions.append(f"The file claims a context of {window:,} tokens, as llama.cpp ignores this sliding window.")
    if LONG_FACTORS in tables:
        conditions.append("At its full context llama.cpp takes the long rope factors for any text, as validation does.")
    metadata = to_metadata({f"{architecture.name}.{key}": value for key, value in settings.items()})
    return Layout(architecture.name, _placements(skeleton, architecture), tables, metadata, conditions)


def _size_label(layout: Layout) -> tuple[int, str]:
    """Also the number of weights."""
    total = sum(math.prod(each.shape) for each in layout.placements) + sum(map(len, layout.constants.values()))
    stacks = [each.shape for each in layout.placements if "_exps." in each.name]
    shared = total - sum(map(math.prod, stacks))
    of_one_expert = sum(math.prod(shape[1:]) for shape in stacks)
    return total, gguf.size_label(total, shared, of_one_expert, stacks[0][0] if stacks else 0)


def general_metadata(source: Source, layout: Layout) -> Metadata:
    """The gguf package reads a folder, so it gets one with only what may be published."""
    total, size_label = _size_label(layout)
    generation_config = source.load_generation_config()
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary, source.origin.title.rpartition("/")[2] or "model")
        folder.mkdir()
        (folder / "README.md").write_text(f"---\n{yaml.safe_dump(card_metadata(source)[0])}---\n", "utf-8")
        write_json(folder / "generation_config.json", generation_config.to_diff_dict() if generation_config else {})
        found = gguf.Metadata.load(model_path=folder, total_params=total)
        found.name = found.name or folder.name
    found.size_label = found.size_label or size_label
    if source.origin.revision:
        found.source_repo_url = f"{HUB}/{source.name}"
    writer = gguf.GGUFWriter(None, layout.architecture)
    writer.add_type(gguf.GGUFType.MODEL)
    found.set_gguf_meta_model(writer)
    return {key: value for key, value in writer.kv_data[0].items() if key != "general.architecture"}
