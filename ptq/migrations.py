"""Records and recipes of earlier releases, brought up to date as they are read. No other module knows their forms."""

from pathlib import Path
from typing import Any

from ptq.util.files import object_at
from ptq.util.messages import PtqError, note
from ptq.util.numbers import ceil_div

RECORD_VERSION = 3
FIRST_SEQ_LEN = 512
RETIRED_SETTINGS = ("self_text", "defaults_version")


def current_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Of a recipe file, or of a record."""
    current = {name: value for name, value in settings.items() if name not in RETIRED_SETTINGS}
    if settings.get("self_text") == "plain":
        note("self_text no longer exists: the model's own samples are always varied.")
    if settings.get("defaults_version") == 1:
        note("defaults_version no longer exists: but for rotation, open settings take today's defaults.")
        current["rotate"] = current.get("rotate") or False
    return current


def _first_defaults(recipe: dict[str, Any], result: dict[str, Any]) -> dict[str, Any]:
    """Version 1 left a setting null where a default applied. For those that have changed since, its result tells."""
    filled: dict[str, Any] = {"rotate": False}
    seq_len = recipe.get("seq_len") or object_at(result, "validation").get("seq_len") or FIRST_SEQ_LEN
    tokens = result.get("calibration_tokens")
    if tokens and not recipe.get("samples") and type(tokens) is type(seq_len) is int:
        filled["samples"] = ceil_div(tokens, seq_len)

    scheme = str(result.get("scheme"))
    granularity = "block" if " blocks" in scheme else "channel"
    if granularity == "block":
        filled["block_scales"] = "free"

    def with_granularity(settings: Any) -> Any:
        is_fp8 = isinstance(settings, dict) and "fp8" in str(settings.get("weights") or settings.get("method"))
        return settings | {"granularity": settings.get("granularity") or granularity} if is_fp8 else settings

    layers = {pattern: with_granularity(settings) for pattern, settings in object_at(recipe, "layers").items()}
    return with_granularity(recipe) | {"layers": layers} | filled


def current_record(record: dict[str, Any], file: Path) -> dict[str, Any]:
    version = record.get("version", 1)
    if version not in range(1, RECORD_VERSION + 1):
        raise PtqError(f"A newer ptq wrote {file}. Upgrade ptq.")
    if version == 1 and (recipe := object_at(record, "recipe")):
        record = record | {"recipe": _first_defaults(recipe, object_at(record, "result")), "requested": recipe}
    if version < 3 and (result := object_at(record, "result")):  # their size had no headers in it
        record = record | {"result": result | {"tensor_bytes": result.get("bytes")}}
    return record
