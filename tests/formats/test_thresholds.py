"""Each calibrator against brute force on the raw values."""

import numpy as np
import pytest
import torch

from ptq.formats.histogram import Histogram, choose_threshold
from ptq.formats.scheme import ELEMENTS, Grid

INT8, FP8 = Grid(ELEMENTS["int8"], "tensor"), Grid(ELEMENTS["fp8"], "tensor")
COUNT = 100_000
DISTRIBUTIONS = {
    "normal": lambda: torch.randn(COUNT),
    "uniform": lambda: torch.rand(COUNT) * 3 - 1,
    "laplace": lambda: torch.distributions.Laplace(0, 1).sample((COUNT,)),
    "student": lambda: torch.distributions.StudentT(3.0).sample((COUNT,)),
    "lognormal": lambda: torch.randn(COUNT).exp(),
    "relu": lambda: torch.randn(COUNT).relu(),
}
each_distribution = pytest.mark.parametrize("draw", DISTRIBUTIONS.values(), ids=DISTRIBUTIONS)


def histogram_of(*batches):
    histogram = Histogram.empty(1)
    for batch in batches:
        histogram.add(batch)
    return histogram


def chosen(x, calibrator, grid=INT8, percentile=99.9):
    return choose_threshold(histogram_of(x), calibrator, grid, percentile).item()


@each_distribution
def test_minmax_and_percentile(draw):
    x = draw()
    assert chosen(x, "minmax") == chosen(x, "percentile", percentile=100) == x.abs().max()
    for percentile in (90, 99.9, 99.99):
        exact = np.percentile(x.abs().numpy(), percentile, method="inverted_cdf")
        assert exact <= chosen(x, "percentile", percentile=percentile) <= exact * 1.008


def true_error(x, limit, grid):
    if grid == FP8:
        scale = limit / 448
        return ((x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale - x).square().mean()
    lowest, highest = grid.element.lowest, grid.element.highest
    low, high = (-limit, limit) if grid.symmetric else (min(0, max(x.min(), -limit)), min(x.max(), limit))
    scale = float(high - low) / (highest - lowest)
    zero = 0 if grid.symmetric else round(lowest - float(low) / scale)
    return (torch.fake_quantize_per_tensor_affine(x, scale, zero, lowest, highest) - x).square().mean()


@each_distribution
@pytest.mark.parametrize(
    "grid", [INT8, FP8, Grid(ELEMENTS["int4"], "tensor"), Grid(INT8.element, "tensor", None, False)]
)
def test_mse(draw, grid):
    x = draw()
    least = min(true_error(x, x.abs().max().item() * ratio, grid) for ratio in np.geomspace(0.02, 1, 120))
    assert true_error(x, chosen(x, "mse", grid), grid) < 1.03 * least


def true_divergence(counts, end, grid):
    centres = torch.tensor((np.arange(end) + 0.5) / end * grid.element.highest)
    levels = (centres.to(torch.float8_e4m3fn).float() if grid == FP8 else centres.round()).numpy()
    p, q = counts[:end].copy(), np.zeros(end)
    p[-1] += counts[end:].sum()
    for level in np.unique(levels[p > 0]):
        members = (levels == level) & (p > 0)
        q[members] = max(counts[:end][members].mean(), 1e-4)
    p, q = p[p > 0] / p.sum(), q[p > 0] / q.sum()
    return (p * np.log(p / q)).sum()


@each_distribution
@pytest.mark.parametrize("grid", [INT8, FP8])
def test_kl(draw, grid):
    x = draw()
    peak = x.abs().max().item()
    counts = np.histogram(x[x != 0].abs().numpy(), 2048, (0, peak))[0].astype(float)
    least = min(true_divergence(counts, end, grid) for end in range(128, 2049, 16))
    # The raw counts carry sampling noise, which the stored bins partly smooth out.
    assert true_divergence(counts, round(2048 * chosen(x, "kl", grid) / peak), grid) < 1.15 * least + 1e-4


def test_the_searches_clip_a_heavy_tail_but_not_a_flat_distribution():
    heavy, flat, int4 = DISTRIBUTIONS["student"](), DISTRIBUTIONS["uniform"](), Grid(ELEMENTS["int4"], "tensor")
    for calibrator in ("mse", "kl"):
        assert chosen(heavy, calibrator, int4) < 0.3 * heavy.abs().max()
        assert chosen(flat, calibrator) > 0.97 * flat.abs().max()


def test_order_and_batching_do_not_matter_even_when_the_range_jumps():
    batches = [
        torch.zeros(50),
        torch.randn(70) * 1e-8,
        torch.cat([torch.randn(900), torch.tensor([1e4])]),
        torch.ones(1),
    ]
    histograms = [histogram_of(*batches), histogram_of(*batches[::-1]), histogram_of(*torch.cat(batches).split(7))]
    assert {histogram.tokens for histogram in histograms} == {1022}
    for calibrator in ("minmax", "percentile", "mse", "kl"):
        assert len({choose_threshold(histogram, calibrator, INT8, 99).item() for histogram in histograms}) == 1
        assert chosen(batches[0], calibrator) == 0
