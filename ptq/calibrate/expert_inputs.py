"""Observe a stage of experts a few at a time. The block runs up to them once, and the rest runs only those few."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from torch import Tensor, nn

from ptq.calibrate.hessian import InputStats
from ptq.calibrate.observe import Activations, BlockRun, RoundInput, accumulators_for, add_with_drift
from ptq.model.activation_store import Fetch
from ptq.model.call import StopForward, on_inputs
from ptq.model.stream import Batch
from ptq.probing.structure import SharedInput, Stage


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
    kept = []
    for batch, original_batch in zip(run.stream.batches, original.stream.batches, strict=True):
        if arguments := _arguments(run, batch, owner):
            original_tokens = _arguments(original, original_batch, owner)[0]
            kept.append(run.stream.store.keep((original_tokens, *arguments), run.stream.device))
    return kept


def _input_of(block: nn.Module, shared: SharedInput, index: int, tokens: Tensor) -> Activations:
    """What a layer receives when expert `index` is given these tokens."""
    experts: Any = block.get_submodule(shared.experts or "")
    found = []

    def stop(_name: str, x: Tensor) -> None:
        found.append(x)
        raise StopForward

    with on_inputs(block, [shared.name], stop), suppress(StopForward):
        experts.run_expert(index, tokens)
    return Activations(found[0], None)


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
                x = _input_of(run.block, shared, index, route.take(tokens)).x
                wanted = _input_of(original.block, shared, index, route.take(original_tokens))
                current = Activations(round_input(x) if round_input else x, None)
                scales = input_scales.get(shared.name)
                add_with_drift(accumulators[shared], current, wanted, wanted.token_weights(), scales)
        return {shared: accumulators.pop(shared).finish() for shared in list(accumulators)}

    return map(observe, parts)
