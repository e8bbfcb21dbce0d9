"""What would stop vLLM from serving a compressed-tensors checkpoint, and what it needs in order to.

The rules follow vLLM 0.35. benchmarks/vllm_check.py tests them against it.
"""

import math
from dataclasses import replace
from typing import Any

import torch

from ptq.export.exporter import FOLDER, SERVE_IT, Runtime
from ptq.formats import w4a8
from ptq.formats.compressed_config import REFUSAL, is_packed
from ptq.formats.scheme import Scheme, Schemes, Shapes
from ptq.layers.layer_plan import LayerPlan, fused_sets, without_ignored
from ptq.layers.scheme_choice import choose_scheme
from ptq.model.converted_layers import ConvertedSource
from ptq.model.linears import block_linears, expert_owners, output_projections
from ptq.model.skeleton import Skeleton
from ptq.model.unusual_experts import is_rebuilt
from ptq.recipe import Recipe
from ptq.util.messages import Notes

MARLIN_GROUP_SIZES = (None, 32, 64, 128)
GROUP_SIZE_WITHOUT_MARLIN = 256
SMALLEST_GROUP = 16
BLOCK_SIDE = 128  # of FP8 blocks, in every kernel but Humming's
# vLLM builds the heads of these without the quantization config.
NO_PACKED_HEAD = (
    *("bloom", "dory", "falcon_h1", "gemma2", "gpt_oss", "mamba2", "opt", "qwen3_next", "step3_text"),
    *("zamba2", "zaya"),
)


# vLLM is known to build these ones' embeddings with that config. For many others it does not.
PACKED_EMBEDDINGS = (
    *("apertus", "deepseek_v2", "deepseek_v3", "deepseek_v32", "ernie4_5_moe", "exaone4", "exaone_moe", "gemma3_text"),
    *("gemma3n_text", "gemma4_text", "glm4_moe_lite", "gpt2", "granite", "granitemoeshared", "hyperclovax", "laguna"),
    *("llama", "llama4_text", "minimax_m2", "mistral", "nemotron_h", "phi3", "qwen2", "qwen3", "qwen3_moe"),
    *("qwen3_vl_text", "qwen3_vl_moe_text"),
)
# Besides decoders, it takes quantized blocks in these.
SERVED_ENCODERS = ("bert", "roberta", "xlm-roberta", "modernbert", "whisper")
USUAL_GPU_COUNTS = (1, 2, 4, 8, 16)


def may_serve(skeleton: Skeleton) -> bool:
    return skeleton.is_decoder or skeleton.model.config.model_type in SERVED_ENCODERS


def _is_plain_w2a8(scheme: Scheme) -> bool:
    assert scheme.activations
    return scheme.weights.has_row_scales and scheme.activations.symmetric and not scheme.static


def _layer_obstacle(scheme: Scheme, shape: tuple[int, int], dtype: torch.dtype) -> str | None:
    grid = scheme.weights
    size = grid.group_size
    _, columns = shape
    if grid.element.is_fp8:
        if grid.granularity == "group":
            return "it takes FP8 per tensor, per channel or in blocks"
        if size and (scheme.static or not scheme.activations or columns % size):
            return "its FP8 blocks need dynamic FP8 activations, and input sizes that the blocks divide"
    elif scheme.is_w8a8 and size:
        return "it takes W8A8 INT8 per channel or tensor"
    elif scheme.is_w4a8_fp8 and (size != w4a8.GROUP_SIZE or dtype != torch.bfloat16):
        return "its W4A8 with FP8 needs bfloat16 and groups of 128"
    elif grid.element.bits == 2 and scheme.activations and not _is_plain_w2a8(scheme):
        return "its W2A8 needs weights per channel or group, and symmetric dynamic activations"
    if size and (size < SMALLEST_GROUP or size.bit_count() > 1):
        return "its kernels take groups of 16, 32 or a larger power of two, or whole channels"
    return None


