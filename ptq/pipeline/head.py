"""Quantize an untied head, as a stage of one layer that follows the last block."""

import torch
from torch import Tensor

from ptq.calibrate.hessian import HessianAccumulator, InputStats, inverse_rms
from ptq.formats.scheme import Scheme
from ptq.model.stream import Stream
from ptq.pipeline.config import SolverConfig
from ptq.pipeline.solution import Solution
from ptq.pipeline.stage import build_problem, round_stage


def _observe_head(weight: Tensor, stream: Stream) -> InputStats:
    accumulator = HessianAccumulator(weight, len(stream.batches))
    for batch in stream.batches:
        x = stream.head_input(batch, batch.output()).flatten(0, -2)
        accumulator.add(x, inverse_rms(x))
    return accumulator.finish()


def solve_head(name: str, weight: Tensor, scheme: Scheme, stream: Stream | None, config: SolverConfig) -> Solution:
    """`stream` has passed every block. The head is not tracked: its drift would be twice its own size in float32."""
    stats = _observe_head(weight, stream) if stream else torch.ones(weight.shape[1], device=weight.device)
    spec = config.spec_for(scheme)
    problem = build_problem([weight], stats, output_hessians=[], members=[0], spec=spec)
    (rounded,) = round_stage([problem], spec, config.method.rounding, config.weights_at_once)
    solution = Solution()
    solution.add_layer(name, scheme, rounded)
    return solution
