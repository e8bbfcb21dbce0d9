import pytest
import torch

from ptq.formats.grid import QuantSpec
from ptq.formats.scales import ScaleCodec
from ptq.formats.scheme import ELEMENTS, Grid
from ptq.methods import scalar_grid
from ptq.methods.factorization import activation_order, factorize, gather_columns
from ptq.methods.gptq import sweep_fixed, sweep_searching, tracking_feedback
from ptq.methods.ranges import choose_qparams
from ptq.methods.rounding import EMPTY_HESSIAN, RoundingConfig, RoundingProblem, round_weights


def correlated(tokens, columns, dtype=torch.float32):
    mixing = torch.eye(columns) + torch.randn(columns, columns) * 0.15
    return (torch.randn(tokens, columns) @ mixing * torch.randn(columns).mul(0.5).exp()).to(dtype)


def int_spec(bits=4, symmetric=True, calibrator="mse", size=32):
    return QuantSpec(
        Grid(ELEMENTS[f"int{bits}"], "group", size, symmetric),
        ScaleCodec(torch.float32),
        symmetric,
        calibrator,
    )


def solve(weight, layer_rows, hessian, drift, spec, config, output_hessian=None):
    return round_weights(RoundingProblem(weight, layer_rows, hessian, drift, output_hessian), spec, config)