def _expert_obstacle(scheme: Scheme, shape: tuple[int, int]) -> str | None:
    """Experts have loaders of their own, which know fewer schemes."""
    grid = scheme.weights
    if grid.element.is_fp8:
        if not scheme.activations:
            return "it takes FP8 experts only with FP8 activations"
        if scheme.static != (grid.granularity == "tensor"):
            return "its FP8 experts are static with one scale per tensor, or dynamic with channels or blocks"
        if grid.group_size not in (None, BLOCK_SIDE):
            return "its FP8 experts take blocks of 128x128"
    elif scheme.is_w8a8:
        if scheme.static or grid.granularity != "channel":
            return "it takes W8A8 INT8 experts only per channel, with dynamic activations"
    elif scheme.is_w4a8_fp8:
        if any(size % 256 for size in shape):
            return "its W4A8 experts need sizes that 256 divides"
    elif not grid.element.is_fp4:
        if scheme.activations:
            return "it has no GPU kernel for W4A8 experts with INT8 activations"
        if grid.symmetric and grid.group_size is None:
            return "it takes experts with one scale per channel only under --moe-backend marlin"
        if not grid.symmetric and grid.group_size not in MARLIN_GROUP_SIZES:
            return "its kernels for experts with zero points take groups of 32, 64 or 128"
    return None


def routes_on_inputs(skeleton: Skeleton) -> bool:
    """Whether the router's weights scale what goes into an expert. Marlin's kernels then apply them a second time."""
    return skeleton.text_config.model_type == "llama4_text" and bool(expert_owners(skeleton))


def _expert_schemes(skeleton: Skeleton, schemes: Schemes) -> list[Scheme]:
    return list(dict.fromkeys(schemes[name] for name in expert_owners(skeleton) if name in schemes))


def _falls_to_marlin(scheme: Scheme) -> bool:
    grid = scheme.weights
    return grid.element.is_fp4 or (not scheme.activations and grid.group_size in MARLIN_GROUP_SIZES)


def vllm_fault(skeleton: Skeleton, schemes: Schemes) -> str | None:
    """An obstacle that vLLM would not notice: it would load the checkpoint, and compute something else."""
    model_type = skeleton.text_config.model_type
    if isinstance(skeleton.source, ConvertedSource):
        return "it takes this architecture's joined layers only in one tensor"
    if any(map(is_rebuilt, skeleton.model.modules())):
        return "it takes this architecture's experts only stacked"
    if model_type == "gpt_oss":
        for scheme in _expert_schemes(skeleton, schemes):
            if scheme.weights.element.is_float or scheme.activations or not scheme.weights.symmetric:
                return "it takes gpt-oss's experts, with their biases, only as symmetric weight-only integers"
    if model_type == "llama4_text":
        for name in (name for name in schemes if name.endswith(("q_proj", "k_proj"))):
            if not schemes[name].weights.symmetric or schemes[name].weights.granularity == "block":
                return "it reorders Llama 4's queries and keys, but not their zero points or block scales"
    if routes_on_inputs(skeleton) and any(map(_falls_to_marlin, _expert_schemes(skeleton, schemes))):
        return "its Marlin kernels would apply Llama 4's router weights twice; integer groups of 256 avoid them"
    return None


def head_obstacle(skeleton: Skeleton, schemes: Schemes) -> str | None:
    if skeleton.head_name in schemes and skeleton.text_config.model_type in NO_PACKED_HEAD:
        return "it takes no quantized head for this architecture, so --ignore that"
    return None


def _model_obstacle(skeleton: Skeleton, schemes: Schemes) -> str | None:
    if skeleton.embedding_matrix in schemes:
        if skeleton.text_config.model_type not in PACKED_EMBEDDINGS:
            return "it takes quantized embeddings only for some architectures, and this is not known to be one"
        if skeleton.embedding_matrix == skeleton.head_matrix:
            return "it cannot tie a head to quantized embeddings, so give lm_head a scheme of its own in a recipe"
    for name, scheme in schemes.items():
        if f"{name}.weight" in skeleton.transposed and not is_packed(scheme):
            return "it transposes the 8-bit codes of Conv1D layers"
        if skeleton.text_config.model_type == "bloom" and name.endswith("query_key_value") and is_packed(scheme):
            return "it reorders Bloom's attention as if every tensor were a plain weight"
    if obstacle := head_obstacle(skeleton, schemes):
        return obstacle
    for first, *others in fused_sets(skeleton, block_linears(skeleton)):
        for other in others:
            if schemes.get(other) != schemes.get(first):
                return f"it fuses {first} with {other}, which have different schemes"
    return None


