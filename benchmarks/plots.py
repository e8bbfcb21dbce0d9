"""Draw the manual's plots from its tables.

usage: python benchmarks/plots.py
"""

from itertools import takewhile
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parent.parent / "docs"
STYLES = (("o", "#0072b2"), ("^", "#009e73"), ("x", "#d55e00"), ("s", "#cc79a7"))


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
            axes.annotate(row[0].split()[0], (size, loss), (4, 3), textcoords="offset points", size=7)
        axes.set(title=f"SmolLM2-1.7B on {('WikiText', 'code')[text]}", xlabel="File size, MB", yscale="log")
        axes.margins(x=0.1)
        axes.grid(alpha=0.25)
        axes.legend()
    figure.supylabel("KL, nats per token; lower is better", size=10)
    figure.savefig(DOCS / "gguf.png", dpi=110)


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
    plot_kernels()
