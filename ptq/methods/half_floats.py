"""Storing weights as 16-bit floats. They lose too little for feedback to matter, so each is simply cast."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ptq.formats.grid import QParams, QuantSpec, code_dtype
from ptq.formats.scheme import ELEMENTS, Grid
from ptq.methods.factorization import Factors, activation_order
from ptq.methods.quantizer import Quantizer
from ptq.methods.ranges import RoundedWeight
from ptq.util.messages import PtqError


class HalfFloats(Quantizer):
    def _cast(self, weight: Tensor) -> RoundedWeight:
        codes = weight.to(code_dtype(self.spec.grid.element)).to(weight.dtype)
        if not codes.isfinite().all():
            raise PtqError(f"A weight of {weight.abs().max():.3g} is too large for f16. Use bf16.")
        return RoundedWeight(codes, QParams(torch.ones_like(weight[..., :1]), None))

    def stand_in(self) -> QuantSpec:
        return QuantSpec(Grid(ELEMENTS["int8"], "channel"), self.spec.codec)

    def nearest(self, weight: Tensor, layer_rows: Sequence[int], importance: Tensor) -> RoundedWeight:
        return self._cast(weight)

    def order(self, hessian: Tensor) -> Tensor:
        return activation_order(hessian)

    def sweep(self, weight: Tensor, layer_rows: Sequence[int], feedback: Tensor, factors: Factors) -> RoundedWeight:
        return self._cast(weight)

    def refine(
        self, weight: Tensor, rounded: RoundedWeight, ratios: Tensor, diagonal: Tensor, linear_term: Tensor
    ) -> RoundedWeight:
        return rounded
