"""What becomes of each kind of tensor, for the table that `--dry-run` prints."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from ptq.model.linears import routers
from ptq.planning.plan import Plan
from ptq.planning.sizes import kept_tensors, layer_bytes

Entry = tuple[str, str, str, int]  # a tensor's kind, what becomes of it, its key, and its size afterwards


@dataclass
class Kind:
    layers: str
    action: str
    count: int = 0
    original_bytes: int = 0
    bytes: int = 0


def without_numbers(name: str) -> str:
    """A layer's name with * for the numbers of its block and expert."""
    return re.sub(r"(?<=\.)\d+(?=\.|$)", "*", name)


def _quantized(plan: Plan) -> Iterator[Entry]:
    chosen_later = set(plan.layers.unclaimed) if plan.recipe.has_target else set()
    for name, scheme in plan.layers.schemes.items():
        action = "a bit width chosen by its sensitivity" if name in chosen_later else str(scheme)
        yield without_numbers(name), action, plan.skeleton.weight_key(name), layer_bytes(plan, name, scheme)


def _kept(plan: Plan) -> Iterator[Entry]:
    skeleton = plan.skeleton
    parameter_of = {key: name for name, key in skeleton.keys.items()} | skeleton.converted
    router_names = routers(skeleton)
    for key, size in kept_tensors(plan).items():
        if key not in parameter_of:
            yield "tensors that the model does not use", "kept", key, size
        elif skeleton.source.headers[key].dim() < 2:
            yield "norms and biases", "kept", key, size
        else:
            name = parameter_of[key].removesuffix(".weight")
            label = without_numbers(name)
            if "*" in label and not skeleton.is_in_block(name):  # a vision tower's blocks get one line
                label = label.partition("*")[0] + "*"
            yield label, "kept, as a router" if name in router_names else "kept", key, size


def break_down(plan: Plan) -> list[Kind]:
    kinds: dict[tuple[str, str], Kind] = {}
    for label, action, key, size in (*_quantized(plan), *_kept(plan)):
        kind = kinds.setdefault((label, action), Kind(label, action))
        kind.count += 1
        kind.original_bytes += plan.skeleton.source.stored_size(key)
        kind.bytes += size
    return list(kinds.values())
