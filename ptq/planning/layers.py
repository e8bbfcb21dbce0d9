"""Which layers are quantized, and to which scheme each."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase

from torch import nn

from ptq.errors import PtqError
from ptq.formats.scheme import Scheme
from ptq.model.experts import Experts, is_fused_experts
from ptq.model.skeleton import Skeleton
from ptq.planning.presets import Shapes, choose_scheme
from ptq.recipe import Recipe, expand_bits
from ptq.words import examples

# vLLM runs each of these sets as one layer, so the members must be treated alike.
FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
)


def layers_under(prefix: str, names: Iterable[str]) -> list[str]:
    return [name.removeprefix(prefix) for name in names if name.startswith(prefix)]


def routers(skeleton: Skeleton) -> set[str]:
    """Linears beside a set of experts that give a score to each expert, or one to a shared expert."""
    found = set()
    for name, module in skeleton.model.named_modules():
        if isinstance(module, Experts) or is_fused_experts(module):
            count = len(module if isinstance(module, Experts) else next(module.parameters()))
            parent = name.rpartition(".")[0]
            for other, layer in skeleton.model.get_submodule(parent).named_modules(prefix=parent):
                is_near = other.count(".") <= name.count(".") or "router" in other
                if is_near and isinstance(layer, nn.Linear) and layer.out_features in (1, count):
                    found.add(other)
    return found


def expert_owners(skeleton: Skeleton) -> dict[str, str]:
    """For each of the experts' Linears, the module that holds all of that block's experts."""
    return {
        layer: name
        for name, module in skeleton.model.named_modules()
        if isinstance(module, Experts)
        for layer, linear in module.named_modules(prefix=name)
        if isinstance(linear, nn.Linear)
    }


def block_linears(skeleton: Skeleton) -> dict[str, tuple[int, int]]:
    """The layers that are quantized by default. The head, embeddings, routers and any vision tower are not."""
    kept = routers(skeleton) | {name.removesuffix(".weight") for pair in skeleton.tied.items() for name in pair}
    return {
        name: (module.out_features, module.in_features)
        for name, module in skeleton.blocks.named_modules(prefix=skeleton.blocks_name)
        if isinstance(module, nn.Linear) and name not in kept and f"{name}.weight" in skeleton.stored
    }


def writers(shapes: Shapes, hidden_size: int) -> set[str]:
    """The layers that end a branch, such as o_proj and down_proj: of each module's, the last of the block's width."""
    return set({name.rpartition(".")[0]: name for name, (rows, _) in shapes.items() if rows == hidden_size}.values())


def fused_sets(skeleton: Skeleton, names: Iterable[str]) -> list[list[str]]:
    """The layers, in sets that a runtime gives one scheme: fused projections, and a block's experts."""
    owners, sets = expert_owners(skeleton), dict[object, list[str]]()
    for name in names:
        parent, _, leaf = name.rpartition(".")
        members = next((members for members in FUSED if leaf in members), leaf)
        sets.setdefault(owners.get(name) or (parent, members), []).append(name)
    return list(sets.values())


def _matching(skeleton: Skeleton, pattern: str, names: Iterable[str]) -> list[str]:
    def is_named(name: str) -> bool:
        if pattern.startswith("re:"):
            return bool(re.match(pattern[3:], name))
        return fnmatchcase(f".{name}.", f"*.{pattern}.*")

    return [name for name in names if is_named(name) or is_named(skeleton.stored_name(name))]


def _requested_head(skeleton: Skeleton, recipe: Recipe, shapes: Shapes) -> dict[str, tuple[int, int]]:
    """The head is quantized only for a pattern that names nothing else."""
    head = skeleton.head_name
    patterns = [pattern for pattern in recipe.layers if not _matching(skeleton, pattern, shapes)]
    if head is None or not any(_matching(skeleton, pattern, [head]) for pattern in patterns):
        return {}
    if any(f"{head}.weight" in pair for pair in skeleton.tied.items()):
        raise PtqError(f"{head} is tied to the embeddings, so it cannot be quantized. Take it out of the recipe.")
    rows, columns = skeleton.model.get_parameter(f"{head}.weight").shape
    return {head: (rows, columns)}


def choose_layers(skeleton: Skeleton, recipe: Recipe) -> dict[str, tuple[int, int]]:
    shapes, ignored = block_linears(skeleton), set()
    shapes |= _requested_head(skeleton, recipe, shapes)
    for pattern in recipe.ignore:
        if not (hits := _matching(skeleton, pattern, dict(skeleton.model.named_modules()))):
            raise PtqError(f"--ignore {pattern} matches nothing. Layers are named like {examples(list(shapes))}.")
        ignored.update(hits)
    if not shapes.keys() - ignored - {skeleton.head_name}:
        raise PtqError(f"No layer of {skeleton.source.name}'s blocks is left to quantize.")
    return {name: shape for name, shape in shapes.items() if name not in ignored}


def _check_fused(skeleton: Skeleton, schemes: Mapping[str, Scheme]) -> None:
    for first, *others in fused_sets(skeleton, block_linears(skeleton)):
        if odd := [name for name in others if schemes.get(name) != schemes.get(first)]:
            raise PtqError(f"vLLM fuses {first} with {odd[0]}, so they must share a scheme, or be ignored together.")


def choose_schemes(
    skeleton: Skeleton, recipe: Recipe, shapes: Shapes, notes: list[str]
) -> tuple[Scheme, dict[str, Scheme], list[str]]:
    """The recipe's own scheme, each layer's, and the layers that no pattern of `recipe.layers` has claimed."""
    free, schemes = dict(shapes), dict[str, Scheme]()
    for pattern, settings in recipe.layers.items():
        if not (claimed := {name: free.pop(name) for name in _matching(skeleton, pattern, free)}):
            raise PtqError(
                f"{pattern} in the recipe's layers matches no layer that is still to be given a scheme. "
                f"Layers are named like {examples(list(shapes))}."
            )
        own = expand_bits(settings)
        own = {"activations": "none"} | own if skeleton.head_name in claimed else own
        if skeleton.head_name in claimed and own["activations"] != "none":
            raise PtqError("The head's activations cannot be quantized. Take that setting out.")
        static = recipe.static and own.get("activations") != "none"
        schemes |= dict.fromkeys(
            claimed,
            choose_scheme(replace(recipe, static=static, target_bits=None, target_size=None, **own), claimed, notes),
        )
    usual = choose_scheme(recipe, free, notes) if free else next(iter(schemes.values()))
    schemes = {name: schemes.get(name, usual) for name in shapes}
    _check_fused(skeleton, schemes)
    return usual, schemes, list(free)


def config_targets(skeleton: Skeleton, schemes: Mapping[str, Scheme]) -> dict[Scheme, list[str]]:
    """Each scheme's `targets`. They never overlap, since runtimes differ in which of two matches wins."""
    if len(set(schemes.values())) == 1 and skeleton.head_name not in schemes:
        return {next(iter(schemes.values())): ["Linear"]}
    owners, targets = expert_owners(skeleton), dict[Scheme, dict[str, None]]()
    for name, scheme in schemes.items():
        for alias in (name, skeleton.stored_name(name)):
            if name in owners:
                alias = "re:" + re.escape(alias.rsplit(".", 2)[0]) + r"\.\d+\.\w+$"
            targets.setdefault(scheme, {})[alias] = None
    return {scheme: list(names) for scheme, names in targets.items()}
