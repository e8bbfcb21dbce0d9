"""Which layers are quantized, and to which scheme each."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from itertools import accumulate
from typing import Any

from ptq.export.fused_layers import fused_sets
from ptq.export.vllm_rules import GROUP_SIZE_WITHOUT_MARLIN, routes_on_inputs
from ptq.formats.scheme import Scheme
from ptq.formats.shapes import Shapes
from ptq.model.linears import block_linears, expert_owners, weight_of
from ptq.model.packed_embedding import can_pack
from ptq.model.skeleton import Skeleton
from ptq.model.stacked_experts import stacked_experts
from ptq.planning.schemes import choose_scheme, embedding_scheme, tiny_misfits
from ptq.recipe import Recipe, recipe_for_layers
from ptq.util.errors import PtqError
from ptq.util.text import counted, examples


@dataclass(frozen=True)
class LayerPlan:
    shapes: dict[str, tuple[int, int]]  # of each layer to quantize
    schemes: dict[str, Scheme]  # likewise
    default_scheme: Scheme  # the recipe's own
    pattern_schemes: dict[str, Scheme]  # for each pattern of the recipe's `layers`
    unclaimed: list[str]  # the layers that no pattern matches, whose bit width a target may choose
    mix: str | None = None  # GGUF's name for this choice of schemes

    def with_schemes(self, schemes: dict[str, Scheme]) -> "LayerPlan":
        return replace(self, schemes=self.schemes | schemes)


def _matching(skeleton: Skeleton, pattern: str, names: Iterable[str]) -> list[str]:
    """A layer goes by the model's name for it, and by the checkpoint's. It also matches if a module around it does."""

    def matches(name: str) -> bool:
        if pattern.startswith("re:"):
            enclosing = accumulate(name.split("."), "{}.{}".format)
            return any(re.match(pattern.removeprefix("re:"), module) for module in enclosing)
        return fnmatchcase(f".{name}.", f"*.{pattern}.*")

    return [name for name in names if matches(name) or matches(skeleton.stored_name(name))]


def ignored_modules(skeleton: Skeleton, recipe: Recipe, names: Collection[str]) -> set[str]:
    return {name for pattern in recipe.ignore for name in _matching(skeleton, pattern, names)}


def names_head(skeleton: Skeleton, recipe: Recipe) -> bool:
    """The head is quantized only for a pattern that names nothing else."""
    shapes = block_linears(skeleton)
    patterns = [pattern for pattern in recipe.layers if not _matching(skeleton, pattern, shapes)]
    return any(_matching(skeleton, pattern, filter(None, [skeleton.head_name])) for pattern in patterns)


def _requested_head(skeleton: Skeleton, recipe: Recipe) -> dict[str, tuple[int, int]]:
    head = skeleton.head_name
    if head is None or not names_head(skeleton, recipe):
        return {}
    if any(f"{head}.weight" in pair for pair in skeleton.tied.items()):
        raise PtqError(f"{head} is tied to the embeddings, so it cannot be quantized alone. Add --embeddings.")
    rows, columns = weight_of(skeleton.model, head).shape
    return {head: (rows, columns)}


def without_ignored(skeleton: Skeleton, recipe: Recipe, shapes: Shapes) -> tuple[dict[str, tuple[int, int]], list[str]]:
    """Also returns notes."""
    ignored = set()
    notes = []
    for pattern in recipe.ignore:
        matches = set(_matching(skeleton, pattern, dict(skeleton.model.named_modules())))
        if not matches:
            raise PtqError(f"--ignore {pattern} matches nothing. Layers are named like {examples(list(shapes))}.")
        if skeleton.head_name in matches:
            matches.add(str(skeleton.head_matrix))
        elif matches.isdisjoint([*shapes, *stacked_experts(skeleton)]):
            notes.append(f"--ignore {pattern} changes nothing: it matches only modules that are never quantized.")
        ignored |= matches
    if not any(map(skeleton.is_in_block, shapes.keys() - ignored)):
        raise PtqError(f"No layer of {skeleton.source.name}'s blocks is left to quantize.")
    return {name: shape for name, shape in shapes.items() if name not in ignored}, notes


def claim(skeleton: Skeleton, pattern: str, unclaimed: dict[str, tuple[int, int]]) -> dict[str, tuple[int, int]]:
    """Take the layers that a pattern of the recipe's matches out of `unclaimed`."""
    names = _matching(skeleton, pattern, unclaimed)
    head = skeleton.head_matrix
    if head in unclaimed and head not in names and _matching(skeleton, pattern, [str(skeleton.head_name)]):
        names.append(str(head))
    if not names:
        raise PtqError(
            f"{pattern} in the recipe's layers matches no layer that is still to be given a scheme. "
            f"Layers are named like {examples(list(block_linears(skeleton)))}."
        )
    return {name: unclaimed.pop(name) for name in names}


