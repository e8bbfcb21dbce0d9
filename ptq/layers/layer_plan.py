"""Which layers are quantized, to which scheme each, and which must share one because a runtime fuses them."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from itertools import accumulate
from typing import Any

from ptq.formats.scheme import ELEMENTS, Grid, Scheme, Shapes
from ptq.layers.scheme_choice import choose_scheme, tiny_misfits
from ptq.model.linears import block_linears, expert_owners, shape_of, tower_linears
from ptq.model.packed_embedding import can_pack
from ptq.model.skeleton import Skeleton
from ptq.model.stacked_experts import stacked_experts
from ptq.recipe import Recipe, recipe_for_layers
from ptq.util.messages import Notes, PtqError
from ptq.util.numbers import counted, examples

Readers = Iterable[Sequence[str]]  # for each input, the layers that read it

TOWER_SIDE = 64  # vLLM builds a tower's layer in floats unless this divides its sides
# Fused in every architecture that has them.
ALWAYS_FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
)
# Fused in the architectures that vLLM 0.35 has. A layer takes the first set that names it.
FUSED = (
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
    ("wk", "weights_proj"),
    ("wq_a", "wkv", "wgate"),
    ("linear_attn.q_proj", "linear_attn.k_proj", "linear_attn.v_proj", "linear_attn.g_proj"),
    *ALWAYS_FUSED,
)


def fused_sets(skeleton: Skeleton, names: Iterable[str], table: Sequence[Sequence[str]] = FUSED) -> list[list[str]]:
    """The layers, in sets that a runtime gives one scheme: fused projections, and a block's experts."""
    owners = expert_owners(skeleton)
    endings = [tuple(f".{member}" for member in members) for members in table]
    sets: dict[object, list[str]] = defaultdict(list)
    for name in names:
        parent, _, leaf = name.rpartition(".")
        partners = next((members for members in endings if name.endswith(members)), leaf)
        sets[owners.get(name) or (parent, partners)].append(name)
    return list(sets.values())


def join_overlapping(sets: list[list[str]], links: Iterable[Sequence[str]]) -> list[list[str]]:
    """Join the sets that have layers in one link."""
    set_of = {name: members for members in sets for name in members}
    for link in links:
        linked = [name for name in link if name in set_of]
        for name in linked[1:]:
            kept = set_of[linked[0]]
            if set_of[name] is not kept:
                kept += set_of[name]
                set_of |= dict.fromkeys(kept, kept)
    return [members for members in sets if set_of[members[0]] is members]


def siblings(readers: Readers) -> Iterator[list[str]]:
    """The layers that read one input in one module. A runtime may fuse those, whatever their names."""
    for names in readers:
        by_parent = defaultdict(list)
        for name in names:
            by_parent[name.rpartition(".")[0]].append(name)
        yield from by_parent.values()


@dataclass(frozen=True)
class LayerPlan:
    shapes: dict[str, tuple[int, int]]  # of each layer to quantize
    schemes: dict[str, Scheme]  # likewise
    default_scheme: Scheme  # the recipe's own
    has_kv_scales: bool = False
    pattern_schemes: dict[str, Scheme] = field(default_factory=dict)  # for each pattern of the recipe's `layers`
    unclaimed: Sequence[str] = ()  # the layers that no pattern matches, whose bit width a target may choose
    mix: str | None = None  # the format's name for this choice of schemes, if it has one
    is_open: bool = False  # whether that name allows any schemes that are no larger together

    def with_schemes(self, schemes: dict[str, Scheme]) -> "LayerPlan":
        ordered = {name: replace(each, column_order=self.schemes[name].column_order) for name, each in schemes.items()}
        return replace(self, schemes=self.schemes | ordered)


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


def _named_apart(skeleton: Skeleton, recipe: Recipe, names: Collection[str]) -> list[str]:
    """Those that a pattern of the recipe's names, which names no layer of the blocks."""
    shapes = block_linears(skeleton)
    patterns = [pattern for pattern in recipe.layers if not _matching(skeleton, pattern, shapes)]
    named = {name for pattern in patterns for name in _matching(skeleton, pattern, names)}
    return [name for name in names if name in named]


def names_head(skeleton: Skeleton, recipe: Recipe) -> bool:
    """The head is quantized only for a pattern that names nothing else."""
    heads = [skeleton.head_name] if skeleton.head_name and skeleton.is_decoder else []
    return bool(_named_apart(skeleton, recipe, heads))


def _requested_tower(skeleton: Skeleton, recipe: Recipe, notes: Notes) -> dict[str, tuple[int, int]]:
    shapes = tower_linears(skeleton)
    names = _named_apart(skeleton, recipe, shapes)
    if odd := [name for name in names if any(side % TOWER_SIDE for side in shapes[name])]:
        notes.add(
            f"{counted(len(odd), 'layer')} of the tower stay as they are, as {TOWER_SIDE} does not divide their sides."
        )
    return {name: shapes[name] for name in names if name not in odd}


