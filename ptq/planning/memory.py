"""How much memory a run needs, and how finely its work must be cut to fit.

The cuts depend on the limit alone, never on what happens to be free, so that a command repeats to the byte.
The factors count the tensors that each phase holds; benchmarks/memory.py sets the sum beside the measured peak.
"""

from dataclasses import dataclass

import torch

from ptq.calibrate.copy_text import SEQUENCES_PER_COPY_TEXT
from ptq.formats.scheme import weight_count
from ptq.layers.layer_plan import LayerPlan
from ptq.model.architecture import parameter_count
from ptq.model.linears import expert_owners, tower_linears
from ptq.model.skeleton import Skeleton
from ptq.planning.block_memory import FLOAT32, BlockBytes, block_bytes
from ptq.planning.method import Method, TextSize, adds_copy_text
from ptq.recipe import Recipe
from ptq.scoring.figures import LOGITS_AT_ONCE
from ptq.util.devices import CPU, free_memory, inference_dtype, tokens_per_batch, total_memory
from ptq.util.messages import PtqError
from ptq.util.numbers import GIB, MIB, format_memory, parse_size

OVERHEAD = {"cpu": 600 * MIB, "cuda": GIB}  # Python and its libraries; CUDA's context, seen at 0.83 GiB
SLACK = {"cpu": 1.1, "cuda": 1.05}  # allocators cannot pack tensors perfectly
MAX_WEIGHTS_AT_ONCE = 2**28
BYTES_PER_ROUNDED_WEIGHT = 6  # of the head and the embeddings: codes and scales, while they are joined and packed
MAX_ROW_SLICES = 32  # of a layer; each factorizes H anew
EXPERT_STATISTICS_SHARE = 0.3  # of the room that a block's weights leave
EXPERT_BATCH_FACTOR = 8  # each expert gets only a share of a batch, and that too should fill a GPU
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


def _largest_batch(blocks: list[BlockBytes], start: int, seq_len: int, room: float) -> int:
    tokens = start
    while tokens > seq_len and max(block.while_observing(tokens) for block in blocks) > room:
        tokens //= 2
    return tokens


def _most_weights_at_once(blocks: list[BlockBytes], room: float) -> int:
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
        block_bytes(skeleton, index, layers, method, text.samples > 0, group_size, expert_bytes, device)
        for index in one_of_each_kind.values()
    ]
    wanted_tokens = tokens_per_batch(device)
    if device.type == "cuda" and expert_owners(skeleton):
        wanted_tokens *= EXPERT_BATCH_FACTOR
    batch_tokens = _largest_batch(blocks, wanted_tokens, text.seq_len, room)
    weights_at_once = _most_weights_at_once(blocks, room)

    largest_batch = min(max(batch_tokens, text.seq_len), text.tokens)
    quantizing = outside_bytes + max(
        max(block.uncut, block.while_observing(largest_batch), block.while_solving(weights_at_once)) for block in blocks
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
    return MemoryPlan(
        limit=limit,
        batch_tokens=batch_tokens,
        weights_at_once=weights_at_once,
        expert_bytes_at_once=max(block.expert_statistics for block in blocks),
        outer_weights_at_once=outer_weights_at_once,
        working_bytes=working_bytes,
        stored_bytes=stored_bytes,
    )
