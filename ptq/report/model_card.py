"""The output's README.md."""

import html
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import ModelCard, ModelCardData

from ptq.export.exporter import asset_name
from ptq.formats.file_names import MODEL_CARD, RECORD, REPORT
from ptq.report import phrases
from ptq.report.publishing import DATASET_SETTINGS, PATH_SETTINGS
from ptq.sources.source import Source
from ptq.sources.terms import card_metadata
from ptq.util.privacy import map_texts

TEMPLATES = Path(__file__).parent / "templates"
INHERITED = ("license", "license_name", "license_link", "language", "pipeline_tag")


def _escape(text: str) -> str:
    """Names come from folders and files, and must not turn into HTML, links or table cells."""
    return html.escape(text, quote=False).translate({ord(sign): f"&#{ord(sign)};" for sign in "[]|\n"})


def _render(template: str, source: Source, result: phrases.Result, **values: Any) -> str:
    original_card = source.assets().copied.get(MODEL_CARD)
    original, other_licence = card_metadata(source)
    metadata = {key: original[key] for key in INHERITED if key in original}
    if source.origin.revision:
        metadata |= {"base_model": source.name, "base_model_relation": "quantized"}
    card = ModelCard.from_template(
        ModelCardData(**metadata, tags=["ptq", result["format"]]),
        template_str=(TEMPLATES / template).read_text("utf-8"),
        title=source.origin.title,
        result=result,
        escape=_escape,
        phrases=phrases,
        original_card=asset_name(source, MODEL_CARD) if original_card else None,
        other_licence=other_licence,
        **values,
    )
    return str(card)


def render_export_card(source: Source, result: phrases.Result) -> str:
    return _render("export_card.md.jinja", source, result)


def render_model_card(source: Source, record: phrases.Result, keeps_channels: bool, auto_class: str) -> str:
    settings = phrases.used_settings(record)
    settings |= {
        name: map_texts(settings[name], _escape) for name in (*PATH_SETTINGS, *DATASET_SETTINGS) if name in settings
    }
    return _render(
        "model_card.md.jinja",
        source,
        record["result"],
        revision=source.origin.revision,
        recipe=yaml.safe_dump(settings, sort_keys=False, width=120).strip(),
        auto_class=auto_class,
        keeps_channels=keeps_channels,
        earlier=record["earlier"],
        report=REPORT,
        record=RECORD,
    )
