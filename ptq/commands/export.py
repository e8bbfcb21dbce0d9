"""`ptq export`"""

import shlex
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ptq.export.exporter import Exporter, MisfitError, check_layers
from ptq.export.output_folder import check_output, clear_work, has_shards, staged_output
from ptq.export.shards import SolvedModel
from ptq.formats.compressed_config import READABLE_METHODS, check_config
from ptq.formats.registry import exporter_class
from ptq.layers.layer_plan import LayerPlan
from ptq.model.loader import stored_schemes
from ptq.model.opening import open_source
from ptq.model.skeleton import build_skeleton, stored_twice, with_own_head
from ptq.pipeline.rehearsal import rehearse
from ptq.recipe import Recipe
from ptq.report.record import changed_files, read_record, recorded_validation, write_export_reports
from ptq.report.summary import summarize_format
from ptq.sources.folder import FolderSource
from ptq.sources.model_ref import ModelRef
from ptq.util.devices import CPU
from ptq.util.files import object_at
from ptq.util.messages import PtqError
from ptq.util.privacy import WITHHELD

MOST_GROWTH = 2  # as 16-bit tensors become float32


def _open_checkpoint(ref: ModelRef) -> FolderSource:
    source = open_source(ref)
    config = source.config.get("quantization_config") or {}
    if config.get("quant_method") not in READABLE_METHODS:
        raise PtqError(f"{ref.model} is no compressed-tensors checkpoint. For an original, use `ptq quantize`.")
    check_config(config)
    return source


def _check_intact(source: FolderSource, record: dict[str, Any]) -> None:
    """Repacking would hide the damage behind new checksums. Other files than the weights may well have been edited."""
    weights = {name: digest for name, digest in object_at(record, "files").items() if name.endswith(".safetensors")}
    if damage := next(changed_files(source.folder, {"files": weights}), None):
        raise PtqError(f"In {source.name}, {damage} Copy it again, or quantize its original again.")


def _export(
    source: FolderSource, solved: SolvedModel, exporter: Exporter, overwrite: bool, record: dict[str, Any]
) -> dict[str, Any]:
    shapes = {name: solved.shape_of(name) for name in solved.schemes}
    layers = LayerPlan(shapes, dict(solved.schemes), next(iter(solved.schemes.values())), solved.has_kv_scales)
    check_layers(exporter, layers)
    disk_bytes = MOST_GROWTH * (1 + exporter.scratch_copies) * source.size
    check_output(solved.folder, source, exporter.model_file, overwrite, disk_bytes)
    if exporter.is_rehearsed and not exporter.checks_its_files:
        rehearse(solved.skeleton, exporter.name, solved.schemes)
    source.fetch()
    _check_intact(source, record)
    with staged_output(solved.folder, overwrite) as work:
        if has_shards(work) and not overwrite:
            raise PtqError(f"{solved.folder} holds an unfinished run. Choose another with -o, or pass --overwrite.")
        clear_work(work)
        try:
            staged = replace(solved, folder=work)
            exporter.export(staged)
            result = {
                "model": source.name,
                **summarize_format(exporter, layers, notes=[]),
                "layers": len(shapes),
                "bytes": exporter.read_back(staged, CPU).file_bytes,
                "validation": recorded_validation(record),
            }
            write_export_reports(work, source, result)
        except BaseException:
            clear_work(work)  # there is nothing to resume
            raise
    return result


@torch.no_grad()
def export(
    ref: ModelRef, format: str, output: str | None = None, *, overwrite: bool = False, dtype: str = "auto"
) -> dict[str, Any]:
    """Repack a compressed-tensors checkpoint with no change of any code, or refuse."""
    exporter_type = exporter_class(format)
    if dtype != "auto" and not exporter_type.takes_dtype:
        raise PtqError(f"--format {format} keeps the checkpoint's dtype. Leave --dtype out.")
    source = _open_checkpoint(ref)
    record = read_record(source.folder)
    skeleton = build_skeleton(source)
    if stored_twice(skeleton):
        source.fetch()
        skeleton = with_own_head(skeleton)
    folder = Path(output).expanduser() if output else Path(f"{Path(ref.model).resolve().name}-{format.upper()}")
    has_kv_scales = bool(source.config["quantization_config"].get("kv_cache_scheme"))
    solved = SolvedModel(folder, skeleton, stored_schemes(skeleton), has_kv_scales, checkpoint=source)
    if not solved.schemes:
        raise PtqError(f"{ref.model} has no quantized layer to export.")
    try:
        exporter = exporter_type.for_checkpoint(skeleton, Recipe(format=format, dtype=dtype), solved.schemes)
        result = _export(source, solved, exporter, overwrite, record)
    except MisfitError as error:
        original = str(record.get("model", WITHHELD))
        command = shlex.join(["ptq", "quantize", "ORIGINAL" if WITHHELD in original else original, "--format", format])
        raise PtqError(f"{error.reason}. Quantize the original instead:\n  {command} {error.flags}".rstrip()) from error
    return {"output": str(folder), **result}
