"""A record or a comparison as one HTML page, with no script and nothing to fetch. The templates escape all text."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined

from ptq.planning.breakdown import without_numbers
from ptq.report import phrases
from ptq.runtime.diagnosis import Evidence

AXIS_STEPS = (1, 1.5, 2, 3, 4, 5, 6, 8, 10)
BLOCK_LABELS = 6
HEAD_BYTES = 1024


class Point(NamedTuple):
    error: float
    label: str


def _points_by_kind(layers: Mapping[str, Mapping[str, Any]], blocks_name: str) -> dict[str, dict[int, Point]]:
    """For each kind of layer, a point for each block. Of experts, the worst stands for all."""
    kinds: dict[str, dict[int, Point]] = defaultdict(dict)
    for name, layer in layers.items():
        if not name.startswith(f"{blocks_name}."):
            continue
        number, _, inner_name = name.removeprefix(f"{blocks_name}.").partition(".")
        error = layer["error"] ** 0.5
        point = Point(error, f"{name}, {layer['type']}: {error:.2%}")
        points = kinds[without_numbers(inner_name)]
        points[int(number)] = max(point, points.get(int(number), point))
    return kinds


def _axis_top(largest: float) -> float:
    """A round number at or above `largest`."""
    largest = max(largest, 1e-6)
    unit = 10 ** math.floor(math.log10(largest))
    return next(step * unit for step in AXIS_STEPS if step * unit >= largest)


def _render(template: str, **values: Any) -> str:
    environment = Environment(
        loader=PackageLoader("ptq.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.globals |= {"phrases": phrases, "axis_top": _axis_top}
    return environment.get_template(template).render(**values)


def render_report(title: str, record: Mapping[str, Any], blocks_name: str, evidence: Evidence | None) -> str:
    plots = _points_by_kind(record["layers"], blocks_name)
    depth = 1 + max(max(points) for points in plots.values())
    largest_error = max(point.error for points in plots.values() for point in points.values())
    return _render(
        "report.html.jinja",
        title=title,
        result=record["result"],
        remedy=phrases.remedy_lines(record["result"], "MODEL", "."),
        settings=phrases.used_settings(record) | record["software"],
        evidence=evidence,
        plots=plots,
        depth=depth,
        labelled_blocks=range(0, depth, math.ceil(depth / BLOCK_LABELS)),
        top=_axis_top(largest_error),
    )


def render_comparison(result: Mapping[str, Any], evidence: Sequence[Evidence]) -> str:
    """`evidence` is for each of the result's candidates."""
    candidates = result["candidates"]
    largest = max(candidate["bytes"] for candidate in candidates)
    unit, unit_name = (1e9, "GB") if largest >= 1e9 else (1e6, "MB")
    return _render(
        "comparison.html.jinja",
        result=result,
        evidence=evidence,
        sizes=[candidate["bytes"] / unit for candidate in candidates],
        unit=unit_name,
    )


def is_comparison(path: Path) -> bool:
    """Whether `render_comparison` made the file."""
    with path.open("rb") as file:
        return b"<title>Candidates for " in file.read(HEAD_BYTES)
