"""What would stop transformers or vLLM from serving the result as it was validated.

The rules for transformers are tested against it. Those for vLLM follow its source as of 0.35, and were not run.
"""

from collections.abc import Mapping
from contextlib import suppress

import torch
from transformers import PreTrainedModel

from ptq.formats.config import OWN_ELEMENTS, format_name
from ptq.formats.scheme import Scheme
from ptq.model.loader import clone
from ptq.model.skeleton import Skeleton
from ptq.planning.layers import expert_owners, layers_under, writers
from ptq.planning.presets import Shapes

PARALLEL_SIZES = (1, 2, 4, 8, 16)
Schemes = Mapping[str, Scheme]


def _initializer_needs_weights(skeleton: Skeleton, packed: list[str]) -> bool:
    """transformers runs a model's initializer as it loads, and some reach for a weight that packed layers lack."""
    parts = skeleton.blocks_name.split(".")
    ancestors = (skeleton.model.get_submodule(".".join(parts[:count])) for count in reversed(range(len(parts))))
    owner = next(module for module in ancestors if isinstance(module, PreTrainedModel))
    for index in {0, len(skeleton.blocks) - 1}:
        block = clone(skeleton.blocks[index])
        for name in layers_under(skeleton.prefix(index), packed):
            del block.get_submodule(name).weight
        for module in block.modules():
            with suppress(Exception):  # our stand-ins for fused experts may upset it in other ways
                try:
                    owner._init_weights(module)
                except AttributeError as error:
                    if "'weight'" in str(error):
                        return True
    return False


def _stock_experts(skeleton: Skeleton, schemes: Schemes) -> str | None:
    """Stock transformers has a loader of its own for experts, which knows fewer schemes."""
    if not (used := {schemes.get(name) for name in expert_owners(skeleton)}):
        return None
    if None in used:
        return "it fails on experts that are left out, or gives them random weights without an error"
    scheme = used.pop()
    if used or scheme is None:
        return "it applies one scheme to the experts of all blocks"
    grid = scheme.weights
    if not grid.symmetric or grid.granularity == "block" or format_name(scheme) == "int-quantized":
        return "it fails on experts with zero points, block scales or INT8 activations"
    if grid.element.has_global_scale:
        return "it drops the global scale of NVFP4 experts, and gives wrong results without an error"
    return "it does not round the activations of experts" if scheme.activations else None


def _transformers(skeleton: Skeleton, schemes: Schemes) -> str | None:
    if any(f"{name}.weight" in skeleton.transposed for name in schemes):
        return "it skips Conv1D layers, and gives them random weights without an error"
    if _initializer_needs_weights(skeleton, [name for name, each in schemes.items() if "pack" in format_name(each)]):
        return "this architecture's initializer fails on packed layers"
    return _stock_experts(skeleton, schemes)


def _vllm_layer(scheme: Scheme, shape: tuple[int, int], is_expert: bool, dtype: torch.dtype) -> str | None:
    grid, inputs = scheme.weights, scheme.activations
    if grid.element.is_fp8:
        if grid.granularity == "group" or (grid.group_size or 128) != 128:
            return "it takes FP8 per tensor, per channel or in 128x128 blocks"
        if grid.group_size and (scheme.static or shape[1] % 128):
            return "its FP8 blocks need dynamic activations, and input widths that 128 divides"
    elif scheme.is_eight_bit:
        if grid.group_size or (is_expert and scheme.static):
            return "it takes W8A8 INT8 per channel or tensor, and for experts only with dynamic activations"
    elif inputs and inputs.element.is_fp8:
        if grid.group_size != 128 or dtype != torch.bfloat16 or shape[0] % 128:
            return "its W4A8 with FP8 needs bfloat16, groups of 128, and widths that 128 divides"
    elif not grid.element.scale_type and (grid.group_size or 128) not in (32, 64, 128):
        return "its kernels take groups of 32, 64 or 128, or whole channels"
    return None


def _vllm(skeleton: Skeleton, schemes: Schemes, shapes: Shapes) -> str | None:
    if any(f"{name}.weight" in skeleton.transposed for name in schemes):
        return "it expects Conv1D layers transposed"
    experts = expert_owners(skeleton)
    found = (_vllm_layer(each, shapes[name], name in experts, skeleton.stored_dtype) for name, each in schemes.items())
    return next(filter(None, found), None)


def obstacles(skeleton: Skeleton, schemes: Schemes, shapes: Shapes) -> dict[str, str | None]:
    """For each runtime, why it cannot serve the result, or None."""
    if own := sorted({scheme.weights.element.name for scheme in schemes.values()}.intersection(OWN_ELEMENTS)):
        return dict.fromkeys(("transformers", "vllm"), f"it has no {own[0]} format") | {"ptq": None}
    return {"transformers": _transformers(skeleton, schemes), "vllm": _vllm(skeleton, schemes, shapes), "ptq": None}


def parallel_obstacle(skeleton: Skeleton, schemes: Schemes, shapes: Shapes, count: int) -> str | None:
    """Why `count` GPUs cannot share each layer: the heads, or a group or block, would be cut."""
    config = skeleton.text_config
    heads = getattr(config, "num_attention_heads", None) or count
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    if heads % count or max(kv_heads, count) % min(kv_heads, count):
        return f"{count} does not divide the {heads} attention heads, or does not suit the {kv_heads} for keys"
    cut_by_columns = writers(shapes, config.hidden_size)
    # Every GPU holds the whole of a low-rank projection, and at least one head of keys and values.
    kv_rank = (getattr(config, "kv_lora_rank", None) or 0) + (getattr(config, "qk_rope_head_dim", None) or 0)
    low_ranks = (getattr(config, "q_lora_rank", None), kv_rank)
    for name, (rows, columns) in shapes.items():
        grid, ways = schemes[name].weights, min(count, kv_heads) if name.endswith(("k_proj", "v_proj")) else count
        if name in cut_by_columns:
            side, unit = columns, grid.group_size or 1
        else:
            side, unit = rows, grid.tile(rows, columns)[0] if grid.granularity == "block" else 1
        is_whole = name == skeleton.head_name or (name not in cut_by_columns and rows in low_ranks)
        if ways > 1 and not is_whole and side % (ways * unit):
            cause = f"each GPU would get {side / ways:g} of {name}'s {side} channels"
            return cause if side % ways else f"{cause}, not a multiple of {unit}. Try smaller groups, or channels"
    return None