def vllm_obstacle(skeleton: Skeleton, schemes: Schemes, shapes: Shapes) -> str | None:
    if fault := vllm_fault(skeleton, schemes):
        return fault
    experts = expert_owners(skeleton)
    for name, scheme in schemes.items():
        obstacle = _layer_obstacle(scheme, shapes[name], skeleton.stored_dtype)
        if name in experts:
            obstacle = obstacle or _expert_obstacle(scheme, shapes[name])
        if obstacle:
            return obstacle
    return _model_obstacle(skeleton, schemes)


def _conditions(scheme: Scheme, is_expert: bool) -> list[str]:
    grid = scheme.weights
    element = grid.element
    activations = scheme.activations.element.name if scheme.activations else None
    is_integer_weight_only = not element.is_float and not scheme.is_w8a8 and not scheme.is_w4a8_fp8
    applies = {
        "needs an NVIDIA GPU for 2, 3, 5 and 6 bits, which only its Humming kernels run": (
            is_integer_weight_only and element.bits not in (4, 8)
        ),
        "needs an NVIDIA GPU for groups under 32 or over 128, which only its Humming kernels run": (
            is_integer_weight_only and grid.group_size not in MARLIN_GROUP_SIZES
        ),
        "needs an NVIDIA GPU for FP8 blocks other than 128x128, which only its Humming kernels run": (
            element.is_fp8 and grid.group_size not in (None, BLOCK_SIDE)
        ),
        "needs its Marlin kernels, and so an NVIDIA GPU, for experts with one scale per channel": (
            is_integer_weight_only and is_expert and grid.group_size is None
        ),
        "needs an NVIDIA GPU for FP8 weights without FP8 activations": element.is_fp8 and not activations,
        "needs a Hopper GPU for W4A8 with FP8": scheme.is_w4a8_fp8,
        "leaves W4A8's INT8 activations unrounded on a GPU: no faster than W4A16, and a little more accurate": (
            element.bits == 4 and activations == "int8"
        ),
        "leaves FP8 activations unrounded on GPUs before Ada": element.is_fp8 and activations == "fp8",
        "leaves NVFP4 activations unrounded on GPUs before Blackwell": activations == "nvfp4",
        "rounds the activations to MXFP4 too on Blackwell, which validation scores apart": element.name == "mxfp4",
    }
    return [f"vLLM {condition}." for condition, holds in applies.items() if holds]


def serve_command(context: int | None) -> list[str]:
    return ["vllm", "serve", FOLDER, *(["--max-model-len", str(context)] if context else [])]


def vllm_runtime(skeleton: Skeleton, layers: LayerPlan, obstacle: str | None, context: int | None) -> Runtime:
    """`obstacle` is one that the format knows of."""
    experts = expert_owners(skeleton)
    cases = dict.fromkeys((scheme, name in experts) for name, scheme in layers.schemes.items())
    conditions = list(dict.fromkeys(condition for case in cases for condition in _conditions(*case)))
    if not skeleton.is_decoder:
        conditions.append("By its source, vLLM takes this kind of model. It has not been run on one of ptq's.")
    command = serve_command(context)
    if layers.has_kv_scales:
        command += ["--kv-cache-dtype", "fp8"]
    has_triton_kernel = any(not scheme.activations for scheme in _expert_schemes(skeleton, layers.schemes))
    if routes_on_inputs(skeleton) and has_triton_kernel:  # on Hopper it prefers Humming, which cannot do that
        command += ["--moe-backend", "triton"]
        conditions.append("vLLM needs --moe-backend triton for these experts on Hopper, and stops without it.")
    support = "takes this scheme, if it knows the architecture"
    obstacle = obstacle or vllm_obstacle(skeleton, layers.schemes, layers.shapes)
    return Runtime("vllm", "vLLM", support, obstacle, conditions, [(SERVE_IT, command)])


