import pytest
import torch

from ptq.formats.scheme import ELEMENTS, Grid
from ptq.methods.gptq import sweep_fixed, tracking_feedback
from ptq.methods.hessian import activity_order, factorize, pick_columns
from ptq.methods.ranges import Target, choose_ranges
from ptq.methods.rounding import NO_HESSIAN, Settings, round_weights


def correlated(tokens, columns, dtype=torch.float32):
    mixing = torch.eye(columns) + torch.randn(columns, columns) * 0.15
    return (torch.randn(tokens, columns) @ mixing * torch.randn(columns).mul(0.5).exp()).to(dtype)


def target(bits=4, symmetric=True, calibrator="mse", size=32):
    return Target(Grid(ELEMENTS[f"int{bits}"], "group", size, symmetric), torch.float32, symmetric, calibrator)


def paper_gptq(weight, gram, scales, zeros, damp, act_order):
    """Frantar et al., equations 2 and 3: one column at a time, updating the inverse Hessian itself."""
    weight, codes = weight.clone(), torch.zeros_like(weight)
    inverse = torch.linalg.inv(gram + damp * gram.diagonal().mean() * torch.eye(len(gram), dtype=gram.dtype))
    for j in gram.diagonal().argsort(descending=True).tolist() if act_order else range(len(gram)):
        scale, zero = scales[:, j // 32], 0 if zeros is None else zeros[:, j // 32]
        codes[:, j] = ((weight[:, j] / scale).round() + zero).clamp(-8, 7)
        weight -= torch.outer((weight[:, j] - (codes[:, j] - zero) * scale) / inverse[j, j], inverse[j])
        inverse = inverse - torch.outer(inverse[:, j], inverse[j]) / inverse[j, j]
    return codes


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("act_order", [False, True])
def test_the_codes_are_the_papers(act_order, symmetric):
    weight, x = torch.randn(1, 16, 256, dtype=torch.float64), correlated(512, 256, torch.float64)
    gram, aim = (x.T @ x)[None], target(symmetric=symmetric, calibrator="minmax")
    ranges = choose_ranges(weight, None, aim)
    expected = paper_gptq(weight[0], gram[0], *ranges.map(lambda table: table[0]), 0.01, act_order)
    whole = round_weights(weight, [16], gram, None, aim, Settings(True, False, act_order, 0.01))
    assert torch.equal(whole.rounded.codes[0], expected)
    order = activity_order(gram) if act_order else torch.arange(256)[None]
    upper = factorize(gram, order, 0.01).upper
    for block_size in (1, 32, 48, 128):
        codes = sweep_fixed(
            pick_columns(weight, order), torch.zeros_like(weight), upper, ranges, order // 32, aim, block_size
        )
        assert torch.equal(codes[0], expected[:, order[0]])


@pytest.mark.parametrize(
    "aim",
    [
        target(),
        target(2, False),
        target(3, size=256),
        Target(Grid(ELEMENTS["int8"], "channel"), torch.bfloat16),
        Target(Grid(ELEMENTS["fp8"], "block", 64), torch.bfloat16),
    ],
)
def test_each_stage_lowers_the_output_error(aim):
    weight, x = torch.randn(1, 96, 256), correlated(2048, 256)
    errors = []
    for settings in (Settings(), Settings(gptq=True), Settings(gptq=True, refine=True)):
        outcome = round_weights(weight, [96], (x.T @ x)[None], None, aim, settings)
        error = (x @ (outcome.rounded.dense(aim) - weight)[0].T).square().sum() / (x @ weight[0].T).square().sum()
        assert outcome.errors[0][0] == pytest.approx(error.item(), rel=1e-3)
        errors.append(error)
    assert errors[2] < errors[1] < 0.8 * errors[0]


def test_a_batch_is_solved_as_its_members_would_be():
    weight, x = torch.randn(3, 24, 64).double(), torch.stack([correlated(256, 64) for _ in range(3)]).double()
    gram, drift = x.mT @ x, torch.randn(3, 1, 64, 24).double().repeat(1, 2, 1, 1)
    arguments = (target(3, False), Settings(True, True))
    together = round_weights(weight, [24], gram, drift, *arguments).rounded
    for one in (slice(index, index + 1) for index in range(3)):
        assert torch.equal(
            together.codes[one], round_weights(weight[one], [24], gram[one], drift[one], *arguments).rounded.codes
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
    gram = torch.stack([x.T @ x, torch.zeros(64, 64)])
    aim = target(calibrator="minmax")
    outcome = round_weights(weight, [8], gram, None, aim, Settings(True, refine, damp=0.0))
    assert outcome.fallbacks == [["damped by 0.01, as the Hessian was singular"], [NO_HESSIAN]]
    nearest = round_weights(weight, [8], gram, None, aim, Settings()).rounded
    assert outcome.errors[0][0] < 1e-3
    assert refine or torch.equal(outcome.rounded.codes[1], nearest.codes[1])
    assert outcome.rounded.dense(aim).isfinite().all()


def test_tracking_is_dropped_where_the_halves_disagree():
    x, miss = correlated(512, 64), torch.randn(512, 8)
    drift = torch.stack([x.T @ miss, -0.5 * x.T @ miss])[None]
    outcome = round_weights(torch.randn(1, 8, 64), [8], (x.T @ x)[None], drift, target(), Settings(gptq=True))
    assert outcome.fallbacks == [["not tracked, as that did not carry over to other tokens"]]


@pytest.mark.parametrize("aim", [target(), target(3, False, size=256)])
def test_rows_make_up_for_each_other_where_the_next_layer_mixes_them(aim):
    weight, x, mixer = torch.randn(1, 96, 256), correlated(2048, 256), torch.randn(12, 96)

    def error_further_on(metric):
        rounded = round_weights(weight, [96], (x.T @ x)[None], None, aim, Settings(True, True), metric).rounded
        return (x @ (rounded.dense(aim) - weight)[0].T @ mixer.T).square().sum()

    assert error_further_on(mixer.T @ mixer) < 0.6 * error_further_on(None)
