"""Quantize one block: scale its channels, calibrate its activations, and round its layers in order."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from ptq import ranks
from ptq.block.rescale import rescale
from ptq.block.share import Result, pose, round_stage
from ptq.calibrate.calibrators import scale_for, threshold
from ptq.calibrate.histogram import Histogram
from ptq.calibrate.moments import Moments
from ptq.calibrate.observe import check_finite, observe, observe_histograms, with_borrowed
from ptq.calibrate.sensitivity import Sensitivity, measure_sensitivity
from ptq.errors import PtqError, first_line
from ptq.formats.compressed import Layer
from ptq.formats.config import CACHE_GRID
from ptq.formats.grid import LARGEST_NVFP4, scale_dtype
from ptq.formats.scheme import Grid, Scheme
from ptq.methods.ranges import Target
from ptq.methods.rounding import Settings
from ptq.model.attention import SCALES
from ptq.model.stream import Stream
from ptq.model.structure import Group, Structure
from ptq.plan import Plan
from ptq.planning.presets import widest_input

SCALING_TOKENS_PER_COLUMN = 4
NO_RESIDUAL = "tracked without the residual stream, as their outputs are not simply added to it"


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

    def add(self, name: str, scheme: Scheme, result: Result, *input_range: Tensor | None) -> None:
        self.layers[name], self.errors[name] = Layer(scheme, result.weight, *input_range), result.error
        for what in result.fallbacks:
            self.fell_back(what, [name])


def target_for(plan: Plan, scheme: Scheme) -> Target:
    dtype, method = scale_dtype(scheme.weights.element, plan.skeleton.stored_dtype), plan.method
    return Target(scheme.weights, dtype, scheme.signed_scales, method.weight_calibrator, method.percentile)


def settings_for(plan: Plan) -> Settings:
    return Settings(plan.method.gptq, plan.method.refine, plan.recipe.act_order, plan.recipe.damp)


def _check_moments(moments: Mapping[Group, Moments], prefix: str, plan: Plan) -> None:
    sums = {g.layers[0]: m.gram.trace() + (0 if m.drift is None else m.drift.sum()) for g, m in moments.items()}
    check_finite(prefix, sums, plan.skeleton)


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
    has_global_scale = grid.element.has_global_scale  # which is a per-tensor scale for its groups' E4M3 scales
    limit = threshold(histogram, calibrator, CACHE_GRID if has_global_scale else grid, plan.method.percentile)
    limit = limit.to(histogram.low.device)
    if has_global_scale:
        return (LARGEST_NVFP4 / limit.clamp(min=1e-12)).reshape(1), None
    scale, zero = scale_for(histogram, limit, grid, plan.skeleton.stored_dtype)
    return scale.reshape(1), None if zero is None else zero.reshape(1)


def _cache_scales(histograms: Mapping[str, Histogram], plan: Plan) -> dict[str, Tensor]:
    # A clipped key or value spoils every later token, and FP8 gains no precision from clipping.
    calibrator = plan.recipe.calibrator or "minmax"
    return {
        name: _static_range(histogram, CACHE_GRID, plan, calibrator)[0]
        for name, histogram in histograms.items()
        if name.endswith(SCALES)
    }


def _scaling_stride(stream: Stream, plan: Plan) -> int:
    """Moments that serve only to choose scales can do with a share of the batches."""
    wanted = SCALING_TOKENS_PER_COLUMN * widest_input(plan.shapes)
    return max(1, sum(batch.tokens.numel() for batch in stream.batches) * ranks.count() // wanted)


def _check_weights(block: nn.Module, prefix: str) -> None:
    named = dict(block.named_parameters())
    # A norm is finite only if every term is, and takes one pass.
    norms = torch.stack([torch.linalg.vector_norm(value, torch.inf).float() for value in named.values()])
    for name, finite in zip(named, norms.isfinite().tolist(), strict=True):
        if not finite:
            raise PtqError(f"{prefix}{name} holds inf or NaN. Check the checkpoint, and that it fits the --dtype.")


def _scale_channels(
    plan: Plan,
    prefix: str,
    block: nn.Module,
    structure: Structure,
    moments: dict[Group, Moments],
    histograms: dict[str, Histogram],
    solved: Solved,
) -> dict[str, Tensor]:
    """Fold scales into the block and into its statistics. Returns what each layer's input is now divided by."""
    input_scales: dict[str, Tensor] = {}
    targets = {name: target_for(plan, plan.schemes[prefix + name]) for g in structure.groups for name in g.layers}
    for fold, scales in rescale(block, structure, moments, histograms, plan, targets).items():
        solved.changed |= {fold.producer, *fold.consumers}
        input_scales |= dict.fromkeys(fold.consumers, scales)
    for name, value in block.named_parameters():
        owner, _, leaf = name.rpartition(".")
        if owner in solved.changed and (owner not in targets or leaf != "weight"):
            value.copy_(value.to(plan.skeleton.source.headers[plan.skeleton.stored[prefix + name]].dtype))  # as stored
    foldable = {name for fold in structure.folds for name in fold.consumers}
    for group in structure.groups:
        if (first := group.layers[0]) not in input_scales:
            reason = "scaling did not help" if first in foldable else "nothing ahead of them can take a scale"
            solved.fell_back(f"not scaled, as {reason}", group.layers)
        elif moments:
            moments[group].rescale(input_scales[first])
        else:
            histograms[first] = histograms[first].rescaled(input_scales[first])
    return input_scales


