"""What an output folder says about itself: ptq.json, and the model card and HTML report made from it."""

from collections.abc import Mapping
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
from ptq.report.model_card import render_model_card
from ptq.util.dtypes import dtype_name
from ptq.util.files import cached_checksum, checksums, write_json, write_text
from ptq.version import __version__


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
        "version": RECORD_VERSION,
        "software": {"ptq": __version__, "torch": torch.__version__, "transformers": transformers.__version__},
        "model": source.name,
        "revision": source.origin.revision,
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
