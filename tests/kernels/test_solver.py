"""The solvers' kernels against their plain forms on the CPU."""

import pytest
import torch

from ptq.calibrate.moments import Accumulator
from ptq.formats.scheme import ELEMENTS, Grid
from ptq.kernels.solver import range_errors, sweep, sweep_costs
from ptq.methods.ranges import Target, candidate_ranges, extremes
from tests.tiny import gap

pytestmark = pytest.mark.gpu
GRIDS = [
    Grid(ELEMENTS["int4"], "group", 128),
    Grid(ELEMENTS["int2"], "group", 24, False),
    Grid(ELEMENTS["fp8"], "group", 64),
    *(Grid(ELEMENTS[name], "group", 32) for name in ("mxfp4", "binary")),
]


def on_both(function, *arguments):
    moved = (x.cuda() if isinstance(x, torch.Tensor) else x for x in arguments)
    return function(*moved), function(*arguments)


@pytest.mark.parametrize("grid", GRIDS)
def test_range_errors(grid):
    weight, target = torch.randn(3, 37, 200), Target(grid, torch.bfloat16)
    candidates = candidate_ranges(*extremes(weight, target), target)
    found, expected = on_both(range_errors, weight, torch.rand(3, 200), *candidates, grid.group_size, grid.element)
    assert gap(found.cpu(), expected) < 1e-4


@pytest.mark.parametrize("grid", GRIDS)
def test_sweeps(grid):
    width, target = grid.group_size, Target(grid, torch.bfloat16)
    weight, feedback = torch.randn(2, 3, 70, width).unbind()
    problem = (weight, feedback * 0.1, torch.randn(3, width, width) * 0.05)
    candidates = candidate_ranges(*weight.aminmax(dim=-1), target)
    # A sum in another order can flip a near tie, and the rest of that row with it.
    found, expected = on_both(sweep_costs, *problem, torch.rand(3, width), *candidates, grid.element)
    assert torch.isclose(found.cpu(), expected, rtol=1e-3).float().mean() > 0.99
    for choice in (torch.tensor([3]), torch.randint(20, (width,))):
        ranges = candidates.map(lambda table, choice=choice: table[..., choice])
        found, expected = on_both(sweep, *problem, *ranges, grid.element)
        assert (found[0].cpu() == expected[0]).all(-1).float().mean() > 0.98
        assert torch.isclose(found[1].cpu(), expected[1], atol=1e-5).all(-1).float().mean() > 0.98


def test_float16_inputs_cannot_overflow_the_gram_matrix():
    x = (torch.randn(300, 4500, device="cuda") * 9000).half()
    sums = Accumulator(x[:8], batches=2)
    for part in x.chunk(2):
        sums.add(part, torch.full((150, 1), 8.0, device="cuda"))
    assert gap(sums.finish().gram, 64 * x.double().T @ x.double()) < 5e-3
