"""Observe a stage of experts a few at a time. The block runs up to them once, and the rest runs only those few."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from ptq.calibrate.hessian import InputStats
from ptq.calibrate.observe import Activations, BlockRun, RoundInput, accumulators_for, add_with_drift
from ptq.model.activation_store import Fetch
from ptq.model.call import StopForward, on_inputs
from ptq.model.stream import Batch
from ptq.probing.structure import SharedInput, Stage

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


def _keep_arguments(run: BlockRun, original: BlockRun, owner: str) -> list[Fetch]:
    """The original's tokens go where the block sends its own, so that an expert's inputs pair up."""
    experts: Any = run.block.get_submodule(owner)
    kept = []
    waiting: list[tuple[Tensor, ...]] = []

    def keep_joined() -> None:
        joined = tuple(map(torch.cat, zip(*waiting, strict=True)))
        waiting.clear()
        kept.append(run.stream.store.keep(joined, run.stream.device))

    for batch, original_batch in zip(run.stream.batches, original.stream.batches, strict=True):
        if arguments := _arguments(run, batch, owner):
            waiting.append((_arguments(original, original_batch, owner)[0], *arguments))
            experts_per_token = arguments[1].shape[1]
            if len(waiting) >= min(MAX_JOINED_BATCHES, JOINED_SHARE * len(experts) / experts_per_token):
                keep_joined()
    if waiting:
        keep_joined()
    return kept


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


def observe_experts(
    run: BlockRun,
    original: BlockRun,
    stage: Stage,
    parts: Sequence[range],
    input_scales: Mapping[str, Tensor],
    round_input: RoundInput | None,
) -> Iterator[dict[SharedInput, InputStats]]:
    """As `observe_with_drift`, for each of the stage's `parts` in turn."""
    owner = stage[0].experts or ""
    experts: Any = run.block.get_submodule(owner)
    calls = _keep_arguments(run, original, owner)

    def observe(part: range) -> dict[SharedInput, InputStats]:
        accumulators = accumulators_for(run.block, [stage[index] for index in part], len(calls) or 1, with_drift=True)
        for fetch in calls:
            original_tokens, tokens, choices, weights = fetch()
            for index, route in experts.routes(choices, weights, part).items():
                shared = stage[index]
                x = _input_of(run.block, shared, index, route.take(tokens))
                original_x = _input_of(original.block, shared, index, route.take(original_tokens))
                current = Activations(round_input(x) if round_input else x, None)
                wanted = Activations(original_x, None)
                scales = input_scales.get(shared.name)
                add_with_drift(accumulators[shared], current, wanted, wanted.token_weights(), scales)
        return {shared: accumulators.pop(shared).finish() for shared in list(accumulators)}

    return map(observe, parts)
