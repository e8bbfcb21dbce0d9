from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from ptq.calibrate.expert_inputs import observe_expert_hessians, observe_experts
from ptq.calibrate.observe import BlockRun
from ptq.calibrate.routes import make_stacks
from ptq.model.activation_store import ActivationStore
from ptq.model.call import BlockCall
from ptq.model.experts import Experts, gated
from ptq.probing.structure import SharedInput
from tests.tiny import gap

COUNT, WIDTH, INNER = 24, 320, 16
NEVER_CHOSEN = 5
STAGES = [
    tuple(SharedInput(tuple(f"experts.{index}.{name}" for name in names), experts="experts") for index in range(COUNT))
    for names in (("gate", "up"), ("down",))
]


class Block(nn.Module):
    def __init__(self, weighs_inputs):
        super().__init__()
        shapes = {"gate": (INNER, WIDTH), "up": (INNER, WIDTH), "down": (WIDTH, INNER)}
        self.experts = Experts(COUNT, shapes, torch.float32, partial(gated, nn.functional.silu), has_bias=True)
        self.experts.to_empty(device="cpu").requires_grad_(False)
        self.experts.weighs_inputs = weighs_inputs
        for parameter in self.parameters():
            parameter.normal_(0, 0.1)

    def forward(self, *arguments):
        return self.experts(*arguments)


def run_of(block, batches):
    device = batches[0][0].device
    call_for = partial(BlockCall, kwargs={})
    return BlockRun(block, SimpleNamespace(batches=batches, device=device, store=ActivationStore(), call_for=call_for))


def routed_batches(tokens, device, dtype):
    popularity = torch.linspace(0.3, 1, COUNT)
    popularity[NEVER_CHOSEN] = 0
    choices = torch.multinomial(popularity.expand(tokens, -1), 3)
    x, weights = torch.randn(tokens, WIDTH).to(device, dtype), torch.rand(tokens, 3).to(device, dtype)
    return x, choices.to(device), weights


def plain_input(block, stage, index, x, choices, weights):
    rows, slots = (choices == index).nonzero().T
    x = x[rows] * weights[rows, slots, None] if block.experts.weighs_inputs else x[rows]
    expert = block.experts[index]
    return (x if stage is STAGES[0] else nn.functional.silu(expert["gate"](x)) * expert["up"](x)).double()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("weighs_inputs", [False, True])
@pytest.mark.parametrize(("batch_count", "tokens"), [(1, 900), (9, 5), (9, 300)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.bfloat16, 0.03)])
def test_stacks_give_each_expert_the_sums_of_its_own_tokens(
    device, weighs_inputs, batch_count, tokens, dtype, tolerance
):
    block, original = (Block(weighs_inputs).to(device, dtype) for _ in range(2))
    batches = [routed_batches(tokens, device, dtype) for _ in range(batch_count)]
    original_batches = [(x + torch.randn_like(x), *routing) for x, *routing in batches]
    run, original_run = run_of(block, batches), run_of(original, original_batches)
    alone = observe_expert_hessians(run, STAGES, [*STAGES[0], *STAGES[1]], stride=1)
    for stage in STAGES:
        columns = WIDTH if stage is STAGES[0] else INNER
        scales = {shared.name: torch.rand(columns, device=device) + 0.5 for shared in stage[::2]}
        (tracked,) = observe_experts(run, original_run, stage, [range(COUNT)], scales, None)
        assert list(tracked) == list(stage)
        for index, shared in enumerate(stage):
            x = torch.cat([plain_input(block, stage, index, *batch) for batch in batches])
            x0 = torch.cat([plain_input(original, stage, index, *batch) for batch in original_batches])
            stats = tracked[shared]
            assert stats.tokens == alone[shared].tokens == len(x)
            if not len(x):
                assert not any(each.any() for each in (stats.hessian, stats.drift, alone[shared].hessian))
                continue
            weight = torch.cat([block.get_submodule(name).weight for name in shared.layers]).double()
            weighted = x / x0.square().mean(1, True)
            output_gap = (x0 / scales.get(shared.name, 1) - x) @ weight.T
            assert gap(alone[shared].hessian, (x / x.square().mean(1, True)).T @ x) < tolerance
            assert gap(stats.hessian, weighted.T @ x) < tolerance
            assert gap(stats.drift.sum(0), weighted.T @ output_gap) < tolerance
            if batch_count == 1:
                half = (len(x) + 1) // 2
                assert gap(stats.drift[0], weighted[:half].T @ output_gap[:half]) < tolerance
                assert gap(stats.halves[0], (weighted[:half].T @ x[:half])[:256, :256]) < tolerance


def test_a_stack_is_of_experts_that_are_equally_busy_and_fit_in_a_batch():
    counts = [900, 100, 99, 98, 97, 60, 59, *[0] * 9]
    assert make_stacks(range(16), counts, most_tokens=300)[:5] == [[0], [1, 2, 3], [4], [5, 6], [7, 8, 9, 10]]
