import pytest
import torch

from ptq.calibrate.hessian import HessianAccumulator
from ptq.formats.grid import QuantSpec
from ptq.formats.scales import ScaleCodec
from ptq.formats.scheme import ELEMENTS, Grid
from ptq.methods.damping import choose_damping, held_out_losses, typical_diagonal
from ptq.methods.rounding import RoundingConfig, RoundingProblem, round_weights

SPEC = QuantSpec(Grid(ELEMENTS["int4"], "group", 32), ScaleCodec(torch.float32), signed_scales=True)


def stats_of(x):
    accumulator = HessianAccumulator(x[:1], batches=1)
    accumulator.add(x, torch.ones(len(x), 1))
    return accumulator.finish()


def damping_of(x):
    stats = stats_of(x)
    return choose_damping(stats.hessian[None], stats.halves[None])[0]


def error_on(x, weight, stats, damp):
    problem = RoundingProblem(weight[None], [len(weight)], stats.hessian[None], halves=stats.halves[None])
    rounded = round_weights(problem, SPEC, RoundingConfig(gptq=True, damp=damp)).rounded
    return (x @ (rounded.dequantize(SPEC)[0] - weight).T).square().sum()


def inputs(tokens, columns):
    return torch.randn(tokens, 16) @ torch.randn(16, columns) / 4 + torch.randn(tokens, columns)


def test_the_foretold_losses_are_those_of_real_rounding():
    halves = inputs(600, 128).chunk(2)
    weight = torch.randn(512, 128)
    stats = [stats_of(half) for half in halves]
    amounts = torch.tensor([0.02, 0.5, 8.0])
    foretold = held_out_losses(torch.stack([each.hessian for each in stats])[None], amounts).sum((0, 1, 3))
    shares = [typical_diagonal(each.hessian) / each.hessian.diagonal().mean() for each in stats]

    def real_loss(amount):
        return sum(error_on(halves[1 - i], weight, stats[i], float(amount * shares[i])) for i in (0, 1))

    real = torch.stack(list(map(real_loss, amounts)))
    torch.testing.assert_close(foretold / foretold[1], real / real[1], rtol=0.1, atol=0)


def test_less_text_is_damped_more():
    x = inputs(40000, 256)
    assert damping_of(x[:400]) > 2 * damping_of(x)


def test_with_little_text_it_beats_a_usual_damping_on_other_text():
    x, weight = inputs(4700, 512), torch.randn(64, 512)
    stats = stats_of(x[:700])
    assert error_on(x[700:], weight, stats, None) < 0.85 * error_on(x[700:], weight, stats, 0.01)


def test_a_huge_channel_does_not_set_the_amount():
    x = inputs(2000, 256)
    spiked = x * torch.tensor([300.0] + [1.0] * 255)
    amounts = [damping_of(each) * each.square().mean().item() for each in (x, spiked)]
    assert amounts[1] == pytest.approx(amounts[0], rel=0.1)


@pytest.mark.parametrize("live_columns", [0, 10])
def test_dead_channels_give_a_finite_amount(live_columns):
    x = inputs(100, 64) * (torch.arange(64) < live_columns)
    assert 0 <= damping_of(x) < 100
    assert error_on(x, torch.randn(8, 64), stats_of(x), None).isfinite()
