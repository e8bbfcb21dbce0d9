"""AWQ and smoothing for one block: choose scales for each fold, and apply them."""

from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from ptq.formats.histogram import Histogram
from ptq.methods.factorization import column_pivots
from ptq.methods.scaling import INPUT_POWERS, awq_scales, smoothing_scales
from ptq.model.attention import KV_SCALES
from ptq.model.call import multiply_inputs_from_now_on
from ptq.model.linears import is_norm, weight_of
from ptq.pipeline.job import BlockJob, Measurements, Solution, SolverConfig
from ptq.probing.folds import Fold, apply_fold
from ptq.probing.structure import SharedInput
from ptq.util.devices import stacked
from ptq.util.distributed import broadcast
from ptq.util.numbers import batched, odd_stride

SEARCH_ROWS = {"cpu": 512, "cuda": 2048}  # rows err independently, so a sample of them ranks the candidates


def _scale_limit(fold: Fold, dtype: torch.dtype) -> float:
    if fold.offset:
        return 4.0  # (1 + w) loses precision as it shrinks
    if dtype == torch.float16:
        return 8.0  # it has little room either way
    return 64.0


class _Site(NamedTuple):
    """A fold, with those of its consumers' inputs that were measured."""

    fold: Fold
    inputs: list[SharedInput]

    @property
    def layers(self) -> list[str]:
        return [name for shared in self.inputs for name in shared.layers]


def _sample_rows(job: BlockJob, site: _Site) -> Tensor:
    weights = [weight_of(job.block, name) for name in site.layers]
    stride = odd_stride(sum(map(len, weights)), SEARCH_ROWS[weights[0].device.type])
    return torch.cat([weight[index % stride :: stride] for index, weight in enumerate(weights)])


def _hessian(site: _Site, measured: Measurements) -> Tensor:
    return reduce(torch.add, [measured.stats[shared].hessian for shared in site.inputs])


def _awq_scales(job: BlockJob, sites: Sequence[_Site], measured: Measurements, config: SolverConfig) -> Tensor:
    fold = sites[0].fold
    weight = stacked([_sample_rows(job, site) for site in sites]).float()
    hessian = stacked([_hessian(site, measured) for site in sites])
    coarsest = min((job.schemes[name] for name in sites[0].layers), key=lambda scheme: scheme.weights.element.bits)
    settings = (fold.rows, config.spec_for(coarsest), _scale_limit(fold, config.stored_dtype))
    if config.method.gptq:
        return awq_scales(weight, column_pivots(hessian), None, *settings)
    return awq_scales(weight, hessian.diagonal(dim1=1, dim2=2), hessian, *settings)


def _smoothing_scales(job: BlockJob, site: _Site, measured: Measurements, config: SolverConfig) -> Tensor:
    if measured.stats:
        stats = [measured.stats[shared] for shared in site.inputs]
        peaks = torch.stack([each.peaks for each in stats]).amax(0)
        mean_squares = _hessian(site, measured).diagonal() / sum(each.tokens for each in stats)
        inputs = peaks[None] if config.static_activations else torch.cat([each.sample for each in stats])
    else:
        histogram = Histogram.merge([measured.histograms[shared.name] for shared in site.inputs])
        peaks, mean_squares = histogram.peaks, histogram.mean_squares
        inputs = (peaks if config.static_activations else mean_squares.sqrt())[None]
    limit = _scale_limit(site.fold, config.stored_dtype)
    return smoothing_scales(_sample_rows(job, site).float(), peaks, mean_squares, inputs, site.fold.rows, limit)


def _choose_scales(job: BlockJob, sites: Sequence[_Site], measured: Measurements, config: SolverConfig) -> Tensor:
    """For sites that are alike. All ranks get those of the first."""
    if config.method.scaling == "awq":
        scales = _awq_scales(job, sites, measured, config)
    else:
        scales = torch.stack([_smoothing_scales(job, site, measured, config) for site in sites])
    return broadcast(scales, scales.device)


def _in_batches(job: BlockJob, sites: Sequence[_Site], config: SolverConfig) -> Iterator[list[_Site]]:
    """The folds within experts are alike, and share their `rows`. One at a time, they would leave a GPU idle."""
    for _, alike in groupby(sites, key=lambda site: id(site.fold.rows)):
        group = list(alike)
        trial_weights = len(INPUT_POWERS) * weight_of(job.block, group[0].layers[0]).numel()
        size = max(1, config.weights_at_once // trial_weights)
        yield from batched(group, size)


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
    sites = []
    # Last first: a fold changes its producer's rows, which the folds before it then see.
    for fold in reversed(job.structure.folds):
        consumers = dict.fromkeys(input_of[name] for name in fold.consumers if name in input_of)
        inputs = [shared for shared in consumers if saw_tokens(shared)]
        if inputs and not _would_outdate_kv_histogram(job, fold, config):
            sites.append(_Site(fold, inputs))
    applied = {}
    for batch in _in_batches(job, sites, config):
        chosen = _choose_scales(job, batch, measured, config)
        for (fold, _), scales, helps in zip(batch, chosen, (chosen != 1).any(1).tolist(), strict=True):
            if helps:
                applied[fold] = apply_fold(job.block, fold, scales, config.stored_dtype)
    return applied


def _give_gains(
    job: BlockJob, shared: SharedInput, measured: Measurements, config: SolverConfig, solution: Solution
) -> None:
    """Smooth an input by a multiplication of its own, as after a GELU, or a norm that also feeds the residual."""
    weight = weight_of(job.block, shared.name)
    alone = Fold("", 0.0, shared.layers, torch.arange(weight.shape[1], device=weight.device))
    (scales,) = _choose_scales(job, [_Site(alone, [shared])], measured, config)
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
