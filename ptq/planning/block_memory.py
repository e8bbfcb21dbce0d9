"""What the phases of one block hold in memory, as far as its shapes tell."""

from collections import defaultdict
from dataclasses import dataclass, replace

import torch

from ptq.calibrate.hessian import tracked_bytes
from ptq.formats.scheme import Shapes, weight_count
from ptq.layers.layer_plan import LayerPlan
from ptq.model.architecture import parameter_count
from ptq.model.linears import expert_owners, output_projections
from ptq.model.skeleton import Skeleton
from ptq.planning.method import Method
from ptq.util.numbers import MIB

FLOAT32 = 4  # bytes
TRELLIS_SQUARES = 5  # copies of a Hessian, while it is scaled, mixed and factorized again
TRELLIS_SEARCH_BYTES = {"cpu": 200 * MIB, "cuda": 600 * MIB}


@dataclass(frozen=True)
class BlockBytes:
    """What the phases of one block hold."""

    uncut: int  # the most of any phase that cannot be cut: tracing, and choosing scales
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


def _bytes_of_first_pass(stages: list[_StageShape], parts: list[_StageShape], method: Method, hidden_size: int) -> int:
    """It takes all of the block's Hessians. For AWQ, a part of the experts stands for the inputs that they share."""
    if method.track and not method.scaling:
        return 0
    pairs = zip(stages, parts, strict=True)
    observed = [part if method.scaling == "awq" and stage.columns == hidden_size else stage for stage, part in pairs]
    return sum(stage.hessian_bytes for stage in observed)


def _bytes_per_token(skeleton: Skeleton, hidden_size: int, shapes: Shapes, method: Method) -> int:
    experts_per_token = getattr(skeleton.text_config, "num_experts_per_tok", None) or 0
    largest_activation = max([hidden_size * (1 + experts_per_token), *map(max, shapes.values())])
    large_activations = 10 if method.output_weighting else 6
    return skeleton.dtype.itemsize * (large_activations * largest_activation + 8 * hidden_size)


def block_bytes(
    skeleton: Skeleton,
    index: int,
    layers: LayerPlan,
    method: Method,
    has_text: bool,
    group_size: int,
    expert_bytes: int,
    device: torch.device,
) -> BlockBytes:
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
    of_stage = max(hessian + drift for hessian, drift in zip(hessians, drifts, strict=True))
    of_block = _bytes_of_first_pass(stages, parts, method, hidden_size) if has_text else 0
    if method.output_weighting:
        held += 4 * FLOAT32 * hidden_size**2  # output Hessians
    squares = TRELLIS_SQUARES if search_bytes else 2
    factors = squares * FLOAT32 * max(stage.columns for stage in stages) ** 2 if has_text else 0
    backfilled_hessians = max(hessians) if owners else 0

    other_experts = sum(max(0, stage.count - 1) * stage.rows * stage.columns for stage in stages)
    largest_input = max(stage.rows * stage.columns for stage in stages)
    probe = (itemsize + FLOAT32) * (parameters - other_experts) + FLOAT32 * largest_input
    return BlockBytes(
        uncut=max(parameters * itemsize + probe, held + of_block + factors),
        observing=held + max(of_stage, of_block) + max(hessians),
        per_token=_bytes_per_token(skeleton, hidden_size, shapes, method) if has_text else 0,
        solving=held + (of_stage if method.track else of_block) + factors + backfilled_hessians + search_bytes,
        per_weight=_bytes_per_solved_weight(method, group_size, hidden_size, solves_experts=bool(owners) and has_text),
        largest_stage=max(weights),
        largest_expert=max((stage.rows * stage.columns for stage in stages if stage.count > 1), default=0),
        expert_statistics=max(part.count * tracked_bytes(part.rows, part.columns) for part in parts) if owners else 0,
        stored=in_experts * itemsize if method.track else 0,
    )
