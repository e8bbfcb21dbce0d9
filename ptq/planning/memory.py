"""How much memory a run needs, and how finely its work must be cut to fit.

The cuts depend on the limit alone, never on what happens to be free, so that a command repeats to the byte.
The factors count the tensors that each phase holds; benchmarks/memory.py sets the sum beside the measured peak.
"""

from collections import defaultdict
from dataclasses import dataclass, replace

import torch

from ptq.calibrate.copy_text import SEQUENCES_PER_COPY_TEXT
from ptq.calibrate.hessian import tracked_bytes
from ptq.formats.scheme import Shapes, weight_count
from ptq.layers.layer_plan import LayerPlan
from ptq.model.architecture import parameter_count
from ptq.model.linears import expert_owners, output_projections, tower_linears
from ptq.model.skeleton import Skeleton
from ptq.planning.method import Method, TextSize, adds_copy_text
from ptq.recipe import Recipe
from ptq.scoring.figures import LOGITS_AT_ONCE
from ptq.util.devices import CPU, free_memory, inference_dtype, tokens_per_batch, total_memory
from ptq.util.messages import PtqError
from ptq.util.numbers import GIB, MIB, format_memory, parse_size

OVERHEAD = {"cpu": 600 * MIB, "cuda": GIB}  # Python and its libraries; CUDA's context, seen at 0.83 GiB
SLACK = {"cpu": 1.1, "cuda": 1.05}  # allocators cannot pack tensors perfectly
FLOAT32 = 4  # bytes
MAX_WEIGHTS_AT_ONCE = 2**28
BYTES_PER_ROUNDED_WEIGHT = 6  # of the head and the embeddings: codes and scales, while they are joined and packed
MAX_ROW_SLICES = 32  # of a layer; each factorizes H anew
EXPERT_STATISTICS_SHARE = 0.4  # of the room that a block's weights leave
EXPERT_BATCH_FACTOR = 8  # each expert gets only a share of a batch, and that too should fill a GPU
TRELLIS_SQUARES = 5  # copies of a Hessian, while it is scaled, mixed and factorized again
TRELLIS_SEARCH_BYTES = {"cpu": 200 * MIB, "cuda": 600 * MIB}
WHOLE_MODEL_FACTOR = 1.25  # with its cache
HOST_SHARE = 0.4  # of free host memory; pinned memory comes in powers of two, so it may take twice that


@dataclass(frozen=True)
class MemoryPlan:
    limit: int | None  # --max-memory
    batch_tokens: int
    weights_at_once: int  # in the solver
    expert_bytes_at_once: int  # of their statistics, under tracking
    outer_weights_at_once: int  # of work that may dwarf a block: the head, the embeddings, all blocks' value heads
    working_bytes: int  # the peak, without what waits in the activation store
    stored_bytes: int  # what waits there: hidden states, the original's experts and, in tuning, every code

    def tensor_limit(self, device: torch.device) -> int | None:
        """What the limit leaves for tensors."""
        return self.limit - OVERHEAD[device.type] if self.limit else None

    def store_capacity(self, device: torch.device) -> tuple[int, int]:
        """The room for waiting activations now: on the device, and beside it in host memory."""
        available = min(self.limit or total_memory(device), free_memory(device))
        on_host = int(HOST_SHARE * free_memory(CPU)) if device.type == "cuda" else 0
        return max(0, available - self.working_bytes), on_host


@dataclass(frozen=True)
class _BlockBytes:
    """What the phases of one block hold."""

    tracing: int  # the most of any phase that cannot be cut
    observing: int
    per_token: int
    solving: int
    per_weight: int
    largest_stage: int  # in weights, of those that are rounded together
    largest_expert: int  # likewise; it is never cut
    expert_statistics: int  # the most that are tracked at once
    stored: int  # the original's experts

    def while_observing(self, tokens: int) -> int:
        return self.observing + self.per_token * tokens

    def while_solving(self, weights: int) -> int:
        return self.solving + self.per_weight * max(self.largest_expert, min(weights, self.largest_stage))


