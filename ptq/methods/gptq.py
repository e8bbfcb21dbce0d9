"""GPTQ: round a column at a time, and let the later columns make up for each error.

Column j is rounded from wⱼ + Σ over i < j of (wᵢ − qᵢ)·Uᵢⱼ, which equals the paper's update through H⁻¹.
All tensors here have their columns in the order of rounding.
"""

from operator import itemgetter

import torch
from torch import Tensor

from ptq.formats.grid import QParams, QuantSpec, Units, concatenate_qparams, dequantize, quantize
from ptq.kernels import solver, solver_reference
from ptq.kernels.gpu import has_kernels
from ptq.kernels.solver import MAX_SWEEP_COLUMNS, RangeSearch
from ptq.methods.factorization import Factors
from ptq.methods.quantizer import sweep_tiles
from ptq.methods.ranges import CANDIDATES, RoundedWeight, candidate_qparams, candidate_ratios

COLUMNS_AT_ONCE = 32  # on a CPU; more take more rounds to settle
SEARCH_ROWS_AT_ONCE = 512  # more leave a CPU's cache, and their large temporaries fragment the heap


def tracking_feedback(drift: Tensor, factors: Factors) -> tuple[Tensor, Tensor]:
    """What to add to each column so as to aim at the original model's output, and the share of it that is taken.

    Aiming at W + (H⁻¹XᵀM)ᵀ adds (D⁻¹U⁻¹XᵀM)ᵀ to the values that are rounded. Part of that only fits the
    calibration tokens. `drift` [batch, 2, out, in] holds (XᵀM)ᵀ for two halves of them, and the share
    is how far the halves agree.
    """

    def inner_product(a: Tensor, b: Tensor) -> Tensor:
        return ((a * b).sum(1) / factors.pivots).sum(1)

    scaled = drift.flatten(1, 2) / factors.mean_diagonal.clamp(min=1e-30)[:, None, None]
    solved = torch.linalg.solve_triangular(factors.upper.mT, scaled, upper=False, left=False, unitriangular=True)
    first, second = solved.chunk(2, 1)
    whole = first + second
    share = 4 * inner_product(first, second) / inner_product(whole, whole).clamp(min=1e-30)
    share = share.clamp(0, 1)
    feedback = whole.mul_(share[:, None, None]).div_(factors.pivots[:, None])
    return feedback, share


def _sweep_block(
    weight: Tensor, feedback: Tensor, upper: Tensor, qparams: QParams, spec: QuantSpec
) -> tuple[Tensor, Tensor]:
    """Codes and errors, under a scale for each value.

    All columns are rounded at once, again and again. Each round settles at least one more of them, so this ends as a
    sweep would. It mostly ends after a few rounds, since few codes depend on what is passed on.
    """
    scales, zeros = qparams[:2]
    passes_on = upper.triu(1)
    values = weight + feedback
    codes = quantize(values, scales, zeros, spec.grid.element)
    for _ in range(weight.shape[-1]):
        errors = weight - dequantize(codes, scales, zeros)
        previous = codes
        codes = quantize(values.baddbmm(errors, passes_on), scales, zeros, spec.grid.element)
        if torch.equal(codes, previous):
            break
    return codes, errors


def sweep_fixed(
    weight: Tensor,
    feedback: Tensor,
    upper: Tensor,
    qparams: QParams,
    groups: Tensor,
    spec: QuantSpec,
    block_size: int = MAX_SWEEP_COLUMNS,
) -> Tensor:
    """The codes under given scales. `groups` [batch, in] is each column's group."""
    if has_kernels(weight.device):
        return solver.sweep(weight, feedback, upper, qparams, spec, block_size, groups=groups)
    codes = torch.empty_like(weight)
    errors = torch.empty_like(weight)

    def round_block(columns: slice, carried: Tensor) -> None:
        block_qparams = qparams.select(groups[:, None, columns])
        codes[..., columns], errors[..., columns] = _sweep_block(
            weight[..., columns], carried + feedback[..., columns], upper[:, columns, columns], block_qparams, spec
        )

    sweep_tiles(errors, upper, min(block_size, COLUMNS_AT_ONCE), round_block)
    return codes


def can_search_while_sweeping(spec: QuantSpec) -> bool:
    is_small_group = spec.grid.granularity == "group" and (spec.grid.group_size or 0) <= MAX_SWEEP_COLUMNS
    return spec.calibrator == "mse" and is_small_group and not spec.codec.couples_a_row


def _sweep_best_range(
    weight: Tensor, feedback: Tensor, upper: Tensor, pivots: Tensor, spec: QuantSpec, units: Units | None
) -> RoundedWeight:
    """For one group of each row."""
    candidates = candidate_qparams(*(weight + feedback).aminmax(dim=-1), spec, units=units)
    by_candidate = candidates.map(lambda table: table[:, None].mT)
    choices = []
    codes = []
    for start in range(0, weight.shape[1], SEARCH_ROWS_AT_ONCE):
        rows = slice(start, start + SEARCH_ROWS_AT_ONCE)
        tried = by_candidate.map(itemgetter((..., rows)))
        all_codes, _, residuals = solver_reference.sweep(
            weight[:, rows], feedback[:, rows], upper, tried, spec.grid.element
        )
        losses = (pivots[:, None] @ residuals.square_().flatten(2)).view_as(residuals[:, 0])
        best = losses.mT.argmin(-1, keepdim=True)
        choices.append(best)
        codes.append(all_codes.take_along_dim(best.mT[:, None], 2)[:, :, 0].mT)
    return RoundedWeight(torch.cat(codes, 1), candidates.select(torch.cat(choices, 1)))


def sweep_searching(
    weight: Tensor, feedback: Tensor, factors: Factors, spec: QuantSpec, units: Units | None = None
) -> RoundedWeight:
    """Sweep each group under every candidate range, and keep the range that really errs least.

    A range chosen beforehand cannot know where the earlier errors will have pushed the weights.
    """
    batch, rows, column_count = weight.shape
    group_size = spec.group_size(column_count)
    if has_kernels(weight.device):
        scales = weight.new_empty(batch, rows, column_count // group_size)
        qparams = QParams(scales, None if spec.grid.symmetric else torch.empty_like(scales), *(units or ()))
        search = RangeSearch(factors.pivots, torch.stack(candidate_ratios(spec, CANDIDATES, weight.device)))
        codes = solver.sweep(weight, feedback, factors.upper, qparams, spec, group_size, search=search)
        return RoundedWeight(codes, qparams)

    codes = torch.empty_like(weight)
    errors = torch.empty_like(weight)
    chosen = []

    def round_group(columns: slice, carried: Tensor) -> None:
        group = weight[..., columns].contiguous()
        upper = factors.upper[:, columns, columns].contiguous()
        group_feedback = carried + feedback[..., columns]
        group_units = units.map(itemgetter((..., columns.start // group_size))) if units else None
        best = _sweep_best_range(group, group_feedback, upper, factors.pivots[:, columns], spec, group_units)
        codes[..., columns] = best.codes
        errors[..., columns] = group - best.dequantize(spec)
        chosen.append(best.qparams)

    sweep_tiles(errors, factors.upper, group_size, round_group)
    return RoundedWeight(codes, concatenate_qparams(chosen, -1))
