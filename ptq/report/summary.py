"""The objects that `ptq quantize --json` prints: the figures, their grade, and what would most likely improve it."""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import asdict, replace
from typing import Any

from ptq.export.exporter import TRY_IT, Exporter
from ptq.formats.scheme import weight_count
from ptq.layers.layer_plan import LayerPlan
from ptq.pipeline.job import Findings
from ptq.pipeline.validation import Validation
from ptq.planning.forecast import Forecast
from ptq.planning.method import calibration_samples
from ptq.planning.plan import Plan
from ptq.planning.sizes import bits_per_weight, model_weight_count, original_bytes, serving_needs
from ptq.report.phrases import dataset_title, grounds, is_fit_to_serve
from ptq.report.variants import GOOD_VERDICTS
from ptq.scoring.evidence import Passage
from ptq.sources.source import Source
from ptq.tasks.task import GRADES, Figures, Task
from ptq.util.devices import dtype_name

LOSS_PER_BIT = 4  # the factor by which one bit less raises the KL
SPARE_BITS = 0.1
MOST_BITS = 8.5
FEW_BITS = "too few bits for this model"
ERROR_BAR = 2  # standard errors either way
WORST_LAYERS = 5


def caveats(task: Task, figures: Figures) -> list[str]:
    found = task.data_caveats(figures)
    if "kl" in figures and figures["kl_standard_error"] is None:
        return [*found, "One window gives no error bar."]
    if "kl" in figures:
        bar = (figures | {"kl": figures["kl"] + sign * ERROR_BAR * figures["kl_standard_error"]} for sign in (-1, 1))
        best, worst = map(task.verdict, bar)
        if best != worst:
            found.append(f'The error bar spans two grades, from "{best}" to "{worst}".')
    worst_dataset = max(figures["datasets"], key=lambda each: GRADES.index(task.verdict(each)))
    if GRADES.index(grade := task.verdict(worst_dataset)) > GRADES.index(task.verdict(figures)):
        found.append(f'On {dataset_title(worst_dataset["dataset"])} alone it is "{grade}".')
    return found


def _more_bits(plan: Plan) -> str | None:
    element = plan.layers.default_scheme.weights.element
    if plan.recipe.target_bits:
        return f"--target-bits {plan.recipe.target_bits + 0.5:g}"
    if plan.recipe.has_target or element.bits >= 8 or plan.layers.default_scheme.activations:
        return None
    return plan.exporter.more_bits(element)


def _weaknesses(
    plan: Plan, verdict: str, calibration_tokens: int, saw_images: bool
) -> list[tuple[Any, str, str | None]]:
    """Whether each holds, its cause and its flags, the likeliest first."""
    recipe = plan.recipe
    with_default_text = replace(recipe, samples=None)
    usual_samples = calibration_samples(
        with_default_text, plan.task, plan.layers.shapes, plan.text.seq_len, plan.device
    )
    usual_tokens = usual_samples * plan.text.seq_len
    more_text = f"--samples {usual_samples}"
    if calibration_tokens < plan.text.tokens:  # the dataset ran out
        has_own_text = not plan.task.need_of_data() and not saw_images
        more_text += " --dataset self" if has_own_text else " --dataset MORE_DATA"
    has_text = not recipe.calibration
    is_weight_only = not plan.layers.default_scheme.activations
    is_weak = recipe.method in ("rtn", "awq", "gptq") or not recipe.track
    is_static = has_text and recipe.static and plan.exporter.has_dynamic_activations
    can_work_harder = has_text and is_weight_only and recipe.effort != "max" and plan.skeleton.is_language_model
    little_text = f"little text: {calibration_tokens:,} tokens, where the default is {usual_tokens:,}"
    full_method = "--method auto" if recipe.track else "--method auto --track"
    return [
        (0 < calibration_tokens < usual_tokens / 2, little_text, more_text),
        (has_text and is_weak, "a weaker method than the default", full_method),
        (has_text and recipe.effort == "low", "low effort", "--effort default"),
        (is_static, "static activation scales", "--dynamic"),
        (verdict != "noticeable loss", FEW_BITS, _more_bits(plan)),
        (can_work_harder, "rounding that more text and tuning would lessen", "--effort max"),
        (True, FEW_BITS, _more_bits(plan)),
    ]


def remedy(plan: Plan, figures: Figures, passed: bool, calibration_tokens: int) -> dict[str, str] | None:
    """The likeliest cause of a loss, and the flags that would mend it on top of the run's record."""
    verdict = plan.task.verdict(figures)
    if verdict in GOOD_VERDICTS and passed:
        return None
    for holds, cause, flags in _weaknesses(plan, verdict, calibration_tokens, "kl_with_images" in figures):
        if holds and flags:
            return {"cause": cause, "flags": flags}
    return None


def _passing_bytes(plan: Plan, written: Source, kl: float) -> int | None:
    """About what would bring the KL under the limit. None if no integers would."""
    if not plan.recipe.max_kl or plan.layers.default_scheme.activations or not plan.skeleton.is_language_model:
        return None
    more_bits = math.log(kl / plan.recipe.max_kl, LOSS_PER_BIT) + SPARE_BITS
    if bits_per_weight(plan.exporter, plan.layers, plan.layers.shapes) + more_bits > MOST_BITS:
        return None
    return written.file_bytes + math.ceil(more_bits * weight_count(plan.layers.shapes) / 8)


