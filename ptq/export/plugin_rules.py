"""What ptq's own plugin for vLLM can serve. The plan and the plugin both go by this."""

import math

from ptq.export.exporter import SERVE_IT, Runtime
from ptq.export.vllm_rules import USUAL_GPU_COUNTS, head_obstacle, head_split_obstacle, serve_command
from ptq.formats.scheme import Scheme
from ptq.formats.trellis import HADAMARD
from ptq.layers.layer_plan import LayerPlan
from ptq.model.linears import expert_owners
from ptq.model.skeleton import Skeleton
from ptq.util.numbers import ceil_div

WORD_CHANNELS = 32  # so many codes fill whole words, at any bit width
# As it loads these, vLLM reorders or rescales some plain weights. It would pass a trellis by, and compute otherwise.
CHANGED_ON_LOADING = ("bailing_moe", "falcon", "k2_horizon", "llama4_text", "muse_spark_text")
CHANGED_FAMILY = "inkling"
FUSED_ATTENTION = ("qkv_proj", "query_key_value", "c_attn", "Wqkv", "wqkv")


def split_unit(scheme: Scheme | None) -> int:
    """A layer can be cut at multiples of so many channels. None stands for any trellis."""
    return math.lcm(WORD_CHANNELS, scheme.weights.group_size or 1) if scheme else HADAMARD


def expert_split_obstacle(scheme: Scheme | None, channels: int, gpus: int) -> str | None:
    unit = split_unit(scheme)
    if ceil_div(channels, unit) < gpus:
        return f"an expert's {channels} channels are stored in runs of {unit}, too few for {gpus} GPUs"
    return None


def integer_obstacle(scheme: Scheme) -> str | None:
    grid = scheme.weights
    if grid.element.is_float or scheme.activations or grid.granularity not in ("group", "channel"):
        return f"in vLLM, ptq runs weight-only integers in groups or channels, and this has {scheme}"
    return None


def trellis_obstacle(model_type: str) -> str | None:
    if model_type in CHANGED_ON_LOADING or model_type.startswith(CHANGED_FAMILY):
        return "it changes this architecture's weights as it loads them, which a trellis does not allow"
    return None


def _experts_obstacle(skeleton: Skeleton, layers: LayerPlan) -> str | None:
    experts = (skeleton.model.get_submodule(name) for name in expert_owners(skeleton) if name in layers.schemes)
    return "ptq's plugin takes no experts with biases" if any(each.bias is not None for each in experts) else None


def trellis_runtime(skeleton: Skeleton, layers: LayerPlan, context: int | None) -> Runtime:
    obstacle = trellis_obstacle(skeleton.text_config.model_type) or _experts_obstacle(skeleton, layers)
    obstacle = obstacle or head_obstacle(skeleton, layers.schemes)
    if fused := next((name for name in layers.schemes if name.endswith(FUSED_ATTENTION)), None):
        obstacle = f"it takes a trellis for {fused.rpartition('.')[2]} only as separate layers"
    support = "serves it where ptq is installed too, if it knows the architecture"
    return Runtime("vllm", "vLLM", support, obstacle, commands=[(SERVE_IT, serve_command(context))])


def with_own_kernels(vllm: Runtime, skeleton: Skeleton, layers: LayerPlan) -> Runtime:
    """Adds the command for them, where they apply."""
    if vllm.obstacle or not skeleton.is_language_model:
        return vllm
    if any(map(integer_obstacle, set(layers.schemes.values()))) or _experts_obstacle(skeleton, layers):
        return vllm
    ((_, words),) = vllm.commands
    return vllm._replace(commands=[*vllm.commands, ("On ptq's kernels", [*words, "--quantization", "ptq"])])


def trellis_split_obstacles(skeleton: Skeleton, layers: LayerPlan, wanted_gpus: int | None) -> dict[int, str | None]:
    """Other layers split anywhere, as two ranks may both hold a run of channels."""
    owners = expert_owners(skeleton)
    # Of a block's expert layers the last is a down projection, whose inputs are what the ranks divide.
    down_shapes = {owners[name]: shape for name, shape in layers.shapes.items() if name in owners}
    fewest = min((columns for _, columns in down_shapes.values()), default=None)
    return {
        gpus: head_split_obstacle(skeleton, gpus) or (expert_split_obstacle(None, fewest, gpus) if fewest else None)
        for gpus in sorted({*USUAL_GPU_COUNTS, wanted_gpus or 1})
    }
