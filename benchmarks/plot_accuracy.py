"""Draw the table "By size" of docs/accuracy.md as docs/accuracy.png.

usage: python benchmarks/plot_accuracy.py
"""

from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parent.parent / "docs"
STYLES = (("o", "#0072b2"), ("^", "#009e73"), ("x", "#d55e00"))


def main() -> None:
    section = (DOCS / "accuracy.md").read_text().partition("## By size")[2].partition("\n## ")[0]
    lines = [line for line in section.splitlines() if line.startswith("| ")]
    header, *rows = ([cell.strip(" †").replace("`", "") for cell in line.split("|")[1:-1]] for line in lines)
    figure = Figure(figsize=(7.5, 4.4), layout="constrained")
    axes = figure.subplots()
    for column, (marker, colour) in enumerate(STYLES, start=2):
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


if __name__ == "__main__":
    main()
