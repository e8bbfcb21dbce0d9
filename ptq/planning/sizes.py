"""The size of the result, and how much of a target is left for the layers whose width it chooses."""

from dataclasses import replace

from ptq.errors import PtqError
from ptq.formats.compressed import stored_bits, stored_bytes
from ptq.formats.scheme import ELEMENTS, Scheme
from ptq.plan import Plan
from ptq.planning.presets import weight_count
from ptq.recipe import byte_count
from ptq.words import size

WIDTHS = (2, 3, 4, 5, 6, 8)
HEADER_BYTES = 120  # at most, for a tensor's entry in its shard, beside its name


def at_width(scheme: Scheme, bits: int) -> Scheme:
    return replace(scheme, weights=replace(scheme.weights, element=ELEMENTS[f"int{bits}"]))


def bits_per_weight(plan: Plan, names: list[str]) -> float:
    bits = sum(stored_bits(plan.schemes[name], *plan.shapes[name], plan.skeleton.stored_dtype) for name in names)
    return bits / weight_count(plan.shapes, names)


def layer_bytes(plan: Plan, name: str) -> int:
    return stored_bytes(plan.schemes[name], *plan.shapes[name], plan.skeleton.stored_dtype)


def kept_tensors(plan: Plan) -> dict[str, int]:
    """The bytes of each tensor that is copied as it is."""
    skeleton = plan.skeleton
    gone = {skeleton.stored[f"{name}.weight"] for name in plan.shapes}
    gone |= {
        skeleton.stored[copy] for copy, original in skeleton.tied.items() if {copy, original} <= skeleton.stored.keys()
    }
    return {key: header.nbytes for key, header in skeleton.source.headers.items() if key not in gone}


def layer_price(plan: Plan, name: str, scheme: Scheme) -> int:
    """In the target's unit: bits, or bytes."""
    measure = stored_bits if plan.recipe.target_bits else stored_bytes
    return measure(scheme, *plan.shapes[name], plan.skeleton.stored_dtype)


def spendable(plan: Plan) -> int:
    """What the target leaves for the free layers. Refuses a target that even the narrowest would exceed."""
    recipe, free = plan.recipe, set(plan.free)
    fixed = sum(layer_price(plan, name, scheme) for name, scheme in plan.schemes.items() if name not in free)
    narrowest = sum(layer_price(plan, name, at_width(plan.scheme, WIDTHS[0])) for name in free)
    if recipe.target_size is None:
        count = weight_count(plan.shapes)
        total, least = int((recipe.target_bits or 0) * count), f"{(fixed + narrowest) / count + 0.005:.2f} bits"
    else:
        headers = plan.skeleton.source.headers
        entries = len(headers) + 3 * len(plan.shapes) + 3 * len(plan.skeleton.blocks)
        fixed += sum(kept_tensors(plan).values()) + entries * (HEADER_BYTES + max(map(len, headers)))
        total, least = byte_count("target_size", recipe.target_size), size(fixed + narrowest)
    if total < fixed + narrowest:
        raise PtqError(f"At {WIDTHS[0]} bits the result would still take {least}. Raise the target.")
    return total - fixed


def with_even_widths(plan: Plan) -> Plan:
    """A stand-in, of the right size, for the widths that a target will choose once it has measured."""
    options = [at_width(plan.scheme, bits) for bits in WIDTHS]
    left, rest, mixed = spendable(plan), weight_count(plan.shapes, plan.free), {}
    for name in plan.free:
        count = weight_count(plan.shapes, [name])
        fitting = [option for option in options if layer_price(plan, name, option) <= left * count / rest]
        mixed[name] = (fitting or options[:1])[-1]
        left, rest = left - layer_price(plan, name, mixed[name]), rest - count
    return replace(plan, schemes=plan.schemes | mixed)
