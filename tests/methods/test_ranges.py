from dataclasses import replace

import pytest
import torch

from ptq.formats.grid import QuantSpec, quantize_matrix
from ptq.formats.scales import ScaleCodec
from ptq.formats.scheme import ELEMENTS, Grid
from ptq.methods.ranges import candidate_qparams, choose_qparams, group_extremes, round_to_nearest, search_qparams
from ptq.methods.scaling import awq_scales, smoothing_scales

INT4, FP8 = ELEMENTS["int4"], ELEMENTS["fp8"]
GRIDS = [
    Grid(INT4, "group", 32),
    Grid(ELEMENTS["int2"], "group", 32, False),
    Grid(ELEMENTS["int8"], "channel"),
    Grid(FP8, "block", 64),
    Grid(FP8, "tensor"),
]


def heavy_tailed(*shape):
    return torch.distributions.StudentT(4.0).sample(shape)


@pytest.mark.parametrize("grid", GRIDS)
def test_the_search_finds_the_best_candidate(grid):
    weight, importance, spec = (
        heavy_tailed(1, 70, 96),
        torch.rand(1, 96) ** 4,
        QuantSpec(grid, ScaleCodec(torch.bfloat16)),
    )
    height, width = grid.rows_per_scale(70), grid.columns_per_scale(96)
    candidates = candidate_qparams(*group_extremes(weight, spec), spec)
    errors = []
    for index in range(candidates.scales.shape[-1]):
        tables = candidates.map(lambda table, index=index: table[0, ::height, :, index])
        squares = (quantize_matrix(weight[0], grid, *tables[:2]).dequantize() - weight[0]).square() * importance
        errors.append([tile.sum() for band in squares.split(height) for tile in band.split(width, 1)])
    ranges, total = search_qparams(weight, importance, spec)
    achieved = ((round_to_nearest(weight, ranges, spec).dequantize(spec) - weight).square() * importance).sum()
    torch.testing.assert_close(total[0], torch.tensor(errors).amin(0).sum(), rtol=1e-3, atol=0)
    torch.testing.assert_close(achieved, total[0], rtol=1e-3, atol=0)


@pytest.mark.parametrize("grid", GRIDS)
@pytest.mark.parametrize("calibrator", ["minmax", "percentile", "kl"])
def test_no_calibrator_beats_the_search_or_overshoots(grid, calibrator):
    weight, spec = heavy_tailed(1, 128, 256), QuantSpec(grid, ScaleCodec(torch.float32), percentile=99.0)
    weight[0, 0] = 0

    def ranges(name):
        return choose_qparams(weight, torch.ones(1, 256), replace(spec, calibrator=name))

    def error(name):
        return (round_to_nearest(weight, ranges(name), spec).dequantize(spec) - weight).norm()

    assert error("mse") <= error(calibrator) < weight.norm()
    assert (ranges(calibrator).scales <= ranges("minmax").scales * 1.0001).all()


def test_the_percentile_of_a_row_is_torchs():
    weight = heavy_tailed(1, 5, 1000)
    spec = QuantSpec(GRIDS[2], ScaleCodec(torch.float32), calibrator="percentile", percentile=99.25)
    torch.testing.assert_close(
        choose_qparams(weight, None, spec).scales[..., 0] * 127.5, weight.abs().quantile(0.9925, -1)
    )


def scales_of(weight, hessian, rows, spec):
    return awq_scales(weight[None], hessian.diagonal()[None], hessian[None], rows, spec, 64.0)[0]


def test_awq_protects_loud_channels_and_ties_shared_rows():
    weight, x = torch.randn(64, 128), torch.randn(512, 128)
    x[:, 3] *= 50
    spec, hessian = QuantSpec(GRIDS[0], ScaleCodec(torch.float32), True), x.T @ x

    def error(scales):
        scaled = (weight * scales)[None]
        ranges, _ = search_qparams(scaled, (hessian.diagonal() / scales**2)[None], spec)
        return (x @ (round_to_nearest(scaled, ranges, spec).dequantize(spec)[0] / scales - weight).T).norm()

    scales = scales_of(weight, hessian, torch.arange(128) % 64, spec)
    assert torch.equal(scales[:64], scales[64:])
    assert error(scales) < 0.9 * error(torch.ones(128))


def test_awq_survives_dead_channels_and_may_decline():
    weight, x, rows = torch.randn(64, 128), torch.randn(512, 128), torch.arange(128)
    weight[:, :32], x[:, 40] = 0, 0
    spec, hessian = QuantSpec(GRIDS[0], ScaleCodec(torch.float32), True), x.T @ x
    assert scales_of(weight, hessian, rows, spec).log().isfinite().all()
    on_the_grid = torch.zeros(64, 128)
    assert (scales_of(on_the_grid, hessian, rows, spec) == 1).all()


def test_smoothing_lowers_the_real_error():
    weight, x, grid = torch.randn(64, 128), torch.randn(512, 128), GRIDS[2]
    x[:, :3] *= 80

    def error(scales):
        a, b = (
            quantize_matrix(m, grid, m.abs().amax(1, True) / 127.5, None).dequantize()
            for m in (x / scales, weight * scales)
        )
        return (a @ b.T - x @ weight.T).norm()

    scales = smoothing_scales(weight, x.abs().amax(0), x.square().mean(0), x, torch.arange(128), 64.0)
    assert error(scales) < 0.4 * error(torch.ones(128))


@pytest.mark.parametrize("has_hessian", [False, True])
def test_each_of_a_batch_gets_the_scales_that_it_would_alone(has_hessian):
    weights = torch.randn(3, 16, 128) * torch.rand(3, 1, 128).add(0.1) ** torch.arange(3.0)[:, None, None]
    x = torch.randn(3, 300, 128) * torch.randn(3, 1, 128).exp()
    hessians = x.mT @ x
    spec = QuantSpec(Grid(ELEMENTS["int3"], "group", 32), ScaleCodec(torch.float16))

    def solve(some):
        hessian = hessians[some] if has_hessian else None
        return awq_scales(weights[some], hessians[some].diagonal(0, 1, 2), hessian, torch.arange(128), spec, 64.0)

    torch.testing.assert_close(solve(slice(3)), torch.cat([solve(slice(index, index + 1)) for index in range(3)]))
