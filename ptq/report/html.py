"""A run's record as one HTML page, with no script and nothing to fetch. The template escapes all text."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined

from ptq.planning.breakdown import without_numbers
from ptq.report import phrases

AXIS_STEPS = (1, 1.5, 2, 3, 4, 5, 6, 8, 10)
BLOCK_LABELS = 6
GPTQ_SETTINGS = ("track", "act_order")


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


def render_report(title: str, record: Mapping[str, Any], blocks_name: str) -> str:
    plots = _points_by_kind(record["layers"], blocks_name)
    depth = 1 + max(max(points) for points in plots.values())
    largest_error = max(point.error for points in plots.values() for point in points.values())
    settings = {name: value for name, value in record["recipe"].items() if value not in (None, (), {})}
    if record["recipe"]["damp"] is None:  # the run did not use GPTQ
        settings = {name: value for name, value in settings.items() if name not in GPTQ_SETTINGS}
    environment = Environment(
        loader=PackageLoader("ptq.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    return environment.get_template("report.html.jinja").render(
        title=title,
        result=record["result"],
        settings=settings | record["software"],
        phrases=phrases,
        plots=plots,
        depth=depth,
        labelled_blocks=range(0, depth, math.ceil(depth / BLOCK_LABELS)),
        top=_axis_top(largest_error),
    )
