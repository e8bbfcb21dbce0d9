"""Rounding to codebooks, against a search of every code, and the kernel against plain torch."""

import itertools

import pytest
import torch

from ptq.formats.codebooks import codebook_of
from ptq.formats.gguf_types import GGUF_TYPES
from ptq.formats.grid import QuantSpec
from ptq.formats.scales import scale_codec
from ptq.kernels import codebook_launch
from ptq.kernels.codebook_reference import round_group
from ptq.methods import vector_codes
from ptq.methods.rounding import RoundingConfig, RoundingProblem, round_weights

pytest.importorskip("gguf")
NAMES = [name for name, kind in GGUF_TYPES.items() if kind.grid.element.has_codebook]
CONFIGS = {"rtn": RoundingConfig(), "gptq": RoundingConfig(True), "refined": RoundingConfig(True, True)}
CPU = torch.device("cpu")


def spec_of(name):
    grid = GGUF_TYPES[name].grid
    return QuantSpec(grid, scale_codec(grid.element))


def make_problem(batch=1, rows=24, columns=512):
    x = torch.randn(batch, 2048, 32) @ torch.randn(32, columns) / 4 + torch.randn(batch, 2048, columns)
    x *= torch.randn(columns).mul(0.3).exp()
    return RoundingProblem(0.05 * torch.randn(batch, rows, columns), [rows], x.mT @ x)


def every_span(name):
    """All that eight weights can be under a scale of one, for a type with one vector to a span."""
    codebook = codebook_of(name, CPU)
    vectors = codebook.vectors.flatten(0, 1)
    if codebook.signs == "none":
        return vectors
    signs = torch.tensor(list(itertools.product([1.0, -1.0], repeat=8)))
    if codebook.signs == "even":
        signs = signs[signs.prod(1) > 0]
    return (vectors[:, None] * signs).flatten(0, 1)


@pytest.mark.parametrize(("name", "slack"), [("iq1_s", 1e-5), ("iq1_m", 1e-5), ("iq2_s", 1e-5), ("iq2_xxs", 0.02)])
def test_the_search_does_as_well_as_trying_every_code(name, slack):
    spans = every_span(name)
    weight = torch.randn(1, 100, 8) * spans.std()
    pivots = torch.rand(1, 8) + 0.2
    scales = torch.ones(1, 100, 1)
    _, codes, loss = round_group(weight, 0 * weight, torch.eye(8)[None], pivots, scales, codebook_of(name, CPU))
    least = torch.cdist(weight[0] * pivots.sqrt(), spans * pivots.sqrt()).amin(1).square()
    torch.testing.assert_close(loss[..., 0], ((codes - weight).square() * pivots).sum(-1))
    assert loss.sum().item() == pytest.approx(least.sum().item(), rel=slack)


@pytest.mark.parametrize("name", ["iq1_s", "iq2_xs", "iq3_xxs"])
def test_a_few_trials_do_nearly_as_well_as_all(name, monkeypatch):
    problem = make_problem()
    few = round_weights(problem, spec_of(name), CONFIGS["gptq"]).errors[0][0]
    monkeypatch.setattr(vector_codes, "TRIALS_IN_TORCH", 16)
    assert few < 1.03 * round_weights(problem, spec_of(name), CONFIGS["gptq"]).errors[0][0]


@pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)
def test_experts_are_solved_as_each_would_be_alone(config):
    problem = make_problem(batch=3, rows=8, columns=256)
    together = round_weights(problem, spec_of("iq2_xxs"), config)
    for index in range(3):
        alone = RoundingProblem(problem.weight[index, None], [8], problem.hessian[index, None])
        assert round_weights(alone, spec_of("iq2_xxs"), config).errors[0] == pytest.approx(
            together.errors[index], rel=0.02
        )


def test_descent_never_raises_a_rows_loss():
    problem, spec = make_problem(), spec_of("iq3_xxs")

    def losses(refine):
        rounded = round_weights(problem, spec, RoundingConfig(True, refine, damp=0.0)).rounded
        error = rounded.dequantize(spec) - problem.weight
        return (error @ problem.hessian * error).sum(-1)

    before, after = losses(False), losses(True)
    assert (after <= 1.0001 * before).all()
    assert after.sum() < 0.99 * before.sum()


@pytest.mark.gpu
@pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)
@pytest.mark.parametrize("name", NAMES)
def test_the_kernel_rounds_as_plain_torch_does(name, config, monkeypatch):
    problem = make_problem(batch=2, rows=37)
    problem = RoundingProblem(problem.weight.cuda(), [37], problem.hessian.cuda())
    by_kernel = round_weights(problem, spec_of(name), config)
    monkeypatch.setattr(vector_codes, "has_kernels", lambda device: False)
    monkeypatch.setattr(vector_codes, "TRIALS_IN_TORCH", codebook_launch.TRIALS)
    by_torch = round_weights(problem, spec_of(name), config)
    # One near tie changes the rest of its row.
    assert (by_kernel.rounded.codes == by_torch.rounded.codes).all(-1).float().mean() > 0.9
    torch.testing.assert_close(by_kernel.errors, by_torch.errors, rtol=0.01, atol=0)
