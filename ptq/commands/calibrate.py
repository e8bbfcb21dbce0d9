"""`ptq calibrate`: one streamed pass that keeps a histogram of every layer's input."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ptq.calibrate.calibration_file import Calibration, is_calibration_file, write_calibration
from ptq.calibrate.observe import BlockRun, check_finite_histograms, observe_histograms
from ptq.data.dataset import Dataset, take_records
from ptq.data.examples import batch_examples
from ptq.export.replacing import check_output_file
from ptq.formats.histogram import Histogram, choose_threshold, squared_error
from ptq.formats.scheme import ELEMENTS, Grid
from ptq.model.attention import KV_SCALES, can_intercept, intercept_attention
from ptq.model.linears import block_linears, names_under
from ptq.model.loader import load_block, load_outside_blocks
from ptq.model.skeleton import Skeleton
from ptq.model.stacked_experts import with_experts_split
from ptq.model.stream import Stream, make_batches
from ptq.pipeline.sequences import gather_sequences
from ptq.planning.method import PERCENTILE, TextSize, activation_calibrator, calibration_samples, open_datasets
from ptq.planning.plan import open_original
from ptq.probing.tracer import BlockTracer
from ptq.probing.trial import check_streamable, try_model
from ptq.recipe import Recipe, sources_of
from ptq.report.histogram_plot import check_plottable, is_plot, plot_histograms
from ptq.sources.model_ref import ModelRef
from ptq.sources.source import Source
from ptq.tasks.task import Samples
from ptq.tasks.task_choice import choose_task
from ptq.util.devices import choose_device, tokens_per_batch
from ptq.util.files import link_chain
from ptq.util.messages import Notes, PtqError, progress
from ptq.util.torch_modes import quick_backends

PLOTTED_INPUTS = 12
MAX_SNR = 1e15  # for an input that rounds exactly


@torch.no_grad()
@quick_backends()
def collect(
    model: Any,
    output: str | Path | None = None,
    *,
    method: str | None = None,
    percentile: float | None = None,
    activations: str = "int8",
    plot: str | Path | None = None,
    dataset: Any = "self",
    datasets: Sequence[Any] = (),
    samples: int | None = None,
    seq_len: int | None = None,
    seed: int = 0,
    chat_options: dict[str, Any] | None = None,
    device: str = "auto",
    dtype: str = "auto",
    overwrite: bool = False,
    trust_remote_code: bool = False,
    revision: str | None = None,
    tokenizer: Any = None,
    base: str | Path | None = None,
) -> dict[str, Any]:
    """Write a calibration file. Returns what `ptq calibrate --json` prints, the worst layer first."""
    text = {"dataset": dataset, "datasets": datasets}
    given = take_records(text)
    recipe = Recipe(
        calibrator=method,
        percentile=percentile,
        activations=activations,
        **text,
        samples=samples,
        seq_len=seq_len,
        seed=seed,
        chat_options=chat_options or {},
        device=device,
        dtype=dtype,
        validate=False,
    )
    if activations not in ("int8", "fp8"):
        raise PtqError("The activations to calibrate for must be int8 or fp8.")
    if percentile is not None and method != "percentile" and not plot:
        raise PtqError("--percentile needs --method percentile.")
    name = model if isinstance(model, str | Path) else type(model).__name__
    path = Path(output or f"{Path(name).resolve().name}-calibration.safetensors").expanduser()
    check_output_file(path, is_calibration_file, overwrite)
    if plot:
        plot = Path(plot).expanduser()
        check_plottable(plot)
        check_output_file(plot, is_plot, overwrite)
    chosen_device = choose_device(device)
    ref = ModelRef(model, revision, trust_remote_code, tokenizer, base)
    skeleton = with_experts_split(open_original(ref, dtype, chosen_device))
    trial = try_model(skeleton, Notes())
    skeleton = replace(skeleton, kept=trial.kept)
    task = choose_task(skeleton, recipe.chat_options, trial.example_tokens)
    if obstacle := trial.streaming_obstacle or ("self" in sources_of(recipe) and task.need_of_data()):
        raise PtqError(obstacle)
    opened = open_datasets(recipe, given, task)
    source = skeleton.source
    _check_spares_inputs([path, Path(plot)] if plot else [path], source, opened.values())

    source.fetch()
    seq_len = task.seq_len(seq_len)
    samples = calibration_samples(recipe, task, block_linears(skeleton), seq_len, chosen_device)
    drawn = gather_sequences(task, recipe, opened, TextSize(samples, seq_len), chosen_device).calibration
    histograms, readers = _observe_model(skeleton, drawn, chosen_device)

    grid = Grid(ELEMENTS[activations], "tensor")
    method = method or activation_calibrator(skeleton)
    percentile = percentile or PERCENTILE
    thresholds = {
        name: choose_threshold(histogram, method, grid, percentile)
        for name, histogram in progress(histograms.items(), "Choosing thresholds")
    }
    calibration = Calibration(source.name, source.fingerprint(), method, percentile, histograms, thresholds, readers)
    write_calibration(path, calibration)
    inputs = _describe_inputs(calibration, grid)
    if plot:
        worst = [entry["layers"][0] for entry in inputs[:PLOTTED_INPUTS]]
        plot_histograms(Path(plot), {name: histograms[name] for name in worst}, grid, percentile)
    return {"output": str(path), "method": method, "type": activations, "tokens": drawn.token_count, "layers": inputs}


def _check_spares_inputs(outputs: Sequence[Path], source: Source, datasets: Iterable[Dataset]) -> None:
    inputs = source.paths().union(*(link_chain(dataset.path) for dataset in datasets))
    for path in outputs:
        if not inputs.isdisjoint(link_chain(path)):
            raise PtqError(f"{path} is part of the model or the dataset, which ptq never changes. Choose another name.")
    if len({path.resolve() for path in outputs}) < len(outputs):
        raise PtqError("-o and --plot name the same file. Choose another name for one.")


def _observe_model(
    skeleton: Skeleton, samples: Samples, device: torch.device
) -> tuple[dict[str, Histogram], dict[str, list[str]]]:
    """Each input's histogram, and the layers that read it."""
    load_outside_blocks(skeleton, device)
    check_streamable(skeleton, load_block(skeleton, 0, device), device)
    if skeleton.is_decoder and can_intercept(skeleton.model):
        intercept_attention(skeleton.model)
    tokens = tokens_per_batch(device)
    stream = Stream(
        skeleton, [*make_batches(samples.sequences, tokens), *batch_examples(samples.examples, tokens)], device
    )
    tracer = BlockTracer(skeleton, device, with_folds=False)
    linears = block_linears(skeleton)
    histograms = {}
    readers = {}
    for index in progress(range(skeleton.depth), "Observing"):
        prefix = skeleton.prefix(index)
        block = load_block(skeleton, index, device)
        inputs = tracer.trace_next(block, names_under(prefix, linears)).inputs
        block_histograms = observe_histograms(BlockRun(block, stream), inputs, advance=True)
        check_finite_histograms(prefix, block_histograms, skeleton.dtype)
        layers_of = {shared.name: shared.layers for shared in inputs}
        for name, histogram in block_histograms.items():
            histograms[prefix + name] = histogram.to("cpu")
            readers[prefix + name] = [prefix + layer for layer in layers_of.get(name, [name])]
    return histograms, readers


def _describe(histogram: Histogram, threshold: Tensor, grid: Grid) -> dict[str, float]:
    peaks = histogram.peaks
    clipped = 0.0
    if threshold < peaks.max():
        clipped = 1 - histogram.count_below(threshold).item() / histogram.counts.sum().item()
    signal = max(histogram.squares.sum().item(), 1e-300)
    noise = max(squared_error(histogram, threshold[None], grid).item(), signal / MAX_SNR, 1e-300)
    return {
        "min": histogram.low.min().item(),
        "max": histogram.high.max().item(),
        "threshold": threshold.item(),
        "clipped": clipped,
        "snr_db": 10 * math.log10(signal / noise),
        "outlier_ratio": (peaks.max() / peaks.median().clamp(min=1e-30)).item(),
    }


def _describe_inputs(calibration: Calibration, grid: Grid) -> list[dict[str, Any]]:
    inputs: list[dict[str, Any]] = []
    for name, histogram in calibration.histograms.items():
        if histogram.tokens and not name.endswith(KV_SCALES):
            figures = _describe(histogram, calibration.thresholds[name], grid)
            inputs.append({"layers": calibration.readers[name], **figures})
    return sorted(inputs, key=lambda entry: entry["snr_db"])