def _passage(passage: Passage, figures: Figures) -> dict[str, Any]:
    text = "".join(text for text, _ in passage.pieces)
    return {"context": passage.context, "text": text, "kl" if "kl" in figures else "loss": passage.kl}


def _caveats(task: Task, validated: Validation) -> list[str]:
    variants = validated.variant_figures.items()
    elsewhere = [f'{where}, it is "{task.verdict(figures)}"{grounds(figures)}.' for where, figures in variants]
    return elsewhere + caveats(task, validated.figures)


def summarize_format(
    exporter: Exporter, layers: LayerPlan, notes: Sequence[str], is_fit: bool = True
) -> dict[str, Any]:
    """What a plan, a run and an export all say. A result that is not fit to serve gets only commands to try it."""
    runtimes = exporter.runtimes(layers)
    working = [runtime for runtime in runtimes if not runtime.obstacle]
    commands = [command for runtime in working for command in runtime.commands if is_fit or command[0] == TRY_IT]
    return {
        "format": exporter.name,
        "file": exporter.model_file,
        "scheme": exporter.describe(layers),
        "runtimes": {runtime.key: runtime.obstacle for runtime in runtimes},
        "support": {runtime.key: runtime.sentence for runtime in runtimes},
        "conditions": [condition for runtime in working for condition in runtime.conditions],
        "commands": [{"purpose": purpose, "words": list(words)} for purpose, words in commands],
        "notes": [*notes, *(runtime.sentence for runtime in runtimes if runtime.obstacle)],
    }


def _summarize_work(plan: Plan, layers: LayerPlan, quantized: Collection[str], tensor_bytes: int) -> dict[str, Any]:
    weights = model_weight_count(plan.exporter)
    rotation = "a learned rotation" if plan.method.rotation_steps else "rotation"
    return {
        "task": plan.task.name,
        "method": f"{rotation}, {plan.method}" if plan.is_rotated else str(plan.method),
        "layers": len(quantized),
        "bits_per_weight": bits_per_weight(plan.exporter, layers, quantized),
        "model_bits_per_weight": 8 * tensor_bytes / weights,
        "quantized_share": weight_count(layers.shapes, quantized) / weights,
        "original_bytes": original_bytes(plan.exporter),
        "tensor_bytes": tensor_bytes,
    }


def summarize_plan(plan: Plan, forecast: Forecast) -> dict[str, Any]:
    size = forecast.tensor_bytes + plan.exporter.header_bytes(plan.layers)
    return {
        "model": plan.skeleton.source.name,
        **summarize_format(plan.exporter, forecast.layers, plan.notes.for_author),
        **_summarize_work(plan, forecast.layers, plan.layers.shapes, forecast.tensor_bytes),
        "bytes": size,
        "serving": serving_needs(plan.exporter, size),
        "device": str(plan.device),
        "dtype": dtype_name(plan.skeleton.dtype),
        "kinds": [asdict(kind) for kind in forecast.kinds],
        "calibration_tokens": plan.text.tokens,
        "memory_bytes": forecast.memory_bytes,
        "disk_bytes": forecast.disk_bytes,
        "tensor_parallel": forecast.tensor_parallel,
        "advice": forecast.advice,
    }


def summarize_run(
    plan: Plan, forecast: Forecast, findings: Findings, validated: Validation | None, tokens: int, written: Source
) -> dict[str, Any]:
    """`tokens` were calibrated on."""
    quantized = list(findings.errors)
    type_counts = Counter(plan.layers.schemes[name].weights.element.name for name in quantized)
    worst = sorted(quantized, key=lambda name: -findings.errors[name])[:WORST_LAYERS]
    validation = validated.figures if validated else None
    grade = plan.task.verdict(validation) if validation else None
    passed = plan.recipe.max_kl is None or (validation is not None and validation["kl"] <= plan.recipe.max_kl)
    is_fit = is_fit_to_serve({"passed": passed, "verdict": grade})
    return {
        **summarize_format(plan.exporter, plan.layers, plan.notes.for_author, is_fit),
        **_summarize_work(plan, plan.layers, quantized, written.size),
        "layers_by_type": dict(sorted(type_counts.items())),
        "bytes": written.file_bytes,
        "serving": serving_needs(plan.exporter, written.file_bytes),
        "calibration_tokens": tokens,
        "validation": validation,
        "verdict": grade,
        "caveats": _caveats(plan.task, validated) if validated else [],
        "remedy": remedy(plan, validation, passed, tokens) if validation else None,
        "answers": validated.evidence.answers if validated else [],
        "passages": [_passage(each, validated.figures) for each in validated.evidence.passages] if validated else [],
        "writes_text": plan.skeleton.is_language_model,
        "kv_cache": plan.recipe.kv_cache,
        "passed": passed,
        "passing_bytes": None if passed or not validation else _passing_bytes(plan, written, validation["kl"]),
        "worst_layers": {name: findings.errors[name] for name in worst},
        "fallbacks": findings.fallbacks,
        "expert_tokens": findings.expert_tokens,
        "tensor_parallel": forecast.tensor_parallel,
    }
