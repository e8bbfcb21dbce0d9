"""The recipe that a plan really follows, with nothing left to a default."""

from dataclasses import replace
from typing import Any

from ptq.formats.scheme import Scheme
from ptq.planning.plan import Plan
from ptq.planning.text_size import self_text_of
from ptq.recipe import Recipe


def _scheme_settings(scheme: Scheme) -> dict[str, Any]:
    weights = scheme.weights
    activations = scheme.activations
    if weights.element.is_gguf:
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
        damp=method.rounding.damp if method.gptq else None,
        samples=plan.text.samples or recipe.samples,
        seq_len=plan.text.seq_len if reads_text else recipe.seq_len,
        self_text=self_text_of(recipe) if plan.text.samples else recipe.self_text,
        rotate=plan.is_rotated,
        tune=method.tune,
        track=method.track if method.gptq else recipe.track,
        defaults_version=None,
    )
