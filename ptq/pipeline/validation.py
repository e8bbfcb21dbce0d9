"""Score the exported files against the original."""

from collections.abc import Mapping
from typing import NamedTuple

from ptq.planning.plan import Plan
from ptq.runtime.runnable import make_runnable
from ptq.scoring.evidence import Evidence
from ptq.scoring.figures import make_reference
from ptq.sources.source import Source
from ptq.tasks.task import Figures, HeldOut


class Validation(NamedTuple):
    figures: Figures
    evidence: Evidence  # for the owner
    public_evidence: Evidence  # with nothing of the user's data
    variant_figures: dict[str, Figures]  # by where a runtime computes otherwise


def validate(plan: Plan, written: Source, variants: Mapping[str, Source], held_out: HeldOut) -> Validation:
    task = plan.task
    models = [make_runnable(each, plan.device, plan.recipe.dtype) for each in (written, *variants.values())]
    reference = make_reference(plan.original.source, models[0])
    scores = task.score(models, reference, held_out, plan.memory.batch_tokens, plan.memo)
    figures, *variant_figures = map(task.summarize, models, scores)
    whole = (plan.original.source, written) if plan.holds_whole_model else ()
    quick = [make_runnable(each, plan.device, plan.recipe.dtype, for_speed=True) for each in whole]
    evidence = task.evidence(held_out, scores[0], quick, plan.memo)
    return Validation(figures, *evidence, dict(zip(variants, variant_figures, strict=True)))
