"""Whether to rotate a model's weights."""

from dataclasses import replace

import torch

from ptq.formats.scheme import Scheme
from ptq.model.rotation import NotRotatableError, find_rotation
from ptq.model.skeleton import Skeleton, with_untied_head
from ptq.recipe import Recipe, defaults_of
from ptq.sources.rotation import RotatedSource
from ptq.util.errors import PtqError
from ptq.util.text import format_size

METHODS_THAT_RESCALE = ("auto", "int8")  # the others keep the original's channels, which an adapter relies on


def _scheme_gains(scheme: Scheme) -> bool:
    """A float's error does not depend on outliers, and ternary weights would no longer be ternary."""
    element = scheme.weights.element
    return not (element.is_float or element.is_ternary_or_binary or element.is_gguf)


def _is_wanted_by_default(skeleton: Skeleton, recipe: Recipe, scheme: Scheme) -> bool:
    is_free = not skeleton.tied and not recipe.calibration
    return defaults_of(recipe).rotate and recipe.method in METHODS_THAT_RESCALE and is_free and _scheme_gains(scheme)


def plan_rotation(
    skeleton: Skeleton, recipe: Recipe, scheme: Scheme, device: torch.device
) -> tuple[Skeleton, list[str]]:
    """The skeleton to quantize, which is the same one unless it is rotated. Also returns notes."""
    if recipe.rotate is False or not (recipe.rotate or _is_wanted_by_default(skeleton, recipe, scheme)):
        return skeleton, []
    if recipe.calibration or recipe.gguf_template:
        flag = "--calibration" if recipe.calibration else "--gguf-template"
        raise PtqError(f"{flag} describes the original's channels, which --rotate would mix. Give one of them.")
    untied = with_untied_head(skeleton) if skeleton.tied else skeleton
    try:
        rotation = find_rotation(untied)
    except NotRotatableError as error:
        if recipe.rotate:
            raise PtqError(f"{skeleton.source.name} cannot be rotated, since {error}. Leave --rotate out.") from error
        return skeleton, [f"The model is not rotated, since {error}."]
    notes = []
    if skeleton.tied:
        size = format_size(untied.source.headers[untied.weight_key(str(untied.head_name))].nbytes)
        notes.append(f"Rotation unties the head, a second matrix of {size} unquantized.")
    return replace(untied, source=RotatedSource(untied.source, rotation, device)), notes
