"""Rounding each value by itself, to a grid of integers or small floats."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from ptq.formats.grid import QParams, QuantSpec, concatenate_qparams
from ptq.methods.factorization import Factors, activation_order, gather_columns
from ptq.methods.gptq import can_search_while_sweeping, sweep_fixed, sweep_searching
from ptq.methods.quantizer import Quantizer
from ptq.methods.ranges import (
    RoundedWeight,
    choose_qparams,
    fit_units,
    group_extremes,
    round_to_nearest,
    search_qparams,
)
from ptq.methods.refine import refine


class ScalarGrid(Quantizer):
    def _choose_qparams(self, weight: Tensor, layer_rows: Sequence[int], importance: Tensor) -> QParams:
        """Blocks start afresh with each layer. One scale per tensor is shared, as fused layers need."""
        if self.spec.grid.granularity != "block":
            return choose_qparams(weight, importance, self.spec)
        layers = weight.split(list(layer_rows), 1)
        return concatenate_qparams([choose_qparams(layer, importance, self.spec) for layer in layers], 1)

    def stand_in(self) -> QuantSpec:
        return replace(self.spec, codec=self.spec.codec.for_trials())

    def nearest(self, weight: Tensor, layer_rows: Sequence[int], importance: Tensor) -> RoundedWeight:
        return round_to_nearest(weight, self._choose_qparams(weight, layer_rows, importance), self.spec)

    def nearest_errors(self, weight: Tensor, importance: Tensor) -> Tensor:
        return search_qparams(weight, importance, self.spec)[1]

    def order(self, hessian: Tensor) -> Tensor:
        return activation_order(hessian, self.spec.grid.group_size if can_search_while_sweeping(self.spec) else None)

    def sweep(self, weight: Tensor, layer_rows: Sequence[int], feedback: Tensor, factors: Factors) -> RoundedWeight:
        spec = self.spec
        order = factors.order
        original_order = order.argsort()
        group_size = spec.group_size(weight.shape[-1])
        ordered = gather_columns(weight, order)
        if can_search_while_sweeping(spec):
            group_order = order[:, None, ::group_size] // group_size
            units = None
            if spec.codec.multiples:  # a super-block's groups are swept far apart, so its units are fixed beforehand
                units = fit_units(*group_extremes(weight + gather_columns(feedback, original_order), spec), spec)
            ordered_units = units.map(lambda table: table.take_along_dim(group_order, -1)) if units else None
            codes, qparams = sweep_searching(ordered, feedback, factors, spec, ordered_units)
            qparams = qparams.select(group_order.argsort())
        else:
            qparams = self._choose_qparams(weight, layer_rows, factors.pivots.gather(1, original_order))
            codes = sweep_fixed(ordered, feedback, factors.upper, qparams, order // group_size, spec)
        return RoundedWeight(gather_columns(codes, original_order), qparams)

    def refine(
        self, weight: Tensor, rounded: RoundedWeight, ratios: Tensor, diagonal: Tensor, linear_term: Tensor
    ) -> RoundedWeight:
        return refine(weight, rounded, ratios, diagonal, linear_term, self.spec)
