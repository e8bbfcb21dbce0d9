"""What a run will write and need, and how long it will take, from the config and the tensors' headers alone."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass

import torch

from ptq.export.exporter import Exporter
from ptq.formats.scheme import Shapes, weight_count
from ptq.kernels.gpu import FIRST_FP8_CAPABILITY, capability, properties
from ptq.layers.layer_plan import LayerPlan
from ptq.methods.learned_rotation import MAX_WEIGHTS, STRIDE
from ptq.methods.refine import ROUNDS
from ptq.model.linears import expert_owners, routers
from ptq.model.skeleton import Skeleton
from ptq.planning.plan import Plan, with_effort
from ptq.planning.sizes import Target, kept_tensors
from ptq.recipe import EFFORTS, sources_of
from ptq.util.devices import measure_seconds, total_memory
from ptq.util.numbers import examples, format_memory, format_size

WEIGHTS_SHARE = 0.8  # of a GPU that weights may take; the rest is for the KV cache and activations
Entry = tuple[str, str, str, int]  # a tensor's kind, what becomes of it, its key, and its size afterwards
DISK_BYTES_PER_SECOND = 1e9
STARTUP_SECONDS = 5
GPU_TRIES = 4
CPU_TRIES = 48
TARGET_TOKEN_PASSES = 60000  # measuring sensitivity: tokens times passes
LAYERS_PER_EXPERT = 3
# What one search costs for a weight, in elementwise steps.
CODEBOOK_STEPS = {"cuda": 200, "cpu": 1500}
TRELLIS_STEPS = {"cuda": 2500, "cpu": 8000}
SAMPLING_PASSES = {"cuda": 3, "cpu": 12}  # what sampling a token costs, in forward passes


def advice_for_gpu(name: str, memory: int, compute_capability: tuple[int, int], weights: int, other_bytes: int) -> str:
    def fits(bits: float) -> bool:
        return weights * bits / 8 + other_bytes <= WEIGHTS_SHARE * memory

    if fits(16):
        return f"The model fits {name} in 16 bits, with its KV cache. Quantize it only for speed or longer contexts."
    if fits(8) and compute_capability >= FIRST_FP8_CAPABILITY:
        return f"{name} has FP8 hardware, and the model fits it in FP8: use --method fp8."
    if fits(4.25):
        return f"The model fits {name} in 4 bits, which is the default."
    return f"Even in 4 bits the model leaves {name} no room for a KV cache. Use several GPUs, or try --target-size."


def advice_for_device(device: torch.device, weights: int, other_bytes: int) -> str:
    """`weights` is how many can be quantized, and `other_bytes` the size of the rest."""
    if device.type != "cuda":
        return "No GPU is in use. If the model does not fit yours, use --method fp8 (RTX 40, H100 or later) or 4 bits."
    gpu = properties(device)
    return advice_for_gpu(gpu.name, gpu.total_memory, capability(device), weights, other_bytes)


@dataclass
class Kind:
    layers: str
    action: str
    count: int = 0
    original_bytes: int = 0
    bytes: int = 0


def without_numbers(name: str) -> str:
    """A layer's name with * for the numbers of its block and expert."""
    return re.sub(r"(?<=\.)\d+(?=\.|$)", "*", name)


def _quantized(exporter: Exporter, layers: LayerPlan, chosen_later: Collection[str]) -> Iterator[Entry]:
    for name, scheme in layers.schemes.items():
        action = "a bit width chosen by its sensitivity" if name in chosen_later else str(scheme)
        size = exporter.layer_bytes(scheme, layers.shapes[name])
        yield without_numbers(name), action, exporter.skeleton.weight_key(name), size


def _kept(skeleton: Skeleton, sizes: Mapping[str, int]) -> Iterator[Entry]:
    parameter_of = {key: name for name, key in skeleton.keys.items()} | skeleton.converted
    router_names = routers(skeleton)
    for key, size in sizes.items():
        if key not in parameter_of:
            yield "tensors that the model does not use", "kept", key, size
        elif skeleton.source.headers[key].dim() < 2:
            yield "norms and biases", "kept", key, size
        else:
            name = parameter_of[key].removesuffix(".weight")
            label = without_numbers(name)
            if "*" in label and not skeleton.is_in_block(name):  # a vision tower's blocks get one line
                label = label.partition("*")[0] + "*"
            yield label, "kept, as a router" if name in router_names else "kept", key, size


