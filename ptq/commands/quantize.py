"""`ptq quantize`"""

import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from ptq.calibrate.calibration_file import check_calibration
from ptq.data.dataset import take_records
from ptq.export.exporter import Exporter
from ptq.export.output_folder import check_output, staged_output
from ptq.formats.registry import DEFAULT_FORMAT
from ptq.layers.layer_plan import LayerPlan
from ptq.model.skeleton import stored_twice
from ptq.pipeline.loop import run_plan, solved_model
from ptq.pipeline.rehearsal import rehearse
from ptq.pipeline.sequences import Sequences
from ptq.pipeline.validation import validate
from ptq.pipeline.work import Work, begin_or_resume, read_findings, tokens_digest
from ptq.planning.forecast import Forecast, expected_seconds, make_forecast
from ptq.planning.plan import Plan, make_plan
from ptq.recipe import Recipe, with_overrides
from ptq.report.phrases import size_warnings
from ptq.report.record import write_reports
from ptq.report.summary import summarize_plan, summarize_run
from ptq.sources.model_ref import ModelRef
from ptq.sources.source import Source
from ptq.util.devices import CPU, memory_cap
from ptq.util.distributed import broadcast, process_group
from ptq.util.messages import PtqError, is_main_process, note
from ptq.util.numbers import counted
from ptq.util.torch_modes import without_cudnn_attention


@torch.no_grad()
@without_cudnn_attention()
def quantize(
    model: Any,
    output: str | Path | None = None,
    recipe: Recipe | str | Path | None = None,
    *,
    dry_run: bool = False,
    overwrite: bool = False,
    trust_remote_code: bool = False,
    revision: str | None = None,
    tokenizer: Any = None,
    **settings: Any,
) -> dict[str, Any]:
    """Quantize a checkpoint into a folder, or go on with an unfinished run there. `settings` override the recipe.

    The model may also be a LoRA adapter, or a transformers model with its `tokenizer`. A dataset may also be the
    records themselves. The recipe may be a file or a bundled recipe's name.
    Returns what `ptq quantize --json` prints.
    If the KL exceeds `max_kl`, `passed` is false there.
    Of several ranks, all but the first return only `output`, and may do so before it is complete.
    """
    started = time.monotonic()
    given = take_records(settings)
    recipe = with_overrides(_as_recipe(recipe), settings)
    ref = ModelRef(model, revision, trust_remote_code, tokenizer, recipe.base)
    plan = make_plan(ref, recipe, given)
    if stored_twice(plan.original) and not (dry_run or plan.original.source.is_fetched):
        plan.original.source.fetch()  # only the weights tell whether such a head is really tied
        plan = make_plan(ref, recipe, given)
    forecast = make_forecast(plan)
    source = plan.skeleton.source
    folder = Path(output).expanduser() if output else _default_output(source, plan.exporter, plan.layers)
    if is_main_process():
        check_output(folder, source, plan.exporter.model_file, overwrite, forecast.disk_bytes)
        if plan.exporter.is_rehearsed:
            rehearse(plan.skeleton, plan.exporter.name, plan.layers.schemes)
    expected = summarize_plan(plan, forecast)
    if dry_run:
        seconds = expected_seconds(plan, forecast.tensor_bytes)
        return {"output": str(folder), **expected, "seconds": seconds[plan.recipe.effort], "seconds_by_effort": seconds}

    _announce(expected)
    source.fetch()
    if plan.recipe.calibration and plan.calibration:
        check_calibration(plan.recipe.calibration, plan.calibration, source)
    with memory_cap(plan.device, plan.memory.tensor_limit(plan.device)):
        if not is_main_process():
            _help_main_process(plan)
            return {"output": str(folder)}
        result = _run_and_report(plan, forecast, folder, overwrite)
    return {"output": str(folder), **result, "seconds": round(time.monotonic() - started, 1)}


def _as_recipe(recipe: Recipe | str | Path | None) -> Recipe:
    if isinstance(recipe, str | Path):
        return Recipe.from_yaml(recipe)
    if not isinstance(recipe, Recipe | None):
        raise PtqError(f"The recipe must be a ptq.Recipe, a file or a name, not a {type(recipe).__name__}.")
    return recipe or Recipe()


def _default_output(source: Source, exporter: Exporter, layers: LayerPlan) -> Path:
    suffix = "" if exporter.name == DEFAULT_FORMAT else f"-{exporter.name.upper()}"
    return Path(f"{Path(source.name).resolve().name}-{exporter.tag(layers)}{suffix}")


def _announce(expected: dict[str, Any]) -> None:
    for warning in size_warnings(expected):
        note(warning)
    note(f"Quantizing {counted(expected['layers'], 'layer')} to {expected['scheme']}.")
    note(f"Working on {expected['device']} in {expected['dtype']}.")
    for message in expected["notes"]:
        note(message)


def _help_main_process(plan: Plan) -> None:
    with process_group(plan.device):
        run_plan(plan, broadcast(None, CPU), Work(None, plan.skeleton, plan.device))


def _run_and_report(plan: Plan, forecast: Forecast, folder: Path, overwrite: bool) -> dict[str, Any]:
    with ExitStack() as until_published:
        # The ranks join first, so that the others learn if the folder is refused. They leave before validation.
        with process_group(plan.device):
            work = until_published.enter_context(staged_output(folder, overwrite, plan.exporter.publishes_shards))
            sequences = begin_or_resume(work, plan, overwrite)
            plan = run_plan(plan, broadcast(sequences.calibration, CPU), Work(work, plan.skeleton, plan.device))
        return _report(plan, forecast, work, sequences)


def _report(plan: Plan, forecast: Forecast, work: Path, sequences: Sequences) -> dict[str, Any]:
    solved = solved_model(plan, work)
    written = plan.exporter.read_back(solved, plan.device)
    validation = None
    if sequences.validation:
        validation = validate(plan, written, plan.exporter.variants(solved, written), sequences.validation)
    findings = read_findings(work, plan.skeleton)
    calibration_tokens = sum(map(len, sequences.calibration[: plan.text.samples]))
    result = summarize_run(plan, forecast, findings, validation, calibration_tokens, written)
    write_reports(work, plan, result, findings.errors, tokens_digest(sequences.calibration), validation)
    return result