def with_scales_for_vllm(skeleton: Skeleton, recipe: Recipe, notes: Notes) -> Recipe:
    """Where it would compute something else under the usual ones."""
    if recipe.group_size or recipe.granularity or not routes_on_inputs(skeleton):
        return recipe
    scheme = choose_scheme(recipe, {}, notes)
    if scheme.weights.granularity == "block":
        notes.add("Scales are per channel, as vLLM misreads this model's blocks.")
        return replace(recipe, granularity="channel")
    size = GROUP_SIZE_WITHOUT_MARLIN
    shapes = without_ignored(skeleton, recipe, block_linears(skeleton), Notes())
    if scheme.activations or scheme.weights.element.is_float or any(columns % size for _, columns in shapes.values()):
        return recipe
    notes.add(f"The group size is {size}, as vLLM runs smaller ones wrongly here.")
    return replace(recipe, group_size=size)


def vllm_refusal(reason: str | None) -> dict[str, str]:
    """An entry of config.json that makes it refuse the checkpoint: it takes the sentence for a dtype's name."""
    return {"head_dtype": f"{REFUSAL} vLLM: {reason}."} if reason else {}


def _layer_configs(config: Any) -> list[Any]:
    return list(config.per_layer_config) if getattr(config, "is_heterogeneous", False) else [config]


def _low_rank_sizes(config: Any) -> tuple[int | None, int]:
    """The outputs of latent attention's down projections, which every GPU holds whole."""
    kv_rank = getattr(config, "kv_lora_rank", None) or 0
    rope_size = getattr(config, "qk_rope_head_dim", None) or 0
    return getattr(config, "q_lora_rank", None), kv_rank + rope_size


def _head_count(config: Any, name: str) -> int:
    """Where it varies by layer, what they all have in common."""
    counts = [getattr(layer, name, None) or 0 for layer in _layer_configs(config)]
    return math.gcd(*(each for count in counts for each in (count if isinstance(count, list) else [count])))


def _head_counts(config: Any, gpus: int) -> tuple[int, int]:
    heads = _head_count(config, "num_attention_heads") or gpus
    return heads, _head_count(config, "num_key_value_heads") or heads


def head_split_obstacle(skeleton: Skeleton, gpus: int) -> str | None:
    heads, kv_heads = _head_counts(skeleton.text_config, gpus)
    if heads % gpus or max(kv_heads, gpus) % min(kv_heads, gpus):
        return f"{gpus} does not divide the {heads} attention heads, or does not suit the {kv_heads} KV heads"
    return None


def _split_obstacle(skeleton: Skeleton, layers: LayerPlan, gpus: int) -> str | None:
    """Why so many GPUs cannot share each layer: the heads, or a group or block, would be cut."""
    if obstacle := head_split_obstacle(skeleton, gpus):
        return obstacle
    config = skeleton.text_config
    _, kv_heads = _head_counts(config, gpus)
    low_rank_sizes = {size for layer in _layer_configs(config) for size in _low_rank_sizes(layer)}
    split_by_input = output_projections(layers.shapes, config.hidden_size)
    for name, (rows, columns) in layers.shapes.items():
        grid = layers.schemes[name].weights
        if not skeleton.is_in_block(name):
            continue
        if name in split_by_input:
            size = columns
            unit = grid.group_size or 1
        elif rows in low_rank_sizes:
            continue
        else:
            size = rows
            unit = grid.rows_per_scale(rows) if grid.granularity == "block" else 1
        # Every GPU holds at least one head of keys and values.
        shards = min(gpus, kv_heads) if name.endswith(("k_proj", "v_proj")) else gpus
        if shards == 1 or size % (shards * unit) == 0:
            continue
        cause = f"each GPU would get {size / shards:g} of {name}'s {size} channels"
        if size % shards:
            return cause
        return f"{cause}, not a multiple of {unit}. Try smaller groups, or --granularity channel"
    return None


def split_obstacles(skeleton: Skeleton, layers: LayerPlan, wanted_gpus: int | None) -> dict[int, str | None]:
    return {gpus: _split_obstacle(skeleton, layers, gpus) for gpus in sorted({*USUAL_GPU_COUNTS, wanted_gpus or 1})}