@dataclass(frozen=True)
class _StageShape:
    count: int  # of experts, or 1
    rows: int  # of all the layers that read one input
    columns: int

    @property
    def weights(self) -> int:
        return self.count * self.rows * self.columns

    @property
    def hessian_bytes(self) -> int:
        return FLOAT32 * self.count * self.columns**2

    def part(self, expert_bytes: int) -> "_StageShape":
        """As many experts as are tracked at once."""
        fitting = expert_bytes // max(1, tracked_bytes(self.rows, self.columns))
        return replace(self, count=min(self.count, max(1, fitting)))


def _guess_stages(shapes: Shapes, hidden_size: int, owners: dict[str, str]) -> list[_StageShape]:
    """A block's stages, as far as names and shapes tell."""
    ends = output_projections(shapes, hidden_size)
    readers = defaultdict(list)
    for name, (_, columns) in shapes.items():
        readers[name.rpartition(".")[0], columns, name in ends].append(name)
    stages = defaultdict(list)
    for names in readers.values():
        shape = (sum(shapes[name][0] for name in names), shapes[names[0]][1])
        key = (owners[names[0]], shape) if names[0] in owners else names[0]
        stages[key].append(shape)
    return [_StageShape(len(alike), *alike[0]) for alike in stages.values()]


def _bytes_per_solved_weight(method: Method, group_size: int, hidden_size: int, solves_experts: bool) -> int:
    total = 7 * FLOAT32  # the weight, its codes, and the copies that measure the error
    total += 100 * FLOAT32 // group_size  # 20 candidate ranges, five tables each
    if method.gptq:
        total += 7 * FLOAT32  # reordered copies, feedback and errors
        total += 80 * FLOAT32 * 128 // hidden_size  # one group of every row, swept under each candidate
    if solves_experts:
        total += 8 * FLOAT32  # their stacked Hessians and factors
    return total


def _block_bytes(
    skeleton: Skeleton,
    index: int,
    layers: LayerPlan,
    method: Method,
    has_text: bool,
    group_size: int,
    expert_bytes: int,
    device: torch.device,
) -> _BlockBytes:
    is_trellis = layers.default_scheme.weights.element.is_trellis
    search_bytes = TRELLIS_SEARCH_BYTES[device.type] if is_trellis else 0
    hidden_size = skeleton.hidden_size(index)
    itemsize = skeleton.dtype.itemsize
    parameters = parameter_count(skeleton.blocks[index])
    owners = expert_owners(skeleton)
    shapes = {name: shape for name, shape in layers.shapes.items() if name.startswith(skeleton.prefix(index))}
    stages = _guess_stages(shapes, hidden_size, owners) or [_StageShape(0, 0, 0)]
    parts = [stage.part(expert_bytes) if method.track else stage for stage in stages]
    weights = [part.weights for part in parts]
    hessians = [part.hessian_bytes if has_text else 0 for part in parts]
    in_experts = weight_count(shapes, [name for name in shapes if name in owners])

    held = parameters * itemsize
    if method.track:
        held += (parameters - in_experts) * itemsize  # the original
    # A byte for each code, and as much again for the last shard. Beside a GPU, packed codes wait on the host.
    held += 2 * (max(weights) if device.type == "cuda" else parameters)
    drifts = [2 * FLOAT32 * count if method.track else 0 for count in weights]
    statistics = max(hessian + drift for hessian, drift in zip(hessians, drifts, strict=True))
    if has_text and (method.scaling or not method.track):  # then one pass takes all of the block's Hessians
        is_sampled = method.scaling == "awq"
        pairs = zip(stages, parts, strict=True)
        observed = [part if is_sampled and stage.columns == hidden_size else stage for stage, part in pairs]
        statistics = max(statistics, sum(stage.hessian_bytes for stage in observed))
    if method.output_weighting:
        held += 4 * FLOAT32 * hidden_size**2  # output Hessians
    squares = TRELLIS_SQUARES if search_bytes else 2
    factors = squares * FLOAT32 * max(stage.columns for stage in stages) ** 2 if has_text else 0
    backfilled_hessians = max(hessians) if owners else 0

    experts_per_token = getattr(skeleton.text_config, "num_experts_per_tok", None) or 0
    largest_activation = max([hidden_size * (1 + experts_per_token), *map(max, shapes.values())])
    large_activations = 10 if method.output_weighting else 6
    per_token = itemsize * (large_activations * largest_activation + 8 * hidden_size)

    other_experts = sum(max(0, stage.count - 1) * stage.rows * stage.columns for stage in stages)
    largest_input = max(stage.rows * stage.columns for stage in stages)
    probe = (itemsize + FLOAT32) * (parameters - other_experts) + FLOAT32 * largest_input
    return _BlockBytes(
        tracing=parameters * itemsize + probe,
        observing=held + statistics + max(hessians),
        per_token=per_token if has_text else 0,
        solving=held + statistics + factors + backfilled_hessians + search_bytes,
        per_weight=_bytes_per_solved_weight(method, group_size, hidden_size, solves_experts=bool(owners) and has_text),
        largest_stage=max(weights),
        largest_expert=max((stage.rows * stage.columns for stage in stages if stage.count > 1), default=0),
        expert_statistics=max(part.count * tracked_bytes(part.rows, part.columns) for part in parts) if owners else 0,
        stored=in_experts * itemsize if method.track else 0,
    )


