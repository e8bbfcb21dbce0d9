"""What a stage gives the solver, and what it gets back."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ptq.calibrate.hessian import InputStats
from ptq.formats.grid import QuantizedTensor, QuantSpec
from ptq.methods.rounding import RoundingProblem
from ptq.util.devices import stacked
from ptq.util.distributed import all_gather


@dataclass(frozen=True)
class Problem:
    """Layers that read one input and share a scheme."""

    weights: Sequence[Tensor]
    hessian: Tensor  # or only its diagonal
    drifts: Sequence[Tensor] = ()  # one for each layer, or none
    output_hessians: Sequence[Tensor] = ()  # likewise
    global_scale: Tensor | None = None
    halves: Tensor | None = None  # see InputStats

    def layer(self, index: int) -> "Problem":
        own = slice(index, index + 1)
        return replace(
            self, weights=self.weights[own], drifts=self.drifts[own], output_hessians=self.output_hessians[own]
        )

    def with_columns(self, order: Sequence[int]) -> "Problem":
        if not order:
            return self
        index = torch.tensor(order, device=self.hessian.device)
        return replace(
            self,
            weights=[weight[:, index] for weight in self.weights],
            hessian=self.hessian[index][..., index] if self.hessian.dim() == 2 else self.hessian[index],
            drifts=[drift[:, index] for drift in self.drifts],
        )

    def with_rows(self, cuts: Sequence[slice]) -> "Problem":
        """Some of each layer's."""
        return replace(
            self,
            weights=[weight[cut] for weight, cut in zip(self.weights, cuts, strict=True)],
            drifts=[drift[..., cut] for drift, cut in zip(self.drifts, cuts, strict=False)],
            output_hessians=[each[(cut,) * each.dim()] for each, cut in zip(self.output_hessians, cuts, strict=False)],
        )

    def row_slice(self, index: int, count: int) -> "Problem":
        """One of `count` equal shares of each layer's rows."""
        return self.with_rows(
            [slice(len(each) * index // count, len(each) * (index + 1) // count) for each in self.weights]
        )


class RoundedLayer(NamedTuple):
    weight: QuantizedTensor
    error: float
    fallbacks: list[str]


def build_problem(
    weights: Sequence[Tensor],
    stats: InputStats | Tensor,
    output_hessians: Sequence[Tensor],
    members: Sequence[int],
    spec: QuantSpec,
) -> Problem:
    """For those `members` of an input's layers that have the spec. `stats` may be only the Hessian's diagonal."""

    def of_members(values: Sequence[Tensor]) -> list[Tensor]:
        return [values[index] for index in members] if values else []

    drifts: Sequence[Tensor] = ()
    if isinstance(stats, InputStats) and stats.drift is not None:
        drifts = stats.drift.split([len(weight) for weight in weights], -1)
    return Problem(
        weights=of_members(weights),
        hessian=stats.hessian if isinstance(stats, InputStats) else stats,
        drifts=of_members(drifts),
        output_hessians=of_members(output_hessians),
        global_scale=spec.codec.fit_global_scale(of_members(weights)),
        halves=stats.halves if isinstance(stats, InputStats) else None,
    )


def as_batch(problems: Sequence[Problem], spec: QuantSpec) -> RoundingProblem:
    first = problems[0]
    weight = stacked([torch.cat(list(problem.weights)) for problem in problems]).float()
    drift = stacked([torch.cat(list(problem.drifts), -1) for problem in problems]) if first.drifts else None
    if global_scales := [problem.global_scale for problem in problems if problem.global_scale is not None]:
        weight *= torch.stack(global_scales)[:, None, None]
        if drift is not None:
            drift *= torch.stack(global_scales)[:, None, None, None]
    output_hessian = None
    if first.output_hessians and spec.grid.has_row_scales:
        output_hessian = torch.block_diag(*first.output_hessians)
    hessian = stacked([problem.hessian for problem in problems])
    halves = [problem.halves for problem in problems if problem.halves is not None]
    layer_rows = [len(layer) for layer in first.weights]
    return RoundingProblem(weight, layer_rows, hessian, drift, output_hessian, stacked(halves) if halves else None)


def from_all_ranks(parts: list[Any], device: torch.device) -> list[Any]:
    return [part for rank_parts in all_gather(parts, device) for part in rank_parts]
