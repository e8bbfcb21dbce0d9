"""What a model's card says of it. The original's terms hold for the quantized model too."""

import re
from pathlib import Path
from typing import Any

import yaml

from ptq.formats.file_names import BASE_PREFIX, MODEL_CARD, is_licence
from ptq.sources.source import Source
from ptq.util.messages import note
from ptq.util.privacy import map_texts, public_path, redact

FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)\n---[ \t]*(\n|$)", re.DOTALL)
PERMISSIVE_LICENCES = ("apache-2.0", "mit", "bsd", "bsd-2-clause", "bsd-3-clause", "cc0-1.0", "unlicense")
ORIGIN_KEYS = ("base_model", "datasets")  # a trainer writes local paths there


def _is_text_or_list(value: Any) -> bool:
    items = value if isinstance(value, list) else [value]
    return all(isinstance(item, str) and item not in ("", "null", "~") for item in items)


def _front_matter(card: Path | None) -> dict[str, Any]:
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
    plain = {key: value for key, value in metadata.items() if _is_text_or_list(value)}
    return {key: map_texts(value, public_path if key in ORIGIN_KEYS else redact) for key, value in plain.items()}


def card_metadata(source: Source) -> tuple[dict[str, Any], str | None]:
    """Of an adapter and its base, it has the stricter licence. Also returns the other, which holds too."""
    files = source.assets().copied
    own = _front_matter(files.get(MODEL_CARD))
    base = _front_matter(files.get(f"{BASE_PREFIX}{MODEL_CARD}"))
    has_own_text = any(is_licence(name) and not name.startswith(BASE_PREFIX) for name in files)
    if "license" in base and "license" not in own and has_own_text:
        own["license"] = "other"
    if "license" not in own or "license" not in base:
        return base | own, None
    stricter, other = (base, own) if own["license"] in PERMISSIVE_LICENCES else (own, base)
    metadata = {key: value for key, value in (base | own).items() if not key.startswith("license")}
    metadata |= {key: value for key, value in stricter.items() if key.startswith("license")}
    return metadata, None if other["license"] == stricter["license"] else str(other["license"])
