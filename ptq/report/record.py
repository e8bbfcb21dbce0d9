"""What an output folder says about itself: ptq.json, and the model card and HTML report made from it."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
import transformers

from ptq.calibrate.data.location import dataset_path
from ptq.export.output_folder import result_files
from ptq.export.replacing import other_mixes
from ptq.export.shards import duplicate_tied_keys
from ptq.formats.file_names import MODEL_CARD, RECORD, REPORT, REPORT_FILES
from ptq.model.heads import language_model_class, other_head_class
from ptq.pipeline.validation import Validation
from ptq.planning.plan import Plan
from ptq.planning.resolved import resolved_recipe
from ptq.recipe import RECORD_VERSION, request_behind
from ptq.report.html import render_report
from ptq.report.model_card import render_export_card, render_model_card
from ptq.report.publishing import public_record, without_folders
from ptq.sources.source import Source
from ptq.util.dtypes import dtype_name
from ptq.util.errors import PtqError
from ptq.util.files import cached_checksum, checksums, escapes_folder, object_at, read_json, write_json, write_text
from ptq.util.privacy import remember
from ptq.version import __version__

SHOWN_FIGURES = ("kl", "kl_99th_percentile", "top1_agreement")


def read_record(folder: Path) -> dict[str, Any]:
    if not (folder / RECORD).exists():
        return {}
    record = read_json(folder / RECORD)
    if record.get("version", 1) not in range(1, RECORD_VERSION + 1):
        raise PtqError(f"A newer ptq wrote {folder}. Upgrade ptq.")
    return record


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


def _without_dataset_folders(content: Any, validation: Mapping[str, Any] | None, *models: str) -> Any:
    """For what is taken over from a record of a release that wrote paths whole."""
    scored = [validation or {}, *(validation or {}).get("datasets", [])]
    return without_folders(content, [*(dataset_path(str(each.get("dataset", ""))) for each in scored), *models])


def _earlier_mixes(work: Path, file: str | None) -> dict[str, Any]:
    """By name, the GGUF files that stay in the output folder beside a new one."""
    names = other_mixes(work.parent, file)
    record = read_record(work.parent) if names else {}
    validation = recorded_validation(record)
    earlier = object_at(record, "earlier")
    for name in object_at(record, "files").keys() & names:
        earlier[name] = {"sha256": record["files"][name], "validation": validation}
    return _without_dataset_folders({name: earlier[name] for name in names}, validation)


def _write_record(work: Path, record: dict[str, Any], pages: Mapping[str, str]) -> None:
    for name, text in pages.items():
        write_text(work / name, text)
    write_json(work / RECORD, record | {"pages": checksums(work, list(pages))})


def write_export_reports(work: Path, source: Source, result: dict[str, Any]) -> None:
    record = _heading(source) | {"result": result, "earlier": _earlier_mixes(work, result["file"])}
    record = _without_dataset_folders(record, result["validation"], source.name)
    record["files"] = checksums(work, result_files(work, with_shards=True))
    _write_record(work, record, {MODEL_CARD: render_export_card(source, record["result"])})


def write_reports(
    work: Path,
    plan: Plan,
    result: dict[str, Any],
    errors: Mapping[str, float],
    tokens_digest: str,
    validation: Validation | None,
) -> None:
    skeleton = plan.skeleton
    source = skeleton.source
    evidence = validation.public_evidence if validation else None
    public_result = {key: value for key, value in result.items() if key != "passages"}
    layers = {
        name: {"type": plan.layers.schemes[name].weights.element.name, "error": error} for name, error in errors.items()
    }
    model_files = [name for name in result_files(work, plan.exporter.publishes_shards) if name not in REPORT_FILES]
    whole_record = {
        **_heading(source),
        "device": plan.device.type,
        "dtype": dtype_name(skeleton.dtype),
        "recipe": asdict(resolved_recipe(plan)),
        "requested": asdict(request_behind(plan.recipe)),
        "tokens_sha256": tokens_digest,
        "result": public_result | {"answers": evidence.answers if evidence else []},
        "layers": layers,
        "left_out": {
            "files": source.assets().skipped,
            "tensors": [*duplicate_tied_keys(skeleton), *source.dropped_keys],
        },
        "files": checksums(work, model_files, cached_checksum),
        "earlier": _earlier_mixes(work, result["file"]),
    }
    record, withheld = public_record(whole_record, filter(None, (source.name, source.origin.base)))
    remember(record, withheld)
    config = skeleton.model.config
    auto_class = other_head_class(source, config) or language_model_class(config)
    keeps_channels = not (plan.is_rotated or plan.method.scaling)
    card = render_model_card(source, record, keeps_channels, auto_class.__name__)
    report = render_report(source.origin.title, record, skeleton.blocks_name, evidence)
    _write_record(work, record, {MODEL_CARD: card, REPORT: report})
