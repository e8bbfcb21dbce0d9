"""Observe a stage of experts a few at a time. The block runs up to them once, and the rest runs only those few."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ptq.calibrate.hessian import HessianAccumulator, InputStats, inverse_rms
from ptq.calibrate.observe import Activations, BlockRun, RoundInput, add_with_drift
from ptq.calibrate.routes import Route, Stack, find_routes, make_stacks
from ptq.model.activation_store import Fetch
from ptq.model.call import StopForward, on_inputs
from ptq.model.experts import Experts
from ptq.model.linears import weight_of
from ptq.model.stream import Batch
from ptq.probing.structure import SharedInput, Stage
from ptq.util.devices import stacked
from ptq.util.distributed import all_gather, all_reduce

# An expert gets few of a batch's tokens. So batches are joined, until it gets about this share of one.
JOINED_SHARE = 0.5
MAX_JOINED_BATCHES = 8


def _arguments(run: BlockRun, batch: Batch, owner: str) -> tuple[Tensor, ...]:
    """Of the module that holds the experts: the tokens, then the router's choices and their weights."""
    found: list[Tensor] = []

    def stop(_module: nn.Module, args: tuple[Tensor, ...]) -> None:
        found.extend(args)
        raise StopForward

    with run.block.get_submodule(owner).register_forward_pre_hook(stop), suppress(StopForward):
        run.stream.call_for(batch).run(run.block, run.finished)
    return tuple(found)


class _Calls(NamedTuple):
    """Of the module that holds the experts."""

    experts: Experts
    kept: list[Fetch]  # each gives the router's choices, their weights, the tokens and any of the original
    counts: list[int]  # of each expert's tokens, on all ranks
    tokens_per_stack: float  # over all calls, so that a stack gets about as many in one call as a batch has


def _keep_calls(run: BlockRun, original: BlockRun | None, owner: str, stride: int = 1) -> _Calls:
    """The original's tokens go where the block sends its own, so that an expert's inputs pair up."""
    experts: Any = run.block.get_submodule(owner)
    device = run.stream.device
    counts = torch.zeros(len(experts), dtype=torch.long, device=device)
    kept = []
    waiting: list[list[Tensor]] = []
    batch_sizes = []  # the mean of those that each call joins

    def keep_joined() -> None:
        joined = tuple(map(torch.cat, zip(*waiting, strict=True)))
        counts.add_(experts.count_tokens(joined[0]))
        batch_sizes.append(len(joined[0]) / len(waiting))
        waiting.clear()
        kept.append(run.stream.store.keep(joined, device))

    for index in range(0, len(run.stream.batches), stride):
        if arguments := _arguments(run, run.stream.batches[index], owner):
            tokens, choices, weights = arguments
            waiting.append([choices, weights, tokens])
            if original:
                waiting[-1].append(_arguments(original, original.stream.batches[index], owner)[0])
            if len(waiting) >= min(MAX_JOINED_BATCHES, JOINED_SHARE * len(experts) / choices.shape[1]):
                keep_joined()
    if waiting:
        keep_joined()
    return _Calls(experts, kept, all_reduce(counts).tolist(), sum(all_gather(sum(batch_sizes), device)))


def _input_of(block: nn.Module, shared: SharedInput, index: int, tokens: Tensor) -> Tensor:
    """What a layer receives when expert `index` is given these tokens."""
    experts: Any = block.get_submodule(shared.experts or "")
    found = []

    def stop(_name: str, x: Tensor) -> None:
        found.append(x)
        raise StopForward

    with on_inputs(block, [shared.name], stop), suppress(StopForward):
        experts.run_expert(index, tokens)
    return found[0]


def _inputs_of(block: nn.Module, stage: Stage, stack: Stack, tokens: Tensor) -> Tensor:
    return stacked([_input_of(block, stage[index], index, own) for index, own in zip(stack, tokens, strict=True)])


def _input_scales(stage: Stage, stack: Stack, input_scales: Mapping[str, Tensor]) -> Tensor | None:
    names = [stage[index].name for index in stack]
    found = [input_scales[name] for name in names if name in input_scales]
    if not found:
        return None
    ones = torch.ones_like(found[0])
    return torch.stack([input_scales.get(name, ones) for name in names])


class _Tracking(NamedTuple):
    """See `observe_with_drift`."""

    original: nn.Module
    input_scales: Mapping[str, Tensor]
    round_input: RoundInput | None


def _stacked_accumulator(block: nn.Module, stage: Stage, stack: Stack, with_drift: bool) -> HessianAccumulator:
    rows = torch.cat([weight_of(block, name).detach() for index in stack for name in stage[index].layers])
    return HessianAccumulator(rows.unflatten(0, (len(stack), -1)), 1, with_drift)


def _observe(
    block: nn.Module, calls: _Calls, stage: Stage, indices: Sequence[int], tracking: _Tracking | None
) -> dict[SharedInput, InputStats]:
    stacks = make_stacks(indices, calls.counts, calls.tokens_per_stack)
    accumulators = [_stacked_accumulator(block, stage, stack, tracking is not None) for stack in stacks]

    def add(accumulator: HessianAccumulator, stack: Stack, route: Route, tokens: Sequence[Tensor]) -> None:
        x = _inputs_of(block, stage, stack, route.take(tokens[0]))
        if tracking is None:
            accumulator.add(x, inverse_rms(x) * route.is_real)
            return
        if tracking.round_input:
            x = stacked(list(map(tracking.round_input, x)))
        wanted = Activations(_inputs_of(tracking.original, stage, stack, route.take(tokens[1])), None)
        scales = _input_scales(stage, stack, tracking.input_scales)
        add_with_drift(accumulator, Activations(x, None), wanted, wanted.token_weights() * route.is_real, scales)

    for fetch in calls.kept:
        choices, weights, *tokens = fetch()
        for position, route in enumerate(find_routes(calls.experts, choices, weights, stacks)):
            if route:
                add(accumulators[position], stacks[position], route, tokens)
    stats: dict[int, InputStats] = {}
    for stack in stacks:
        together = accumulators.pop(0).finish()
        stats |= {index: together.member(place, calls.counts[index]) for place, index in enumerate(stack)}
    return {stage[index]: stats[index] for index in indices}


def observe_expert_hessians(
    run: BlockRun, stages: Sequence[Stage], inputs: Iterable[SharedInput], stride: int
) -> dict[SharedInput, InputStats]:
    """As `observe_hessians`, for those of the `inputs` that are of experts."""
    chosen = set(inputs)
    stats: dict[SharedInput, InputStats] = {}
    for owner, own_stages in groupby(stages, key=lambda stage: stage[0].experts):
        if owner:
            calls = _keep_calls(run, None, owner, stride)
            for stage in own_stages:
                indices = [index for index, shared in enumerate(stage) if shared in chosen]
                stats |= _observe(run.block, calls, stage, indices, None)
    return stats


def observe_experts(
    run: BlockRun,
    original: BlockRun,
    stage: Stage,
    parts: Sequence[range],
    input_scales: Mapping[str, Tensor],
    round_input: RoundInput | None,
) -> Iterator[dict[SharedInput, InputStats]]:
    """As `observe_with_drift`, for each of the stage's `parts` in turn."""
    calls = _keep_calls(run, original, stage[0].experts or "")
    tracking = _Tracking(original.block, input_scales, round_input)
    return (_observe(run.block, calls, stage, part, tracking) for part in parts)
