"""Histograms of magnitudes, with where each calibrator would cut them."""

from collections.abc import Mapping
from pathlib import Path

import torch

from ptq.formats.histogram import Histogram, choose_threshold
from ptq.formats.scheme import Grid
from ptq.util.files import atomic_write
from ptq.util.messages import PtqError, require
from ptq.util.numbers import ceil_div

LINE_STYLES = {
    "minmax": ("#000000", "-"),
    "percentile": ("#e69f00", "-."),
    "mse": ("#0072b2", "--"),
    "kl": ("#cc79a7", ":"),
}
COLUMNS = 3
OCTAVES = 16  # below the peak


def check_plottable(path: Path) -> None:
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise PtqError(f"--plot writes .png, .svg or .pdf files, not {path.name}.")
    require("matplotlib", "--plot")


def plot_histograms(path: Path, histograms: Mapping[str, Histogram], grid: Grid, percentile: float) -> None:
    from matplotlib.figure import Figure

    rows = ceil_div(len(histograms), COLUMNS)
    figure = Figure(figsize=(4 * COLUMNS, 2.4 * rows + 0.6), layout="constrained")
    for number, (name, histogram) in enumerate(histograms.items(), 1):
        axes = figure.add_subplot(rows, COLUMNS, number, xscale="log", yscale="log")
        edges = histogram.peaks.max().clamp(min=1e-20) * torch.linspace(-OCTAVES, 0.25, 131).exp2()
        axes.stairs(histogram.count_below(edges).diff().numpy(), edges.numpy(), fill=True, color="#c8c8c8")
        for calibrator, (colour, style) in LINE_STYLES.items():
            threshold = choose_threshold(histogram, calibrator, grid, percentile).item()
            axes.axvline(threshold, color=colour, linestyle=style, label=calibrator if number == 1 else None)
        axes.set_ylim(bottom=0.5)
        axes.set_title(name, fontsize=10, parse_math=False)
    figure.legend(loc="outside upper center", ncols=len(LINE_STYLES), title=f"Thresholds for {grid.element.name}")
    figure.supxlabel("Magnitude of the layer's input")
    figure.supylabel("Values")
    with atomic_write(path) as temporary:
        figure.savefig(temporary, format=path.suffix[1:].lower())


def is_plot(path: Path) -> bool:
    """Matplotlib signs what it draws."""
    return b"atplotlib" in path.read_bytes()
