"""The output's README.md."""

from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import ModelCard, ModelCardData

from ptq.export.exporter import MODEL_CARD, RECORD, REPORT, asset_name
from ptq.report import phrases
from ptq.sources.source import Source

TEMPLATE = Path(__file__).parent / "templates" / "model_card.md.jinja"
INHERITED = ("license", "license_name", "license_link", "language", "pipeline_tag")


def _inherited_metadata(card: Path | None) -> dict[str, Any]:
    """The original's terms hold for the quantized model too."""
    text = card.read_text("utf-8-sig", "replace") if card else ""
    if not text.startswith("---"):
        return {}
    try:
        metadata = ModelCard(text, ignore_metadata_errors=True).data.to_dict()
    except (yaml.YAMLError, RecursionError, ValueError):
        return {}
    return {key: metadata[key] for key in INHERITED if key in metadata}


def render_model_card(source: Source, result: phrases.Result, format_name: str) -> str:
    original_card = source.assets().copied.get(MODEL_CARD)
    metadata = _inherited_metadata(original_card)
    if source.origin.revision:
        metadata |= {"base_model": source.name, "base_model_relation": "quantized"}
    card = ModelCard.from_template(
        ModelCardData(**metadata, tags=["ptq", format_name]),
        template_str=TEMPLATE.read_text("utf-8"),
        title=source.origin.title,
        result=result,
        phrases=phrases,
        report=REPORT,
        record=RECORD,
        original_card=asset_name(source, MODEL_CARD) if original_card else None,
    )
    return str(card)
