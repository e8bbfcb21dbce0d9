from functools import partial

import pytest
import torch
from torch.nn.functional import silu

from ptq.model.block_copies import clone_block
from ptq.model.call import on_inputs
from ptq.model.experts import Experts, gated
from ptq.probing.tracer import randomize_
from ptq.util.torch_modes import deterministic_gradients

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def make_experts(device="cpu"):
    shapes = {"gate": (12, 8), "up": (12, 8), "down": (8, 12)}
    experts = Experts(5, shapes, torch.float64, partial(gated, silu), has_bias=True).to_empty(device=device)
    randomize_(experts.requires_grad_(False), torch.Generator(device).manual_seed(0))
    return experts


def routed_tokens(count, device="cpu"):
    """No token chooses the third expert."""
    scores = torch.rand(count, 5, dtype=torch.float64, device=device) * torch.tensor([1, 2, 0, 1, 1], device=device)
    weights, choices = scores.topk(2)
    return torch.randn(count, 8, dtype=torch.float64, device=device), choices, weights


def token_by_token(experts, tokens, choices, weights):
    def output(token, choice, weight):
        expert = experts[choice]
        x = weight * token if experts.weighs_inputs else token
        y = expert.down(silu(expert.gate(x)) * expert.up(x))
        return y if experts.weighs_inputs else weight * y

    rows = zip(tokens, choices.tolist(), weights, strict=True)
    return torch.stack([sum(map(partial(output, token), own, own_weights)) for token, own, own_weights in rows])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("weighs_inputs", [False, True])
@pytest.mark.parametrize("count", [1, 333])
def test_padding_changes_no_output_and_no_gradient(count, weighs_inputs, device):
    experts = make_experts(device)
    experts.weighs_inputs = weighs_inputs
    tokens, choices, weights = routed_tokens(count, device)
    leaves = (tokens.requires_grad_(), weights.requires_grad_())
    with deterministic_gradients():
        found = experts(tokens, choices, weights)
        expected = token_by_token(experts, tokens, choices, weights)
        gradients = [torch.autograd.grad(each.square().sum(), leaves) for each in (found, expected)]
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*gradients)


def test_a_watched_layer_gets_its_own_tokens_alone():
    experts = make_experts()
    tokens, choices, weights = routed_tokens(333)
    seen = {}
    with on_inputs(experts, ["0.gate", "1.gate", "4.gate"], seen.__setitem__):
        experts(tokens, choices, weights)
    for index in (0, 1, 4):
        assert seen[f"{index}.gate"].equal(tokens[(choices == index).any(1)])


def test_a_clone_shares_no_weight_and_no_hook():
    experts = make_experts()
    arguments = routed_tokens(20)
    expected = experts(*arguments)
    clone = clone_block(experts)
    assert clone(*arguments).equal(expected)
    clone[0].up.weight.zero_()
    clone[1].down.register_forward_pre_hook(lambda _, args: 2 * args[0])
    clone[3].gate = clone[4].gate
    assert experts(*arguments).equal(expected)
