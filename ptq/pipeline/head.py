"""Quantize what is outside the blocks, a layer at a time: the head, the embeddings and a tower."""

from dataclasses import replace

import torch
from torch import Tensor

from ptq.calibrate.hessian import HessianAccumulator, InputStats, inverse_rms
from ptq.methods.damping import share_of_mean
from ptq.methods.rounding import RoundingConfig
from ptq.model.call import on_inputs
from ptq.model.linears import weight_of
from ptq.model.stream import Stream
from ptq.pipeline.job import Solution, SolverConfig
from ptq.pipeline.problems import build_problem
from ptq.pipeline.stage import round_stage
from ptq.planning.plan import Plan
from ptq.sources.weight_files import check_finite_weights
from ptq.util.messages import progress

NO_IMAGES = "rounded to nearest, as no image reached them"


def _observe_head(weight: Tensor, stream: Stream) -> InputStats:
    accumulator = HessianAccumulator(weight, len(stream.batches))
    for batch in stream.batches:
        x = stream.head_input(batch, batch.output()).flatten(0, -2)
        accumulator.add(x, inverse_rms(x))
    return accumulator.finish()


def _observe_tower(plan: Plan, stream: Stream) -> dict[str, InputStats]:
    """Of its layers that the chats' images reach, in one more pass."""
    model = plan.skeleton.model
    chats = [batch.inputs for batch in stream.batches if batch.inputs.load_images]
    accumulators = {name: HessianAccumulator(weight_of(model, name), len(chats) or 1) for name in plan.tower_layers}

    def add(name: str, x: Tensor) -> None:
        accumulators[name].add(x.flatten(0, -2), inverse_rms(x.flatten(0, -2)))

    with on_inputs(model, accumulators, add):
        for chat in progress(chats if accumulators else [], "Observing the tower"):
            next(Stream(plan.skeleton, [chat], plan.device).calls())
    finished = {name: accumulators.pop(name).finish() for name in plan.tower_layers}
    return {name: stats for name, stats in finished.items() if stats.tokens}


def solve_outside_blocks(plan: Plan, stream: Stream | None, config: SolverConfig) -> Solution:
    """`stream` has passed every block. The head is not tracked: its drift would be twice its own size in float32."""
    solution = Solution()
    observed = _observe_tower(plan, stream) if stream else {}
    if plan.head and stream:
        observed[plan.head] = _observe_head(weight_of(plan.skeleton.model, plan.head), stream)
    for name in filter(None, (plan.head, plan.embeddings, *plan.tower_layers)):
        weight = weight_of(plan.skeleton.model, name)
        check_finite_weights({name: weight})
        stats: InputStats | Tensor
        if name in observed:
            stats = observed.pop(name)
            rounding = config.method.rounding
            if rounding.damp:  # nothing can rescale this input, so its huge channels would damp all others away
                rounding = replace(rounding, damp=rounding.damp * min(1.0, share_of_mean(stats.hessian).item()))
        else:  # a row of the embeddings is looked up whole, so no column can make up for another
            stats = torch.ones(weight.shape[1], device=weight.device)
            rounding = RoundingConfig()
        if name in plan.tower_layers and not isinstance(stats, InputStats):
            solution.findings.add_fallback(NO_IMAGES, [name])
        scheme = plan.layers.schemes[name]
        spec = config.spec_for(scheme)
        problem = build_problem([weight], stats, output_hessians=[], members=[0], spec=spec)
        (rounded,) = round_stage([problem], spec, rounding, plan.memory.outer_weights_at_once)
        solution.add_layers({name: rounded}, scheme, config.stored_dtype)
    return solution
