"""Draw the manual's plots from its tables.

usage: python benchmarks/plots.py
"""

from itertools import takewhile
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

DOCS = Path(__file__).parent.parent / "docs"
STYLES = (("o", "#0072b2"), ("^", "#009e73"), ("x", "#d55e00"), ("s", "#cc79a7"))
FORMAT_COLOURS = {"trellis": "#0072b2", "GGUF": "#d55e00", "integers": "#009e73"}
PARAMETERS = 1_711_376_384  # of SmolLM2-1.7B
SCALE_BITS = 16 / 128  # of its integers, for each weight


def first_table(page: str, heading: str) -> list[list[str]]:
    section = (DOCS / page).read_text().partition(f"## {heading}")[2]
    lines = takewhile(bool, section[section.index("\n| ") + 1 :].splitlines())
    return [[cell.strip().replace("`", "") for cell in line.split("|")[1:-1]] for line in lines if "---" not in line]


def plot_accuracy() -> None:
    header, *rows = first_table("accuracy.md", "By size")
    figure = Figure(figsize=(7.5, 4.4), layout="constrained")
    axes = figure.subplots()
    for column, (marker, colour) in enumerate(STYLES[:3], start=2):
        points = [(float(row[1]), float(row[column].split()[0])) for row in rows if row[column]]
        axes.scatter(*zip(*points, strict=True), marker=marker, color=colour, label=header[column])
    for name, bits, ours, *_ in rows:
        point = float(bits), float(ours.split()[0])
        axes.annotate(name, point, (-7, -3), textcoords="offset points", ha="right", size=8)
    axes.set(xlabel="Bits per weight, with scales", ylabel="KL, nats per token", yscale="log", xlim=(0, 9))
    axes.set_title("SmolLM2-135M on WikiText-2; lower is better")
    axes.grid(alpha=0.25)
    axes.legend()
    figure.savefig(DOCS / "accuracy.png", dpi=110)


def plot_gguf() -> None:
    header, *rows = first_table("gguf.md", "Accuracy")
    sizes = [float(row[1]) for row in rows]
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    for text, axes in enumerate(figure.subplots(1, 2, sharey=True)):
        for column, (marker, colour) in zip((2, 3), STYLES[::2], strict=True):
            losses = [float(row[column].split("/")[text]) for row in rows]
            axes.plot(sizes, losses, marker=marker, color=colour, label=header[column])
        for row, size, loss in zip(rows, sizes, losses, strict=True):
            axes.annotate(row[0], (size, loss), (4, 3), textcoords="offset points", size=7)
        axes.set(title=f"SmolLM2-1.7B on {('WikiText', 'code')[text]}", xlabel="File size, MB", yscale="log")
        axes.margins(x=0.1)
        axes.grid(alpha=0.25)
        axes.legend()
    figure.supylabel("KL, nats per token; lower is better", size=10)
    figure.savefig(DOCS / "gguf.png", dpi=110)


def _curves() -> dict[str, list[tuple[float, str]]]:
    """By name, each point's bits per weight and its cell."""
    curves = {}
    header, *rows = first_table("exl3.md", "Accuracy")
    for column, tool in enumerate(header[1:], 1):
        curves[f"{tool}, trellis"] = [(float(row[0]), row[column]) for row in rows if row[column]]
    header, *rows = first_table("gguf.md", "Accuracy")
    for column in (2, 3):
        curves[f"{header[column]}, GGUF"] = [(8e6 * float(row[1]) / PARAMETERS, row[column]) for row in rows]
    header, *rows = first_table("accuracy.md", "A larger model")
    widths = [float(cell.split()[0]) + SCALE_BITS for cell in header[1:]]
    for tool, *cells in rows:
        if tool in ("ptq", "auto-round"):
            curves[f"{tool}, integers"] = [point for point in zip(widths, cells, strict=True) if "/" in point[1]]
    return curves


def plot_formats() -> None:
    figure = Figure(figsize=(9, 4), layout="constrained")
    for text, axes in enumerate(figure.subplots(1, 2, sharey=True)):
        for name, points in _curves().items():
            tool, kind = name.split(", ")
            style: dict[str, Any] = (
                {"marker": "o", "linestyle": "-"} if tool == "ptq" else {"marker": "x", "linestyle": "--"}
            )
            losses = [float(cell.split("/")[text]) for _, cell in points]
            axes.plot([bits for bits, _ in points], losses, color=FORMAT_COLOURS[kind], label=name, **style)
        axes.set(title=f"SmolLM2-1.7B on {('WikiText', 'code')[text]}", yscale="log")
        axes.grid(alpha=0.25)
    axes.legend()
    figure.supxlabel("Bits per quantized weight. Only in GGUF is the head one of those.", size=10)
    figure.supylabel("KL, nats per token; lower is better", size=10)
    figure.savefig(DOCS / "formats.png", dpi=110)


def plot_kernels() -> None:
    (_, *tokens), (_, *dense), *rows = first_table("kernels.md", "Speed")
    figure = Figure(figsize=(7.5, 3.6), layout="constrained")
    axes = figure.subplots()
    for (name, *times), (marker, colour) in zip(rows, STYLES, strict=True):
        cells = zip(tokens, dense, times, strict=True)
        points = [(int(count), float(bf16) / float(time)) for count, bf16, time in cells if time]
        axes.plot(*zip(*points, strict=True), marker=marker, color=colour, label=name)
    axes.axhline(1, color="grey", linewidth=0.8)
    axes.set(xscale="log", xlabel="Tokens", ylabel="Speed-up over bf16", ylim=(0, 3.6), title="W4A16 on an H100")
    axes.set_xticks(list(map(int, tokens)), tokens)
    axes.minorticks_off()
    axes.legend()
    figure.savefig(DOCS / "kernels.png", dpi=110)


if __name__ == "__main__":
    plot_accuracy()
    plot_gguf()
    plot_formats()
    plot_kernels()
