"""The size of the result, and how much of a target is left for the layers whose bit width it chooses."""

from collections.abc import Sequence
from dataclasses import replace

from ptq.formats.scheme import Scheme
from ptq.formats.shapes import weight_count
from ptq.model.skeleton import stored_twice
from ptq.planning.plan import Plan
from ptq.util.errors import PtqError
from ptq.util.text import format_size, parse_size


def layer_bits(plan: Plan, name: str, scheme: Scheme) -> int:
    return plan.exporter.layer_bits(scheme, plan.layers.shapes[name], plan.skeleton.stored_dtype)


def layer_bytes(plan: Plan, name: str, scheme: Scheme) -> int:
    return plan.exporter.layer_bytes(scheme, plan.layers.shapes[name], plan.skeleton.stored_dtype)


def bits_per_weight(plan: Plan, names: Sequence[str]) -> float:
    bits = sum(layer_bits(plan, name, plan.layers.schemes[name]) for name in names)
    return bits / weight_count(plan.layers.shapes, names)


def kept_tensors(plan: Plan) -> dict[str, int]:
    """By key, the bytes in the result of each tensor that is not quantized."""
    quantized = {plan.skeleton.weight_key(name) for name in plan.layers.shapes}
    return {key: size for key, size in plan.exporter.unquantized_bytes(plan.skeleton).items() if key not in quantized}


def model_weight_count(plan: Plan) -> int:
    """Of all that the result holds, quantized or not."""
    headers = plan.skeleton.source.headers
    return sum(headers[key].numel() for key in plan.exporter.unquantized_bytes(plan.skeleton))


def original_bytes(plan: Plan) -> int:
    """Without a vision tower, or any other part that the format drops: to lose it is no saving."""
    skeleton = plan.skeleton
    held = {*plan.exporter.unquantized_bytes(skeleton), *(copy for copy, _ in stored_twice(skeleton))}
    return skeleton.source.size - sum(map(skeleton.source.stored_size, skeleton.source.headers.keys() - held))


def target_options(plan: Plan, name: str) -> list[Scheme]:
    """The schemes that a target chooses among for a layer, smallest first."""
    _, columns = plan.layers.shapes[name]
    return plan.exporter.target_options(plan.layers.default_scheme, columns)


def size_towards_target(plan: Plan, name: str, scheme: Scheme) -> int:
    """In the target's unit: bits for --target-bits, and bytes for --target-size."""
    if plan.recipe.target_bits:
        return layer_bits(plan, name, scheme)
    return layer_bytes(plan, name, scheme)


def target_budget(plan: Plan) -> int:
    """What the target leaves for the unclaimed layers. Refuses a target that even the fewest bits would exceed."""
    layers = plan.layers
    unclaimed = set(layers.unclaimed)
    fixed = sum(size_towards_target(plan, name, layers.schemes[name]) for name in layers.schemes.keys() - unclaimed)
    smallest = sum(size_towards_target(plan, name, target_options(plan, name)[0]) for name in unclaimed)
    if plan.recipe.target_size is None:
        count = weight_count(layers.shapes)
        target = int((plan.recipe.target_bits or 0) * count)
        least = f"{(fixed + smallest) / count + 0.005:.2f} bits"  # rounded up
    else:
        fixed += sum(kept_tensors(plan).values())
        fixed += plan.exporter.header_bytes(plan.skeleton, layers.shapes)
        target = parse_size("target_size", plan.recipe.target_size)
        least = format_size(fixed + smallest)
    if target < fixed + smallest:
        raise PtqError(f"At the fewest bits the result would still take {least}. Raise the target.")
    return target - fixed


def with_even_bit_widths(plan: Plan) -> Plan:
    """A stand-in, of the right size, for the bit widths that a target will choose once it has measured."""
    layers = plan.layers
    budget = target_budget(plan)
    weights_left = weight_count(layers.shapes, layers.unclaimed)
    chosen: dict[str, Scheme] = {}
    for names in plan.exporter.scheme_sets(plan.skeleton, layers.unclaimed):
        options = target_options(plan, names[0])
        weights = weight_count(layers.shapes, names)
        even_share = budget * weights / weights_left
        sizes = {option: sum(size_towards_target(plan, name, option) for name in names) for option in options}
        fitting = [option for option in options if sizes[option] <= even_share]
        scheme = fitting[-1] if fitting else options[0]
        chosen |= dict.fromkeys(names, scheme)
        budget -= sizes[scheme]
        weights_left -= weights
    return replace(plan, layers=layers.with_schemes(chosen))
