"""What a run found, as the object that `ptq quantize --json` prints."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ptq.block.solve import Solved
from ptq.display import runtime_warnings
from ptq.model.source import open_source, read_json
from ptq.plan import Plan
from ptq.planning.runtimes import obstacles
from ptq.planning.sizes import bits_per_weight

WORST_LAYERS = 5
# Perplexity rises by about e^KL, so these are rises of up to 1%, 5%, 16% and 65%.
VERDICTS = {0.01: "nearly lossless", 0.05: "small loss", 0.15: "noticeable loss", 0.5: "heavy loss"}


def findings_path(work: Path, shard: int) -> Path:
    return work / f".findings-{shard}.json"


@dataclass
class Findings:
    errors: dict[str, float] = field(default_factory=dict)  # for each quantized layer
    fallbacks: dict[str, list[str]] = field(default_factory=dict)
    expert_tokens: dict[str, list[int]] = field(default_factory=dict)

    @classmethod
    def of(cls, prefix: str, solved: Solved) -> "Findings":
        return cls(
            {prefix + name: error for name, error in solved.errors.items()},
            {what: [prefix + name for name in names] for what, names in solved.fallbacks.items() if names},
            {prefix + name: counts for name, counts in solved.expert_tokens.items()},
        )

    @classmethod
    def read(cls, work: Path, depth: int) -> "Findings":
        whole = cls()
        for part in (cls(**read_json(findings_path(work, shard))) for shard in range(depth + 1)):
            whole.errors |= part.errors
            whole.expert_tokens |= part.expert_tokens
            for what, names in part.fallbacks.items():
                whole.fallbacks.setdefault(what, []).extend(names)
        return whole


def verdict(kl: float) -> str:
    return next((word for bound, word in VERDICTS.items() if kl <= bound), "ruined")


def summarize(
    plan: Plan,
    folder: Path,
    findings: Findings,
    tokens: int,
    validation: dict[str, Any] | None,
    expected: dict[str, Any],
) -> dict[str, Any]:
    """Holds nothing that differs between two runs of one command. `expected` is the plan's forecast."""
    limit, runtimes = plan.recipe.max_kl, obstacles(plan.skeleton, plan.schemes, plan.shapes)
    worst = sorted(findings.errors.items(), key=lambda item: -item[1])[:WORST_LAYERS]
    return {
        "scheme": expected["scheme"],
        "method": str(plan.method),
        "layers": len(findings.errors),
        "layers_by_type": dict(sorted(Counter(plan.schemes[n].weights.element.name for n in findings.errors).items())),
        "bits_per_weight": bits_per_weight(plan, list(findings.errors)),
        "original_bytes": plan.skeleton.source.size,
        "bytes": open_source(folder).size,
        "calibration_tokens": tokens,
        "validation": validation,
        "verdict": validation and verdict(validation["kl"]),
        "passed": limit is None or (validation is not None and validation["kl"] <= limit),
        "worst_layers": dict(worst),
        "fallbacks": findings.fallbacks,
        "expert_tokens": findings.expert_tokens,
        "runtimes": runtimes,
        "tensor_parallel": expected["tensor_parallel"],
        "notes": [*plan.notes, *runtime_warnings(runtimes)],
    }
