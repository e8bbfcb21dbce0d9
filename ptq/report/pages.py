"""The model card, and a record or a comparison as one HTML page, with no script and nothing to fetch."""

import html
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from huggingface_hub import ModelCard, ModelCardData
from jinja2 import Environment, PackageLoader, StrictUndefined

from ptq.export.exporter import asset_name
from ptq.formats.file_names import LADDER_PLOT, MODEL_CARD, RECORD, REPORT
from ptq.model.linears import names_under
from ptq.planning.forecast import without_numbers
from ptq.recipe import DATASET_SETTINGS, PATH_SETTINGS
from ptq.report import phrases, variants
from ptq.scoring.evidence import Evidence
from ptq.sources.source import Source
from ptq.sources.terms import card_metadata
from ptq.util.privacy import map_texts

TEMPLATES = Path(__file__).parent / "templates"
INHERITED = ("license", "license_name", "license_link", "language", "pipeline_tag")
AXIS_STEPS = (1, 1.5, 2, 3, 4, 5, 6, 8, 10)
BLOCK_LABELS = 6
HEAD_BYTES = 1024


def _escape(text: str) -> str:
    """Names come from folders and files, and must not turn into HTML, links or table cells."""
    return html.escape(text, quote=False).translate({ord(sign): f"&#{ord(sign)};" for sign in "[]|\n"})


def _render_card(template: str, source: Source, result: phrases.Result, name: str | None = None, **values: Any) -> str:
    original_card = source.assets().copied.get(MODEL_CARD)
    original, other_licence = card_metadata(source)
    metadata = {key: original[key] for key in INHERITED if key in original}
    if source.origin.revision:
        metadata |= {"base_model": source.name, "base_model_relation": "quantized"}
    card = ModelCard.from_template(
        ModelCardData(**metadata, tags=["ptq", result["format"]]),
        template_str=(TEMPLATES / template).read_text("utf-8"),
        title=name or source.origin.title,
        result=result,
        escape=_escape,
        phrases=phrases,
        original_card=asset_name(source, MODEL_CARD) if original_card else None,
        other_licence=other_licence,
        **values,
    )
    return str(card)


def render_export_card(source: Source, result: phrases.Result) -> str:
    return _render_card("export_card.md.jinja", source, result)


def render_model_card(source: Source, record: phrases.Result, keeps_channels: bool, auto_class: str) -> str:
    settings = phrases.used_settings(record)
    settings |= {
        name: map_texts(settings[name], _escape) for name in (*PATH_SETTINGS, *DATASET_SETTINGS) if name in settings
    }
    return _render_card(
        "model_card.md.jinja",
        source,
        record["result"],
        record["recipe"]["name"],
        revision=source.origin.revision,
        recipe=yaml.safe_dump(settings, sort_keys=False, width=120).strip(),
        auto_class=auto_class,
        keeps_channels=keeps_channels,
        earlier=record["earlier"],
        report=REPORT,
        record=RECORD,
    )


def render_ladder(
    source: Source, name: str | None, result: phrases.Result, rungs: Sequence[variants.Variant], **values: Any
) -> dict[str, str]:
    """By their names, a card and any plot. `result` is that of the file whose record is beside the card, if any is."""
    plot = variants.plot(rungs)
    values |= {"rungs": rungs, "variants": variants, "has_plot": bool(plot), "plot_file": LADDER_PLOT}
    pages = {MODEL_CARD: _render_card("ladder_card.md.jinja", source, result, name, **values)}
    return pages | ({LADDER_PLOT: _render_page("ladder.svg.jinja", plot=plot)} if plot else {})


class Point(NamedTuple):
    error: float
    label: str


def _points_by_kind(layers: Mapping[str, Mapping[str, Any]], stacks: Sequence[str]) -> dict[str, dict[int, Point]]:
    """For each kind of layer, a point for each block. Of experts, the worst stands for all."""
    kinds: dict[str, dict[int, Point]] = defaultdict(dict)
    for stack in stacks:
        for name in names_under(f"{stack}.", layers):
            number, _, inner_name = name.partition(".")
            layer = layers[f"{stack}.{name}"]
            error = layer["error"] ** 0.5
            point = Point(error, f"{stack}.{name}, {layer['type']}: {error:.2%}")
            points = kinds[without_numbers(inner_name) if len(stacks) == 1 else f"{stack}.*.{inner_name}"]
            points[int(number)] = max(point, points.get(int(number), point))
    return kinds


def _axis_top(largest: float) -> float:
    """A round number at or above `largest`."""
    largest = max(largest, 1e-6)
    unit = 10 ** math.floor(math.log10(largest))
    return next(step * unit for step in AXIS_STEPS if step * unit >= largest)


def _render_page(template: str, **values: Any) -> str:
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


def render_report(title: str, record: Mapping[str, Any], stacks: Sequence[str], evidence: Evidence | None) -> str:
    plots = _points_by_kind(record["layers"], stacks)
    depth = 1 + max(max(points) for points in plots.values())
    largest_error = max(point.error for points in plots.values() for point in points.values())
    return _render_page(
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
    """`evidence` is for each of the result's candidates, if they are language models."""
    candidates = result["candidates"]
    largest = max(candidate["bytes"] for candidate in candidates)
    unit, unit_name = (1e9, "GB") if largest >= 1e9 else (1e6, "MB")
    return _render_page(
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
