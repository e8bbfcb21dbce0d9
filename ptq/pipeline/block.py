"""Quantize one block: scale its channels, calibrate its activations, and round its layers in running order."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from ptq.calibrate.expert_inputs import observe_expert_hessians, observe_experts
from ptq.calibrate.hessian import InputStats, tracked_bytes
from ptq.calibrate.observe import (
    BlockRun,
    RoundInput,
    backfill_expert_hessians,
    check_finite_histograms,
    check_finite_stats,
    input_rounding,
    observe_hessians,
    observe_histograms,
    observe_with_drift,
    round_inputs_from_now_on,
)
from ptq.calibrate.sensitivity import Sensitivity, measure_sensitivity
from ptq.formats.gguf_blocks import map_rows, stored_values
from ptq.formats.grid import QParams, QuantizedTensor, in_own_order
from ptq.formats.histogram import Histogram, choose_threshold, qparams_for_threshold
from ptq.formats.scales import LARGEST_NVFP4, scale_codec
from ptq.formats.scheme import FP8, KV_CACHE_GRID, Grid, Scheme
from ptq.formats.w4a8 import rounded_products, rounds_products
from ptq.model.attention import KV_SCALES, LATENT_SCALES
from ptq.model.linears import weight_of
from ptq.model.stream import Stream
from ptq.pipeline.job import BlockJob, Findings, Measurements, Solution, SolverConfig
from ptq.pipeline.problems import build_problem
from ptq.pipeline.rescale import scale_channels
from ptq.pipeline.stage import round_stage
from ptq.probing.structure import SharedInput, Stage
from ptq.sources.weight_files import check_finite_weights
from ptq.util.distributed import get_world_size
from ptq.util.messages import first_line
from ptq.util.numbers import ceil_div
from ptq.util.torch_modes import NotDifferentiableError

ROOM_FOR_LAYER_OUTPUTS = 3  # times their size, since the children's outputs are cached too
NO_RESIDUAL = "tracked without the residual stream, as their outputs are not simply added to it"
FEW_TOKENS = "given other experts' statistics, as they saw few tokens"
NEVER_CALLED = "not quantized, as the model never calls them"


def solve_block(job: BlockJob, config: SolverConfig) -> Solution:
    """Leaves `job.block` with the weights that will be stored."""
    method = config.method
    solution = Solution()
    measured = Measurements(histograms=dict(job.file_histograms))
    check_finite_weights({job.prefix + name: value for name, value in job.block.named_parameters()})

    if job.stream and (method.scaling or (method.gptq and not method.track)):
        measured.stats = _observe_all_inputs(job, job.stream, config)
    if method.scaling:
        scale_channels(job, measured, config, solution)
    if job.stream and (_static_inputs(job) or method.kv_calibrator):
        measured.histograms = _observe_static_inputs(job, job.stream, config)
    if method.kv_calibrator:
        solution.kv_scales = kv_scales(measured.histograms, method.kv_calibrator, config)
    if job.stream and method.output_weighting:
        measured.sensitivity = _measure_sensitivity(job, job.stream, solution.findings)

    for index, stage in enumerate(job.structure.stages):
        parts = _parts_of(job, stage, config)
        observed = _observe_stage(job, index, parts, measured, config, solution.findings) if method.track else None
        for part in parts:
            if observed:
                measured.stats = next(observed)
                check_finite_stats(job.prefix, measured.stats, config.compute_dtype)
            _solve_part(job, stage, part, measured, config, solution)
    solution.findings.add_fallback(NEVER_CALLED, [name for name in job.schemes if name not in solution.layers])
    return solution


def _parts_of(job: BlockJob, stage: Stage, config: SolverConfig) -> list[range]:
    """Under tracking, many large experts are measured and rounded a few at a time."""
    size = len(stage)
    if config.method.track:
        weights = [weight_of(job.block, name) for name in stage[0].layers]
        size = max(1, config.expert_bytes_at_once // tracked_bytes(sum(map(len, weights)), weights[0].shape[1]))
    count = ceil_div(len(stage), size)
    return [range(len(stage) * index // count, len(stage) * (index + 1) // count) for index in range(count)]


def _inputs_to_scale_by(job: BlockJob, config: SolverConfig) -> list[SharedInput]:
    """Where all experts get the same AWQ scales, as many as fit at once stand for the others."""
    inputs: list[SharedInput] = []
    for stage in job.structure.stages:
        has_own_fold = any(fold.consumers == stage[0].layers for fold in job.structure.folds)
        needs_all = has_own_fold or config.method.scaling != "awq"
        inputs += stage if needs_all else stage[:: len(_parts_of(job, stage, config))]
    return inputs


def _observe_all_inputs(job: BlockJob, stream: Stream, config: SolverConfig) -> dict[SharedInput, InputStats]:
    stride = 1
    if config.method.track:  # each stage is then measured again, and these serve only to choose scales
        stride = max(1, stream.token_count * get_world_size() // config.scaling_tokens)
    with_peaks = config.method.scaling == "smooth"
    run = BlockRun(job.block, stream)
    inputs = _inputs_to_scale_by(job, config)
    in_bulk = {} if with_peaks else observe_expert_hessians(run, job.structure.stages, inputs, stride)
    others = [shared for shared in inputs if shared not in in_bulk]
    found = in_bulk | (observe_hessians(run, others, with_peaks, stride) if others else {})
    stats = {shared: found[shared] for shared in inputs}  # in running order
    check_finite_stats(job.prefix, stats, config.compute_dtype)
    return stats


def _static_inputs(job: BlockJob) -> list[SharedInput]:
    return [shared for shared in job.structure.inputs if any(job.schemes[name].static for name in shared.layers)]


def _observe_static_inputs(job: BlockJob, stream: Stream, config: SolverConfig) -> dict[str, Histogram]:
    histograms = observe_histograms(BlockRun(job.block, stream), _static_inputs(job), advance=False)
    check_finite_histograms(job.prefix, histograms, config.compute_dtype)
    return histograms


def _measure_sensitivity(job: BlockJob, stream: Stream, findings: Findings) -> Sensitivity:
    inputs = [shared for shared in job.structure.inputs if not shared.experts]  # an expert sees too few tokens
    if not inputs:
        return Sensitivity()
    try:
        is_mixed = any(scheme.weights.element.is_trellis for scheme in job.schemes.values())
        return measure_sensitivity(BlockRun(job.block, stream), inputs, with_diagonals=is_mixed)
    except NotDifferentiableError as error:
        what = f"not weighted by their effect, as the block cannot be differentiated ({first_line(error, 80)})"
        findings.add_fallback(what, [name for shared in inputs for name in shared.layers])
        return Sensitivity()


def _input_rounding(scheme: Scheme, static_qparams: QParams | None) -> RoundInput | None:
    scale, zero = static_qparams[:2] if static_qparams else (None, None)
    return input_rounding(scheme, scale, zero)


def _worth_caching(job: BlockJob, stream: Stream, index: int) -> list[str]:
    """The modules whose outputs are final at this stage. An MLP's layers have wide outputs, and need the room."""
    children = job.structure.finished_children(index)
    layers = job.structure.finished_layers(index)
    weights = [weight_of(job.block, name) for name in layers]
    size = stream.token_count * sum(len(weight) * weight.itemsize for weight in weights)
    return children + layers if ROOM_FOR_LAYER_OUTPUTS * size <= stream.store.free["device"] else children


