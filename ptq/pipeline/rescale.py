"""AWQ and smoothing for one block: choose scales for each fold, and apply them."""

import torch
from torch import Tensor

from ptq.calibrate.hessian import InputStats
from ptq.formats.histogram import Histogram
from ptq.formats.scheme import Scheme
from ptq.methods.factorization import column_pivots
from ptq.methods.scaling import awq_scales, smoothing_scales
from ptq.model.attention import KV_SCALES
from ptq.model.call import multiply_inputs_from_now_on
from ptq.model.linears import is_norm, weight_of
from ptq.pipeline.job import BlockJob, Measurements, Solution, SolverConfig
from ptq.probing.folds import Fold, apply_fold
from ptq.probing.structure import SharedInput
from ptq.util.distributed import broadcast
from ptq.util.numbers import odd_stride

SEARCH_ROWS = {"cpu": 512, "cuda": 2048}  # rows err independently, so a sample of them ranks the candidates


def _scale_limit(fold: Fold, dtype: torch.dtype) -> float:
    if fold.offset:
        return 4.0  # (1 + w) loses precision as it shrinks
    if dtype == torch.float16:
        return 8.0  # it has little room either way
    return 64.0


def _sample_rows(job: BlockJob, layers: list[str]) -> Tensor:
    weights = [weight_of(job.block, name) for name in layers]
    stride = odd_stride(sum(map(len, weights)), SEARCH_ROWS[weights[0].device.type])
    return torch.cat([weight[index % stride :: stride] for index, weight in enumerate(weights)]).float()


def _scales_from_stats(
    weight: Tensor, stats: list[InputStats], fold: Fold, scheme: Scheme, config: SolverConfig
) -> Tensor:
    limit = _scale_limit(fold, config.stored_dtype)
    hessian = stats[0].hessian if len(stats) == 1 else torch.stack([each.hessian for each in stats]).sum(0)
    if config.method.scaling == "smooth":
        peaks = torch.stack([each.peaks for each in stats]).amax(0)
        inputs = peaks[None] if config.static_activations else torch.cat([each.sample for each in stats])
        mean_squares = hessian.diagonal() / sum(each.tokens for each in stats)
        return smoothing_scales(weight, peaks, mean_squares, inputs, fold.rows, limit)
    if config.method.gptq:
        return awq_scales(weight, column_pivots(hessian), None, fold.rows, config.spec_for(scheme), limit)
    return awq_scales(weight, hessian.diagonal(), hessian, fold.rows, config.spec_for(scheme), limit)


def _scales_from_histogram(weight: Tensor, histogram: Histogram, fold: Fold, config: SolverConfig) -> Tensor:
    typical_input = histogram.peaks if config.static_activations else histogram.mean_squares.sqrt()
    limit = _scale_limit(fold, config.stored_dtype)
    return smoothing_scales(weight, histogram.peaks, histogram.mean_squares, typical_input[None], fold.rows, limit)


def _choose_scales(
    job: BlockJob, fold: Fold, inputs: list[SharedInput], measured: Measurements, config: SolverConfig
) -> Tensor:
    layers = [name for shared in inputs for name in shared.layers]
    weight = _sample_rows(job, layers)
    coarsest = min((job.schemes[name] for name in layers), key=lambda scheme: scheme.weights.element.bits)
    if measured.stats:
        return _scales_from_stats(weight, [measured.stats[shared] for shared in inputs], fold, coarsest, config)
    histogram = Histogram.merge([measured.histograms[shared.name] for shared in inputs])
    return _scales_from_histogram(weight, histogram, fold, config)


def _would_outdate_kv_histogram(job: BlockJob, fold: Fold, config: SolverConfig) -> bool:
    """Scaling a matrix's rows in attention changes the values that are cached. Only text could measure them again."""
    if not (job.file_histograms and config.method.kv_calibrator) or is_norm(job.block.get_submodule(fold.producer)):
        return False
    attentions = [name.rpartition(".")[0] for name in job.file_histograms if name.endswith(KV_SCALES)]
    return any(fold.producer.startswith(f"{attention}.") for attention in attentions)


