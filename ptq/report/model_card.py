"""The output's README.md."""

import html
import re
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import ModelCard, ModelCardData

from ptq.export.exporter import MODEL_CARD, RECORD, REPORT, asset_name
from ptq.report import phrases
from ptq.sources.source import Source
from ptq.util.progress import note

TEMPLATES = Path(__file__).parent / "templates"
FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)\n---[ \t]*(\n|$)", re.DOTALL)
PATH_SETTINGS = ("dataset", "datasets", "eval_dataset", "calibration", "gguf_template")
INHERITED = ("license", "license_name", "license_link", "language", "pipeline_tag")


def _inherited_metadata(card: Path | None) -> dict[str, Any]:
    """The original's terms hold for the quantized model too."""
    match = FRONT_MATTER.match(card.read_text("utf-8-sig", "replace")) if card else None
    if not match:
        return {}
    try:
        metadata = yaml.load(match[1], yaml.BaseLoader)  # every value stays text, so no date can be invalid
    except (yaml.YAMLError, RecursionError):
        note(f"The metadata in {card} is not valid YAML. Copy the licence into the result's {MODEL_CARD} yourself.")
        return {}
    if not isinstance(metadata, dict):
        return {}
    return {key: metadata[key] for key in INHERITED if _is_text_or_list(metadata.get(key))}


def _is_text_or_list(value: Any) -> bool:
    items = value if isinstance(value, list) else [value]
    return all(isinstance(item, str) and item not in ("", "null", "~") for item in items)


def _escape(text: str) -> str:
    """Names come from folders and files, and must not turn into HTML, links or table cells."""
    return html.escape(text, quote=False).translate({ord(sign): f"&#{ord(sign)};" for sign in "[]|\n"})


def _without_folders(value: str | list[str]) -> str | list[str]:
    """A card is published, and the author's folders are nobody's business."""
    if isinstance(value, list):
        return [str(_without_folders(each)) for each in value]
    return value if value == "self" else _escape(phrases.dataset_title(value))


def _render(template: str, source: Source, result: phrases.Result, **values: Any) -> str:
    original_card = source.assets().copied.get(MODEL_CARD)
    metadata = _inherited_metadata(original_card)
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
        **values,
    )
    return str(card)


def render_export_card(source: Source, result: phrases.Result) -> str:
    return _render("export_card.md.jinja", source, result)


def render_model_card(source: Source, record: phrases.Result, keeps_channels: bool, auto_class: str) -> str:
    settings = {
        name: list(value) if isinstance(value, tuple) else value
        for name, value in phrases.used_settings(record).items()
    }
    settings |= {name: _without_folders(settings[name]) for name in PATH_SETTINGS if name in settings}
    return _render(
        "model_card.md.jinja",
        source,
        record["result"],
        revision=source.origin.revision,
        recipe=yaml.safe_dump(settings, sort_keys=False, width=120).strip(),
        auto_class=auto_class,
        keeps_channels=keeps_channels,
        report=REPORT,
        record=RECORD,
    )
