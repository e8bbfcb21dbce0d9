"""Rounding to a codebook of vectors, as in GGUF's IQ1, IQ2 and IQ3 types.

A group's scale is one of a few multiples of its super-block's unit. Those near a guess are tried, which errs under 1%
more than trying all.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ptq.formats.codebooks import Codebook, codebook_of
from ptq.formats.gguf_types import SUPER_BLOCK
from ptq.formats.grid import QParams, QuantSpec
from ptq.formats.scheme import ELEMENTS, Grid
from ptq.kernels.codebook_launch import PANEL, panel_rounder
from ptq.kernels.codebook_reference import round_group
from ptq.kernels.gpu import has_kernels
from ptq.methods.factorization import Factors, gather_columns, group_order
from ptq.methods.quantizer import Quantizer, sweep_tiles
from ptq.methods.ranges import UNIT_HEADROOM, RoundedWeight
from ptq.methods.refine import ROUNDS, fit_scales

TRIALS_IN_TORCH = 6
WEIGHTS_AT_ONCE = 2**17  # of those that are rounded without feedback, each under every trial
STAND_INS = {1: "ternary", 2: "int2", 3: "int3"}  # by bits: the grids that rank scalings as the codebooks do


def _likely_scales(groups: Tensor, codebook: Codebook) -> Tensor:
    """For values [..., group]. Their peak counts too, as clipping one large weight can ruin a model."""
    by_size = groups.square().mean(-1).sqrt() / codebook.rms
    return torch.maximum(by_size, groups.abs().amax(-1) / codebook.peak)


def _trial_scales(groups: Tensor, units: Tensor, codebook: Codebook) -> Tensor:
    """[..., trials]"""
    multiples = codebook.multiples
    trials = min(TRIALS_IN_TORCH, len(multiples))
    above = torch.bucketize((_likely_scales(groups, codebook) / units).contiguous(), multiples)
    first = (above - trials // 2).clamp(0, len(multiples) - trials)
    return units[..., None] * multiples[first[..., None] + torch.arange(trials, device=units.device)]


def _group_rounder_in_torch(
    weight: Tensor,
    feedback: Tensor,
    upper: Tensor,
    pivots: Tensor,
    units: Tensor,
    codebook: Codebook,
    outputs: tuple[Tensor, Tensor, Tensor],
    keeps: bool,
) -> Callable[[slice, Tensor], None]:
    """As `panel_rounder`, for one group's columns."""
    scales, codes, errors = outputs
    size = weight.shape[-1] // units.shape[-1]

    def round_columns(columns: slice, carried: Tensor) -> None:
        group = columns.start // size
        values = weight[..., columns]
        passed_on = carried + feedback[..., columns]
        trials = _trial_scales(values + passed_on, units[..., group], codebook)
        own_pivots = pivots[:, columns]
        scale, found, loss = round_group(values, passed_on, upper[:, columns, columns], own_pivots, trials, codebook)
        is_kept = (loss >= passed_on.square() @ own_pivots[..., None]) & keeps
        places = (scales[..., group, None], codes[..., columns], errors[..., columns])
        for place, value in zip(places, (scale, found, values - found * scale), strict=True):
            place.copy_(torch.where(is_kept, place, value))

    return round_columns