def _apply_folds(job: BlockJob, measured: Measurements, config: SolverConfig) -> dict[Fold, Tensor]:
    """Returns the scales of each fold that gains from any."""

    def saw_tokens(shared: SharedInput) -> bool:
        seen = measured.stats.get(shared) if measured.stats else measured.histograms[shared.name]
        return seen is not None and seen.tokens > 0

    input_of = {name: shared for shared in job.structure.inputs for name in shared.layers}
    applied = {}
    # Last first: a fold changes its producer's rows, which the folds before it then see.
    for fold in reversed(job.structure.folds):
        consumers = dict.fromkeys(input_of[name] for name in fold.consumers if name in input_of)
        inputs = [shared for shared in consumers if saw_tokens(shared)]
        if not inputs or _would_outdate_kv_histogram(job, fold, config):
            continue
        scales = broadcast(_choose_scales(job, fold, inputs, measured, config), fold.rows.device)
        if (scales != 1).any():
            applied[fold] = apply_fold(job.block, fold, scales, config.stored_dtype)
    return applied


def _give_gains(
    job: BlockJob, shared: SharedInput, measured: Measurements, config: SolverConfig, solution: Solution
) -> None:
    """Smooth an input by a multiplication of its own, as after a GELU, or a norm that also feeds the residual."""
    weight = weight_of(job.block, shared.name)
    alone = Fold("", 0.0, shared.layers, torch.arange(weight.shape[1], device=weight.device))
    scales = broadcast(_choose_scales(job, alone, [shared], measured, config), weight.device)
    if (scales == 1).all():
        return
    gains = (1 / scales).to(config.stored_dtype).float()
    for name in shared.layers:
        weight_of(job.block, name).div_(gains)
        multiply_inputs_from_now_on(job.block.get_submodule(name), gains)
        solution.input_gains[name] = gains
        measured.input_scales[name] = 1 / gains


def _round_as_stored(job: BlockJob, modules: set[str]) -> None:
    """So that later layers are solved against the norms and biases that will be saved."""
    to_quantize = {f"{name}.weight" for shared in job.structure.inputs for name in shared.layers}
    for name, value in job.block.named_parameters():
        if name.rpartition(".")[0] in modules and name not in to_quantize:
            value.copy_(value.to(job.stored_dtypes[name]))


def scale_channels(job: BlockJob, measured: Measurements, config: SolverConfig, solution: Solution) -> None:
    """Fold scales into the block, and into its statistics. Without Hessians, histograms are used."""
    for fold, scales in _apply_folds(job, measured, config).items():
        solution.changed_modules |= {fold.producer, *fold.consumers}
        measured.input_scales |= dict.fromkeys(fold.consumers, scales)
    _round_as_stored(job, solution.changed_modules)
    usable_folds = [fold for fold in job.structure.folds if not _would_outdate_kv_histogram(job, fold, config)]
    foldable = {name for fold in usable_folds for name in fold.consumers}
    for shared in job.structure.inputs:
        if config.exporter.holds_input_gains and config.method.scaling == "smooth" and shared.name not in foldable:
            _give_gains(job, shared, measured, config, solution)
            foldable.add(shared.name)
        input_scales = measured.input_scales.get(shared.name)
        if input_scales is None:
            reason = "scaling did not help" if shared.name in foldable else "nothing ahead of them can take a scale"
            solution.findings.add_fallback(f"not scaled, as {reason}", shared.layers)
        elif not measured.stats:
            measured.histograms[shared.name] = measured.histograms[shared.name].rescaled(input_scales)
        elif not config.method.track:
            measured.stats[shared].rescale(input_scales)
    if config.method.track:  # each stage is measured anew
        measured.stats.clear()