def _observe_stage(
    job: BlockJob, index: int, parts: Sequence[range], measured: Measurements, config: SolverConfig, findings: Findings
) -> Iterator[dict[SharedInput, InputStats]]:
    """Each part in turn, with the earlier stages already rounded, beside the original."""
    assert job.stream
    assert job.original
    assert job.original_stream
    stage = job.structure.stages[index]
    # The original's weights never change, so it can finish this stage at once, unless it must follow our routing.
    original_index = index if stage[0].experts else index + 1
    run = BlockRun(job.block, job.stream, _worth_caching(job, job.stream, index))
    is_last_pass = original_index == len(job.structure.stages) and not any(
        each[0].experts for each in job.structure.stages
    )
    original = BlockRun(
        job.original, job.original_stream, job.structure.finished_children(original_index), is_last_pass
    )
    scheme, *other_schemes = {job.schemes[name] for name in stage[0].layers}
    rounding = None  # if the layers would round their one input in several ways
    if not other_schemes:
        rounding = _input_rounding(scheme, input_qparams(scheme, stage, measured.histograms, config))

    output_sizes = [len(weight_of(job.block, name)) for name in stage[0].layers]
    if output_sizes == [job.stream.hidden_size] and not stage[0].residual:
        findings.add_fallback(NO_RESIDUAL, [shared.name for shared in stage])
    if stage[0].experts:
        yield from observe_experts(run, original, stage, parts, measured.input_scales, rounding)
    else:
        yield observe_with_drift(run, original, stage, measured.input_scales, measured.sensitivity.tokens, rounding)


