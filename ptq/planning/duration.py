"""How long a run will take: its operations are counted, and a sample of each kind is timed on the device."""

from collections.abc import Callable

import torch

from ptq.formats.shapes import weight_count
from ptq.methods.learned_rotation import MAX_WEIGHTS, STRIDE
from ptq.model.linears import expert_owners
from ptq.planning.plan import Plan, with_effort
from ptq.planning.text_size import HELD_OUT_TOKENS
from ptq.recipe import CHOICES, sources_of
from ptq.util.devices import measure_seconds

DISK_BYTES_PER_SECOND = 1e9
STARTUP_SECONDS = 5
TARGET_TOKEN_PASSES = 60000  # measuring sensitivity: tokens times passes
LAYERS_PER_EXPERT = 3
SAMPLING_PASSES = {"cuda": 3, "cpu": 12}  # what sampling a token costs, in forward passes


def _best_seconds(work: Callable[[], object], device: torch.device) -> float:
    return min(measure_seconds(work, device) for _ in range(4))


def _measure_rates(dtype: torch.dtype, device: torch.device) -> tuple[float, float]:
    """Seconds for a multiply-add in a GEMM, and for an elementwise step on one value."""
    side = 4096 if device.type == "cuda" else 1024
    matrix = torch.ones(side, side, dtype=dtype, device=device)
    values = matrix.float()
    gemm_seconds = _best_seconds(lambda: matrix @ matrix, device)
    elementwise_seconds = _best_seconds(lambda: (values * values).round_(), device)
    return gemm_seconds / side**3, elementwise_seconds / side**2


def _weights_per_token(plan: Plan) -> float:
    """A token meets only some of the experts."""
    shapes = {name: shape for name, shape in plan.layers.shapes.items() if plan.skeleton.is_in_block(name)}
    owners = expert_owners(plan.skeleton)
    in_experts = weight_count(shapes, shapes.keys() & owners.keys())
    if not in_experts:
        return weight_count(shapes)
    experts_per_token = getattr(plan.skeleton.text_config, "num_experts_per_tok", None) or 1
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
    if plan.recipe.has_target:
        token_passes += TARGET_TOKEN_PASSES
    weights = _weights_per_token(plan)
    total = weights * token_passes
    config = plan.skeleton.text_config
    if plan.is_rotated:
        learned_from = min(weight_count(plan.layers.shapes), MAX_WEIGHTS[plan.device.type])
        total += 2 * plan.method.rotation_steps * learned_from * config.hidden_size / STRIDE
    if plan.recipe.validate:
        scoring = 2 * HELD_OUT_TOKENS[plan.device.type] * (weights + config.vocab_size * config.hidden_size)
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
    return steps * weight_count(plan.layers.shapes)


def expected_seconds(plan: Plan, written_bytes: int) -> dict[str, int]:
    """For each effort. Good to a factor of about two."""
    per_multiply_add, per_step = _measure_rates(plan.skeleton.dtype, plan.device)
    source_reads = 2 if plan.recipe.validate else 1
    disk_bytes = source_reads * plan.skeleton.source.size + 2 * written_bytes
    seconds = {}
    for effort in CHOICES["effort"]:
        variant = with_effort(plan, effort)
        compute_seconds = _multiply_adds(variant) * per_multiply_add + _elementwise_steps(variant) * per_step
        seconds[effort] = round(STARTUP_SECONDS + compute_seconds + disk_bytes / DISK_BYTES_PER_SECOND)
    return seconds