def _requested_head(skeleton: Skeleton, recipe: Recipe) -> dict[str, tuple[int, int]]:
    head = skeleton.head_name
    if head is None or not names_head(skeleton, recipe):
        return {}
    if any(f"{head}.weight" in pair for pair in skeleton.tied.items()):
        raise PtqError(f"{head} is tied to the embeddings, so it cannot be quantized alone. Add --embeddings.")
    return {head: shape_of(skeleton.model, head)}


def without_ignored(skeleton: Skeleton, recipe: Recipe, shapes: Shapes, notes: Notes) -> dict[str, tuple[int, int]]:
    ignored = set()
    for pattern in recipe.ignore:
        matches = set(_matching(skeleton, pattern, dict(skeleton.model.named_modules())))
        if not matches:
            raise PtqError(f"--ignore {pattern} matches nothing. Layers are named like {examples(list(shapes))}.")
        if skeleton.head_name in matches:
            matches.add(str(skeleton.head_matrix))
        elif matches.isdisjoint([*shapes, *stacked_experts(skeleton)]):
            notes.add(f"--ignore {pattern} changes nothing: it matches only modules that are never quantized.")
        ignored |= matches
    if not any(map(skeleton.is_in_block, shapes.keys() - ignored)):
        raise PtqError(f"No layer of {skeleton.source.name}'s blocks is left to quantize.")
    return {name: shape for name, shape in shapes.items() if name not in ignored}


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
    for first, *others in fused_sets(skeleton, block_linears(skeleton) | tower_linears(skeleton), fused):
        for other in others:
            if schemes.get(other) != schemes.get(first):
                raise PtqError(f"vLLM fuses {first} with {other}, so they must share a scheme, or be ignored together.")


def _pattern_recipe(recipe: Recipe, settings: dict[str, Any], is_outside_blocks: bool) -> Recipe:
    if is_outside_blocks:
        settings = {"activations": "none"} | settings
        if settings["activations"] != "none":
            raise PtqError("The head's activations cannot be quantized, nor a tower's. Take that setting out.")
    if settings.get("activations") == "none":
        recipe = replace(recipe, static=False)
    return recipe_for_layers(recipe, settings)


def with_embeddings(skeleton: Skeleton, layers: LayerPlan, element: str, group_sizes: Sequence[int]) -> LayerPlan:
    """They get the first of the group sizes that fits."""
    name = str(skeleton.embedding_matrix)
    embeddings = skeleton.model.get_input_embeddings()
    if skeleton.model.get_submodule(name) is not embeddings or not can_pack(embeddings):
        raise PtqError(f"{skeleton.source.name}'s embeddings are not a plain table of its own. Leave --embeddings out.")
    rows, columns = shape_of(skeleton.model, name)
    size = next((size for size in group_sizes if columns % size == 0), None)
    if size is None:
        raise PtqError(f"Groups of {group_sizes[-1]} do not divide the embeddings' size of {columns}. Leave them out.")
    schemes = layers.schemes | {name: Scheme(Grid(ELEMENTS[element], "group", size))}
    return replace(layers, shapes=layers.shapes | {name: (rows, columns)}, schemes=schemes)


def plan_layers(skeleton: Skeleton, recipe: Recipe, fused: Sequence[Sequence[str]], notes: Notes) -> LayerPlan:
    """Of the blocks, and of the head and a tower if the recipe names them.

    The format's runtimes run each `fused` set as one.
    """
    requested = _requested_head(skeleton, recipe) | _requested_tower(skeleton, recipe, notes)
    shapes = without_ignored(skeleton, recipe, block_linears(skeleton) | requested, notes)
    unclaimed = dict(shapes)
    pattern_schemes = {}
    claimed_schemes: dict[str, Scheme] = {}
    experts = expert_owners(skeleton).keys()
    for pattern, settings in recipe.layers.items():
        claimed = claim(skeleton, pattern, unclaimed)
        pattern_recipe = _pattern_recipe(recipe, settings, not all(map(skeleton.is_in_block, claimed)))
        pattern_schemes[pattern] = choose_scheme(pattern_recipe, claimed, notes, not experts.isdisjoint(claimed))
        claimed_schemes |= dict.fromkeys(claimed, pattern_schemes[pattern])

    if misfits := tiny_misfits(recipe, unclaimed):
        left = [name for names in fused_sets(skeleton, unclaimed) if not misfits.isdisjoint(names) for name in names]
        unclaimed = {name: shape for name, shape in unclaimed.items() if name not in left}
        shapes = {name: shape for name, shape in shapes.items() if name not in left}
        notes.add(f"{counted(len(left), 'small layer')} fit no group, and stay as they are: {examples(left)}.")
    if unclaimed:
        default_scheme = choose_scheme(recipe, unclaimed, notes, not experts.isdisjoint(unclaimed))
    else:
        default_scheme = next(iter(pattern_schemes.values()))
    schemes = {name: claimed_schemes.get(name, default_scheme) for name in shapes}
    _check_fused(skeleton, schemes, fused)
    return LayerPlan(shapes, schemes, default_scheme, bool(recipe.kv_cache), pattern_schemes, list(unclaimed))
