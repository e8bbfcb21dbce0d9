"""Quantize one block: scale its channels, calibrate its activations, and round its layers in order."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from ptq.calibrate.calibrators import scale_for, threshold
from ptq.calibrate.histogram import Histogram
from ptq.calibrate.moments import Moments
from ptq.calibrate.observe import check_finite, observe, observe_histograms, stacked_weight, with_borrowed
from ptq.errors import PtqError
from ptq.formats.compressed import Layer
from ptq.formats.grid import Quantized, code_dtype
from ptq.formats.scheme import ELEMENTS, Grid
from ptq.methods.ranges import Rounded, Target
from ptq.methods.rounding import Settings, round_weights
from ptq.model.attention import SCALES
from ptq.model.stream import Stream
from ptq.model.structure import Group, Structure
from ptq.plan import Plan
from ptq.rescale import rescale

SCALING_TOKENS_PER_COLUMN = 4
WEIGHTS_AT_ONCE = 2**28  # bounds the solver's memory on a batch of experts


@dataclass
class Solved:
    layers: dict[str, Layer] = field(default_factory=dict)
    changed: set[str] = field(default_factory=set)  # modules whose other parameters a fold has changed
    cache_scales: dict[str, Tensor] = field(default_factory=dict)
    errors: dict[str, float] = field(default_factory=dict)  # squared output error over squared output
    expert_tokens: dict[str, list[int]] = field(default_factory=dict)
    fallbacks: dict[str, list[str]] = field(default_factory=dict)  # what happened -> the layers it happened to

    def fell_back(self, what: str, layers: Sequence[str]) -> None:
        self.fallbacks.setdefault(what, []).extend(layers)


def _checked(moments: dict[Group, Moments], prefix: str, plan: Plan) -> dict[Group, Moments]:
    names = [prefix + group.layers[0] for group in moments]
    sums = [m.gram.diagonal().sum() + (0 if m.drift is None else m.drift.sum()) for m in moments.values()]
    check_finite(names, sums, plan.skeleton.model.config.dtype)
    return moments


def _stored_histograms(plan: Plan, prefix: str) -> dict[str, Histogram]:
    if not (stored := plan.calibration):
        return {}
    return {
        name.removeprefix(prefix): histogram.to(plan.device)
        for first, histogram in stored.histograms.items()
        if first.startswith(prefix)
        for name in stored.readers[first]
    }


def _static_range(histogram: Histogram, grid: Grid, plan: Plan, calibrator: str) -> tuple[Tensor, Tensor | None]:
    limit = threshold(histogram, calibrator, grid, plan.method.percentile).to(histogram.low.device)
    scale, zero = scale_for(histogram, limit, grid, plan.skeleton.stored_dtype)
    return scale.reshape(1), None if zero is None else zero.reshape(1)


def _cache_scales(histograms: Mapping[str, Histogram], plan: Plan) -> dict[str, Tensor]:
    # A clipped key or value spoils every later token, and FP8 gains no precision from clipping.
    calibrator = plan.recipe.calibrator or "minmax"
    return {
        name: _static_range(histogram, Grid(ELEMENTS["fp8"], "tensor"), plan, calibrator)[0]
        for name, histogram in histograms.items()
        if name.endswith(SCALES)
    }


def _split(rounded: Rounded, index: int, rows: slice, grid: Grid) -> Quantized:
    codes = rounded.codes[index, rows].to(code_dtype(grid.element))
    height = grid.tile(*codes.shape)[0]
    return Quantized(grid, codes, *rounded.ranges.map(lambda table: table[index, rows][::height].contiguous()))


def _round_groups(
    block: nn.Module,
    groups: Sequence[Group],
    moments: Sequence[Moments],
    histograms: Mapping[str, Histogram],
    plan: Plan,
    target: Target,
    solved: Solved,
) -> None:
    """Round groups of one shape as a batch, and put what was stored back into the block."""
    weight = torch.stack([stacked_weight(block, group.layers) for group in groups]).float()
    heights = [len(block.get_parameter(f"{name}.weight")) for name in groups[0].layers]
    method, recipe = plan.method, plan.recipe
    settings = Settings(method.gptq, method.refine, recipe.act_order, recipe.damp)
    if moments:
        statistics = torch.stack([m.gram for m in moments]) if len(moments) > 1 else moments[0].gram[None]
    elif histograms:
        statistics = torch.stack([histograms[group.layers[0]].mean_squares for group in groups])
    else:
        statistics = weight.new_ones(len(groups), weight.shape[2])
    drift = None
    if method.track:
        drift = torch.stack(
            [weight.new_zeros(2, *weight.shape[:0:-1]) if m.drift is None else m.drift for m in moments]
        )
    outcome = round_weights(weight, heights, statistics, drift, target, settings)
    for index, group in enumerate(groups):
        start = 0
        for member, (name, height) in enumerate(zip(group.layers, heights, strict=True)):
            quantized = _split(outcome.rounded, index, slice(start, start + height), target.grid)
            block.get_parameter(f"{name}.weight").copy_(quantized.dense())
            solved.layers[name] = Layer(plan.scheme, quantized)
            solved.errors[name] = outcome.errors[index][member]
            start += height
        for what in outcome.fallbacks[index]:
            solved.fell_back(what, group.layers)


def _scaling_stride(stream: Stream, plan: Plan) -> int:
    """Moments that serve only to choose scales can do with a share of the batches."""
    wanted = SCALING_TOKENS_PER_COLUMN * max(columns for _, columns in plan.shapes.values())
    return max(1, sum(batch.tokens.numel() for batch in stream.batches) // wanted)


def _check_weights(block: nn.Module, prefix: str) -> None:
    named = dict(block.named_parameters())
    # A norm is finite only if every term is, and takes one pass.
    norms = torch.stack([torch.linalg.vector_norm(value, torch.inf).float() for value in named.values()])
    for name, finite in zip(named, norms.isfinite().tolist(), strict=True):
        if not finite:
            raise PtqError(f"{prefix}{name} holds inf or NaN. Check the checkpoint, and that it fits the --dtype.")


def solve_block(
    plan: Plan,
    index: int,
    block: nn.Module,
    structure: Structure,
    stream: Stream | None,
    original: tuple[nn.Module, Stream] | None,
) -> Solved:
    """Leaves `block` with the weights that will be stored. `stream` is None if the plan needs no text."""
    method, scheme, prefix, solved = plan.method, plan.scheme, plan.skeleton.prefix(index), Solved()
    dtype, groups = plan.skeleton.stored_dtype, structure.groups
    target = Target(scheme.weights, dtype, scheme.signed_scales, method.weight_calibrator, method.percentile)
    _check_weights(block, prefix)
    histograms = _stored_histograms(plan, prefix)
    moments: dict[Group, Moments] = {}
    if stream and (method.scaling or (method.gptq and not method.track)):
        every = _scaling_stride(stream, plan) if method.track else 1
        moments = _checked(
            observe(block, stream, groups, with_peaks=method.scaling == "smooth", every=every), prefix, plan
        )

    input_scales: dict[str, Tensor] = {}
    if method.scaling:
        for fold, scales in rescale(block, structure, moments, histograms, plan, target).items():
            solved.changed |= {fold.producer, *fold.consumers}
            input_scales |= dict.fromkeys(fold.consumers, scales)
        foldable = {name for fold in structure.folds for name in fold.consumers}
        for group in groups:
            if (first := group.layers[0]) not in input_scales:
                reason = "scaling did not help" if first in foldable else "nothing ahead of them can take a scale"
                solved.fell_back(f"not scaled, as {reason}", group.layers)
            elif moments:
                moments[group].rescale(input_scales[first])
            else:
                histograms[first] = histograms[first].rescaled(input_scales[first])

    if stream and (scheme.static or plan.recipe.kv_cache):
        histograms = observe_histograms(block, stream, groups if scheme.static else [], advance=False)
        check_finite([prefix + name for name in histograms], [h.squares for h in histograms.values()], dtype)
    if plan.recipe.kv_cache:
        solved.cache_scales = _cache_scales(histograms, plan)

    for number, stage in enumerate(structure.stages):
        if stream and original:
            moments = observe(block, stream, stage, original, input_scales, settled=structure.settled(number))
            _checked(moments, prefix, plan)
        measured = [moments.pop(group) for group in stage] if moments else []
        if (experts := stage[0].experts) and measured:
            solved.expert_tokens[experts] = [each.tokens for each in measured]
            starved = (group for group, m in zip(stage, measured, strict=True) if m.tokens < len(m.gram))
            solved.fell_back("too few tokens, so borrowed from the block", [n for g in starved for n in g.layers])
            measured = with_borrowed(measured)
        step = max(1, WEIGHTS_AT_ONCE // stacked_weight(block, stage[0].layers).numel())
        for part in (slice(start, start + step) for start in range(0, len(stage), step)):
            stored = histograms if plan.calibration else {}
            _round_groups(block, stage[part], measured[part], stored, plan, target, solved)
        if scheme.static and scheme.activations:
            # Runtimes keep one input scale for a layer's experts, so they are calibrated together.
            pooled = Histogram.pooled([histograms[group.layers[0]] for group in stage])
            scale, zero = _static_range(pooled, scheme.activations, plan, method.activation_calibrator)
            for name in (name for group in stage for name in group.layers):
                solved.layers[name] = replace(solved.layers[name], input_scale=scale, input_zero=zero)
    return solved
