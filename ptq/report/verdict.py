"""A KL as a grade, how far that grade can be trusted, and what would most likely improve it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ptq.formats.scheme import INTEGER_BIT_WIDTHS
from ptq.planning.plan import Plan
from ptq.planning.text_size import calibration_samples
from ptq.report.phrases import dataset_title
from ptq.util.text import counted

# By the highest KL. Perplexity rises by about e^KL, so these are rises of up to 1%, 5%, 16% and 65%.
VERDICTS = {0.01: "nearly lossless", 0.05: "small loss", 0.15: "noticeable loss", 0.5: "heavy loss"}
GOOD_ENOUGH_KL = 0.05
FEW_BITS = "too few bits for this model"
ERROR_BAR = 2  # standard errors either way
LARGER_MIXES = {3: "q3_k_m", 4: "q4_k_m", 5: "q5_k_m", 6: "q6_k", 8: "q8_0"}
FEWEST_TOKENS = 1000
NONSENSE_PERPLEXITY = 500
NONSENSE_SHARE = 0.25  # of the vocabulary's size, which is the perplexity of a guess

Figures = Mapping[str, Any]


def verdict(kl: float) -> str:
    return next((words for highest, words in VERDICTS.items() if kl <= highest), "ruined")


def text_caveats(figures: Figures, vocabulary: int) -> list[str]:
    """Those that hold for any model scored on this text."""
    found = []
    for each in figures["datasets"]:
        name = dataset_title(each["dataset"])
        if each["tokens"] < FEWEST_TOKENS:
            found.append(f"Only {counted(each['tokens'], 'token')} of {name} were scored: too few to rely on.")
        if each["reference_perplexity"] > min(NONSENSE_PERPLEXITY, NONSENSE_SHARE * vocabulary):
            found.append(
                f"The original itself scores a perplexity of {each['reference_perplexity']:,.0f} on {name}, so "
                "agreeing with it there says little. Check the model, its tokenizer and the text."
            )
    return found


def unseen_caveats(variant_kls: Mapping[str, float], is_multimodal: bool) -> list[str]:
    """Of the uses that the verdict does not speak for."""
    found = [f'{where}, it is "{verdict(kl)}", at a KL of {kl:.3g}.' for where, kl in variant_kls.items()]
    if is_multimodal:
        found.append("No image or sound was seen, in calibration or in validation: the verdict is of text alone.")
    return found


def caveats(figures: Figures, vocabulary: int) -> list[str]:
    found = text_caveats(figures, vocabulary)
    if figures["kl_standard_error"] is None:
        return [*found, "One window gives no error bar."]
    best, worst = (verdict(figures["kl"] + sign * ERROR_BAR * figures["kl_standard_error"]) for sign in (-1, 1))
    if best != worst:
        found.append(f'The error bar spans two grades, from "{best}" to "{worst}".')
    worst_dataset = max(figures["datasets"], key=lambda each: each["kl"])
    if (grade := verdict(worst_dataset["kl"])) != verdict(figures["kl"]):
        found.append(f'On {dataset_title(worst_dataset["dataset"])} alone it is "{grade}".')
    return found


def _more_bits(plan: Plan) -> str | None:
    element = plan.layers.default_scheme.weights.element
    if plan.recipe.target_bits:
        return f"--target-bits {plan.recipe.target_bits + 0.5:g}"
    if plan.recipe.has_target or element.bits == 8 or plan.layers.default_scheme.activations:
        return None
    if element.is_gguf:
        return next(f"--weights {mix}" for bits, mix in LARGER_MIXES.items() if bits > element.bits)
    return None if element.is_float else f"--bits {next(bits for bits in INTEGER_BIT_WIDTHS if bits > element.bits)}"


def _weaknesses(plan: Plan, kl: float, calibration_tokens: int) -> list[tuple[Any, str, str | None]]:
    """Whether each holds, its cause and its flags, the likeliest first."""
    recipe = plan.recipe
    with_default_text = replace(recipe, samples=None, defaults_version=None)  # a record pins older defaults
    usual_samples = calibration_samples(with_default_text, plan.layers.shapes, plan.text.seq_len, plan.device)
    usual_tokens = usual_samples * plan.text.seq_len
    more_text = f"--samples {usual_samples}"
    if calibration_tokens < plan.text.tokens:  # the dataset ran out
        more_text += " --dataset self"
    has_text = not recipe.calibration
    is_weight_only = not plan.layers.default_scheme.activations
    is_weak = recipe.method in ("rtn", "awq", "gptq") or not recipe.track
    is_static = has_text and recipe.static
    can_work_harder = has_text and is_weight_only and recipe.effort != "max"
    little_text = f"little text: {calibration_tokens:,} tokens, where the default is {usual_tokens:,}"
    full_method = "--method auto" if recipe.track else "--method auto --track"
    return [
        (0 < calibration_tokens < usual_tokens / 2, little_text, more_text),
        (has_text and is_weak, "a weaker method than the default", full_method),
        (has_text and recipe.effort == "low", "low effort", "--effort default"),
        (is_static, "static activation scales", "--dynamic"),
        (verdict(kl) != "noticeable loss", FEW_BITS, _more_bits(plan)),
        (can_work_harder, "rounding that more text and tuning would lessen", "--effort max"),
        (True, FEW_BITS, _more_bits(plan)),
    ]


def remedy(plan: Plan, kl: float, calibration_tokens: int) -> dict[str, str] | None:
    """The likeliest cause of a loss, and the flags that would mend it on top of the run's record."""
    max_kl = plan.recipe.max_kl
    if kl <= GOOD_ENOUGH_KL and (max_kl is None or kl <= max_kl):
        return None
    for holds, cause, flags in _weaknesses(plan, kl, calibration_tokens):
        if holds and flags:
            return {"cause": cause, "flags": flags}
    return None
