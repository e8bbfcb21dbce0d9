"""What solving a block needs to know of the run."""

from dataclasses import dataclass, replace

import torch

from ptq.export.exporter import Exporter
from ptq.formats.grid import QuantSpec
from ptq.formats.scales import PowerOfTwoScales
from ptq.formats.scheme import Scheme
from ptq.formats.shapes import largest_input_size
from ptq.planning.method import Method
from ptq.planning.plan import Plan

SCALING_TOKENS_PER_COLUMN = 4


@dataclass(frozen=True)
class SolverConfig:
    method: Method
    exporter: Exporter
    stored_dtype: torch.dtype  # of the checkpoint's norms and scales
    compute_dtype: torch.dtype
    static_activations: bool
    weights_at_once: int
    scaling_tokens: int  # enough for Hessians that serve only to choose AWQ or smoothing scales

    def spec_for(self, scheme: Scheme) -> QuantSpec:
        spec = self.exporter.quant_spec(scheme, self.stored_dtype)
        if scheme.weights.granularity == "block" and self.method.block_scales == "power-of-two":
            spec = replace(spec, codec=PowerOfTwoScales(self.stored_dtype))
        return replace(spec, calibrator=self.method.weight_calibrator, percentile=self.method.percentile)


def solver_config(plan: Plan) -> SolverConfig:
    return SolverConfig(
        method=plan.method,
        exporter=plan.exporter,
        stored_dtype=plan.skeleton.stored_dtype,
        compute_dtype=plan.skeleton.dtype,
        static_activations=plan.layers.default_scheme.static,
        weights_at_once=plan.memory.weights_at_once,
        scaling_tokens=SCALING_TOKENS_PER_COLUMN * largest_input_size(plan.layers.shapes),
    )
