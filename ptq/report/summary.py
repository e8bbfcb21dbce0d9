"""The objects that `ptq quantize --json` prints."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

from ptq.formats.shapes import weight_count
from ptq.model.skeleton import Skeleton
from ptq.pipeline.solution import Findings
from ptq.pipeline.validation import Validation
from ptq.planning.forecast import Forecast, forecast_serving
from ptq.planning.plan import Plan
from ptq.planning.sizes import bits_per_weight, model_weight_count, original_bytes
from ptq.report.phrases import runtime_warnings
from ptq.report.verdict import caveats, remedy, unseen_caveats, verdict
from ptq.runtime.diagnosis import Passage
from ptq.sources.source import Source
from ptq.util.dtypes import dtype_name

WORST_LAYERS = 5


def _describe_method(plan: Plan) -> str:
    if not plan.is_rotated:
        return str(plan.method)
    return f"{'a learned rotation' if plan.method.rotation_steps else 'rotation'}, {plan.method}"


def _whole_model_figures(plan: Plan, quantized: Iterable[str], tensor_bytes: int) -> dict[str, float]:
    count = model_weight_count(plan)
    return {
        "model_bits_per_weight": 8 * tensor_bytes / count,
        "quantized_share": weight_count(plan.layers.shapes, quantized) / count,
    }


def _passage(passage: Passage) -> dict[str, Any]:
    return {"context": passage.context, "text": "".join(text for text, _ in passage.pieces), "kl": passage.kl}


def _caveats(skeleton: Skeleton, validated: Validation) -> list[str]:
    unseen = unseen_caveats(validated.variant_kls, skeleton.is_multimodal)
    return unseen + caveats(validated.figures, skeleton.text_config.vocab_size)


def summarize_plan(plan: Plan, forecast: Forecast) -> dict[str, Any]:
    source = plan.skeleton.source
    return {
        "model": source.name,
        "format": plan.exporter.name,
        "file": plan.exporter.model_file,
        "scheme": forecast.scheme,
        "method": _describe_method(plan),
        "device": str(plan.device),
        "dtype": dtype_name(plan.skeleton.dtype),
        "kinds": [asdict(kind) for kind in forecast.kinds],
        "layers": len(plan.layers.shapes),
        "bits_per_weight": forecast.bits_per_weight,
        **_whole_model_figures(plan, plan.layers.shapes, forecast.tensor_bytes),
        "original_bytes": original_bytes(plan),
        "bytes": forecast.tensor_bytes + plan.exporter.header_bytes(plan.skeleton, plan.layers.shapes),
        "tensor_bytes": forecast.tensor_bytes,
        "calibration_tokens": plan.text.tokens,
        "memory_bytes": forecast.memory_bytes,
        "disk_bytes": forecast.disk_bytes,
        "runtimes": forecast.serving.obstacles,
        "conditions": forecast.serving.conditions,
        "tensor_parallel": forecast.tensor_parallel,
        "advice": forecast.advice,
        "notes": [*plan.notes, *runtime_warnings(forecast.serving.obstacles), *forecast.notes],
    }


def summarize_run(
    plan: Plan,
    forecast: Forecast,
    findings: Findings,
    validated: Validation | None,
    calibration_tokens: int,
    written: Source,
) -> dict[str, Any]:
    """Holds nothing that differs between two runs of one command."""
    layers = plan.layers
    quantized = list(findings.errors)
    type_counts = Counter(layers.schemes[name].weights.element.name for name in quantized)
    worst = sorted(quantized, key=lambda name: -findings.errors[name])[:WORST_LAYERS]
    serving = forecast_serving(plan)  # a target has chosen by now
    max_kl = plan.recipe.max_kl
    validation = validated.figures if validated else None
    return {
        "format": plan.exporter.name,
        "file": plan.exporter.model_file,
        "scheme": forecast.scheme,
        "method": _describe_method(plan),
        "layers": len(quantized),
        "layers_by_type": dict(sorted(type_counts.items())),
        "bits_per_weight": bits_per_weight(plan, quantized),
        **_whole_model_figures(plan, quantized, written.size),
        "original_bytes": original_bytes(plan),
        "bytes": written.file_bytes,
        "tensor_bytes": written.size,
        "calibration_tokens": calibration_tokens,
        "validation": validation,
        "verdict": verdict(validation["kl"]) if validation else None,
        "caveats": _caveats(plan.skeleton, validated) if validated else [],
        "remedy": remedy(plan, validation["kl"], calibration_tokens) if validation else None,
        "answers": validated.evidence.answers if validated else [],
        "passages": [_passage(each) for each in validated.evidence.passages] if validated else [],
        "writes_text": plan.skeleton.is_language_model,
        "kv_cache": plan.recipe.kv_cache,
        "passed": max_kl is None or (validation is not None and validation["kl"] <= max_kl),
        "worst_layers": {name: findings.errors[name] for name in worst},
        "fallbacks": findings.fallbacks,
        "expert_tokens": findings.expert_tokens,
        "runtimes": serving.obstacles,
        "conditions": serving.conditions,
        "serve_flags": serving.flags,
        "tensor_parallel": forecast.tensor_parallel,
        "notes": [*plan.notes, *runtime_warnings(serving.obstacles)],
    }
