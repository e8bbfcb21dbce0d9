"""Stored scales for activations and for the KV cache, from histograms."""

from collections.abc import Mapping

from torch import Tensor

from ptq.formats.grid import QParams
from ptq.formats.histogram import Histogram
from ptq.formats.scales import LARGEST_NVFP4, scale_codec
from ptq.formats.scheme import FP8, KV_CACHE_GRID, Grid, Scheme
from ptq.formats.thresholds import choose_threshold, qparams_for_threshold
from ptq.model.attention import KV_SCALES, LATENT_SCALES
from ptq.model.structure import Stage
from ptq.pipeline.config import SolverConfig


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
