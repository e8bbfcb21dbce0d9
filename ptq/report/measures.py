"""The figures of a model that is scored example by example, in words. No torch here."""

from collections.abc import Mapping, Sequence
from typing import Any

Figures = Mapping[str, Any]

# By key, a label and a format. A task has some of them, and the first two of those make its headline.
MEASURES = {
    "cosine": ("Cosine with the original", "{:.4f}"),
    "neighbour_overlap": ("Nearest neighbours kept", "{:.1%}"),
    "lowest_cosine": ("Lowest cosine", "{:.4f}"),
    "order_agreement": ("Pairs in the same order", "{:.1%}"),
    "score_error": ("Score error over spread", "{:.1%}"),
    "top_agreement": ("Same best passage", "{:.1%}"),
    "kl": ("KL", "{:.4f}"),
    "rare_label_agreement": ("Same label, apart from the commonest", "{:.1%}"),
    "label_agreement": ("Same label", "{:.1%}"),
    "word_error_rate": ("Words that differ", "{:.1%}"),
    "identical_share": ("Identical outputs", "{:.1%}"),
    "top1_agreement": ("Top token agrees", "{:.1%}"),
}
HEADLINE = 2


def is_by_example(scores: Figures) -> bool:
    return "examples" in scores


def measure_rows(scores: Figures) -> list[tuple[str, str]]:
    return [(label, form.format(scores[key])) for key, (label, form) in MEASURES.items() if scores.get(key) is not None]


def measure_summary(scores: Figures) -> str:
    """Part of a sentence."""
    rows = measure_rows(scores)[:HEADLINE]
    return ", ".join(f"{label if label.isupper() else label.lower()} {value}" for label, value in rows)


def measure_table(heading: Sequence[str], rows: Sequence[tuple[Sequence[str], Figures]]) -> list[list[str]]:
    """Each row has its first cells, and then its figures."""
    values = [dict(measure_rows(scores)) for _, scores in rows]
    labels = [label for label, _ in MEASURES.values() if any(label in each for each in values)]
    lines = [[*cells, *(own.get(label, "") for label in labels)] for (cells, _), own in zip(rows, values, strict=True)]
    return [[*heading, *labels], *lines]
