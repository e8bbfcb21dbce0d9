"""A run's record as one HTML page, with no script and nothing to fetch. All text passes through `_tag`."""

import math
from collections.abc import Iterable, Mapping
from html import escape
from typing import Any

from ptq.display import figures, runtime_lines, verdict_line
from ptq.planning.forecast import kind_of

WIDTH, HEIGHT, LEFT, BOTTOM, MARGIN = 290, 170, 44, 24, 10
STYLE = """
:root { color-scheme: light dark; --line: #8884; --mark: #2b7bba; --tint: #8881 }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 62em; margin: 2em auto; padding: 0 1em }
h1, li, td, details { overflow-wrap: anywhere }
h1 { margin-bottom: 0 } h2 { font-size: 1.15em; margin: 1.4em 0 .4em }
.verdict { padding: .6em 1em; border-left: 5px solid var(--mark); background: var(--tint); font-size: 1.1em }
.bad { border-color: #d1495b }
.columns { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(24em, 100%), 1fr)); gap: 0 3em }
.plots { display: grid; grid-template-columns: repeat(auto-fill, minmax(14em, 1fr)); gap: .6em }
table { border-collapse: collapse; width: 100% } td { border-top: 1px solid var(--line); padding: .2em 0 }
td + td { text-align: right; padding-left: 1em; font-variant-numeric: tabular-nums }
ul { padding-left: 1.2em; margin: 0 } figure { margin: 0 } figcaption { font-size: .85em; text-align: center }
svg text { font-size: 12px; fill: currentColor } svg line { stroke: var(--line) }
circle { fill: var(--mark) } polyline { fill: none; stroke: var(--mark); opacity: .4 }
"""


class Markup(str):
    """Text that is HTML already."""


def _tag(name: str, *children: object, **attributes: object) -> Markup:
    pairs = "".join(f' {key.rstrip("_").replace("_", "-")}="{escape(str(v))}"' for key, v in attributes.items())
    inside = "".join(child if isinstance(child, Markup) else escape(str(child)) for child in children)
    return Markup(f"<{name}{pairs}>{inside}</{name}>")


def _table(rows: Iterable[tuple[str, object]]) -> Markup:
    return _tag("table", *(_tag("tr", *(_tag("td", cell) for cell in row)) for row in rows))


def _section(title: str, *children: object) -> Markup:
    return _tag("section", _tag("h2", title), *children)


def _plot(title: str, points: Mapping[int, tuple[float, str]], depth: int, top: float) -> Markup:
    """`points` maps a block to its error and a label."""

    def x(block: int) -> float:
        return round(LEFT + (WIDTH - LEFT - MARGIN) * (block + 0.5) / depth, 1)

    def y(error: float) -> float:
        return round(HEIGHT - BOTTOM - (HEIGHT - BOTTOM - MARGIN) * error / top, 1)

    parts = []
    for level in (0, top / 2, top):
        parts.append(_tag("line", x1=LEFT, x2=WIDTH - MARGIN, y1=y(level), y2=y(level)))
        parts.append(_tag("text", f"{100 * level:.3g}%", x=LEFT - 4, y=y(level) + 4, text_anchor="end"))
    for block in range(0, depth, math.ceil(depth / 6)):
        parts.append(_tag("text", block, x=x(block), y=HEIGHT - 8, text_anchor="middle"))
    parts.append(_tag("polyline", points=" ".join(f"{x(block)},{y(error)}" for block, (error, _) in points.items())))
    parts += [_tag("circle", _tag("title", label), cx=x(b), cy=y(error), r=3) for b, (error, label) in points.items()]
    picture = _tag("svg", *parts, viewBox=f"0 0 {WIDTH} {HEIGHT}", role="img", aria_label=f"Error of {title} by block")
    return _tag("figure", _tag("figcaption", title), picture)


def _plots(layers: Mapping[str, Mapping[str, Any]], blocks_name: str) -> Markup:
    kinds: dict[str, dict[int, tuple[float, str]]] = {}
    for name, layer in layers.items():
        if name.startswith(f"{blocks_name}."):
            block, _, inside = name.removeprefix(f"{blocks_name}.").partition(".")
            points, error = kinds.setdefault(kind_of(inside), {}), layer["error"] ** 0.5
            point = error, f"{name}, {layer['type']}: {error:.2%}"
            points[int(block)] = max(point, points.get(int(block), point))
    depth = 1 + max(block for points in kinds.values() for block in points)
    largest = max(1e-6, *(error for points in kinds.values() for error, _ in points.values()))
    unit = 10 ** math.floor(math.log10(largest))
    top = next(step * unit for step in (1, 1.5, 2, 3, 4, 5, 6, 8, 10) if step * unit >= largest)
    return _tag("div", *(_plot(kind, points, depth, top) for kind, points in kinds.items()), class_="plots")


def render_report(name: str, record: Mapping[str, Any], blocks_name: str) -> str:
    result = record["result"]
    is_bad = not result["passed"] or result["verdict"] in ("heavy loss", "ruined")
    fallbacks = [
        _tag("details", _tag("summary", f"{len(names)} layers {what}"), ", ".join(names))
        for what, names in result["fallbacks"].items()
    ]
    settings = [(key, value) for key, value in record["recipe"].items() if value not in (None, (), {})]
    head = [
        Markup('<meta charset="utf-8"><meta name="viewport" content="width=device-width">'),
        Markup(
            """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
        ),
        _tag("title", f"{name}, quantized"),
        _tag("style", Markup(STYLE)),
    ]
    worst = ((layer, f"{error**0.5:.1%}") for layer, error in result["worst_layers"].items())
    body = [
        _tag("h1", name),
        _tag("p", f"{result['layers']} layers with {result['scheme']}, by {result['method']}."),
        _tag("p", verdict_line(result), class_="verdict bad" if is_bad else "verdict"),
        _tag(
            "div",
            _section("Figures", _table(figures(result))),
            _tag(
                "div",
                _section("Loading", _tag("ul", *(_tag("li", line) for line in runtime_lines(result)))),
                _section("Largest errors", _table(worst)),
            ),
            class_="columns",
        ),
        _section(
            "Error by layer",
            _tag("p", "The error of a layer's output over that output, in each block. Of experts, the worst is shown."),
            _plots(record["layers"], blocks_name),
        ),
        _section("Fallbacks", *fallbacks or [Markup("None.")]),
        _section("Notes", _tag("ul", *(_tag("li", note) for note in result["notes"])) if result["notes"] else "None."),
        _section("Settings", _table([*settings, *record["software"].items()])),
    ]
    return f"<!doctype html>\n{_tag('html', _tag('head', *head), _tag('body', *body), lang='en')}\n"
