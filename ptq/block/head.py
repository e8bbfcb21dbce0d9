"""Quantize an untied head, as a stage of one layer that follows the last block."""

import torch

from ptq.block.share import pose, round_stage
from ptq.block.solve import Solved, settings_for, target_for
from ptq.calibrate.moments import Accumulator, Moments, inverse_sizes
from ptq.model.stream import Stream
from ptq.plan import Plan


def solve_head(plan: Plan, name: str, stream: Stream | None) -> Solved:
    """`stream` has passed every block. The head is not tracked: its drift would be twice its own size in float32."""
    weight, scheme, solved = plan.skeleton.model.get_parameter(f"{name}.weight"), plan.schemes[name], Solved()
    known: Moments | torch.Tensor = torch.ones(weight.shape[1], device=plan.device)
    if stream:
        accumulator = Accumulator(weight, len(stream.batches))
        for batch in stream.batches:
            x = stream.head_input(batch, batch.fetch()[0]).flatten(0, -2)
            accumulator.add(x, inverse_sizes(x))
        known = accumulator.finish()
    target = target_for(plan, scheme)
    problem = pose([weight], known, [], [0], target)
    (result,) = round_stage([problem], target, settings_for(plan), plan.budget.weights_at_once)
    solved.add(name, scheme, result)
    return solved
