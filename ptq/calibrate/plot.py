"""Histograms of magnitudes, with where each calibrator would cut them."""

from collections.abc import Mapping
from pathlib import Path

import torch

from ptq.calibrate.calibrators import threshold
from ptq.calibrate.histogram import Histogram
from ptq.errors import PtqError
from ptq.formats.scheme import Grid

LINES = {"minmax": ("#000000", "-"), "percentile": ("#e69f00", "-."), "mse": ("#0072b2", "--"), "kl": ("#cc79a7", ":")}
COLUMNS, OCTAVES = 3, 16


def check_plottable(path: Path) -> None:
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise PtqError(f"--plot writes .png, .svg or .pdf files, not {path.name}.")
    try:
        import matplotlib  # noqa: F401
    except ImportError as error:
        raise PtqError("--plot needs matplotlib. Run `pip install matplotlib`.") from error


def plot_histograms(path: Path, histograms: Mapping[str, Histogram], grid: Grid, percentile: float) -> None:
    from matplotlib.figure import Figure

    rows = -(-len(histograms) // COLUMNS)
    figure = Figure(figsize=(4 * COLUMNS, 2.4 * rows + 0.6), layout="constrained")
    for place, (name, histogram) in enumerate(histograms.items(), 1):
        axes = figure.add_subplot(rows, COLUMNS, place, xscale="log", yscale="log")
        edges = histogram.peaks.max().clamp(min=1e-20) * torch.linspace(-OCTAVES, 0.25, 131).exp2()
        axes.stairs(histogram.below(edges).diff().numpy(), edges.numpy(), fill=True, color="#c8c8c8")
        for calibrator, (colour, style) in LINES.items():
            limit = threshold(histogram, calibrator, grid, percentile).item()
            axes.axvline(limit, color=colour, linestyle=style, label=calibrator if place == 1 else None)
        axes.set_ylim(bottom=0.5)
        axes.set_title(name, fontsize=10, parse_math=False)
    figure.legend(loc="outside upper center", ncols=len(LINES), title=f"Thresholds for {grid.element.name}")
    figure.supxlabel("Magnitude of the layer's input")
    figure.supylabel("Values")
    figure.savefig(path)