def _outside_parameters(skeleton: Skeleton) -> int:
    model = skeleton.model
    count = sum(value.numel() for name, value in model.named_parameters() if not skeleton.is_in_block(name))
    for copy, original in skeleton.tied.items():
        if model.get_parameter(copy) is not model.get_parameter(original):  # the empty model counts it twice
            count -= model.get_parameter(copy).numel()
    return count


def _largest_block(skeleton: Skeleton) -> int:
    return max(map(parameter_count, skeleton.blocks))


def _validation_bytes(skeleton: Skeleton, seq_len: int, device: torch.device) -> int:
    """One model's block is loaded at a time, and a layer of it is unpacked through a few copies."""
    largest_layer = max(each.numel() for each in skeleton.blocks[-1].parameters())
    itemsize = inference_dtype(skeleton.stored_dtype, device, on_kernels=True).itemsize
    logits = seq_len * skeleton.vocabulary_size
    per_model = _outside_parameters(skeleton) + 2 * logits
    comparing = 5 * FLOAT32 * min(logits, LOGITS_AT_ONCE[device.type])
    return (2 * per_model + _largest_block(skeleton) + 2 * largest_layer) * itemsize + comparing


def _tuning_bytes(skeleton: Skeleton, seq_len: int, scale_count: int) -> int:
    itemsize = skeleton.dtype.itemsize
    both_heads = 2 * _outside_parameters(skeleton) * itemsize
    dequantized_block = _largest_block(skeleton) * (14 + 2 * itemsize)  # with its gradients
    logits = 7 * FLOAT32 * seq_len * skeleton.vocabulary_size
    adam_state = 4 * FLOAT32 * scale_count
    return both_heads + max(dequantized_block, logits) + adam_state


def _tuned_bytes_per_weight(layers: LayerPlan, group_size: int) -> float:
    """A trellis and GGUF's blocks wait decoded, in float16."""
    element = layers.default_scheme.weights.element
    if element.is_gguf:
        return 2 + (element.bits + 1) / 8
    return 2 if element.is_trellis else 1 + 5 / group_size


def _stored_bytes(skeleton: Skeleton, layers: LayerPlan, method: Method, text: TextSize, bytes_per_code: float) -> int:
    sequence_bytes = text.seq_len * skeleton.hidden_size() * skeleton.dtype.itemsize * len(skeleton.stacks)
    streams = 2 if method.track else 1
    added = text.samples // SEQUENCES_PER_COPY_TEXT if adds_copy_text(method, layers) else 0
    solving = streams * (text.samples + added) * sequence_bytes
    if not method.tune:
        return solving
    sequences = text.sequences_to_draw + text.sequences_per_step * skeleton.depth
    return max(solving, sequences * sequence_bytes + int(bytes_per_code * weight_count(layers.shapes)))


def _largest_batch(blocks: list[_BlockBytes], start: int, seq_len: int, room: float) -> int:
    tokens = start
    while tokens > seq_len and max(block.while_observing(tokens) for block in blocks) > room:
        tokens //= 2
    return tokens