def _sensitivity(block: nn.Module, stream: Stream, groups: Sequence[Group], solved: Solved) -> Sensitivity:
    dense = [group for group in groups if not group.experts]  # an expert sees too few tokens for this
    try:
        return measure_sensitivity(block, stream, dense) if dense else Sensitivity()
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        reason = f"not weighted by their effect, as the block cannot be differentiated ({first_line(error)[:80]})"
        solved.fell_back(reason, [name for group in dense for name in group.layers])
        return Sensitivity()


def _take_statistics(
    plan: Plan,
    stage: Sequence[Group],
    moments: dict[Group, Moments],
    histograms: Mapping[str, Histogram],
    columns: int,
    solved: Solved,
) -> Sequence[Moments | Tensor]:
    """The best that is known of a stage's inputs: moments, mean squares, or nothing."""
    if plan.calibration:
        return [histograms[group.layers[0]].mean_squares for group in stage]
    if stage[0] not in moments:
        return [torch.ones(columns, device=plan.device)] * len(stage)
    measured = [moments.pop(group) for group in stage]
    if experts := stage[0].experts:
        solved.expert_tokens[experts] = [each.tokens for each in measured]
        for group in (group for group, each in zip(stage, measured, strict=True) if each.tokens < columns):
            solved.fell_back("given their block's statistics, as they saw few tokens", group.layers)
    return with_borrowed(measured)


def _input_range(
    plan: Plan, scheme: Scheme, stage: Sequence[Group], histograms: Mapping[str, Histogram]
) -> tuple[Tensor | None, ...]:
    if not (scheme.static and scheme.activations):
        return None, None
    # Runtimes keep one input scale for a layer's experts, so they are calibrated together.
    pooled = Histogram.pooled([histograms[group.layers[0]] for group in stage])
    return _static_range(pooled, scheme.activations, plan, plan.method.activation_calibrator)


def _solve_stage(
    plan: Plan,
    prefix: str,
    block: nn.Module,
    stage: Sequence[Group],
    moments: dict[Group, Moments],
    histograms: Mapping[str, Histogram],
    sensitivity: Sensitivity,
    solved: Solved,
) -> None:
    weights = [[block.get_parameter(f"{name}.weight") for name in group.layers] for group in stage]
    statistics = _take_statistics(plan, stage, moments, histograms, weights[0][0].shape[1], solved)
    metrics = [sensitivity.outputs.pop(name) for name in stage[0].layers if name in sensitivity.outputs]
    metrics = metrics if len(metrics) == len(weights[0]) else []
    schemes = [plan.schemes[prefix + name] for name in stage[0].layers]
    for scheme in dict.fromkeys(schemes):
        members, target = [i for i, each in enumerate(schemes) if each == scheme], target_for(plan, scheme)
        problems = [pose(*pair, metrics, members, target) for pair in zip(weights, statistics, strict=True)]
        results = round_stage(problems, target, settings_for(plan), plan.budget.weights_at_once)
        input_range = _input_range(plan, scheme, stage, histograms)
        for name, result in zip((group.layers[i] for group in stage for i in members), results, strict=True):
            block.get_parameter(f"{name}.weight").copy_(result.weight.dense())
            solved.add(name, scheme, result, *input_range)


def solve_block(
    plan: Plan,
    index: int,
    block: nn.Module,
    structure: Structure,
    stream: Stream | None,
    original: tuple[nn.Module, Stream] | None,
) -> Solved:
    """Leaves `block` with the weights that will be stored. `stream` is None if the plan needs no text."""
    method, recipe, prefix = plan.method, plan.recipe, plan.skeleton.prefix(index)
    groups, solved = structure.groups, Solved()
    static = [group for group in groups if any(plan.schemes[prefix + name].static for name in group.layers)]
    _check_weights(block, prefix)

    histograms = _stored_histograms(plan, prefix)
    moments: dict[Group, Moments] = {}
    if stream and (method.scaling or (method.gptq and not method.track)):
        every = _scaling_stride(stream, plan) if method.track else 1
        moments = observe(block, stream, groups, with_peaks=method.scaling == "smooth", every=every)
        _check_moments(moments, prefix, plan)
    scales = _scale_channels(plan, prefix, block, structure, moments, histograms, solved) if method.scaling else {}
    if stream and (static or recipe.kv_cache):
        histograms = observe_histograms(block, stream, static, advance=False)
        check_finite(prefix, {name: each.squares for name, each in histograms.items()}, plan.skeleton)
    if recipe.kv_cache:
        solved.cache_scales = _cache_scales(histograms, plan)

    sensitivity = _sensitivity(block, stream, groups, solved) if stream and method.weigh else Sensitivity()

    for number, stage in enumerate(structure.stages):
        if stream and original:
            moments.clear()
            # The original can finish this stage at once, unless its tokens follow the other's routing.
            settled = structure.settled(number), structure.settled(number + (not stage[0].experts))
            moments = observe(block, stream, stage, original, scales, settled=settled, sensitivities=sensitivity.tokens)
            _check_moments(moments, prefix, plan)
            heights = [plan.shapes[prefix + name][0] for name in stage[0].layers]
            if heights == [plan.skeleton.text_config.hidden_size] and not stage[0].residual:
                solved.fell_back(NO_RESIDUAL, [group.layers[0] for group in stage])
        _solve_stage(plan, prefix, block, stage, moments, histograms, sensitivity, solved)
    if unused := [name for name in plan.layers_of(index) if name not in solved.layers]:
        solved.fell_back("not quantized, as the model never calls them", unused)
    return solved
