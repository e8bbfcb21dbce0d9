"""Learn the residual stream's rotation ahead of solving, and keep it with the run's work."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from ptq.formats.shapes import weight_count
from ptq.methods.learned_rotation import MAX_WEIGHTS, learn_rotation, unit_vectors
from ptq.model.activation_store import ActivationStore
from ptq.model.linears import names_under
from ptq.pipeline.work import Work
from ptq.planning.plan import Plan
from ptq.sources.rotation import ROWS, VALUES_AT_ONCE, Rotate, RotatedSource
from ptq.util.arithmetic import ceil_div
from ptq.util.distributed import broadcast
from ptq.util.dtypes import fastest_dtype

VALUES_PER_PART = 4 * VALUES_AT_ONCE


def _stream_vectors(plan: Plan, source: RotatedSource) -> Iterator[Tensor]:
    """The quantized layers' rows or columns that lie along the residual stream, in parts."""
    skeleton = plan.skeleton
    size = skeleton.text_config.hidden_size
    stride = ceil_div(weight_count(plan.layers.shapes), MAX_WEIGHTS[plan.device.type])
    for index in range(0, skeleton.depth, stride):
        prefix = skeleton.prefix(index)
        for name in names_under(prefix, plan.layers.shapes):
            key = skeleton.keys.get(f"{prefix}{name}.weight", "")
            for step in source.rotation.get(key, ()):
                if isinstance(step, Rotate) and step.size == size:
                    weight = source.read_on_device(key)
                    vectors = (weight.T if step.dim == ROWS else weight)[:, step.start :].reshape(-1, size)
                    yield from map(unit_vectors, vectors.split(max(1, VALUES_PER_PART // size)))


def with_learned_rotation(plan: Plan, store: ActivationStore, work: Work) -> Plan:
    """Another processor would learn another matrix, so a resumed run and the other ranks take the saved one."""
    source = plan.skeleton.source
    if not isinstance(source, RotatedSource) or not plan.method.rotation_steps:
        return plan
    matrix = work.saved_rotation()
    if matrix is None and work.folder:
        parts = [store.keep(part, plan.device) for part in _stream_vectors(plan, source)]
        if parts:
            matrix = learn_rotation(parts, plan.method.rotation_steps, fastest_dtype(torch.bfloat16, plan.device))
            work.save_rotation(matrix)
    matrix = broadcast(matrix, plan.device)
    learned = RotatedSource(source.inner, source.rotation, plan.device, matrix)
    return replace(plan, skeleton=replace(plan.skeleton, source=learned))
