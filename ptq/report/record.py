"""What an output folder says about itself: ptq.json, without the author's folders and text, and its pages."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers

from ptq.data.dataset import dataset_path
from ptq.export.exporter import copy_assets
from ptq.export.output_folder import result_files
from ptq.export.redaction import redact_files
from ptq.export.replacing import other_mixes
from ptq.export.shards import duplicate_tied_keys
from ptq.formats.file_names import LADDER_PLOT, MODEL_CARD, RECORD, REPORT, REPORT_FILES, unsplit_name
from ptq.formats.scheme import Scheme
from ptq.migrations import RECORD_VERSION, current_record
from ptq.pipeline.validation import Validation
from ptq.pipeline.work import request_digest
from ptq.planning.plan import Plan
from ptq.recipe import DATASET_SETTINGS, PATH_SETTINGS, Recipe, as_requested, settings_of, with_goal
from ptq.report.measures import MEASURES, is_by_example
from ptq.report.pages import render_export_card, render_ladder, render_model_card, render_report
from ptq.report.phrases import runtime_warnings
from ptq.report.variants import Variant, pick, recorded_variants, variant_of
from ptq.sources.source import Source
from ptq.util.checksums import cached_checksum, checksums
from ptq.util.devices import dtype_name
from ptq.util.files import escapes_folder, object_at, read_json, write_json, write_text
from ptq.util.privacy import WITHHELD, map_texts, public_path, redact, remember
from ptq.version import __version__

PAGES = (*REPORT_FILES, LADDER_PLOT)
RECIPES = ("recipe", "requested")
SHOWN_FIGURES = ("kl", "kl_99th_percentile", "top1_agreement")


def _values(recipes: Iterable[Mapping[str, Any]], settings: Iterable[str]) -> list[str]:
    values = [recipe[setting] for recipe in recipes for setting in settings]
    return [each for value in values for each in (value if isinstance(value, tuple | list) else [value]) if each]


def _public_paths(paths: Iterable[str]) -> dict[str, str]:
    """Of those that change. Two that end alike are told apart by a number."""
    public: dict[str, str] = {}
    for path in dict.fromkeys(paths):
        name = public_path(path)
        if name != path and path.strip("./"):
            is_taken = name in public.values()
            public[path] = name.replace("/", f"/{len(public)}/", 1) if is_taken else name
    return public


def without_folders(content: Any, paths: Iterable[str]) -> Any:
    """Any JSON value, with these paths replaced wherever a sentence names them."""
    public = _public_paths(paths)
    longest_first = "|".join(map(re.escape, sorted(public, key=len, reverse=True)))
    if public:
        pattern = re.compile(rf"(?<![\w./])(?:{longest_first})(?![\w-])")
        content = map_texts(content, lambda text: pattern.sub(lambda match: public[match[0]], text))
    return map_texts(content, redact)


def _without_chat_text(options: Mapping[str, Any], withheld: dict[str, str]) -> dict[str, Any]:
    def stand_in(text: str) -> str:
        name = next((name for name, known in withheld.items() if known == text), f"{WITHHELD}/text-{len(withheld)}")
        withheld[name] = text
        return name

    return map_texts(dict(options), stand_in)


def public_record(record: Mapping[str, Any], models: Iterable[str]) -> tuple[dict[str, Any], dict[str, str]]:
    """Also returns what the stand-ins in its recipes stand for. `models` are the names of the model and its base."""
    recipes = [record[key] for key in RECIPES]
    datasets = _values(recipes, DATASET_SETTINGS)
    files = _values(recipes, PATH_SETTINGS)
    paths = [*map(dataset_path, datasets), *files, *models]
    public = without_folders(record, paths)
    withheld: dict[str, str] = {}
    for key in RECIPES:
        public[key]["chat_options"] = _without_chat_text(record[key]["chat_options"], withheld)
    for typed in (*datasets, *files):
        if (name := without_folders(typed, paths)) != typed:
            withheld[name] = os.path.abspath(os.path.expanduser(typed))
    return public, withheld


def _scheme_settings(scheme: Scheme) -> dict[str, Any]:
    weights = scheme.weights
    activations = scheme.activations
    if weights.element.is_gguf or weights.element.is_trellis:
        return {"weights": weights.element.name}
    return {
        "weights": weights.element.name,
        "granularity": weights.granularity,
        "group_size": weights.group_size,
        "symmetric": (activations or weights).symmetric,
        "activations": activations.element.name if activations else "none",
    }


def resolved_recipe(plan: Plan) -> Recipe:
    """A setting that the run does not use stays None. So does `weights` under a target, which chooses them."""
    recipe = plan.recipe
    method = plan.method
    settings = _scheme_settings(plan.layers.default_scheme)
    if recipe.has_target or plan.layers.mix:
        settings["weights"] = plan.layers.mix
    uses_percentile = "percentile" in (method.activation_calibrator, method.kv_calibrator)
    reads_text = plan.text.samples > 0 or recipe.validate
    return replace(
        recipe,
        **settings,
        format=plan.exporter.name,
        layers={pattern: _scheme_settings(scheme) for pattern, scheme in plan.layers.pattern_schemes.items()},
        calibrator=method.activation_calibrator,
        kv_calibrator=method.kv_calibrator,
        percentile=method.percentile if uses_percentile else None,
        block_scales=method.block_scales,
        samples=plan.text.samples or recipe.samples,
        seq_len=plan.text.seq_len if reads_text else recipe.seq_len,
        rotate=plan.is_rotated,
        tune=method.tune,
        track=method.track if method.gptq else recipe.track,
    )


def read_record(folder: Path) -> dict[str, Any]:
    path = folder / RECORD
    return current_record(read_json(path), path) if path.exists() else {}


def recorded_validation(record: dict[str, Any]) -> dict[str, Any] | None:
    validation = object_at(object_at(record, "result"), "validation")
    shown = (
        ("loss", "examples", *(key for key in MEASURES if validation.get(key) is not None))
        if is_by_example(validation)
        else SHOWN_FIGURES
    )
    is_whole = all(isinstance(validation.get(key), float | int) for key in shown)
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
    names = [name for name in other_mixes(work.parent, file) if not (work / name).exists()]  # a tower is written anew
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
    public_result["answers"] = evidence.answers if evidence else []
    public_result["notes"] = [*plan.notes.for_readers, *runtime_warnings(result)]
    layers = {
        name: {"type": plan.layers.schemes[name].weights.element.name, "error": error} for name, error in errors.items()
    }
    earlier = _earlier_mixes(work, result["file"])
    rungs = [each for each in recorded_variants(read_record(work.parent) if earlier else {}) if each["file"] in earlier]
    recipe = with_goal(resolved_recipe(plan))
    rungs.append(variant_of(result, recipe.weights) | {"request": request_digest(plan)})
    if len(rungs) > 1:
        plan.exporter.point_to(work, pick(rungs)["file"])
        redact_files(work)
    model_files = [name for name in result_files(work, plan.exporter.publishes_shards) if name not in PAGES]
    whole_record = {
        **_heading(source),
        "device": plan.device.type,
        "dtype": dtype_name(skeleton.dtype),
        "recipe": settings_of(recipe),
        "requested": settings_of(as_requested(plan.recipe)),
        "tokens_sha256": tokens_digest,
        "result": public_result,
        "layers": layers,
        "left_out": {
            "files": source.assets().skipped,
            "tensors": [*duplicate_tied_keys(skeleton), *source.dropped_keys],
        },
        "files": checksums(work, model_files, cached_checksum),
        "earlier": earlier,
        "variants": rungs,
    }
    record, withheld = public_record(whole_record, filter(None, (source.name, source.origin.base)))
    remember(record, withheld)
    keeps_channels = not (plan.is_rotated or plan.method.scaling)
    pages = {
        MODEL_CARD: render_model_card(source, record, keeps_channels, skeleton.auto_class),
        REPORT: render_report(source.origin.title, record, skeleton.stacks, evidence),
    }
    if len(rungs) > 1:
        listed = {unsplit_name(each["file"]) for each in rungs}
        others = [name for name in earlier if unsplit_name(name) not in listed]
        details = {"others": others, "keeps_channels": keeps_channels}
        pages |= render_ladder(source, plan.recipe.name, record["result"], record["variants"], **details)
    _write_record(work, record, pages)


def write_ladder_reports(work: Path, plan: Plan, rungs: list[Variant]) -> None:
    """For a folder whose variants each have a subfolder."""
    source = plan.original.source
    record = without_folders(_heading(source) | {"variants": rungs}, [source.name])
    result = {"format": plan.exporter.name, "file": None}
    pages = render_ladder(source, plan.recipe.name, result, record["variants"], others=[])
    copy_assets(source, work, only_terms=True)
    redact_files(work)
    for name, text in pages.items():
        write_text(work / name, text)
    write_json(work / RECORD, record | {"files": checksums(work, result_files(work, with_shards=True))})
