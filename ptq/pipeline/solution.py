"""What solving a block gives."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from torch import Tensor

from ptq.formats.grid import QParams, QuantizedLayer
from ptq.formats.scheme import Scheme
from ptq.pipeline.stage import RoundedLayer


@dataclass
class Findings:
    """What the solver saw, for the run's report."""

    errors: dict[str, float] = field(default_factory=dict)  # by layer: squared output error over squared output
    fallbacks: dict[str, list[str]] = field(default_factory=dict)  # what happened -> the layers it happened to
    expert_tokens: dict[str, list[int]] = field(default_factory=dict)

    def add_fallback(self, what: str, layers: Iterable[str]) -> None:
        for layer in layers:
            self.fallbacks.setdefault(what, []).append(layer)

    def merge(self, other: "Findings", prefix: str = "") -> None:
        """`prefix` goes before each of the other's names."""
        self.errors |= {prefix + name: error for name, error in other.errors.items()}
        self.expert_tokens |= {prefix + name: counts for name, counts in other.expert_tokens.items()}
        for what, layers in other.fallbacks.items():
            self.add_fallback(what, [prefix + name for name in layers])


@dataclass
class Solution:
    """Names are relative to the block."""

    layers: dict[str, QuantizedLayer] = field(default_factory=dict)
    changed_modules: set[str] = field(default_factory=set)  # whose other parameters a fold has changed
    kv_scales: dict[str, Tensor] = field(default_factory=dict)
    findings: Findings = field(default_factory=Findings)

    def add_layer(self, name: str, scheme: Scheme, rounded: RoundedLayer, input_qparams: QParams | None = None) -> None:
        input_scale, input_zero = input_qparams[:2] if input_qparams else (None, None)
        self.layers[name] = QuantizedLayer(scheme, rounded.weight, input_scale, input_zero)
        self.findings.errors[name] = rounded.error
        for what in rounded.fallbacks:
            self.findings.add_fallback(what, [name])
