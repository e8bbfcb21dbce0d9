"""Learn the rotations of the residual stream and of each value head ahead of solving, and keep them with the work."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import groupby

import torch
from torch import Tensor

from ptq.formats.scheme import weight_count
from ptq.methods.learned_rotation import MAX_WEIGHTS, learn_rotations, unit_vectors
from ptq.model.activation_store import ActivationStore
from ptq.model.call import returning
from ptq.model.linears import names_under
from ptq.pipeline.work import Work
from ptq.planning.plan import Plan
from ptq.sources.rotated import STREAM, VALUES_AT_ONCE, Rotate, RotatedSource
from ptq.sources.weight_files import check_finite_weights
from ptq.util.devices import fastest_dtype
from ptq.util.distributed import broadcast
from ptq.util.messages import progress
from ptq.util.numbers import batched, ceil_div

VALUES_PER_PART = 4 * VALUES_AT_ONCE
ENOUGH_PARTS = 256  # with more weights than this, as experts have, several make one part
HEAD_STEP_FACTOR = 2  # a head's steps are far cheaper than the stream's

Uses = list[tuple[str, Rotate]]  # of one name's matrices: the keys of the weights that they turn, and how


def _uses_by_name(plan: Plan, source: RotatedSource, stride: int = 1) -> dict[str, Uses]:
    """In the quantized layers of every `stride`th block."""
    skeleton = plan.skeleton
    uses = defaultdict(list)
    for prefix in map(skeleton.prefix, range(0, skeleton.depth, stride)):
        for layer in names_under(prefix, plan.layers.shapes):
            key = skeleton.keys.get(f"{prefix}{layer}.weight", "")
            for step in source.rotation.get(key, ()):
                if isinstance(step, Rotate):
                    uses[step.name].append((key, step))
    return dict(uses)


def _vectors(source: RotatedSource, uses: Uses) -> Iterator[Tensor]:
    """In parts of [rotations, vectors, size]."""
    at_once = max(1, len(uses) // ENOUGH_PARTS)
    for some in batched(uses, at_once):
        weights = source.read_on_device(key for key, _ in some)
        check_finite_weights(weights)  # or what is learned would damage every weight
        runs = [step.in_runs(step.lines_of(weights[key])).transpose(0, 1).flatten(1, 2) for key, step in some]
        vectors = torch.cat(runs, 1)
        del weights, runs
        yield from map(unit_vectors, vectors.split(max(1, VALUES_PER_PART // vectors[:, 0].numel()), 1))


def _learn_stream(plan: Plan, source: RotatedSource, store: ActivationStore) -> dict[str, Tensor]:
    stride = ceil_div(weight_count(plan.layers.shapes), MAX_WEIGHTS[plan.device.type])
    uses = _uses_by_name(plan, source, stride).get(STREAM)
    if not uses:
        return {}
    parts = [store.keep(part, plan.device) for part in _vectors(source, uses)]
    steps = plan.method.rotation_steps
    with progress(None, "Learning a rotation", steps) as bar:
        return {STREAM: learn_rotations(parts, steps, fastest_dtype(torch.bfloat16, plan.device), bar.update)}


def _side_by_side(vectors: Iterator[tuple[str, Tensor]], most_values: int) -> Iterator[dict[str, Tensor]]:
    """Batches of one shape. One block's heads alone would leave a GPU waiting for Python."""
    for _, alike in groupby(vectors, key=lambda entry: entry[1].shape):
        batch: dict[str, Tensor] = {}
        for name, own in alike:
            if batch and (len(batch) + 1) * own.numel() > most_values:
                yield batch
                batch = {}
            batch[name] = own
        yield batch


def _learn_heads(plan: Plan, source: RotatedSource) -> dict[str, Tensor]:
    uses = _uses_by_name(plan, source)
    uses.pop(STREAM, None)
    names = progress(uses, "Learning the heads' rotations", len(uses))
    vectors = ((name, torch.cat(list(_vectors(source, uses[name])), 1)) for name in names)
    steps = HEAD_STEP_FACTOR * plan.method.rotation_steps
    dtype = fastest_dtype(torch.bfloat16, plan.device)
    learned: dict[str, Tensor] = {}
    for batch in _side_by_side(vectors, plan.memory.outer_weights_at_once):
        matrices = learn_rotations([returning(torch.cat(list(batch.values())).to(dtype))], steps, dtype)
        learned.update(zip(batch, matrices.chunk(len(batch)), strict=True))
    return learned


def _learn(plan: Plan, source: RotatedSource, store: ActivationStore) -> dict[str, Tensor]:
    of_stream = _learn_stream(plan, source, store)
    return of_stream | _learn_heads(plan, source.with_learned(of_stream))


def with_learned_rotation(plan: Plan, store: ActivationStore, work: Work) -> Plan:
    """Another processor would learn other matrices, so a resumed run and the other ranks take the saved ones."""
    source = plan.skeleton.source
    if not isinstance(source, RotatedSource) or not plan.method.rotation_steps:
        return plan
    learned: Mapping[str, Tensor] | None = work.saved_rotations()
    if learned is None and work.folder:
        key = ("rotations", plan.method.rotation_steps, plan.layers.shapes, plan.memory.outer_weights_at_once)
        learned = plan.memo.get(key, partial(_learn, plan, source, store))
        work.save_rotations(learned)
    source = source.with_learned(broadcast(learned, plan.device))
    return replace(plan, skeleton=replace(plan.skeleton, source=source))
