"""GPTQ: round a column at a time, and let the later columns make up for each error.

Column j is rounded from wⱼ + Σ over i < j of (wᵢ − qᵢ)·Uᵢⱼ, which equals the paper's update through H⁻¹.
All tensors here have their columns in the order of rounding.
"""

import torch
from torch import Tensor

from ptq.kernels.launch import has_kernels
from ptq.kernels.solver import WIDEST_SWEEP, plain_sweep, sweep_on_card
from ptq.methods.hessian import Factors
from ptq.methods.ranges import CANDIDATES, Ranges, Rounded, Target, candidate_ranges, range_ratios

TRIED_ROWS = 512  # at a time on a CPU: more leave its cache, and their large temporaries break up the heap


def tracking_feedback(drift: Tensor, factors: Factors) -> tuple[Tensor, Tensor]:
    """What to add to each column so as to aim at the original model's output, and the share of it taken.

    Aiming at W + (H⁻¹XᵀM)ᵀ adds (D⁻¹U⁻¹XᵀM)ᵀ to the values that are rounded. Part of that only fits the
    calibration tokens. `drift` [batch, 2, out, in] holds (XᵀM)ᵀ for two halves of them, and the share
    is how far the halves agree.
    """
    scaled = drift.flatten(1, 2) / factors.units.clamp(min=1e-30)[:, None, None]
    first, second = torch.linalg.solve_triangular(
        factors.upper.mT, scaled, upper=False, left=False, unitriangular=True
    ).chunk(2, 1)
    whole = first + second
    agreed, total = (((a * b).sum(1) / factors.pivots).sum(1) for a, b in ((first, second), (whole, whole)))
    share = (4 * agreed / total.clamp(min=1e-30)).clamp(0, 1)
    return whole.mul_(share[:, None, None]).div_(factors.pivots[:, None]), share


def _carried(errors: Tensor, feedback: Tensor, upper: Tensor, columns: slice) -> Tensor:
    return (errors[..., : columns.start] @ upper[:, : columns.start, columns]).add_(feedback[..., columns])


def _sweep(weight: Tensor, carried: Tensor, upper: Tensor, ranges: Ranges, target: Target) -> tuple[Tensor, Tensor]:
    """Codes and errors, under one range to a row or to a column."""
    codes, errors, _ = plain_sweep(weight, carried, upper, *ranges.map(lambda x: x.mT[:, :, None]), target.grid.element)
    return codes[:, :, 0].mT, errors[:, :, 0].mT


def sweep_fixed(
    weight: Tensor,
    feedback: Tensor,
    upper: Tensor,
    ranges: Ranges,
    groups: Tensor,
    target: Target,
    block_size: int = WIDEST_SWEEP,
) -> Tensor:
    """The codes under given ranges. `groups` [batch, in] says which range each column has."""
    if has_kernels(weight.device):
        return sweep_on_card(weight, feedback, upper, ranges, groups, block_size, target.form)
    codes, errors = torch.empty_like(weight), torch.empty_like(weight)
    for start in range(0, weight.shape[-1], block_size):
        columns = slice(start, start + block_size)
        here = ranges.pick(groups[:, None, columns])
        carried = _carried(errors, feedback, upper, columns)
        codes[..., columns], errors[..., columns] = _sweep(
            weight[..., columns], carried, upper[:, columns, columns], here, target
        )
    return codes


def can_search(target: Target) -> bool:
    grid = target.grid
    return target.calibrator == "mse" and grid.granularity == "group" and (grid.group_size or 0) <= WIDEST_SWEEP


def _best_range(weight: Tensor, carried: Tensor, upper: Tensor, pivots: Tensor, target: Target) -> Ranges:
    candidates = candidate_ranges(*(weight + carried).aminmax(dim=-1), target)

    def costs(rows: slice) -> Tensor:
        tried = candidates.map(lambda table: table[:, None, rows].mT)
        misses = plain_sweep(weight[:, rows], carried[:, rows], upper, *tried, target.grid.element)[2]
        return (pivots[:, None] @ misses.square_().flatten(2)).view_as(misses[:, 0]).mT

    slabs = (slice(start, start + TRIED_ROWS) for start in range(0, weight.shape[1], TRIED_ROWS))
    return candidates.pick(torch.cat(list(map(costs, slabs)), 1).argmin(-1, True))


def sweep_searching(weight: Tensor, feedback: Tensor, factors: Factors, target: Target) -> Rounded:
    """Sweep each group under every candidate range, and keep the range that really errs least.

    A range chosen beforehand cannot know where the earlier errors will have pushed the weights.
    """
    width = target.width(weight.shape[-1])
    if has_kernels(weight.device):
        table = weight.new_empty(*weight.shape[:2], weight.shape[2] // width)
        ranges = Ranges(table, None if target.grid.symmetric else torch.empty_like(table))
        search = factors.pivots, torch.stack(range_ratios(target.grid, CANDIDATES, weight.device))
        return Rounded(sweep_on_card(weight, feedback, factors.upper, ranges, search, width, target.form), ranges)
    codes, errors, chosen = torch.empty_like(weight), torch.empty_like(weight), []
    for start in range(0, weight.shape[-1], width):
        columns = slice(start, start + width)
        part, upper = weight[..., columns].contiguous(), factors.upper[:, columns, columns].contiguous()
        carried = _carried(errors, feedback, factors.upper, columns)
        chosen.append(_best_range(part, carried, upper, factors.pivots[:, columns], target))
        codes[..., columns], errors[..., columns] = _sweep(part, carried, upper, chosen[-1], target)
    scales, zeros = zip(*chosen, strict=True)
    return Rounded(codes, Ranges(torch.cat(scales, -1), None if target.grid.symmetric else torch.cat(zeros, -1)))
