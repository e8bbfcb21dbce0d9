"""Several results of one model, side by side: their table, their plot, and which to pick. No torch here."""

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from ptq.report.phrases import Result, is_fit_to_serve, loss_label, mean_loss
from ptq.util.numbers import counted, format_memory, format_size

KEPT_KEYS = ("bytes", "serving", "validation", "verdict", "caveats", "passed", "commands")
GOOD_VERDICTS = ("nearly lossless", "small loss")
SMALLEST_KL = 1e-5  # that the plot shows
PLAIN_FILE = re.compile(r"\w[\w.+-]*")

Variant = dict[str, Any]


def variant_of(result: Result, weights: str | None, subfolder: str | None = None) -> Variant:
    """Of a run's result, or of a plan. Its commands are for the folder that holds all variants."""
    variant = {"weights": weights or "mixed", "file": subfolder or result["file"]}
    variant |= {key: result[key] for key in KEPT_KEYS if key in result}
    folder = f"FOLDER/{subfolder}" if subfolder else "FOLDER"
    variant["commands"] = [
        command | {"words": [re.sub("^FOLDER", folder, word) for word in command["words"]]}
        for command in result["commands"]
    ]
    return variant


def recorded_variants(record: Result) -> list[Variant]:
    """Without any that an edit has spoiled."""
    found = []
    for each in record["variants"] if isinstance(record.get("variants"), list) else []:
        try:
            table([each])
            caveats([each])
            if each.keys() >= {*KEPT_KEYS, "weights", "request"} and PLAIN_FILE.fullmatch(each["file"] or "none"):
                found.append(each)
        except (KeyError, TypeError, ValueError, AttributeError):
            continue
    return found


def by_size(variants: Sequence[Variant]) -> list[Variant]:
    return sorted(variants, key=lambda each: -each["bytes"])


def _memory(variant: Variant) -> str:
    """Only a decoder has a cache to count."""
    return format_memory(variant["serving"]["total_bytes"] if variant["serving"] else variant["bytes"])


def table(variants: Sequence[Variant]) -> list[list[str]]:
    scored = next((each["validation"] for each in variants if each.get("validation")), None)
    context = (variants[0]["serving"] or {}).get("context")
    heading = ["File", "Size", *([f"Memory for {counted(context, 'token')}"] if context else [])]
    rows = [[*heading, *([loss_label(scored), "Verdict"] if scored else [])]]
    for each in by_size(variants):
        row = [each["file"], format_size(each["bytes"])]
        if context:
            own_context = each["serving"]["context"]
            row.append(_memory(each) + ("" if own_context == context else f" for {own_context:,}"))
        if scored:
            row += [mean_loss(each["validation"]), each["verdict"]] if each.get("validation") else ["", ""]
        rows.append(row)
    return rows


def pick(variants: Sequence[Variant]) -> Variant:
    """The smallest that loses little, or else the largest."""
    good = [each for each in by_size(variants) if each["verdict"] in GOOD_VERDICTS and each["passed"]]
    return good[-1] if good else by_size(variants)[0]


def advice(variants: Sequence[Variant]) -> list[str]:
    chosen = pick(variants)
    if chosen["verdict"] not in GOOD_VERDICTS:
        lines = ["Take the largest that fits your memory."]
    else:
        lines = [f"Take {chosen['file']} if you have {_memory(chosen)}: it is the smallest that loses little."]
        lines += ["With less memory, take the largest that fits."] * (chosen is not by_size(variants)[-1])
    if unfit := [each["file"] for each in variants if not is_fit_to_serve(each)]:
        lines.append(f"Do not serve {' or '.join(unfit)}.")
    return lines


def caveats(variants: Sequence[Variant]) -> list[str]:
    """Each once, with the files that it is about unless it is about all."""
    files: dict[str, list[str]] = {}
    for each in by_size(variants):
        for caveat in each["caveats"]:
            files.setdefault(caveat, []).append(each["file"])
    return [text if len(own) == len(variants) else f"{', '.join(own)}: {text}" for text, own in files.items()]


class Plot(NamedTuple):
    """Positions go from 0 to 1."""

    points: list[tuple[float, float, str]]
    sizes: list[tuple[float, str]]  # the ticks
    losses: list[tuple[float, str]]


def plot(variants: Sequence[Variant]) -> Plot | None:
    scored = [each for each in by_size(variants) if "kl" in (each["validation"] or {})]
    if len(scored) < 2:
        return None
    powers = [math.log10(max(each["validation"]["kl"], SMALLEST_KL)) for each in scored]
    lowest = math.floor(min(powers))
    decades = math.floor(max(powers)) + 1 - lowest
    left, right = 0.9 * scored[-1]["bytes"], 1.1 * scored[0]["bytes"]
    points = [
        ((each["bytes"] - left) / (right - left), (power - lowest) / decades, each["weights"].upper())
        for each, power in zip(scored, powers, strict=True)
    ]
    sizes = [(step / 4, format_size(left + step / 4 * (right - left))) for step in range(5)]
    return Plot(points, sizes, [(step / decades, f"{10.0 ** (lowest + step):g}") for step in range(decades + 1)])
