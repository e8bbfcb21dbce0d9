"""Rounding to a trellis: its feedback against a tile-by-tile solver, and each step by the loss that it is to lower."""

import pytest
import torch

from ptq.formats.grid import QuantSpec
from ptq.formats.scales import ScaleCodec
from ptq.formats.scheme import trellis_grid
from ptq.methods import trellis_sweep
from ptq.methods.rounding import RoundingConfig
from ptq.methods.trellis_scales import Metric, expected_errors, fit_scales
from ptq.pipeline.problems import Problem
from ptq.pipeline.stage import round_stage
from tests.tiny import gap

GPTQ = RoundingConfig(gptq=True, damp=0.01)


def correlated(size):
    x = torch.randn(4 * size, size) + 2 * torch.randn(4 * size, 24) @ torch.randn(24, size) / 24**0.5
    return x.T @ x / len(x)


def solve(problems, config=GPTQ, bits=3, weights_at_once=2**24):
    spec = QuantSpec(trellis_grid(bits), ScaleCodec(torch.float16))
    return round_stage(problems, spec, config, weights_at_once)


def solved_weight(problem, *arguments, **settings):
    (layer,) = solve([problem], *arguments, **settings)
    return layer.weight.dequantize()


def loss(error, hessian, output_hessian=None):
    weighted = error if output_hessian is None else output_hessian @ error
    return (weighted @ hessian * error).sum().item()


def block_factor(size):
    return torch.eye(size).double() + 0.05 * torch.randn(size, size) * torch.ones(size // 16, size // 16).triu(1).kron(
        torch.ones(16, 16)
    )


@pytest.mark.parametrize("groups", [0, 1, 3])
def test_feedback_is_that_of_rounding_one_tile_after_another(groups, monkeypatch):
    monkeypatch.setattr(trellis_sweep, "_nearest_tiles", lambda aims, _: ((aims.round() + 100).byte(), aims.round()))
    matrix = 5 * torch.randn(96, 80).double()
    upper = block_factor(80)
    if groups:
        row_uppers = torch.stack([block_factor(96 // groups) for _ in range(groups)])
        row_upper = torch.block_diag(*row_uppers)
        symbols, errors = trellis_sweep.sweep_both_ways(matrix[None], upper[None], row_uppers, 3)
    else:
        row_upper = torch.eye(96).double()
        symbols, errors = trellis_sweep.sweep_columns(matrix[None], upper[None], 3)

    expected = torch.zeros_like(matrix)
    for row in range(0, 96, 16):
        for column in range(0, 80, 16):
            tile = slice(row, row + 16), slice(column, column + 16)
            expected[tile] = matrix[tile] - (matrix + row_upper.T @ expected @ upper)[tile].round()
    torch.testing.assert_close(errors[0], expected)
    torch.testing.assert_close(symbols[0].double() - 100, matrix - expected)


def test_each_side_of_the_feedback_lowers_its_loss():
    weight = 0.02 * torch.randn(256, 256)
    hessian, output_hessian = correlated(256), correlated(256)
    nearest = solved_weight(Problem([weight], hessian), RoundingConfig())
    (layer,) = solve([Problem([weight], hessian)])
    one_sided = layer.weight.dequantize()
    two_sided = solved_weight(Problem([weight], hessian, output_hessians=[output_hessian]))
    assert gap(nearest, weight) < 0.17
    assert loss(one_sided - weight, hessian) < 0.7 * loss(nearest - weight, hessian)
    assert loss(two_sided - weight, hessian, output_hessian) < 0.85 * loss(one_sided - weight, hessian, output_hessian)
    assert layer.error == pytest.approx(loss(one_sided - weight, hessian) / loss(weight, hessian), rel=0.01)


def test_rows_that_matter_more_err_less():
    weight = torch.randn(256, 128)
    importance = torch.randn(256).mul(1.5).exp()
    plain = solved_weight(Problem([weight], torch.eye(128)))
    weighted = solved_weight(Problem([weight], torch.eye(128), output_hessians=[importance]))
    losses = [loss(each - weight, torch.eye(128), importance.diag()) for each in (plain, weighted)]
    assert losses[1] < 0.65 * losses[0]


def test_tracking_aims_at_the_weight_that_gives_the_wanted_outputs():
    weight, wanted = torch.randn(2, 128, 128)
    hessian = correlated(128)
    drift = (hessian @ (wanted - weight).T / 2).expand(2, -1, -1)
    assert gap(solved_weight(Problem([weight], hessian, drifts=[drift]), bits=4), wanted) < 0.15


def test_huge_weights_dead_channels_and_padding_survive():
    weight = 0.02 * torch.randn(200, 300)
    weight[7, 9] = 20
    weight[50] = weight[:, 60] = 0
    hessian = correlated(300)
    hessian[3] = hessian[:, 3] = 0
    (layer,) = solve([Problem([weight], hessian)])
    found = layer.weight.dequantize()
    assert found[7, 9] == pytest.approx(20, rel=0.03)
    assert gap(found[8:, 10:], weight[8:, 10:]) < 0.2
    assert not layer.weight.scales[200:].any()
    assert not layer.weight.input_scales[300:].any()
    assert solved_weight(Problem([0 * weight], 0 * hessian)).abs().max() < 1e-6


def test_slices_of_rows_and_batches_of_experts_do_as_well():
    weights = torch.randn(2, 300, 128) * torch.randn(2, 1, 128).mul(0.5).exp()
    hessian = correlated(128)
    whole = [loss(solved_weight(Problem([weight], hessian)) - weight, hessian) for weight in weights]
    sliced = solved_weight(Problem([weights[0]], hessian), weights_at_once=2**14)
    assert loss(sliced - weights[0], hessian) == pytest.approx(whole[0], rel=0.08)
    experts = solve([Problem([weight, weight[:70]], hessian) for weight in weights])
    assert [layer.weight.shape for layer in experts] == [(300, 128), (70, 128)] * 2
    for layer, weight, expected in zip(experts[::2], weights, whole, strict=True):
        assert loss(layer.weight.dequantize() - weight, hessian) == pytest.approx(expected, rel=0.05)


def test_fitting_finds_planted_factors():
    weight = torch.randn(1, 96, 64)
    row_factors, column_factors = 1 + 0.1 * torch.randn(96), 1 + 0.1 * torch.randn(64)
    start = weight / row_factors[:, None] / column_factors
    rounded = start.clone()
    metrics = (Metric(torch.ones(1, size), correlated(size)[None]) for size in (96, 64))
    rows, columns = fit_scales(weight, rounded, *metrics, fits_inputs=True)
    torch.testing.assert_close(rounded, start * rows[..., None] * columns)
    assert gap(rounded, weight) < 0.3 * gap(start, weight)


def test_prices_follow_the_errors_that_rounding_makes():
    ratios = []
    for bits, spread in ((2, 0.0), (4, 0.0), (3, 1.5)):
        weight = torch.randn(128, 256)
        importance = torch.randn(256).mul(spread).exp()
        error = solved_weight(Problem([weight], importance), RoundingConfig(), bits) - weight
        ratios.append(loss(error, importance.diag()) / expected_errors(weight[None], importance[None], bits).item())
    assert 1 < min(ratios) < max(ratios) < 1.7