def break_down(exporter: Exporter, layers: LayerPlan, chosen_later: Collection[str] = ()) -> list[Kind]:
    """What becomes of each kind of tensor, for the table that `--dry-run` prints."""
    kinds: dict[tuple[str, str], Kind] = {}
    kept = _kept(exporter.skeleton, kept_tensors(exporter, layers))
    for label, action, key, size in (*_quantized(exporter, layers, chosen_later), *kept):
        kind = kinds.setdefault((label, action), Kind(label, action))
        kind.count += 1
        kind.original_bytes += exporter.skeleton.source.stored_size(key)
        kind.bytes += size
    return list(kinds.values())


@dataclass(frozen=True)
class Forecast:
    layers: LayerPlan  # under a target, with bit widths of the right size
    kinds: list[Kind]
    tensor_bytes: int
    memory_bytes: int
    disk_bytes: int
    tensor_parallel: list[int]  # the numbers of GPUs that can share the result
    advice: str


def make_forecast(plan: Plan) -> Forecast:
    """It adds to the plan's notes."""
    exporter = plan.exporter
    memory = plan.memory
    layers = Target(plan.recipe, exporter, plan.layers).spread_evenly() if plan.recipe.has_target else plan.layers
    split_obstacles = exporter.split_obstacles(layers)
    has_advice = split_obstacles and not layers.default_scheme.weights.element.is_trellis  # it is on vLLM's schemes
    if obstacle := split_obstacles.get(plan.recipe.tensor_parallel or 1):
        plan.notes.add(f"The result cannot be served on {plan.recipe.tensor_parallel} GPUs: {obstacle}.")
    assets = plan.skeleton.source.assets()
    if assets.skipped:
        plan.notes.add(f"Not copied, as no runtime or licence needs them: {examples(assets.skipped)}.")

    if memory.working_bytes > (available := total_memory(plan.device)):
        needed = format_memory(memory.working_bytes)
        plan.notes.add(f"This run may need {needed}, and {plan.device} has {format_memory(available)}.")
    device_room, host_room = memory.store_capacity(plan.device)
    spilled_to_disk = max(0, memory.stored_bytes - device_room - host_room)
    if memory.stored_bytes > device_room:
        place = "on disk" if spilled_to_disk else "in host memory"
        spilled = format_size(memory.stored_bytes - device_room)
        plan.notes.add(f"{spilled} of working data will wait {place}, which is slower.")
    # With room to spare, tracking also caches the outputs of a block's finished parts.
    waiting_bytes = 2 * memory.stored_bytes if plan.method.track else memory.stored_bytes

    kinds = break_down(exporter, layers, set(layers.unclaimed) if plan.method.chooses_schemes else ())
    tensor_bytes = sum(kind.bytes for kind in kinds)
    asset_bytes = sum(path.stat().st_size for path in assets.copied.values())
    kept_bytes = sum(kept_tensors(exporter, layers).values())
    copies = 1
    if not exporter.publishes_shards:  # then tuning saves whole layers too
        copies = 3 if plan.method.tune else 2
    return Forecast(
        layers=layers,
        kinds=kinds,
        tensor_bytes=tensor_bytes,
        memory_bytes=memory.working_bytes + min(waiting_bytes, device_room),
        disk_bytes=(copies + exporter.scratch_copies) * tensor_bytes + spilled_to_disk + asset_bytes,
        tensor_parallel=[gpus for gpus, obstacle in split_obstacles.items() if not obstacle],
        advice=advice_for_device(plan.device, weight_count(layers.shapes), kept_bytes) if has_advice else "",
    )


def _best_seconds(work: Callable[[], object], device: torch.device) -> float:
    """On a CPU, one thread is timed in many short tries. Some of those run undisturbed, however busy the machine."""
    if device.type == "cuda":
        return min(measure_seconds(work, device) for _ in range(GPU_TRIES))
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return min(measure_seconds(work, device) for _ in range(CPU_TRIES)) / threads
    finally:
        torch.set_num_threads(threads)


