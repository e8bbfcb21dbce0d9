"""Quantize the head, as a stage of one layer that follows the last block, and the embeddings."""

from dataclasses import replace

import torch
from torch import Tensor

from ptq.calibrate.hessian import HessianAccumulator, InputStats, inverse_rms
from ptq.methods.damping import share_of_mean
from ptq.methods.rounding import RoundingConfig
from ptq.model.linears import weight_of
from ptq.model.stream import Stream
from ptq.pipeline.job import Solution, SolverConfig
from ptq.pipeline.problems import build_problem
from ptq.pipeline.stage import round_stage
from ptq.planning.plan import Plan
from ptq.sources.weight_files import check_finite_weights


def _observe_head(weight: Tensor, stream: Stream) -> InputStats:
    accumulator = HessianAccumulator(weight, len(stream.batches))
    for batch in stream.batches:
        x = stream.head_input(batch, batch.output()).flatten(0, -2)
        accumulator.add(x, inverse_rms(x))
    return accumulator.finish()


def solve_outside_blocks(plan: Plan, stream: Stream | None, config: SolverConfig) -> Solution:
    """`stream` has passed every block. The head is not tracked: its drift would be twice its own size in float32."""
    solution = Solution()
    for name in filter(None, (plan.head, plan.embeddings)):
        weight = weight_of(plan.skeleton.model, name)
        check_finite_weights({name: weight})
        stats: InputStats | Tensor
        if name == plan.head and stream:
            stats = _observe_head(weight, stream)
            rounding = config.method.rounding
            if rounding.damp:  # nothing can rescale this input, so its huge channels would damp all others away
                rounding = replace(rounding, damp=rounding.damp * min(1.0, share_of_mean(stats.hessian).item()))
        else:  # a row of the embeddings is looked up whole, so no column can make up for another
            stats = torch.ones(weight.shape[1], device=weight.device)
            rounding = RoundingConfig()
        scheme = plan.layers.schemes[name]
        spec = config.spec_for(scheme)
        problem = build_problem([weight], stats, output_hessians=[], members=[0], spec=spec)
        (rounded,) = round_stage([problem], spec, rounding, plan.memory.outer_weights_at_once)
        solution.add_layer(name, scheme, rounded)
    return solution
