"""What the solver asks of a kind of code, and the loop that passes rounding errors on for all of them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from ptq.formats.grid import QuantSpec
from ptq.methods.factorization import Factors
from ptq.methods.ranges import RoundedWeight

PANEL = 256  # columns that get the feedback of all earlier panels in one GEMM


@dataclass(frozen=True)
class Quantizer(ABC):
    """Weights are [batch, out, in], and `layer_rows` says how many of the rows each layer has."""

    spec: QuantSpec

    @abstractmethod
    def stand_in(self) -> QuantSpec:
        """A scalar grid that errs alike and is quick, for trying out scalings."""

    @abstractmethod
    def nearest(self, weight: Tensor, layer_rows: Sequence[int], importance: Tensor) -> RoundedWeight:
        """With no feedback, for a low Σ importance · error². `importance` is [batch, in]."""

    def nearest_errors(self, weight: Tensor, importance: Tensor) -> Tensor:
        """That sum for each of the batch, to price this code beside others."""
        errors = self.nearest(weight, [weight.shape[1]], importance).dequantize(self.spec) - weight
        return (errors.square_().sum(1) * importance).sum(1)

    @abstractmethod
    def order(self, hessian: Tensor) -> Tensor:
        """The columns, with the largest inputs first as far as the code allows."""

    @abstractmethod
    def sweep(self, weight: Tensor, layer_rows: Sequence[int], feedback: Tensor, factors: Factors) -> RoundedWeight:
        """With error feedback. `feedback` is in the factors' order, and all else in the columns' own."""

    @abstractmethod
    def refine(
        self, weight: Tensor, rounded: RoundedWeight, ratios: Tensor, diagonal: Tensor, linear_term: Tensor
    ) -> RoundedWeight:
        """Descend from an answer. refine.py has the loss."""


def sweep_tiles(errors: Tensor, upper: Tensor, width: int, round_tile: Callable[[slice, Tensor], None]) -> None:
    """Round a tile of columns at a time, in order.

    `round_tile(columns, carried)` gets what the earlier tiles pass on, and fills in its part of `errors`.
    """
    panel = max(1, PANEL // width) * width
    for first in range(0, errors.shape[-1], panel):
        from_panels = errors[..., :first] @ upper[:, :first, first : first + panel]
        for index, passed_on in enumerate(from_panels.split(width, -1)):
            start = first + index * width
            columns = slice(start, start + width)
            round_tile(columns, passed_on.baddbmm(errors[..., first:start], upper[:, first:start, columns]))