def _measure_rates(dtype: torch.dtype, device: torch.device) -> tuple[float, float]:
    """Seconds for a multiply-add in a GEMM, and for an elementwise step on one value."""
    side = 4096 if device.type == "cuda" else 512
    matrix = torch.ones(side, side, dtype=dtype, device=device)
    values = matrix.float()
    gemm_seconds = _best_seconds(lambda: matrix @ matrix, device)
    elementwise_seconds = _best_seconds(lambda: (values * values).round_(), device)
    return gemm_seconds / side**3, elementwise_seconds / side**2


def _weights_per_token(skeleton: Skeleton, all_shapes: Shapes) -> float:
    """A token meets only some of the experts."""
    shapes = {name: shape for name, shape in all_shapes.items() if skeleton.is_in_block(name)}
    owners = expert_owners(skeleton)
    in_experts = weight_count(shapes, shapes.keys() & owners.keys())
    if not in_experts:
        return weight_count(shapes)
    experts_per_token = getattr(skeleton.text_config, "num_experts_per_tok", None) or 1
    active_layers = experts_per_token * LAYERS_PER_EXPERT * len(set(owners.values()))
    return weight_count(shapes) - in_experts + in_experts * active_layers / len(owners)


def _multiply_adds(plan: Plan) -> float:
    on_gpu = plan.device.type == "cuda"
    passes = 4  # over the text, each as dear as a forward pass
    if plan.method.track:
        passes += 6
    if plan.method.output_weighting:
        passes += 4
    token_passes = plan.text.tokens * passes
    if "self" in sources_of(plan.recipe):
        token_passes += plan.text.sequences_to_draw * plan.text.seq_len * SAMPLING_PASSES[plan.device.type]
    token_passes += 6 * plan.method.tune * plan.text.tokens_per_step
    if plan.method.chooses_schemes:
        token_passes += TARGET_TOKEN_PASSES
    weights = _weights_per_token(plan.skeleton, plan.layers.shapes)
    total = weights * token_passes
    hidden_size = plan.skeleton.hidden_size()
    if plan.is_rotated:
        learned_from = min(weight_count(plan.layers.shapes), MAX_WEIGHTS[plan.device.type])
        total += 2 * plan.method.rotation_steps * learned_from * hidden_size / STRIDE
    if plan.recipe.validate:
        tokens = plan.task.held_out_tokens(plan.text.seq_len, plan.device)
        head = plan.skeleton.vocabulary_size * hidden_size if plan.skeleton.head_name else 0
        scoring = 2 * tokens * (weights + head)
        total += scoring if on_gpu else 4 * scoring  # a CPU scores in float32
    return total


def _elementwise_steps(plan: Plan) -> int:
    steps = 60  # over every weight
    if plan.method.scaling:
        steps += 40
    if plan.method.gptq:
        steps += 150
    if plan.method.rounding.refine:
        steps += 900 if plan.device.type == "cuda" else 300  # a GPU is held up by its many small launches
    element = plan.layers.default_scheme.weights.element
    if element.has_codebook:
        steps += CODEBOOK_STEPS[plan.device.type] * (2 + ROUNDS if plan.method.rounding.refine else 1)
    if element.is_trellis:
        steps += TRELLIS_STEPS[plan.device.type]
    return steps * weight_count(plan.layers.shapes)


def expected_seconds(plan: Plan, written_bytes: int) -> dict[str, int]:
    """For each effort, to a factor of two. Operations are counted, and a sample of each kind is timed on the device."""
    per_multiply_add, per_step = _measure_rates(plan.skeleton.dtype, plan.device)
    source_reads = 2 if plan.recipe.validate else 1
    disk_bytes = source_reads * plan.skeleton.source.size + 2 * written_bytes
    seconds = {}
    for effort in EFFORTS:
        variant = with_effort(plan, effort)
        compute_seconds = _multiply_adds(variant) * per_multiply_add + _elementwise_steps(variant) * per_step
        seconds[effort] = round(STARTUP_SECONDS + compute_seconds + disk_bytes / DISK_BYTES_PER_SECOND)
    return seconds
