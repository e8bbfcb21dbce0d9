"""Quantization-aware tuning of one block, from its closed-form solution towards the original block's output."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.func import functional_call

from ptq import ranks
from ptq.block.solve import Solved
from ptq.calibrate.moments import inverse_sizes
from ptq.calibrate.sensitivity import repeatable_gradients
from ptq.formats.grid import Quantized, code_dtype, nearest_, scale_dtype, storable
from ptq.model.stream import Stream, hidden_of
from ptq.plan import Plan

# How far a steady gradient would move each over the whole run: a code in steps of its grid, a scale in its logarithm.
CODE_TRAVEL, SCALE_TRAVEL = 1.0, 0.3
CHECKS = 4
NOT_TUNED = "not tuned, as that did not lower the error on held-out tokens"


def _through(value: Tensor, rounded: Tensor) -> Tensor:
    """`rounded`, with the gradient of `value`: the straight-through estimator."""
    return rounded + (value - value.detach())


def _moved(start: Quantized, codes: Tensor, stretch: Tensor, model_dtype: torch.dtype) -> Quantized:
    element, unit = start.grid.element, 1.0 if start.global_scale is None else start.global_scale
    scales = start.scales * stretch.exp()
    stored = storable(scales.detach() * unit, scale_dtype(element, model_dtype)) / unit
    return replace(
        start, codes=_through(codes, nearest_(codes.detach().clone(), element)), scales=_through(scales, stored)
    )


def _loss(block: nn.Module, weights: Mapping[str, Quantized], stream: Stream, aim: Stream, number: int) -> Tensor:
    call, wanted = stream.enter(stream.batches[number]), hidden_of(aim.batches[number].fetch()[0]).flatten(0, -2)
    dense = {f"{name}.weight": weight.dense().to(call.hidden.dtype) for name, weight in weights.items()}
    found = hidden_of(functional_call(block, dense, call.args, call.kwargs)).flatten(0, -2)
    # The next norm divides by the stream's size, and with it any error.
    return ((found.float() - wanted) * inverse_sizes(wanted)).square().mean(1).sum()


def tune_block(plan: Plan, block: nn.Module, solved: Solved, stream: Stream, aim: Stream, seen: int) -> None:
    """`aim` has passed the original block. The first `seen` batches solved the block; the others judge the tuning."""
    start, steps = {name: layer.weight for name, layer in solved.layers.items()}, plan.method.tune
    codes = {name: weight.codes.float().requires_grad_() for name, weight in start.items()}
    stretches = {name: torch.zeros_like(weight.scales, requires_grad=True) for name, weight in start.items()}
    travels = ((codes, CODE_TRAVEL), (stretches, SCALE_TRAVEL))
    groups = [{"params": list(each.values()), "lr": 2 * travel / steps} for each, travel in travels]
    optimizer = torch.optim.Adam(groups, betas=(0.9, 0.99), eps=1e-12)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / steps)

    def current() -> dict[str, Quantized]:
        return {name: _moved(start[name], codes[name], stretches[name], plan.skeleton.stored_dtype) for name in start}

    def held_out_error(weights: Mapping[str, Quantized]) -> float:
        losses = [_loss(block, weights, stream, aim, number) for number in range(seen, len(stream.batches))]
        return ranks.combine(torch.stack(losses).sum()).item()

    best, least = start, held_out_error(start)
    for step in range(steps):
        with repeatable_gradients():
            _loss(block, current(), stream, aim, step % seen).backward()
        _share_gradients([*codes.values(), *stretches.values()])
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if (steps - 1 - step) % math.ceil(steps / CHECKS) == 0:
            weights = {n: replace(w, codes=w.codes.to(code_dtype(w.grid.element))) for n, w in current().items()}
            if (error := held_out_error(weights)) < least:
                best, least = weights, error
    if best is start:
        solved.fell_back(NOT_TUNED, list(start))
    for name, weight in best.items():
        block.get_parameter(f"{name}.weight").copy_(weight.dense())
        solved.layers[name] = replace(solved.layers[name], weight=weight)
    for batch in stream.batches:
        batch.known = {}


def _share_gradients(parameters: Sequence[Tensor]) -> None:
    for parameter in parameters:  # an expert may have seen no token on this rank
        parameter.grad = ranks.combine(torch.zeros_like(parameter) if parameter.grad is None else parameter.grad)