def _check_fused(skeleton: Skeleton, schemes: dict[str, Scheme], fused: Sequence[Sequence[str]]) -> None:
    for first, *others in fused_sets(skeleton, block_linears(skeleton), fused):
        for other in others:
            if schemes.get(other) != schemes.get(first):
                raise PtqError(f"vLLM fuses {first} with {other}, so they must share a scheme, or be ignored together.")


def _pattern_recipe(recipe: Recipe, settings: dict[str, Any], is_head: bool) -> Recipe:
    if is_head:
        settings = {"activations": "none"} | settings
        if settings["activations"] != "none":
            raise PtqError("The head's activations cannot be quantized. Take that setting out.")
    if settings.get("activations") == "none":
        recipe = replace(recipe, static=False)
    return recipe_for_layers(recipe, settings)


def _with_embeddings(skeleton: Skeleton, layers: LayerPlan, recipe: Recipe) -> LayerPlan:
    name = str(skeleton.embedding_matrix)
    embeddings = skeleton.model.get_input_embeddings()
    if skeleton.model.get_submodule(name) is not embeddings or not can_pack(embeddings):
        raise PtqError(f"{skeleton.source.name}'s embeddings are not a plain table of its own. Leave --embeddings out.")
    rows, columns = weight_of(skeleton.model, name).shape
    schemes = layers.schemes | {name: embedding_scheme(recipe, columns)}
    return replace(layers, shapes=layers.shapes | {name: (rows, columns)}, schemes=schemes)


def _with_scales_for_llama4(recipe: Recipe, shapes: Shapes) -> tuple[Recipe, list[str]]:
    """vLLM would compute something else under the usual ones. Also returns notes."""
    if recipe.group_size or recipe.granularity or recipe.format not in (None, "compressed-tensors"):
        return recipe, []
    scheme, _ = choose_scheme(recipe, {})
    if scheme.weights.granularity == "block":
        return replace(recipe, granularity="channel"), ["Scales are per channel, as vLLM misreads this model's blocks."]
    size = GROUP_SIZE_WITHOUT_MARLIN
    if scheme.activations or scheme.weights.element.is_float or any(columns % size for _, columns in shapes.values()):
        return recipe, []
    return replace(recipe, group_size=size), [f"The group size is {size}, as vLLM runs smaller ones wrongly here."]


def plan_layers(skeleton: Skeleton, recipe: Recipe, fused: Sequence[Sequence[str]]) -> tuple[LayerPlan, list[str]]:
    """`fused` are the layers that the format's runtimes run as one. Also returns notes."""
    linears = block_linears(skeleton)
    shapes, notes = without_ignored(skeleton, recipe, linears | _requested_head(skeleton, recipe))
    if routes_on_inputs(skeleton):
        recipe, more_notes = _with_scales_for_llama4(recipe, shapes)
        notes += more_notes
    unclaimed = dict(shapes)
    pattern_schemes = {}
    claimed_schemes: dict[str, Scheme] = {}
    experts = expert_owners(skeleton).keys()
    for pattern, settings in recipe.layers.items():
        claimed = claim(skeleton, pattern, unclaimed)
        pattern_recipe = _pattern_recipe(recipe, settings, skeleton.head_name in claimed)
        scheme, scheme_notes = choose_scheme(pattern_recipe, claimed, not experts.isdisjoint(claimed))
        pattern_schemes[pattern] = scheme
        claimed_schemes |= dict.fromkeys(claimed, scheme)
        notes += scheme_notes
    if misfits := tiny_misfits(recipe, unclaimed):
        left = [name for names in fused_sets(skeleton, unclaimed) if not misfits.isdisjoint(names) for name in names]
        unclaimed = {name: shape for name, shape in unclaimed.items() if name not in left}
        shapes = {name: shape for name, shape in shapes.items() if name not in left}
        notes.append(f"{counted(len(left), 'small layer')} fit no group, and stay as they are: {examples(left)}.")
    if unclaimed:
        default_scheme, scheme_notes = choose_scheme(recipe, unclaimed, not experts.isdisjoint(unclaimed))
        notes += scheme_notes
    else:
        default_scheme = next(iter(pattern_schemes.values()))
    schemes = {name: claimed_schemes.get(name, default_scheme) for name in shapes}
    _check_fused(skeleton, schemes, fused)
    layers = LayerPlan(shapes, schemes, default_scheme, pattern_schemes, list(unclaimed))
    return _with_embeddings(skeleton, layers, recipe) if recipe.embeddings else layers, notes
