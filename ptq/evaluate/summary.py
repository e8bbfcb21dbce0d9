"""What a run found, as the object that `ptq quantize --json` prints."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ptq.formats.compressed import stored_bits
from ptq.model.source import open_source
from ptq.plan import Plan

WORST_LAYERS = 5


@dataclass
class Findings:
    errors: dict[str, float] = field(default_factory=dict)  # for each quantized layer
    fallbacks: dict[str, list[str]] = field(default_factory=dict)
    expert_tokens: dict[str, list[int]] = field(default_factory=dict)

    def add(
        self,
        prefix: str,
        planned: Sequence[str],
        errors: Mapping[str, float],
        fallbacks: Mapping[str, list[str]],
        expert_tokens: Mapping[str, list[int]],
    ) -> None:
        self.errors |= {prefix + name: error for name, error in errors.items()}
        self.expert_tokens |= {prefix + name: counts for name, counts in expert_tokens.items()}
        unused = {"not quantized, as the model never calls them": [name for name in planned if name not in errors]}
        for what, names in {**fallbacks, **unused}.items():
            if names:
                self.fallbacks.setdefault(what, []).extend(prefix + name for name in names)


def summarize(
    plan: Plan, folder: Path, findings: Findings, tokens: int, validation: dict[str, Any] | None, seconds: float
) -> dict[str, Any]:
    shapes, limit = [plan.shapes[name] for name in findings.errors], plan.recipe.max_kl
    bits = sum(stored_bits(plan.scheme, *shape, plan.skeleton.stored_dtype) for shape in shapes)
    worst = sorted(findings.errors.items(), key=lambda item: -item[1])[:WORST_LAYERS]
    return {
        "output": str(folder),
        "scheme": str(plan.scheme),
        "method": str(plan.method),
        "layers": len(shapes),
        "bits_per_weight": bits / sum(rows * columns for rows, columns in shapes),
        "original_bytes": plan.skeleton.source.size,
        "bytes": open_source(folder).size,
        "calibration_tokens": tokens,
        "validation": validation,
        "passed": limit is None or (validation is not None and validation["kl"] <= limit),
        "worst_layers": dict(worst),
        "fallbacks": findings.fallbacks,
        "expert_tokens": findings.expert_tokens,
        "notes": list(plan.notes),
        "seconds": round(seconds, 1),
    }
