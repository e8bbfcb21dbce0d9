"""What a run will write and need, from the config and the tensors' headers alone."""

from dataclasses import dataclass

from ptq.export.exporter import Serving
from ptq.formats.shapes import weight_count
from ptq.planning.advice import advice_for_device
from ptq.planning.breakdown import Kind, break_down
from ptq.planning.plan import Plan
from ptq.planning.sizes import bits_per_weight, kept_tensors, with_even_bit_widths
from ptq.planning.tensor_parallel import USUAL_GPU_COUNTS, tensor_parallel_obstacle
from ptq.util.text import examples, format_size


@dataclass(frozen=True)
class Forecast:
    scheme: str
    kinds: list[Kind]
    bits_per_weight: float
    tensor_bytes: int
    memory_bytes: int
    disk_bytes: int
    serving: Serving
    tensor_parallel: list[int]  # the numbers of GPUs that can share the result
    advice: str
    notes: list[str]  # besides the plan's


def _describe_schemes(plan: Plan) -> str:
    if plan.exporter.name == "gguf":
        return f"GGUF {plan.layers.mix.upper()} weights" if plan.layers.mix else "mixed GGUF weights"
    if plan.recipe.has_target:
        scheme = plan.layers.default_scheme
        return str(scheme).replace(scheme.weights.element.name, "mixed integer", 1)
    return "; ".join(map(str, dict.fromkeys(plan.layers.schemes.values())))


def forecast_serving(plan: Plan) -> Serving:
    layers = plan.layers
    has_kv_scales = bool(plan.recipe.kv_cache)
    serving = plan.exporter.serving(plan.skeleton, layers.schemes, layers.shapes, has_kv_scales)
    if plan.method.block_scales == "free" and not serving.obstacles.get("vllm"):
        serving.conditions.append("vLLM's DeepGEMM kernels round these weights again, which validation scores apart.")
    return serving


def make_forecast(plan: Plan) -> Forecast:
    if plan.recipe.has_target:
        plan = with_even_bit_widths(plan)
    skeleton = plan.skeleton
    layers = plan.layers
    memory = plan.memory
    serving = forecast_serving(plan)
    is_for_vllm = "vllm" in serving.obstacles
    notes = []

    wanted_gpus = plan.recipe.tensor_parallel or 1
    gpu_counts = sorted({*USUAL_GPU_COUNTS, wanted_gpus})
    split_obstacles = {gpus: tensor_parallel_obstacle(skeleton, layers, gpus) for gpus in gpu_counts}
    if is_for_vllm and split_obstacles[wanted_gpus]:
        notes.append(f"The result cannot be served on {wanted_gpus} GPUs: {split_obstacles[wanted_gpus]}.")

    assets = skeleton.source.assets()
    if assets.skipped:
        notes.append(f"Not copied, as no runtime or licence needs them: {examples(assets.skipped)}.")

    device_room, host_room = memory.store_capacity(plan.device)
    spilled_to_disk = max(0, memory.stored_bytes - device_room - host_room)
    if memory.stored_bytes > device_room:
        place = "on disk" if spilled_to_disk else "in host memory"
        spilled = format_size(memory.stored_bytes - device_room)
        notes.append(f"{spilled} of activations will wait {place}, which is slower.")
    # With room to spare, tracking also caches the outputs of a block's finished parts.
    waiting_bytes = 2 * memory.stored_bytes if plan.method.track else memory.stored_bytes

    kinds = break_down(plan)
    tensor_bytes = sum(kind.bytes for kind in kinds)
    asset_bytes = sum(path.stat().st_size for path in assets.copied.values())
    kept_bytes = sum(kept_tensors(plan).values())
    copies = 1
    if not plan.exporter.publishes_shards:  # then tuning saves whole layers too
        copies = 3 if plan.method.tune else 2
    return Forecast(
        scheme=_describe_schemes(plan),
        kinds=kinds,
        bits_per_weight=bits_per_weight(plan, list(layers.shapes)),
        tensor_bytes=tensor_bytes,
        memory_bytes=memory.working_bytes + min(waiting_bytes, device_room),
        disk_bytes=(copies + plan.exporter.scratch_copies) * tensor_bytes + spilled_to_disk + asset_bytes,
        serving=serving,
        tensor_parallel=[gpus for gpus, obstacle in split_obstacles.items() if is_for_vllm and not obstacle],
        advice=advice_for_device(plan.device, weight_count(layers.shapes), kept_bytes) if is_for_vllm else "",
        notes=notes,
    )
