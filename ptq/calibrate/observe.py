"""Run a block over the calibration tokens and measure what its layers receive."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ptq.calibrate.hessian import HessianAccumulator, InputStats, inverse_rms
from ptq.formats.histogram import Histogram
from ptq.formats.scheme import Scheme
from ptq.kernels.reference import cast
from ptq.kernels.weighing import input_gap
from ptq.model.attention import on_kv_cache
from ptq.model.call import capture, on_inputs, recording
from ptq.model.experts import without_experts
from ptq.model.linears import weight_of
from ptq.model.stream import Batch, Stream
from ptq.probing.structure import BLOCK_INPUT, Residual, SharedInput, child_of
from ptq.util.devices import dtype_name
from ptq.util.messages import PtqError

TOKENS_AT_ONCE = 2048  # rounding holds several float32 copies

RoundInput = Callable[[Tensor], Tensor]
# Of a sequence's weight. Its first token becomes the attention sink, which no one block's gradient can see.
FIRST_TOKEN_SHARE = 1 / 32


def input_rounding(scheme: Scheme, scale: Tensor | None, zero: Tensor | None) -> RoundInput | None:
    """None where it would not repay its time: dynamic scales under 8-bit weights."""
    grid = scheme.activations
    if grid is None or (scheme.is_w8a8 and not scheme.static):
        return None

    def round_input(x: Tensor) -> Tensor:
        parts = x.reshape(-1, x.shape[-1]).split(TOKENS_AT_ONCE)
        return torch.cat([cast(part, grid, scale, zero).dequantize().to(x.dtype) for part in parts]).view_as(x)

    return round_input


def round_inputs_from_now_on(layer: nn.Module, round_input: RoundInput | None) -> None:
    if round_input:
        layer.register_forward_pre_hook(lambda _, args: (round_input(args[0]), *args[1:]))


@dataclass(frozen=True)
class BlockRun:
    """A block with the batches at its entrance."""

    block: nn.Module
    stream: Stream
    finished: Sequence[str] = ()  # its modules whose outputs will not change again
    is_last_pass: bool = False  # which then takes each batch on through the block


class Activations(NamedTuple):
    """One batch at one input, as [tokens, channels]; or at a stack of inputs."""

    x: Tensor
    residual: Tensor | None

    def token_weights(self) -> Tensor:
        """So that a few huge tokens do not decide the outcome for all."""
        return inverse_rms(self.x if self.residual is None else self.residual)


def _sum_residual(terms: Residual, outputs: Mapping[str, Tensor]) -> Tensor | None:
    total = None
    for name, factor in terms:
        term = outputs[name].flatten(0, -2)
        if factor != 1:
            term = term * factor
        total = term if total is None else total + term
    return total


def _needless_experts(run: BlockRun, inputs: Sequence[SharedInput]) -> list[str]:
    """Not those within a finished module, as its output is cached."""
    bypassed = set.intersection(*(set(shared.bypasses) for shared in inputs))
    return [name for name in bypassed if child_of(name) not in run.finished]


def _read_activations(run: BlockRun, batch: Batch, inputs: Sequence[SharedInput]) -> dict[SharedInput, Activations]:
    """An expert that gets no tokens has no entry."""
    terms = {name for shared in inputs for name, _ in shared.residual} - {BLOCK_INPUT}
    names = [shared.name for shared in inputs]
    call = run.stream.call_for(batch)
    if run.is_last_pass:
        with recording(run.block, names, terms) as (received, outputs):
            run.stream.advance_batch(batch, call, run.block)
    else:
        with without_experts(run.block, _needless_experts(run, inputs)):
            received, outputs = capture(run.block, call, names, terms, run.finished)
    outputs[BLOCK_INPUT] = call.hidden_states
    return {
        shared: Activations(received[shared.name].flatten(0, -2), _sum_residual(shared.residual, outputs))
        for shared in inputs
        if shared.name in received
    }


def _accumulators_for(
    block: nn.Module, inputs: Sequence[SharedInput], batches: int, with_drift: bool
) -> dict[SharedInput, HessianAccumulator]:
    accumulators = {}
    for shared in inputs:
        weights = [weight_of(block, name).detach() for name in shared.layers]
        stacked = weights[0] if len(weights) == 1 else torch.cat(weights)
        accumulators[shared] = HessianAccumulator(stacked, batches, with_drift)
    return accumulators


def observe_hessians(
    run: BlockRun, inputs: Sequence[SharedInput], with_peaks: bool = False, stride: int = 1
) -> dict[SharedInput, InputStats]:
    """Over every `stride`th batch."""
    accumulators = _accumulators_for(run.block, inputs, len(run.stream.batches[::stride]), with_drift=False)

    def add_batch(batch: Batch) -> None:
        for shared, activations in _read_activations(run, batch, inputs).items():
            accumulators[shared].add(activations.x, activations.token_weights(), with_peaks)

    for batch in run.stream.batches[::stride]:
        add_batch(batch)
    return {shared: accumulator.finish() for shared, accumulator in accumulators.items()}


def _blend_sensitivity(token_weights: Tensor, sensitivity: Tensor, seq_len: int) -> Tensor:
    blended = (token_weights * sensitivity).sqrt()  # either alone does worse
    blended[::seq_len] *= max(1, FIRST_TOKEN_SHARE * seq_len) ** 0.5
    return blended


def add_with_drift(
    accumulator: HessianAccumulator,
    current: Activations,
    wanted: Activations,
    token_weights: Tensor,
    input_scales: Tensor | None,
) -> None:
    """`wanted` is of the original model."""
    weighted = accumulator.add(current.x, token_weights)
    residual_gap = None
    if current.residual is not None and wanted.residual is not None:
        residual_gap = wanted.residual - current.residual
    accumulator.add_drift(weighted, token_weights, input_gap(current.x, wanted.x, input_scales), residual_gap)


def observe_with_drift(
    run: BlockRun,
    original: BlockRun,
    inputs: Sequence[SharedInput],
    input_scales: Mapping[str, Tensor],
    sensitivities: Mapping[SharedInput, Sequence[Tensor]],
    round_input: RoundInput | None = None,
) -> dict[SharedInput, InputStats]:
    """Hessians, and how far the layers' outputs have drifted from the original model's.

    `input_scales` are what folds have divided each layer's input by, in `run` but not in the original.
    `sensitivities` say, for each batch, how much each token matters.
    `round_input` is what a runtime will do to these layers' inputs.
    """
    accumulators = _accumulators_for(run.block, inputs, len(run.stream.batches), with_drift=True)

    def add_batch(index: int, batch: Batch) -> None:
        current = _read_activations(run, batch, inputs)
        wanted = _read_activations(original, original.stream.batches[index], inputs)
        for shared, (x, residual) in current.items():
            if round_input:
                x = round_input(x)
            token_weights = wanted[shared].token_weights()
            if shared in sensitivities:
                seq_len = max(1, len(x) // batch.inputs.size)
                token_weights = _blend_sensitivity(token_weights, sensitivities[shared][index], seq_len)
            scales = input_scales.get(shared.name)
            add_with_drift(accumulators[shared], Activations(x, residual), wanted[shared], token_weights, scales)

    for index, batch in enumerate(run.stream.batches):
        add_batch(index, batch)
    if original.is_last_pass:
        original.stream.position += 1
    return {shared: accumulator.finish() for shared, accumulator in accumulators.items()}


def observe_histograms(run: BlockRun, inputs: Sequence[SharedInput], advance: bool) -> dict[str, Histogram]:
    """By each input's name; and by `<attention>.k_scale` and `.v_scale`, if attention is intercepted.

    With `advance`, the same pass also takes the stream through the block.
    """
    histograms = {}
    for shared in inputs:
        weight = weight_of(run.block, shared.name)
        histograms[shared.name] = Histogram.empty(weight.shape[1], weight.device)

    def add_input(name: str, x: Tensor) -> None:
        histograms[name].add(x)

    def add_kv(name: str, x: Tensor) -> None:
        if name not in histograms:
            histograms[name] = Histogram.empty(x.shape[-1], x.device)
        histograms[name].add(x)

    with on_inputs(run.block, list(histograms), add_input), on_kv_cache(run.block, add_kv):
        if advance:
            run.stream.advance(run.block)
        else:
            for call in run.stream.calls():
                call.run(run.block)
    return {name: histogram.merge_ranks() for name, histogram in histograms.items()}


def _check_finite(prefix: str, sums: Mapping[str, Tensor], dtype: torch.dtype) -> None:
    """`sums` are single numbers in running order, so the first that fails is where the trouble starts."""
    if not sums:
        return
    verdicts = torch.stack(list(sums.values())).isfinite().tolist()
    for name, is_finite in zip(sums, verdicts, strict=True):
        if not is_finite:
            overflows = dtype == torch.float16
            remedy = "Use --dtype bfloat16." if overflows else "Check the weights ahead of it for inf or NaN."
            raise PtqError(f"The input of {prefix}{name} is not finite in {dtype_name(dtype)}. {remedy}")


def check_finite_stats(prefix: str, stats: Mapping[SharedInput, InputStats], dtype: torch.dtype) -> None:
    sums = {}
    for shared, measured in stats.items():
        sums[shared.name] = measured.hessian.trace()
        if measured.drift is not None:
            sums[shared.name] += measured.drift.sum()
    _check_finite(prefix, sums, dtype)


def check_finite_histograms(prefix: str, histograms: Mapping[str, Histogram], dtype: torch.dtype) -> None:
    _check_finite(prefix, {name: histogram.squares.amax() for name, histogram in histograms.items()}, dtype)


def backfill_expert_hessians(experts: Sequence[InputStats]) -> list[InputStats]:
    """An expert with fewer tokens than columns makes up the shortfall with the average token of them all."""
    total_tokens = sum(stats.tokens for stats in experts)
    wanted = len(experts[0].hessian)
    if len(experts) == 1 or total_tokens == 0 or all(stats.tokens >= wanted for stats in experts):
        return list(experts)
    average = sum(stats.hessian for stats in experts) / total_tokens
    average_halves = sum(stats.halves for stats in experts) / total_tokens
    filled = []
    for stats in experts:
        if stats.tokens < wanted:
            missing = wanted - stats.tokens
            halves = stats.halves + missing * average_halves
            stats = replace(stats, hessian=stats.hessian + missing * average, halves=halves)
        filled.append(stats)
    return filled
