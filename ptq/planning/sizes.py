"""The size of the result, and how much of a target is left for the layers whose bit width it chooses."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from ptq.export.exporter import Exporter
from ptq.formats.scheme import Scheme, weight_count
from ptq.layers.layer_plan import LayerPlan
from ptq.model.skeleton import stored_twice
from ptq.recipe import Recipe
from ptq.util.messages import PtqError
from ptq.util.numbers import format_size, parse_size


def bits_per_weight(exporter: Exporter, layers: LayerPlan, names: Collection[str]) -> float:
    bits = sum(exporter.layer_bits(layers.schemes[name], layers.shapes[name]) for name in names)
    return bits / weight_count(layers.shapes, names)


def kept_tensors(exporter: Exporter, layers: LayerPlan) -> dict[str, int]:
    """By key, the bytes in the result of each tensor that is not quantized."""
    quantized = set(map(exporter.skeleton.weight_key, layers.shapes))
    return {key: size for key, size in exporter.unquantized_bytes().items() if key not in quantized}


def model_weight_count(exporter: Exporter) -> int:
    """Of all that the result holds, quantized or not."""
    return sum(exporter.skeleton.source.headers[key].numel() for key in exporter.unquantized_bytes())


def original_bytes(exporter: Exporter) -> int:
    """Without a vision tower, or any other part that the format drops: to lose it is no saving."""
    source = exporter.skeleton.source
    held = {*exporter.unquantized_bytes(), *(copy for copy, _ in stored_twice(exporter.skeleton))}
    return source.size - sum(map(source.stored_size, source.headers.keys() - held))


def serving_needs(exporter: Exporter, weight_bytes: int) -> dict[str, int] | None:
    if not exporter.skeleton.is_decoder:
        return None
    cache, working = exporter.serving_overhead(exporter.context)
    return {"context": exporter.context, "kv_cache_bytes": cache, "total_bytes": weight_bytes + cache + working}


@dataclass(frozen=True)
class Target:
    """A size to spend: in bits for --target-bits, and else in bytes. Without either flag, it is the mix's own."""

    recipe: Recipe
    exporter: Exporter
    layers: LayerPlan

    def options(self, layer: str) -> list[Scheme]:
        """The schemes that it chooses among, smallest first."""
        _, columns = self.layers.shapes[layer]
        return self.exporter.target_options(self.layers.default_scheme, columns)

    def size(self, layers: Iterable[str], scheme: Scheme) -> int:
        measure = self.exporter.layer_bits if self.recipe.target_bits else self.exporter.layer_bytes
        return sum(measure(scheme, self.layers.shapes[name]) for name in layers)

    def _unclaimed_size(self, option: int) -> int:
        return sum(self.size([name], self.options(name)[option]) for name in self.layers.unclaimed)

    def fixed_size(self) -> int:
        """Of all that it counts and does not choose."""
        layers = self.layers
        fixed = sum(self.size([name], layers.schemes[name]) for name in layers.schemes.keys() - set(layers.unclaimed))
        if self.recipe.target_bits:
            return fixed
        return fixed + sum(kept_tensors(self.exporter, layers).values()) + self.exporter.header_bytes(layers)

    def size_range(self) -> tuple[int, int]:
        """With the fewest bits, and with the most."""
        return self.fixed_size() + self._unclaimed_size(0), self.fixed_size() + self._unclaimed_size(-1)

    def budget(self) -> int:
        """What it leaves for the unclaimed layers. Refuses a target that even the fewest bits would exceed."""
        layers = self.layers
        if not self.recipe.has_target:
            planned = sum(self.size([name], layers.schemes[name]) for name in layers.unclaimed)
            reserved = self.exporter.reserved_bytes()
            return planned - reserved if planned - reserved >= self._unclaimed_size(0) else planned
        smallest, _ = self.size_range()
        if self.recipe.target_size is None:
            count = weight_count(layers.shapes)
            target = int((self.recipe.target_bits or 0) * count)
            least = f"{smallest / count + 0.005:.2f} bits"  # rounded up
        else:
            target = parse_size("target_size", self.recipe.target_size)
            least = format_size(smallest)
        if target < smallest:
            raise PtqError(f"At the fewest bits the result would still take {least}. Raise the target.")
        return target - self.fixed_size()

    def spread_evenly(self) -> LayerPlan:
        """A stand-in, of the right size, for the bit widths that it will choose once it has measured."""
        budget = self.budget()
        weights_left = weight_count(self.layers.shapes, self.layers.unclaimed)
        chosen: dict[str, Scheme] = {}
        for names in self.exporter.scheme_sets(self.layers.unclaimed):
            options = self.options(names[0])
            weights = weight_count(self.layers.shapes, names)
            fitting = [option for option in options if self.size(names, option) <= budget * weights / weights_left]
            scheme = fitting[-1] if fitting else options[0]
            chosen |= dict.fromkeys(names, scheme)
            budget -= self.size(names, scheme)
            weights_left -= weights
        return self.layers.with_schemes(chosen)
