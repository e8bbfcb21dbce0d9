"""What solving a block takes, what is measured of it on the way, and what it gives."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from ptq.calibrate.hessian import InputStats
from ptq.calibrate.sensitivity import Sensitivity
from ptq.export.exporter import Exporter
from ptq.export.shards import EncodedLayers, encode_to_host
from ptq.formats.grid import QParams, QuantizedLayer, QuantSpec
from ptq.formats.histogram import Histogram
from ptq.formats.scales import PowerOfTwoScales
from ptq.formats.scheme import Scheme, largest_input_size
from ptq.model.stream import Stream
from ptq.pipeline.problems import RoundedLayer
from ptq.planning.method import Method
from ptq.planning.plan import Plan
from ptq.probing.structure import BlockStructure, SharedInput

SCALING_TOKENS_PER_COLUMN = 4


@dataclass(frozen=True)
class SolverConfig:
    method: Method
    exporter: Exporter
    stored_dtype: torch.dtype  # of the checkpoint's norms and scales
    compute_dtype: torch.dtype
    static_activations: bool
    weights_at_once: int
    expert_bytes_at_once: int
    scaling_tokens: int  # enough for Hessians that serve only to choose AWQ or smoothing scales

    def spec_for(self, scheme: Scheme) -> QuantSpec:
        spec = self.exporter.quant_spec(scheme)
        if scheme.weights.granularity == "block" and self.method.block_scales == "power-of-two":
            spec = replace(spec, codec=PowerOfTwoScales(self.stored_dtype))
        return replace(
            spec, calibrator=self.method.weight_calibrator or spec.calibrator, percentile=self.method.percentile
        )


def solver_config(plan: Plan) -> SolverConfig:
    return SolverConfig(
        method=plan.method,
        exporter=plan.exporter,
        stored_dtype=plan.skeleton.stored_dtype,
        compute_dtype=plan.skeleton.dtype,
        static_activations=plan.layers.default_scheme.static,
        weights_at_once=plan.memory.weights_at_once,
        expert_bytes_at_once=plan.memory.expert_bytes_at_once,
        scaling_tokens=SCALING_TOKENS_PER_COLUMN * largest_input_size(plan.layers.shapes),
    )


@dataclass(frozen=True)
class BlockJob:
    """Names are relative to the block."""

    prefix: str  # of its names in the model, for messages
    block: nn.Module
    structure: BlockStructure
    schemes: dict[str, Scheme]
    stored_dtypes: dict[str, torch.dtype]  # of its parameters in the checkpoint
    stream: Stream | None = None  # through the model as quantized so far; None if the run needs no text
    original: nn.Module | None = None  # an untouched copy of the block, for tracking
    original_stream: Stream | None = None  # through the original model, likewise
    file_histograms: dict[str, Histogram] = field(default_factory=dict)  # from a calibration file


@dataclass
class Measurements:
    """Hessians are large, so each is dropped once its layers are rounded."""

    stats: dict[SharedInput, InputStats] = field(default_factory=dict)
    histograms: dict[str, Histogram] = field(default_factory=dict)
    input_scales: dict[str, Tensor] = field(default_factory=dict)  # what folds have divided each layer's input by
    sensitivity: Sensitivity = field(default_factory=Sensitivity)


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

    layers: EncodedLayers = field(default_factory=dict)
    changed_modules: set[str] = field(default_factory=set)  # whose other parameters a fold has changed
    input_gains: dict[str, Tensor] = field(default_factory=dict)
    kv_scales: dict[str, Tensor] = field(default_factory=dict)
    findings: Findings = field(default_factory=Findings)

    def add_layers(
        self,
        rounded: Mapping[str, RoundedLayer],
        scheme: Scheme,
        dtype: torch.dtype,
        input_qparams: QParams | None = None,
    ) -> None:
        """`dtype` is the checkpoint's."""
        input_scale, input_zero = input_qparams[:2] if input_qparams else (None, None)
        layers = []
        for name, (weight, error, fallbacks) in rounded.items():
            layers.append(QuantizedLayer(scheme, weight, input_scale, input_zero, self.input_gains.get(name)))
            self.findings.errors[name] = error
            for what in fallbacks:
                self.findings.add_fallback(what, [name])
        self.layers.update(zip(rounded, encode_to_host(layers, dtype), strict=True))
