"""Score the exported files against the original."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ptq.data.encoding import Encoder
from ptq.planning.plan import Plan
from ptq.runtime.runnable import make_runnable
from ptq.scoring.evidence import (
    Evidence,
    answer,
    built_in_prompts,
    kl_by_position,
    own_prompts,
    side_by_side,
    worst_passages,
)
from ptq.scoring.figures import Texts, all_windows, make_reference, score_texts, summarize_scores
from ptq.sources.source import Source


class Validation(NamedTuple):
    figures: dict[str, Any]
    evidence: Evidence  # for the owner
    public_evidence: Evidence  # with nothing of the user's text
    variant_kls: dict[str, float]  # by where a runtime computes otherwise


def validate(plan: Plan, written: Source, variants: Mapping[str, Source], texts: Texts) -> Validation:
    model, *others = (make_runnable(each, plan.device, plan.recipe.dtype) for each in (written, *variants.values()))
    reference = make_reference(plan.original.source, model)
    scores, *other_scores = score_texts([model, *others], reference, texts, plan.memory.batch_tokens, plan.memo)
    variant_kls = [summarize_scores(*pair)["kl"] for pair in zip(others, other_scores, strict=True)]

    encoder = Encoder(plan.original.source.load_tokenizer(), plan.recipe.chat_options)
    own = own_prompts(texts)[:1]
    answers = []
    if plan.holds_whole_model:
        prompts = own + built_in_prompts(encoder)[len(own) :]
        sources = (plan.original.source, written)
        quick = [make_runnable(each, plan.device, plan.recipe.dtype, for_speed=True) for each in sources]
        triples = zip(prompts, *(answer(each, prompts) for each in quick), strict=True)
        answers = [side_by_side(encoder.tokenizer, *triple) for triple in triples]
    windows = all_windows(scores)
    evidence = Evidence(kl_by_position(windows), worst_passages(windows, encoder.tokenizer), answers)

    public = Evidence(evidence.by_position, [], [])
    are_options_plain = all(isinstance(value, int | float | None) for value in plan.recipe.chat_options.values())
    if are_options_plain:  # or else the template has put their text into every prompt
        passages = worst_passages(scores.get("self", []), encoder.tokenizer)
        public = public._replace(passages=passages, answers=answers[len(own) :])
    return Validation(summarize_scores(model, scores), evidence, public, dict(zip(variants, variant_kls, strict=True)))
