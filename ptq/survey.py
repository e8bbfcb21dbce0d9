"""`ptq calibrate`: one streamed pass that keeps a histogram of every layer's input."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ptq.calibrate.calibrators import squared_error, threshold
from ptq.calibrate.file import Calibration, fingerprint, write_calibration
from ptq.calibrate.histogram import Histogram
from ptq.calibrate.observe import check_finite, observe_histograms
from ptq.calibrate.plot import check_plottable, plot_histograms
from ptq.calibrate.rows import gather_rows
from ptq.errors import PtqError
from ptq.formats.scheme import ELEMENTS, Grid
from ptq.model.attention import SCALES, can_intercept, intercept_attention
from ptq.model.loader import load_block, load_outside
from ptq.model.placement import tokens_per_batch, without_cudnn_attention
from ptq.model.skeleton import Skeleton, window_length
from ptq.model.stream import Stream, batched
from ptq.model.structure import Surveyor
from ptq.plan import SEQ_LEN, default_samples, open_original
from ptq.planning.layers import block_linears, layers_under
from ptq.planning.presets import PERCENTILE
from ptq.progress import progress
from ptq.recipe import Recipe

PLOTTED = 12


def _observe_model(
    skeleton: Skeleton, rows: Sequence[Tensor], device: torch.device
) -> tuple[dict[str, Histogram], dict[str, list[str]]]:
    load_outside(skeleton, device)
    if can_intercept(skeleton.model):
        intercept_attention(skeleton.model)
    stream = Stream(skeleton, batched(rows, tokens_per_batch(device)), device)
    surveyor, linears = Surveyor(skeleton, device, with_folds=False), block_linears(skeleton)
    histograms, readers = {}, {}
    for index in progress(range(len(skeleton.blocks)), "Observing"):
        block, prefix = load_block(skeleton, index, device), skeleton.prefix(index)
        groups = surveyor.next_block(block, layers_under(prefix, linears)).groups
        found = observe_histograms(block, stream, groups, advance=True)
        check_finite(prefix, {name: histogram.squares for name, histogram in found.items()}, skeleton)
        members = {group.layers[0]: group.layers for group in groups}
        for name, histogram in found.items():
            histograms[prefix + name] = histogram.to("cpu")
            readers[prefix + name] = [prefix + layer for layer in members.get(name, [name])]
    return histograms, readers


def _describe(histogram: Histogram, limit: Tensor, grid: Grid) -> dict[str, float]:
    count, signal = histogram.counts.sum().item(), histogram.squares.sum().item()
    noise, peaks = squared_error(histogram, limit[None], grid).item(), histogram.peaks
    return {
        "min": histogram.low.min().item(),
        "max": histogram.high.max().item(),
        "threshold": limit.item(),
        "clipped": 0.0 if limit >= peaks.max() else 1 - histogram.below(limit).item() / count,
        "snr_db": 10 * math.log10(max(signal, 1e-300) / max(noise, 1e-15 * signal, 1e-300)),
        "outlier_ratio": (peaks.max() / peaks.median().clamp(min=1e-30)).item(),
    }


@torch.no_grad()
@without_cudnn_attention()
def collect(
    model: str | Path,
    output: str | Path | None = None,
    *,
    method: str = "mse",
    percentile: float | None = None,
    activations: str = "int8",
    plot: str | Path | None = None,
    dataset: str = "self",
    samples: int | None = None,
    seq_len: int | None = None,
    seed: int = 0,
    chat_options: dict[str, Any] | None = None,
    device: str = "auto",
    dtype: str = "auto",
    overwrite: bool = False,
    trust_remote_code: bool = False,
) -> dict[str, Any]:
    """Write a calibration file. Returns what `ptq calibrate --json` prints, the worst layer first."""
    recipe = Recipe(
        calibrator=method, percentile=percentile, activations=activations, dataset=dataset, samples=samples,
        seq_len=seq_len, seed=seed, chat_options=chat_options or {}, device=device, dtype=dtype, validate=False,
    )  # fmt: skip
    if activations not in ("int8", "fp8"):
        raise PtqError("The grid to calibrate for must be int8 or fp8.")
    if percentile is not None and method != "percentile" and not plot:
        raise PtqError("--percentile needs --method percentile.")
    path = Path(output or f"{Path(model).resolve().name}-calibration.safetensors")
    for target in (path, *([Path(plot)] if plot else [])):
        if target.is_dir() or not os.access(target.parent, os.W_OK):
            raise PtqError(f"Cannot write {target}. Name a file in a folder that exists and is writable.")
        if target.exists() and not overwrite:
            raise PtqError(f"{target} exists. Choose another name, or pass --overwrite.")
    if plot:
        check_plottable(Path(plot))
    skeleton, place = open_original(model, recipe, trust_remote_code)
    if path.resolve() in {file.resolve() for file in skeleton.source.files.values()}:
        raise PtqError(f"{path} holds the model's weights, which ptq never changes. Choose another name.")
    skeleton.source.fetch()
    length = window_length(skeleton, seq_len, SEQ_LEN)
    count = samples or default_samples(block_linears(skeleton), length)
    rows, _ = gather_rows(skeleton, recipe, count, length, place, trust_remote_code)
    histograms, readers = _observe_model(skeleton, rows, place)

    grid, share = Grid(ELEMENTS[activations], "tensor"), percentile or PERCENTILE
    thresholds = {
        name: threshold(histogram, method, grid, share)
        for name, histogram in progress(histograms.items(), "Choosing thresholds")
    }
    write_calibration(
        path, Calibration(str(model), fingerprint(skeleton), method, share, histograms, thresholds, readers)
    )
    layers: list[dict[str, Any]] = [
        {"layers": readers[name], **_describe(histogram, thresholds[name], grid)}
        for name, histogram in histograms.items()
        if histogram.tokens and not name.endswith(SCALES)
    ]
    layers.sort(key=lambda layer: layer["snr_db"])
    if plot:
        worst = [layer["layers"][0] for layer in layers[:PLOTTED]]
        plot_histograms(Path(plot), {name: histograms[name] for name in worst}, grid, share)
    tokens = sum(map(len, rows))
    return {"output": str(path), "method": method, "type": activations, "tokens": tokens, "layers": layers}
