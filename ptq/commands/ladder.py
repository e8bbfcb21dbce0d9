"""A ladder: one run for each of several weights, into one folder and under one card."""

from dataclasses import replace
from pathlib import Path

from ptq.commands.run import Request, Result, Run, finished_variant
from ptq.export.output_folder import check_output, check_room, staged_output
from ptq.export.replacing import OTHER_FOLDER, is_record_of, other_mixes
from ptq.formats.file_names import unsplit_name
from ptq.planning.plan import Plan
from ptq.recipe import Recipe, as_requested, format_of
from ptq.report.record import read_record, write_ladder_reports
from ptq.report.variants import PLAIN_FILE, Variant, recorded_variants, variant_of
from ptq.util.messages import PtqError, note, progress


def _name_of(plan: Plan) -> str:
    """Of its file, or else of its subfolder."""
    return unsplit_name(plan.exporter.model_file or plan.exporter.tag(plan.layers))


def _folder_of(plan: Plan, folder: Path) -> Path:
    return folder if plan.exporter.model_file else folder / _name_of(plan)


def _check_holds_only_rungs(folder: Path, plan: Plan) -> None:
    """For a ladder of subfolders, whose card would replace any other result's."""
    record = read_record(folder)
    if record and ("result" in record or not is_record_of(record, plan.original.source)):
        raise PtqError(f"{folder} holds a result that is no ladder of this model. {OTHER_FOLDER}")
    check_output(folder, plan.original.source, None, overwrite=True, bytes_to_write=0)


def _prepare(plan: Plan, folder: Path, overwrite: bool) -> Run:
    mixes = set(map(unsplit_name, other_mixes(folder, None)))
    if _name_of(plan) in mixes and not overwrite:
        raise PtqError(f"{folder} holds a {_name_of(plan)} of other settings. Pass --overwrite to replace it.")
    return Run(plan, _folder_of(plan, folder), overwrite, may_add=bool(mixes))


def _variants_in(folder: Path, plan: Plan) -> list[Variant]:
    if plan.exporter.model_file:
        return recorded_variants(read_record(folder))
    found = []
    for subfolder in sorted(path for path in folder.glob("*") if path.is_dir() and PLAIN_FILE.fullmatch(path.name)):
        record = read_record(subfolder)
        for own in recorded_variants(record) if is_record_of(record, plan.original.source) else ():
            found.append(own | variant_of(own, own["weights"], subfolder.name))
    return found


def _write_card(folder: Path, plan: Plan) -> None:
    """Files that lie side by side get theirs from each run."""
    if not plan.exporter.model_file:
        with staged_output(folder, overwrite=True) as work:
            write_ladder_reports(work, plan, _variants_in(folder, plan))


def _describe(runs: list[Run], kept: list[Variant], folder: Path) -> Result:
    plans = [run.describe() for run in runs]
    variants = [
        variant_of(each, run.plan.recipe.weights, None if each["file"] else _name_of(run.plan))
        for run, each in zip(runs, plans, strict=True)
    ]
    return {"output": str(folder), "variants": kept + variants, "seconds": sum(each["seconds"] for each in plans)}


def make_ladder(request: Request, recipe: Recipe) -> Result:
    recipe = as_requested(recipe)
    rungs = [replace(recipe, weights=weights) for weights in recipe.rungs]
    if len(formats := set(map(format_of, rungs))) > 1:
        raise PtqError(f"A ladder has one format, and these weights are of {' and '.join(sorted(formats))}.")
    plans = list({_name_of(plan): plan for plan in map(request.plan, rungs)}.values())
    first = plans[0]
    folder = request.folder(first, "ladder")
    if not first.exporter.model_file:
        _check_holds_only_rungs(folder, first)
    finished = [plan for plan in plans if finished_variant(plan, _folder_of(plan, folder))]
    runs = [_prepare(plan, folder, request.overwrite) for plan in plans if not any(plan is each for each in finished)]
    if runs:
        disk_bytes = sum(run.forecast.tensor_bytes for run in runs[:-1]) + runs[-1].forecast.disk_bytes
        check_room(folder, disk_bytes)
    if finished:
        note(f"Keeping {', '.join(map(_name_of, finished))} from an earlier run.")
    if request.dry_run:
        kept = [each for each in _variants_in(folder, first) if unsplit_name(each["file"]) in map(_name_of, finished)]
        return _describe(runs, kept, folder)

    _write_card(folder, first)
    for number, run in enumerate(progress(runs, "The whole ladder"), 1):
        note(f"\nRung {number} of {len(runs)}: {_name_of(run.plan)}")
        run.may_replace = run.may_replace or (number > 1 and run.folder == folder)
        run.carry_out()
        _write_card(folder, first)
    variants = [{key: value for key, value in each.items() if key != "request"} for each in _variants_in(folder, first)]
    passed = all(each["passed"] for each in variants)
    return {"output": str(folder), "format": first.exporter.name, "variants": variants, "passed": passed}
