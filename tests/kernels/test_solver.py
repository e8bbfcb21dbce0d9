"""The solvers' kernels against their plain forms on the CPU."""

import pytest
import torch
from torch.utils._pytree import tree_map_only

from ptq.calibrate.moments import Accumulator
from ptq.formats.scheme import ELEMENTS, Grid
from ptq.kernels.solver import range_errors
from ptq.methods.gptq import sweep_fixed, sweep_searching
from ptq.methods.hessian import Factors
from ptq.methods.ranges import Target, candidate_ranges, choose_ranges, extremes, round_to_nearest
from ptq.methods.refine import _fit_scales
from tests.tiny import gap

pytestmark = pytest.mark.gpu
GRIDS = [
    Grid(ELEMENTS["int4"], "group", 128),
    Grid(ELEMENTS["int2"], "group", 24, False),
    Grid(ELEMENTS["fp8"], "group", 64),
    *(Grid(ELEMENTS[name], "group", 32) for name in ("mxfp4", "binary")),
]


TARGETS = [
    Target(GRIDS[0], torch.bfloat16, signed=True),
    Target(GRIDS[1], torch.float16),
    Target(GRIDS[2], torch.float32),
    Target(GRIDS[3], torch.float8_e8m0fnu),
    Target(GRIDS[4], torch.bfloat16),
    Target(Grid(ELEMENTS["nvfp4"], "group", 16), torch.float8_e4m3fn),
]


def on_both(function, *arguments):
    found = function(*tree_map_only(torch.Tensor, torch.Tensor.cuda, arguments))
    return tree_map_only(torch.Tensor, torch.Tensor.cpu, found), function(*arguments)


def agree(found, expected):
    """A sum in another order can flip a near tie, and the rest of that row with it."""
    return torch.isclose(found, expected, rtol=1e-4).all(-1).float().mean() > 0.9


@pytest.mark.parametrize("grid", GRIDS)
def test_range_errors(grid):
    weight, target = torch.randn(3, 37, 200), Target(grid, torch.bfloat16)
    candidates = candidate_ranges(*extremes(weight, target), target)
    found, expected = on_both(range_errors, weight, torch.rand(3, 200), *candidates, grid.group_size, grid.element)
    assert gap(found.cpu(), expected) < 1e-4


@pytest.mark.parametrize("target", TARGETS)
def test_sweeps(target):
    columns = 3 * target.grid.group_size
    weight, feedback, upper = *torch.randn(2, 3, 70, columns), torch.randn(3, columns, columns).mul(0.02).mT

    def search(weight, feedback, upper, pivots):
        return sweep_searching(weight, feedback, Factors(None, upper, pivots, None, []), target)

    found, expected = on_both(search, weight, feedback * 0.1, upper, torch.rand(3, columns))
    assert agree(found.dense(target), expected.dense(target))
    assert agree(found.ranges.scales, expected.ranges.scales)
    groups = torch.randint(3, (3, columns))
    assert agree(*on_both(sweep_fixed, weight, feedback * 0.1, upper, expected.ranges, groups, target))


@pytest.mark.parametrize("target", [*TARGETS[:3], Target(Grid(ELEMENTS["int8"], "channel"), torch.bfloat16)])
def test_fitting_scales(target):
    weight, x = torch.randn(2, 37, 384), torch.randn(2, 900, 384)
    gram, rounded = x.mT @ x, round_to_nearest(weight, choose_ranges(weight, torch.ones(2, 384), target), target)
    diagonal = gram.diagonal(dim1=1, dim2=2)[:, None]
    found, expected = on_both(_fit_scales, weight * 1.05, rounded, gram / diagonal, diagonal, weight * 0.01, target)
    assert agree(found.scales, expected.scales)
    assert not agree(found.scales, rounded.ranges.scales)


def test_float16_inputs_cannot_overflow_the_gram_matrix():
    x = (torch.randn(300, 4500, device="cuda") * 9000).half()
    sums = Accumulator(x[:8], batches=2)
    for part in x.chunk(2):
        sums.add(part, torch.full((150, 1), 8.0, device="cuda"))
    assert gap(sums.finish().gram, 64 * x.double().T @ x.double()) < 5e-3
