"""Layers that vLLM runs as one, so that they must share a scheme."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from ptq.model.linears import expert_owners
from ptq.model.skeleton import Skeleton

Readers = Iterable[Sequence[str]]  # for each input, the layers that read it

# Fused in every architecture that has them.
ALWAYS_FUSED = (
    ("q_proj", "k_proj", "v_proj"),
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