def _take_stats(
    job: BlockJob, stage: Stage, part: range, measured: Measurements, findings: Findings
) -> Sequence[InputStats | Tensor]:
    """The best that is known of a part's inputs: Hessians, their diagonals, or nothing."""
    inputs = stage[part.start : part.stop]
    weight = weight_of(job.block, stage[0].name)
    columns = weight.shape[1]
    if job.file_histograms:
        return [measured.histograms[shared.name].mean_squares for shared in inputs]
    if inputs[0] not in measured.stats:
        return [torch.ones(columns, device=weight.device)] * len(inputs)
    stats = [measured.stats.pop(shared) for shared in inputs]
    if experts := stage[0].experts:
        counts = findings.expert_tokens.setdefault(experts, [0] * len(stage))
        for index, shared, expert in zip(part, inputs, stats, strict=True):
            counts[index] = expert.tokens
            if expert.tokens < columns:
                findings.add_fallback(FEW_TOKENS, shared.layers)
    return backfill_expert_hessians(stats)


def _take_output_hessians(layers: Sequence[str], sensitivity: Sensitivity) -> list[Tensor]:
    """One for each layer, or none."""
    found = [sensitivity.output_hessians.pop(name) for name in layers if name in sensitivity.output_hessians]
    return found if len(found) == len(layers) else []


def _served_values(weights: Sequence[QuantizedTensor], scheme: Scheme, dtype: torch.dtype) -> Iterator[Tensor]:
    if scheme.weights.element.is_gguf:
        return map_rows(stored_values, weights)
    if rounds_products(scheme, dtype):
        return map(rounded_products, weights)
    return (weight.dequantize() for weight in weights)


def _solve_part(
    job: BlockJob, stage: Stage, part: range, measured: Measurements, config: SolverConfig, solution: Solution
) -> None:
    stats = _take_stats(job, stage, part, measured, solution.findings)
    output_hessians = _take_output_hessians(stage[0].layers, measured.sensitivity)
    schemes = [job.schemes[name] for name in stage[0].layers]
    for scheme in dict.fromkeys(schemes):
        spec = config.spec_for(scheme)
        members = [index for index, own_scheme in enumerate(schemes) if own_scheme == scheme]
        problems = []
        names = []
        for shared, input_stats in zip(stage[part.start : part.stop], stats, strict=True):
            weights = [weight_of(job.block, name) for name in shared.layers]
            problem = build_problem(weights, input_stats, output_hessians, members, spec)
            problems.append(problem.with_columns(scheme.column_order))
            names += [shared.layers[index] for index in members]
        rounded_layers = round_stage(problems, spec, config.method.rounding, config.weights_at_once)
        static_qparams = input_qparams(scheme, stage, measured.histograms, config)
        solution.add_layers(dict(zip(names, rounded_layers, strict=True)), scheme, config.stored_dtype, static_qparams)
        served = _served_values([rounded.weight for rounded in rounded_layers], scheme, config.stored_dtype)
        for name, values in zip(names, served, strict=True):
            weight_of(job.block, name).copy_(in_own_order(values, scheme))
            if config.method.track:
                round_inputs_from_now_on(job.block.get_submodule(name), _input_rounding(scheme, static_qparams))


def _static_qparams(histogram: Histogram, grid: Grid, calibrator: str, config: SolverConfig) -> QParams:
    has_global_scale = scale_codec(grid.element).has_global_scale
    if has_global_scale:
        grid = Grid(FP8, "tensor")  # a global scale is a per-tensor scale for the groups' E4M3 scales
    threshold = choose_threshold(histogram, calibrator, grid, config.method.percentile).to(histogram.low.device)
    if has_global_scale:
        qparams = QParams(LARGEST_NVFP4 / threshold.clamp(min=1e-12), None)
    else:
        qparams = qparams_for_threshold(histogram, threshold, grid, config.stored_dtype)
    return qparams.map(lambda value: value.reshape(1))


def input_qparams(
    scheme: Scheme, stage: Stage, histograms: Mapping[str, Histogram], config: SolverConfig
) -> QParams | None:
    """None unless the scheme's activations are static."""
    if not (scheme.static and scheme.activations):
        return None
    # Runtimes keep one input scale for all of a layer's experts, so they are calibrated together.
    merged = Histogram.merge([histograms[shared.name] for shared in stage])
    return _static_qparams(merged, scheme.activations, config.method.activation_calibrator, config)


def kv_scales(histograms: Mapping[str, Histogram], calibrator: str, config: SolverConfig) -> dict[str, Tensor]:
    scales = {}
    for name, histogram in histograms.items():
        if name.endswith(KV_SCALES):
            scales[name] = _static_qparams(histogram, KV_CACHE_GRID, calibrator, config).scales
        if name.endswith(LATENT_SCALES):  # vLLM may take 1 in its place, which rounds as any power of two does
            scales[name] = scales[name].log2().ceil().exp2()
    return scales
