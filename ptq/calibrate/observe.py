"""Run a block over the calibration tokens and measure what its layers receive."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import torch
from torch import Tensor, nn

from ptq.calibrate.histogram import Histogram
from ptq.calibrate.moments import Accumulator, Moments, inverse_sizes
from ptq.errors import PtqError
from ptq.model.attention import SCALES, on_cache
from ptq.model.hooks import capture, on_inputs
from ptq.model.placement import dtype_name
from ptq.model.skeleton import Skeleton
from ptq.model.stream import Call, Stream
from ptq.model.structure import BLOCK_INPUT, Group

# Of a row's weight. Its first token becomes the attention's sink, which no one block's gradient can see.
FIRST_TOKEN_SHARE = 1 / 32


def _stacked_weight(block: nn.Module, layers: Sequence[str]) -> Tensor:
    weights = [block.get_parameter(f"{name}.weight").detach() for name in layers]
    return weights[0] if len(weights) == 1 else torch.cat(weights)


def _read(
    block: nn.Module, call: Call, groups: Sequence[Group], settled: Sequence[str]
) -> dict[Group, tuple[Tensor, Tensor | None]]:
    """Each group's input and residual stream, as [tokens, channels]. An expert with no tokens has no entry."""
    terms = {name for group in groups for name, _ in group.residual}
    inputs, outputs = capture(block, call, (group.layers[0] for group in groups), terms - {BLOCK_INPUT}, settled)
    outputs[BLOCK_INPUT] = call.hidden
    found = {}
    for group in groups:
        if (x := inputs.get(group.layers[0])) is not None:
            residual = None
            for name, factor in group.residual:
                term = outputs[name].flatten(0, -2)
                term = term if factor == 1 else term * factor
                residual = term if residual is None else residual + term
            found[group] = x.flatten(0, -2), residual
    return found


@contextmanager
def _same_routing(block: nn.Module, original: nn.Module, groups: Sequence[Group]) -> Iterator[None]:
    """Send the original's tokens where the block has just sent its own, so that an expert's inputs pair up."""
    routing: dict[str, tuple[Tensor, ...]] = {}
    with ExitStack() as stack:
        for name in {group.experts for group in groups if group.experts}:
            leader, follower = block.get_submodule(name), original.get_submodule(name)
            stack.enter_context(leader.register_forward_pre_hook(lambda _, a, n=name: routing.update({n: a[1:]})))
            stack.enter_context(follower.register_forward_pre_hook(lambda _, a, n=name: (a[0], *routing[n])))
        yield


def observe(
    block: nn.Module,
    stream: Stream,
    groups: Sequence[Group],
    original: tuple[nn.Module, Stream] | None = None,
    input_scales: Mapping[str, Tensor] | None = None,
    with_peaks: bool = False,
    every: int = 1,
    settled: tuple[Sequence[str], Sequence[str]] = ((), ()),
    sensitivities: Mapping[Group, Sequence[Tensor]] | None = None,
) -> dict[Group, Moments]:
    """With the `original` block and its stream, also measure the drift from them.

    `input_scales` are what folds have divided each layer's input by, in `block` but not in the original.
    `settled` are the children of each whose outputs will not change again.
    """
    batches = len(stream.batches[::every])
    sums = {group: Accumulator(_stacked_weight(block, group.layers), batches, bool(original)) for group in groups}
    original_calls = original[1].calls(every) if original else None
    with _same_routing(block, original[0], groups) if original else ExitStack():
        for index, call in enumerate(stream.calls(every)):
            seen = _read(block, call, groups, settled[0])
            wanted = (
                _read(original[0], next(original_calls), groups, settled[1]) if original and original_calls else seen
            )
            for group, (x, residual) in seen.items():
                x0, residual0 = wanted[group]
                # So that a few huge tokens do not decide the outcome for all.
                token_scales = inverse_sizes(x0 if residual0 is None else residual0)
                if sensitivities and group in sensitivities:
                    token_scales = (token_scales * sensitivities[group][index]).sqrt()  # either alone does worse
                    length = call.hidden.shape[-2]
                    token_scales[::length] *= max(1, FIRST_TOKEN_SHARE * length) ** 0.5
                weighted = sums[group].add(x, token_scales, with_peaks)
                if original:
                    scales = (input_scales or {}).get(group.layers[0])
                    gap = x0 - x if scales is None else torch.addcdiv(-x, x0, scales, out=torch.empty_like(x))
                    residual_gap = None if residual is None or residual0 is None else residual0 - residual
                    sums[group].add_drift(weighted, token_scales, gap, residual_gap)
            del seen, wanted
    return {group: accumulator.finish() for group, accumulator in sums.items()}


def observe_histograms(
    block: nn.Module, stream: Stream, groups: Sequence[Group], advance: bool
) -> dict[str, Histogram]:
    """By each group's first layer; and by `<attention>.k_scale` and `.v_scale`, if attention is intercepted."""
    histograms = {}
    for group in groups:
        weight = block.get_parameter(f"{group.layers[0]}.weight")
        histograms[group.layers[0]] = Histogram.empty(weight.shape[1], weight.device)

    def watch_cache(name: str, *tensors: Tensor) -> None:
        for leaf, x in zip(SCALES, tensors, strict=True):
            if f"{name}.{leaf}" not in histograms:
                histograms[f"{name}.{leaf}"] = Histogram.empty(x.shape[-1], x.device)
            histograms[f"{name}.{leaf}"].add(x)

    with on_inputs(block, list(histograms), lambda name, x: histograms[name].add(x)), on_cache(block, watch_cache):
        if advance:
            stream.advance(block)
        else:
            for call in stream.calls():
                call.run(block)
    return {name: histogram.over_ranks() for name, histogram in histograms.items()}


def check_finite(prefix: str, statistics: Mapping[str, Tensor], skeleton: Skeleton) -> None:
    """`statistics` are in running order, so the first that fails is where the trouble starts."""
    verdicts = torch.stack([x.isfinite().all() for x in statistics.values()]).tolist() if statistics else []
    if failed := [name for name, finite in zip(statistics, verdicts, strict=True) if not finite]:
        dtype = dtype_name(skeleton.dtype)
        remedy = "Use --dtype bfloat16." if dtype == "float16" else "Check the weights ahead of it for inf or NaN."
        raise PtqError(f"The input of {prefix}{failed[0]} is not finite in {dtype}. {remedy}")


def with_borrowed(stage: Sequence[Moments]) -> list[Moments]:
    """An expert with fewer tokens than columns makes up the shortfall with its block's average token."""
    total, wanted = sum(moments.tokens for moments in stage), len(stage[0].gram)
    if len(stage) == 1 or not total or all(moments.tokens >= wanted for moments in stage):
        return list(stage)
    average = sum(moments.gram for moments in stage) / total
    return [replace(m, gram=m.gram + (wanted - m.tokens) * average) if m.tokens < wanted else m for m in stage]