def _nearest_in_torch(weight: Tensor, importance: Tensor, units: Tensor, codebook: Codebook) -> tuple[Tensor, Tensor]:
    """The scales and the codes. No group depends on another, so the groups join the batch."""
    batch, _, group_count = units.shape
    size = weight.shape[-1] // group_count
    pivots = importance.reshape(-1, size)
    identity = torch.eye(size, dtype=weight.dtype, device=weight.device).expand(len(pivots), -1, -1)
    rows_at_once = max(1, WEIGHTS_AT_ONCE // importance.numel())
    scales: list[Tensor] = []
    codes: list[Tensor] = []
    for rows, row_units in zip(weight.split(rows_at_once, 1), units.split(rows_at_once, 1), strict=True):
        groups = rows.unflatten(2, (-1, size)).transpose(1, 2).flatten(0, 1)
        trials = _trial_scales(groups, row_units.mT.flatten(0, 1), codebook)
        found = round_group(groups, torch.zeros_like(groups), identity, pivots, trials, codebook)
        for parts, by_group in zip((scales, codes), found, strict=False):
            parts.append(by_group.unflatten(0, (batch, group_count)).transpose(1, 2).flatten(2))
    return torch.cat(scales, 1), torch.cat(codes, 1)


def _descent_factors(ratios: Tensor, diagonal: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Each group's own part of H is U D Uᵀ. Returns what turns a step in the group into its feedback, and D."""
    in_groups = (-1, size)
    own_ratios = ratios.unflatten(2, in_groups).unflatten(1, in_groups).diagonal(dim1=1, dim2=3).movedim(-1, 1)
    diagonal = diagonal.view(len(diagonal), -1, 1, size)
    factor = torch.linalg.cholesky((own_ratios * diagonal).flip(2, 3)).flip(2, 3)
    roots = factor.diagonal(dim1=2, dim2=3)
    to_feedback = torch.linalg.solve_triangular(factor.mT, diagonal[:, :, 0].diag_embed(), upper=False, left=False)
    return to_feedback / roots[:, :, None], roots.square().flatten(1)


def _by_group(matrix: Tensor, factors: Tensor) -> Tensor:
    """Each group of the matrix's columns, times its own of factors [batch, groups, size, size]."""
    return torch.einsum("brgi,bgij->brgj", matrix.unflatten(2, (-1, factors.shape[-1])), factors).flatten(2)


class VectorCodes(Quantizer):
    def _codebook(self, weight: Tensor) -> Codebook:
        return codebook_of(self.spec.grid.element.name, weight.device)

    def _fit_units(self, weight: Tensor) -> Tensor:
        """For each group, the unit under which its super-block's largest scale can be stored."""
        codebook = self._codebook(weight)
        size = self.spec.group_size(weight.shape[-1])
        scales = _likely_scales(weight.unflatten(-1, (-1, SUPER_BLOCK // size, size)), codebook)
        units = self.spec.codec.snap(UNIT_HEADROOM * scales.amax(-1) / codebook.multiples[-1])
        return units.repeat_interleave(SUPER_BLOCK // size, -1)

    def _sweep(
        self,
        weight: Tensor,
        feedback: Tensor,
        upper: Tensor,
        pivots: Tensor,
        units: Tensor,
        start: RoundedWeight | None,
    ) -> RoundedWeight:
        """In the order given. If `weight` stands for the codes `start`, only what beats those replaces them."""
        scales = units.new_zeros(units.shape)
        codes = weight.new_zeros(weight.shape)
        errors = weight.new_zeros(weight.shape)
        if start:
            scales.copy_(start.qparams.scales)
            codes.copy_(start.codes)
        rounder, width = _group_rounder_in_torch, self.spec.group_size(weight.shape[-1])
        if has_kernels(weight.device):
            rounder, width = panel_rounder, PANEL
        outputs = (scales, codes, errors)
        round_tile = rounder(weight, feedback, upper, pivots, units, self._codebook(weight), outputs, bool(start))
        sweep_tiles(errors, upper, width, round_tile)
        return RoundedWeight(codes, QParams(scales, None, units))

    def stand_in(self) -> QuantSpec:
        element = ELEMENTS[STAND_INS[self.spec.grid.element.bits]]
        grid = Grid(element, "group", self.spec.grid.group_size)
        return QuantSpec(grid, self.spec.codec.for_trials(), signed_scales=not element.is_ternary_or_binary)

    def nearest(self, weight: Tensor, layer_rows: Sequence[int], importance: Tensor) -> RoundedWeight:
        codebook = self._codebook(weight)
        units = self._fit_units(weight)
        if has_kernels(weight.device):
            scales = units.new_empty(units.shape)
            codes = weight.new_empty(weight.shape)
            panel_rounder(weight, None, None, importance, units, codebook, (scales, codes, None))(slice(0, None), None)
        else:
            scales, codes = _nearest_in_torch(weight, importance, units, codebook)
        return RoundedWeight(codes, QParams(scales, None, units))

    def order(self, hessian: Tensor) -> Tensor:
        size = self.spec.group_size(hessian.shape[-1])
        return (size * group_order(hessian, size)[..., None] + torch.arange(size, device=hessian.device)).flatten(1)

    def sweep(self, weight: Tensor, layer_rows: Sequence[int], feedback: Tensor, factors: Factors) -> RoundedWeight:
        size = self.spec.group_size(weight.shape[-1])
        original_order = factors.order.argsort()
        groups = factors.order[:, ::size] // size
        # A super-block's groups are swept far apart, so its unit is fixed beforehand.
        units = gather_columns(self._fit_units(weight + gather_columns(feedback, original_order)), groups)
        ordered = gather_columns(weight, factors.order)
        codes, qparams = self._sweep(ordered, feedback, factors.upper, factors.pivots, units, None)
        return RoundedWeight(gather_columns(codes, original_order), qparams.select(groups.argsort()[:, None]))

    def refine(
        self, weight: Tensor, rounded: RoundedWeight, ratios: Tensor, diagonal: Tensor, linear_term: Tensor
    ) -> RoundedWeight:
        """Descent by whole groups is the sweep again, from the current answer, with H's rows passing changes on."""
        linear_term = linear_term / diagonal
        to_feedback, pivots = _descent_factors(ratios, diagonal, self.spec.group_size(weight.shape[-1]))
        upper = _by_group(ratios, to_feedback).contiguous()
        for _ in range(ROUNDS):
            qparams = fit_scales(weight, rounded, ratios, diagonal, linear_term, self.spec)
            assert qparams.scale_units is not None
            rounded = RoundedWeight(rounded.codes, qparams)
            current = rounded.dequantize(self.spec)
            feedback = _by_group(torch.baddbmm(linear_term, weight - current, ratios), to_feedback)
            rounded = self._sweep(current, feedback, upper, pivots, qparams.scale_units, rounded)
        return rounded