def paper_gptq(weight, hessian, scales, zeros, damp, act_order):
    """Frantar et al., equations 2 and 3: one column at a time, updating the inverse Hessian itself."""
    weight, codes = weight.clone(), torch.zeros_like(weight)
    inverse = torch.linalg.inv(
        hessian + damp * hessian.diagonal().mean() * torch.eye(len(hessian), dtype=hessian.dtype)
    )
    for j in hessian.diagonal().argsort(descending=True).tolist() if act_order else range(len(hessian)):
        scale, zero = scales[:, j // 32], 0 if zeros is None else zeros[:, j // 32]
        codes[:, j] = ((weight[:, j] / scale).round() + zero).clamp(-8, 7)
        weight -= torch.outer((weight[:, j] - (codes[:, j] - zero) * scale) / inverse[j, j], inverse[j])
        inverse = inverse - torch.outer(inverse[:, j], inverse[j]) / inverse[j, j]
    return codes


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("act_order", [False, True])
def test_the_codes_are_the_papers(act_order, symmetric):
    weight, x = torch.randn(1, 16, 256, dtype=torch.float64), correlated(512, 256, torch.float64)
    hessian, spec = (x.T @ x)[None], int_spec(symmetric=symmetric, calibrator="minmax")
    ranges = choose_qparams(weight, None, spec)
    expected = paper_gptq(weight[0], hessian[0], *ranges.map(lambda table: table[0])[:2], 0.01, act_order)
    whole = solve(weight, [16], hessian, None, spec, RoundingConfig(True, False, act_order, 0.01))
    assert torch.equal(whole.rounded.codes[0], expected)
    order = activation_order(hessian) if act_order else torch.arange(256)[None]
    upper = factorize(hessian, order, 0.01).upper
    for block_size in (1, 32, 48, 128):
        codes = sweep_fixed(
            gather_columns(weight, order), torch.zeros_like(weight), upper, ranges, order // 32, spec, block_size
        )
        assert torch.equal(codes[0], expected[:, order[0]])


@pytest.mark.parametrize(
    "spec",
    [
        int_spec(),
        int_spec(2, False),
        int_spec(3, size=256),
        QuantSpec(Grid(ELEMENTS["int8"], "channel"), ScaleCodec(torch.bfloat16)),
        QuantSpec(Grid(ELEMENTS["fp8"], "block", 64), ScaleCodec(torch.bfloat16)),
    ],
)
def test_each_stage_lowers_the_output_error(spec):
    weight, x = torch.randn(1, 96, 256), correlated(2048, 256)
    errors = []
    for settings in (RoundingConfig(), RoundingConfig(gptq=True), RoundingConfig(gptq=True, refine=True)):
        outcome = solve(weight, [96], (x.T @ x)[None], None, spec, settings)
        error = (x @ (outcome.rounded.dequantize(spec) - weight)[0].T).square().sum() / (x @ weight[0].T).square().sum()
        assert outcome.errors[0][0] == pytest.approx(error.item(), rel=1e-3)
        errors.append(error)
    assert errors[2] < errors[1] < 0.8 * errors[0]


def test_a_batch_is_solved_as_its_members_would_be():
    weight, x = torch.randn(3, 24, 64).double(), torch.stack([correlated(256, 64) for _ in range(3)]).double()
    hessian, drift = x.mT @ x, torch.randn(3, 1, 64, 24).double().repeat(1, 2, 1, 1)
    arguments = (int_spec(3, False), RoundingConfig(True, True))
    together = solve(weight, [24], hessian, drift, *arguments).rounded
    for one in (slice(index, index + 1) for index in range(3)):
        assert torch.equal(
            together.codes[one], solve(weight[one], [24], hessian[one], drift[one], *arguments).rounded.codes
        )


def test_tracking_aims_at_the_least_squares_weight():
    x, miss = correlated(512, 64).double(), torch.randn(512, 8).double()
    factors = factorize((x.T @ x)[None], torch.arange(64)[None], 0.0)
    feedback, share = tracking_feedback((miss.T @ x / 2).expand(1, 2, -1, -1), factors)
    assert share > 0
    torch.testing.assert_close(feedback[0], share * torch.linalg.lstsq(x, miss).solution.T @ factors.upper[0])


@pytest.mark.parametrize("refine", [False, True])
def test_a_singular_hessian_is_damped_and_an_empty_one_given_up(refine):
    weight, x = torch.randn(1, 8, 64).expand(2, -1, -1), torch.randn(1, 64).expand(8, -1)
    hessian = torch.stack([x.T @ x, torch.zeros(64, 64)])
    spec = int_spec(calibrator="minmax")
    outcome = solve(weight, [8], hessian, None, spec, RoundingConfig(True, refine, damp=0.0))
    assert outcome.fallbacks == [["damped by 0.01, as the Hessian was singular"], [EMPTY_HESSIAN]]
    nearest = solve(weight, [8], hessian, None, spec, RoundingConfig()).rounded
    assert outcome.errors[0][0] < 1e-3
    assert refine or torch.equal(outcome.rounded.codes[1], nearest.codes[1])
    assert outcome.rounded.dequantize(spec).isfinite().all()


def test_tracking_is_dropped_where_the_halves_disagree():
    x, miss = correlated(512, 64), torch.randn(512, 8)
    drift = torch.stack([x.T @ miss, -0.5 * x.T @ miss])[None]
    outcome = solve(torch.randn(1, 8, 64), [8], (x.T @ x)[None], drift, int_spec(), RoundingConfig(gptq=True))
    assert outcome.fallbacks == [["not tracked, as that did not carry over to other tokens"]]


@pytest.mark.parametrize("spec", [int_spec(), int_spec(3, False, size=256)])
def test_rows_make_up_for_each_other_where_the_next_layer_mixes_them(spec):
    weight, x, mixer = torch.randn(1, 96, 256), correlated(2048, 256), torch.randn(12, 96)

    def error_further_on(output_hessian):
        rounded = solve(weight, [96], (x.T @ x)[None], None, spec, RoundingConfig(True, True), output_hessian).rounded
        return (x @ (rounded.dequantize(spec) - weight)[0].T @ mixer.T).square().sum()

    assert error_further_on(mixer.T @ mixer) < 0.6 * error_further_on(None)


def test_rows_that_cannot_help_each_other_are_rounded_at_once(monkeypatch):
    weight, x, gradients = torch.randn(1, 96, 64), correlated(512, 64), torch.randn(4096, 96)
    sweeps = []
    monkeypatch.setattr(scalar_grid, "sweep_searching", lambda *args: sweeps.append(1) or sweep_searching(*args))
    solve(weight, [96], (x.T @ x)[None], None, int_spec(), RoundingConfig(True), gradients.T @ gradients)
    assert len(sweeps) == 1
