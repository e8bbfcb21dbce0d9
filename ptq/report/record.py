"""What an output folder says about itself: ptq.json, and the model card and HTML report made from it."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
import transformers

from ptq.export.exporter import MODEL_CARD, RECORD, REPORT, REPORT_FILES
from ptq.export.output_folder import result_files
from ptq.export.shards import duplicate_tied_keys
from ptq.model.heads import language_model_class, other_head_class
from ptq.pipeline.validation import Validation
from ptq.planning.plan import Plan
from ptq.planning.resolved import resolved_recipe
from ptq.recipe import RECORD_VERSION, request_behind
from ptq.report.html import render_report
from ptq.report.model_card import render_export_card, render_model_card
from ptq.sources.source import Source
from ptq.util.dtypes import dtype_name
from ptq.util.errors import PtqError
from ptq.util.files import cached_checksum, checksums, escapes_folder, read_json, write_json, write_text
from ptq.version import __version__

SHOWN_FIGURES = ("kl", "kl_99th_percentile", "top1_agreement")


def read_record(folder: Path) -> dict[str, Any]:
    if not (folder / RECORD).exists():
        return {}
    record = read_json(folder / RECORD)
    if record.get("version", 1) not in range(1, RECORD_VERSION + 1):
        raise PtqError(f"A newer ptq wrote {folder}. Upgrade ptq.")
    return record


def object_at(content: dict[str, Any], key: str) -> dict[str, Any]:
    value = content.get(key)
    return value if isinstance(value, dict) else {}


def recorded_validation(record: dict[str, Any]) -> dict[str, Any] | None:
    validation = object_at(object_at(record, "result"), "validation")
    is_whole = all(isinstance(validation.get(key), float | int) for key in SHOWN_FIGURES)
    return validation if is_whole and isinstance(validation.get("kl_standard_error", ""), float | None) else None


def changed_files(folder: Path, record: dict[str, Any]) -> Iterator[str]:
    recorded = object_at(record, "files")
    present = [name for name in recorded if not escapes_folder(name) and (folder / name).is_file()]
    found = checksums(folder, present)
    for name, checksum in recorded.items():
        if name not in found:
            yield f"{name} is missing."
        elif found[name] != checksum:
            yield f"{name} has changed since it was written."


def _heading(source: Source) -> dict[str, Any]:
    return {
        "version": RECORD_VERSION,
        "software": {"ptq": __version__, "torch": torch.__version__, "transformers": transformers.__version__},
        "model": source.name,
        "revision": source.origin.revision,
    }


def write_export_reports(folder: Path, source: Source, result: dict[str, Any]) -> None:
    files = checksums(folder, result_files(folder, with_shards=True))
    write_text(folder / MODEL_CARD, render_export_card(source, result))
    write_json(folder / RECORD, _heading(source) | {"result": result, "files": files})


def write_reports(
    folder: Path,
    plan: Plan,
    result: dict[str, Any],
    errors: Mapping[str, float],
    tokens_digest: str,
    validation: Validation | None,
) -> None:
    skeleton = plan.skeleton
    source = skeleton.source
    layers = {
        name: {"type": plan.layers.schemes[name].weights.element.name, "error": error} for name, error in errors.items()
    }
    model_files = [name for name in result_files(folder, plan.exporter.publishes_shards) if name not in REPORT_FILES]
    record = {
        **_heading(source),
        "device": plan.device.type,
        "dtype": dtype_name(skeleton.dtype),
        "recipe": asdict(resolved_recipe(plan)),
        "requested": asdict(request_behind(plan.recipe)),
        "tokens_sha256": tokens_digest,
        "result": result,
        "layers": layers,
        "left_out": {
            "files": source.assets().skipped,
            "tensors": [*duplicate_tied_keys(skeleton), *source.dropped_keys],
        },
        "files": checksums(folder, model_files, cached_checksum),
    }
    evidence = validation.evidence if validation else None
    config = skeleton.model.config
    auto_class = other_head_class(source, config) or language_model_class(config)
    keeps_channels = not (plan.is_rotated or plan.method.scaling)
    write_text(folder / MODEL_CARD, render_model_card(source, record, keeps_channels, auto_class.__name__))
    write_text(folder / REPORT, render_report(source.origin.title, record, skeleton.blocks_name, evidence))
    write_json(folder / RECORD, record)
