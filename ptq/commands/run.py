"""One run: from a recipe to its plan, and from the plan to a published folder."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ptq.calibrate.calibration_file import check_calibration
from ptq.data.dataset import Dataset
from ptq.export.output_folder import check_output, clear_work, staged_output
from ptq.formats.file_names import unsplit_name
from ptq.formats.registry import DEFAULT_FORMAT
from ptq.model.skeleton import stored_twice
from ptq.pipeline.loop import run_plan, solved_model
from ptq.pipeline.precompiling import precompiling
from ptq.pipeline.rehearsal import rehearse
from ptq.pipeline.sequences import Sequences
from ptq.pipeline.validation import validate
from ptq.pipeline.work import Work, begin_or_resume, read_findings, request_digest, tokens_digest
from ptq.planning.forecast import Forecast, expected_seconds, make_forecast
from ptq.planning.plan import Plan, make_plan
from ptq.recipe import Recipe
from ptq.report.phrases import size_warnings
from ptq.report.record import changed_files, read_record, write_reports
from ptq.report.summary import summarize_plan, summarize_run
from ptq.report.variants import Variant, recorded_variants
from ptq.sources.model_ref import ModelRef
from ptq.util.devices import CPU, memory_cap
from ptq.util.distributed import broadcast, process_group
from ptq.util.files import object_at
from ptq.util.memo import Memo
from ptq.util.messages import is_main_process, note
from ptq.util.numbers import counted

Result = dict[str, Any]


class DiscardedError(Exception):
    """Raised by a run's `review`, so that nothing is published."""


@dataclass(frozen=True)
class Request:
    """What all runs of one command have in common."""

    ref: ModelRef
    given: Mapping[str, Dataset]
    output: Path | None
    dry_run: bool
    overwrite: bool
    memo: Memo = field(default_factory=Memo)

    def plan(self, recipe: Recipe) -> Plan:
        plan = make_plan(self.ref, recipe, self.given)
        if stored_twice(plan.original) and not (self.dry_run or plan.original.source.is_fetched):
            plan.original.source.fetch()  # only the weights tell whether such a head is really tied
            plan = make_plan(self.ref, recipe, self.given)
        return replace(plan, memo=self.memo)

    def folder(self, plan: Plan, tag: str | None = None) -> Path:
        exporter = plan.exporter
        name = plan.recipe.name or Path(plan.skeleton.source.name).resolve().name
        suffix = "" if exporter.name == DEFAULT_FORMAT else f"-{exporter.name.upper()}"
        return self.output or Path(f"{name}-{tag or exporter.tag(plan.layers)}{suffix}")


def finished_variant(plan: Plan, folder: Path) -> Variant | None:
    """What an earlier command left of this very result, if it is still intact."""
    record = read_record(folder)
    digest = request_digest(plan)
    variant = next((each for each in recorded_variants(record) if each["request"] == digest), None)
    if variant is None:
        return None
    earlier = {name: object_at(record["earlier"], name).get("sha256") for name in object_at(record, "earlier")}
    files = object_at(record, "files") | earlier
    if variant["file"]:
        files = {name: files[name] for name in files if unsplit_name(name) == unsplit_name(variant["file"])}
    return None if any(changed_files(folder, {"files": files})) else variant


class Run:
    def __init__(self, plan: Plan, folder: Path, overwrite: bool, may_add: bool = False) -> None:
        """Makes the last refusals. With `may_add` it may publish over a result, but drops no unfinished run."""
        self.plan = plan
        self.folder = folder
        self.overwrite = overwrite
        self.may_replace = overwrite or may_add
        self.forecast: Forecast = make_forecast(plan)
        if is_main_process():
            disk_bytes = self.forecast.disk_bytes
            check_output(folder, plan.skeleton.source, plan.exporter.model_file, self.may_replace, disk_bytes)
            if plan.exporter.is_rehearsed:
                rehearse(plan.skeleton, plan.exporter.name, plan.layers.schemes)
        self.expected = summarize_plan(plan, self.forecast)

    def describe(self) -> Result:
        seconds = expected_seconds(self.plan, self.forecast.tensor_bytes)
        own_seconds = seconds[self.plan.recipe.effort]
        return {"output": str(self.folder), **self.expected, "seconds": own_seconds, "seconds_by_effort": seconds}

    def _announce(self) -> None:
        expected = self.expected
        for warning in size_warnings(expected):
            note(warning)
        note(f"Quantizing {counted(expected['layers'], 'layer')} to {expected['scheme']}.")
        note(f"Working on {expected['device']} in {expected['dtype']}.")
        for message in expected["notes"]:
            note(message)

    def carry_out(self, review: Callable[[Result], Result] = dict, held_out_part: int = 0) -> Result:
        """`review` sees the result before it is recorded."""
        plan = self.plan
        self._announce()
        plan.skeleton.source.fetch()
        if plan.recipe.calibration and plan.calibration:
            check_calibration(plan.recipe.calibration, plan.calibration, plan.skeleton.source)
        with memory_cap(plan.device, plan.memory.tensor_limit(plan.device)), precompiling(plan):
            if is_main_process():
                return {"output": str(self.folder), **self._solve_and_publish(review, held_out_part)}
            with process_group(plan.device):
                run_plan(plan, broadcast(None, CPU), Work(None, plan.skeleton, plan.device))
        return {"output": str(self.folder)}

    def _solve_and_publish(self, review: Callable[[Result], Result], held_out_part: int) -> Result:
        plan = self.plan
        with ExitStack() as until_published:
            # The ranks join first, so that the others learn if the folder is refused. They leave before validation.
            with process_group(plan.device):
                staged = staged_output(self.folder, self.may_replace, plan.exporter.publishes_shards)
                work = until_published.enter_context(staged)
                sequences = begin_or_resume(work, plan, self.overwrite)
                plan = run_plan(plan, broadcast(sequences.calibration, CPU), Work(work, plan.skeleton, plan.device))
            try:
                return self._report(plan, work, sequences.part(held_out_part, plan.text.held_out_parts), review)
            except DiscardedError:
                clear_work(work)
                raise

    def _report(self, plan: Plan, work: Path, sequences: Sequences, review: Callable[[Result], Result]) -> Result:
        solved = solved_model(plan, work)
        written = plan.exporter.read_back(solved, plan.device)
        validation = None
        if sequences.validation:
            validation = validate(plan, written, plan.exporter.variants(solved, written), sequences.validation)
        findings = read_findings(work, plan.skeleton)
        calibration_tokens = sequences.calibration.for_solver(plan.text.samples).token_count
        result = review(summarize_run(plan, self.forecast, findings, validation, calibration_tokens, written))
        write_reports(work, plan, result, findings.errors, tokens_digest(sequences.calibration), validation)
        return result
