"""The solvers' kernels against their plain forms on the CPU."""

import pytest
import torch
from torch.utils._pytree import tree_map_only

from ptq.calibrate.hessian import HessianAccumulator
from ptq.formats.gguf_types import GGUF_TYPES
from ptq.formats.grid import QuantSpec
from ptq.formats.scales import ScaleCodec, scale_codec
from ptq.formats.scheme import ELEMENTS, Grid
from ptq.kernels import solver, solver_reference
from ptq.methods.factorization import Factors
from ptq.methods.gptq import sweep_fixed, sweep_searching
from ptq.methods.ranges import candidate_qparams, choose_qparams, fit_units, group_extremes, round_to_nearest
from ptq.methods.refine import fit_scales
from tests.tiny import gap

pytestmark = pytest.mark.gpu
GRIDS = [
    Grid(ELEMENTS["int4"], "group", 128),
    Grid(ELEMENTS["int2"], "group", 24, False),
    Grid(ELEMENTS["fp8"], "group", 64),
    *(Grid(ELEMENTS[name], "group", 32) for name in ("mxfp4", "binary")),
]


SPECS = [
    QuantSpec(GRIDS[0], ScaleCodec(torch.bfloat16), signed_scales=True),
    QuantSpec(GRIDS[1], ScaleCodec(torch.float16)),
    QuantSpec(GRIDS[2], ScaleCodec(torch.float32)),
    QuantSpec(GRIDS[3], scale_codec(ELEMENTS["mxfp4"])),
    QuantSpec(GRIDS[4], ScaleCodec(torch.bfloat16)),
    QuantSpec(Grid(ELEMENTS["nvfp4"], "group", 16), scale_codec(ELEMENTS["nvfp4"])),
]


def on_both(function, *arguments):
    found = function(*tree_map_only(torch.Tensor, torch.Tensor.cuda, arguments))
    return tree_map_only(torch.Tensor, torch.Tensor.cpu, found), function(*arguments)


def is_scalar_grid(element):
    """Other types never reach these kernels."""
    return not element.is_half and not element.has_codebook


def agree(found, expected):
    """A sum in another order can flip a near tie, and the rest of that row with it."""
    return torch.isclose(found, expected, rtol=1e-4).all(-1).float().mean() > 0.9


@pytest.mark.parametrize("grid", GRIDS)
def test_range_errors(grid):
    weight, spec = torch.randn(3, 37, 200), QuantSpec(grid, ScaleCodec(torch.bfloat16))
    candidates = candidate_qparams(*group_extremes(weight, spec), spec)
    arguments = (weight, torch.rand(3, 200), candidates, grid.group_size, grid.element)
    found = solver.range_errors(*tree_map_only(torch.Tensor, torch.Tensor.cuda, arguments))
    expected = solver_reference.range_errors(*arguments)
    assert gap(found.cpu(), expected) < 1e-4


@pytest.mark.parametrize("spec", SPECS)
def test_sweeps(spec):
    columns = 3 * spec.grid.group_size
    weight, feedback, upper = *torch.randn(2, 3, 70, columns), torch.randn(3, columns, columns).mul(0.02).mT

    def search(weight, feedback, upper, pivots):
        return sweep_searching(weight, feedback, Factors(None, upper, pivots, None, []), spec)

    found, expected = on_both(search, weight, feedback * 0.1, upper, torch.rand(3, columns))
    assert agree(found.dequantize(spec), expected.dequantize(spec))
    assert agree(found.qparams.scales, expected.qparams.scales)
    groups = torch.randint(3, (3, columns))
    assert agree(*on_both(sweep_fixed, weight, feedback * 0.1, upper, expected.qparams, groups, spec))


@pytest.mark.parametrize("spec", [*SPECS[:3], QuantSpec(Grid(ELEMENTS["int8"], "channel"), ScaleCodec(torch.bfloat16))])
def test_fitting_scales(spec):
    weight, x = torch.randn(2, 37, 384), torch.randn(2, 900, 384)
    hessian, rounded = x.mT @ x, round_to_nearest(weight, choose_qparams(weight, torch.ones(2, 384), spec), spec)
    diagonal = hessian.diagonal(dim1=1, dim2=2)[:, None]
    found, expected = on_both(fit_scales, weight * 1.05, rounded, hessian / diagonal, diagonal, weight * 0.01, spec)
    assert agree(found.scales, expected.scales)
    assert not agree(found.scales, rounded.qparams.scales)


@pytest.mark.parametrize("name", [name for name, kind in GGUF_TYPES.items() if is_scalar_grid(kind.grid.element)])
def test_ggufs_grids(name):
    grid = GGUF_TYPES[name].grid
    spec = QuantSpec(grid, scale_codec(grid.element), signed_scales=grid.symmetric and grid.element.bits < 8)
    weight, x = torch.randn(2, 70, 256), torch.randn(2, 900, 256)

    def search(weight, upper, pivots):
        units = fit_units(*group_extremes(weight, spec), spec)
        return sweep_searching(weight, torch.zeros_like(weight), Factors(None, upper, pivots, None, []), spec, units)

    def by_group(rounded):
        return rounded.dequantize(spec).unflatten(-1, (-1, grid.group_size))

    found, expected = on_both(search, weight, torch.randn(2, 256, 256).mul(0.01).mT, torch.rand(2, 256))
    assert torch.isclose(by_group(found), by_group(expected), atol=1e-4).all(-1).float().mean() > 0.9
    assert agree(*(qparams.scales for qparams in on_both(choose_qparams, weight, torch.rand(2, 256), spec)))
    hessian = x.mT @ x
    diagonal = hessian.diagonal(dim1=1, dim2=2)[:, None]
    fitted = on_both(fit_scales, weight * 1.05, expected, hessian / diagonal, diagonal, weight * 0.01, spec)
    assert agree(fitted[0].scales, fitted[1].scales)
    assert not agree(fitted[0].scales, expected.qparams.scales)


def test_float16_inputs_cannot_overflow_the_hessian():
    x = (torch.randn(300, 4500, device="cuda") * 9000).half()
    sums = HessianAccumulator(x[:8], batches=2)
    for part in x.chunk(2):
        sums.add(part, torch.full((150, 1), 8.0, device="cuda"))
    assert gap(sums.finish().hessian, 64 * x.double().T @ x.double()) < 5e-3