def _most_weights_at_once(blocks: list[_BlockBytes], room: float) -> int:
    fewest = max(block.largest_stage for block in blocks) / MAX_ROW_SLICES
    weights = MAX_WEIGHTS_AT_ONCE
    while weights > fewest and max(block.while_solving(weights) for block in blocks) > room:
        weights //= 2
    return weights


def plan_memory(
    skeleton: Skeleton, recipe: Recipe, layers: LayerPlan, method: Method, text: TextSize, device: torch.device
) -> MemoryPlan:
    limit = parse_size("max_memory", recipe.max_memory) if recipe.max_memory else None
    overhead = OVERHEAD[device.type]
    slack = SLACK[device.type]
    outside_bytes = _outside_parameters(skeleton) * skeleton.dtype.itemsize
    available = min(limit, total_memory(device)) if limit else total_memory(device)
    room = (available - overhead) / slack - outside_bytes

    group_size = min(scheme.weights.group_size or 128 for scheme in layers.schemes.values())
    expert_bytes = max(0, int(EXPERT_STATISTICS_SHARE * (room - _largest_block(skeleton) * skeleton.dtype.itemsize)))
    one_of_each_kind = {
        tuple(p.shape for p in block.parameters()): index for index, block in enumerate(skeleton.blocks)
    }
    blocks = [
        _block_bytes(skeleton, index, layers, method, text.samples > 0, group_size, expert_bytes, device)
        for index in one_of_each_kind.values()
    ]
    wanted_tokens = tokens_per_batch(device)
    if device.type == "cuda" and expert_owners(skeleton):
        wanted_tokens *= EXPERT_BATCH_FACTOR
    batch_tokens = _largest_batch(blocks, wanted_tokens, text.seq_len, room)
    weights_at_once = _most_weights_at_once(blocks, room)

    largest_batch = min(max(batch_tokens, text.seq_len), text.tokens)
    quantizing = outside_bytes + max(
        max(block.tracing, block.while_observing(largest_batch), block.while_solving(weights_at_once))
        for block in blocks
    )
    outer_weights = weight_count(layers.shapes, [name for name in layers.shapes if not skeleton.is_in_block(name)])
    outer_weights_at_once = min(weights_at_once, max(block.largest_stage for block in blocks))
    if outer_weights:
        slice_bytes = max(block.per_weight for block in blocks) * outer_weights_at_once
        quantizing = max(quantizing, outside_bytes + BYTES_PER_ROUNDED_WEIGHT * outer_weights + slice_bytes)
        if text.samples:  # a tower's Hessians are all summed at once
            columns = [layers.shapes[name][1] for name in tower_linears(skeleton) if name in layers.shapes]
            quantizing = max(quantizing, outside_bytes + slice_bytes + FLOAT32 * sum(size**2 for size in columns))
    if method.tune:
        step_bytes = text.tokens_per_step * max(block.per_token for block in blocks)
        tuning = _tuning_bytes(skeleton, text.seq_len, weight_count(layers.shapes) // group_size) + step_bytes
        quantizing = max(quantizing, tuning)
    validating = _validation_bytes(skeleton, text.seq_len, device) if recipe.validate else 0
    if skeleton.is_sequence_to_sequence and (text.samples or recipe.validate):  # the whole model writes its outputs
        writing = WHOLE_MODEL_FACTOR * parameter_count(skeleton.model) * skeleton.dtype.itemsize
        quantizing = max(quantizing, int(writing))
    working_bytes = overhead + int(slack * max(quantizing, validating))
    if limit and working_bytes > limit:
        remedy = "pass --no-validate" if validating > quantizing else "use --method rtn, which needs the least"
        enough = format_memory(working_bytes + 8 * MIB)  # so that the figure is not rounded down
        raise PtqError(f"This run needs at least {enough}. Raise --max-memory, or {remedy}.")
    stored_bytes = _stored_bytes(skeleton, layers, method, text, _tuned_bytes_per_weight(layers, group_size))
    stored_bytes += max(block.stored for block in blocks)
    cuts = (batch_tokens, weights_at_once, max(block.expert_statistics for block in blocks), outer_weights_at_once)
    return MemoryPlan(limit, *cuts, working_bytes, stored_bytes)
