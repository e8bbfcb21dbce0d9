"""DBRX's and JetMoE's experts, which are called in ways of their own. Each layer is rebuilt around `Experts`."""

from collections.abc import Container
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ptq.model.experts import Experts, gated

Routing = tuple[Tensor, Tensor]  # each token's experts, and their weights


class Stack(NamedTuple):
    """A parameter that holds one projection of all experts, one after the other."""

    parameter: str
    layer: str  # what an expert's part becomes, with {} for its number
    is_transposed: bool = False


class _DbrxFfn(nn.Module):
    stacks = tuple(Stack(f"experts.mlp.{name}", f"experts.{{}}.{name}", name == "w2") for name in ("w1", "v1", "w2"))

    def __init__(self, layer: Any) -> None:
        super().__init__()
        mlp = layer.experts.mlp
        up = (mlp.ffn_hidden_size, mlp.hidden_size)
        self.router = layer.router
        shapes = {"w1": up, "v1": up, "w2": up[::-1]}
        self.experts = Experts(mlp.moe_num_experts, shapes, mlp.w1.dtype, partial(gated, mlp.activation_fn))
        self.top_k = layer.top_k
        self.norm_order = layer.moe_normalize_expert_weights

    def forward(self, hidden_states: Tensor) -> Tensor:
        weights, choices = self.router(hidden_states).softmax(1).topk(self.top_k)
        if self.norm_order is not None:
            weights = weights / weights.norm(self.norm_order, -1, keepdim=True)
        return self.experts(hidden_states.flatten(0, -2), choices, weights).view_as(hidden_states)


class _JetMoeLayer(nn.Module):
    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.router = layer.router
        self.bias = layer.bias

    def route(self, tokens: Tensor) -> tuple[Routing, Tensor]:
        """In the experts' order, so that a token's rows pair up with the original's where two scores trade places."""
        logits = self.router.layer(tokens).float()
        choices = logits.topk(self.router.top_k).indices.sort().values
        return (choices, logits.gather(1, choices).softmax(1).to(tokens.dtype)), logits


class _JetMoeMlp(_JetMoeLayer):
    stacks = tuple(Stack(f"{name}.weight", f"experts.{{}}.{name}") for name in ("input_linear", "output_linear"))

    def __init__(self, layer: Any) -> None:
        super().__init__(layer)
        shapes = {name: getattr(layer, name).weight.shape[1:] for name in ("input_linear", "output_linear")}
        self.experts = Experts(layer.router.num_experts, shapes, layer.bias.dtype, partial(gated, layer.activation))

    def forward(self, hidden_states: Tensor) -> Tensor:
        tokens = hidden_states.flatten(0, -2)
        routing, _ = self.route(tokens)
        return self.experts(tokens, *routing).view_as(hidden_states) + self.bias


class _JetMoeAttentionExperts(_JetMoeLayer):
    """Each gives a token queries of its own, and takes back what they find."""

    stacks = tuple(Stack(f"{name}.weight", f"{name}.{{}}.proj") for name in ("input_linear", "output_linear"))

    def __init__(self, layer: Any) -> None:
        super().__init__(layer)
        count, dtype = layer.num_experts, layer.bias.dtype
        self.input_linear = Experts(count, {"proj": layer.input_linear.weight.shape[1:]}, dtype)
        self.output_linear = Experts(count, {"proj": layer.output_linear.weight.shape[1:]}, dtype)

    def map(self, hidden_states: Tensor) -> tuple[Tensor, Tensor, Routing]:
        tokens = hidden_states.flatten(0, -2)
        (choices, weights), logits = self.route(tokens)
        copies = tokens.repeat_interleave(choices.shape[1], 0)
        queries = self.input_linear(copies, choices.view(-1, 1), torch.ones_like(weights).view(-1, 1))
        return queries.view(*hidden_states.shape[:-1], choices.shape[1], -1), logits, (choices, weights)

    def reduce(self, found: Tensor, routing: Routing) -> Tensor:
        outputs = self.output_linear(found.flatten(0, -2), *(each.view(-1, 1) for each in routing))
        return outputs.view(*found.shape[:-1], -1).sum(-2) + self.bias


REBUILT: dict[str, Any] = {"DbrxFFN": _DbrxFfn, "JetMoeMoE": _JetMoeMlp, "JetMoeMoA": _JetMoeAttentionExperts}


def stacks_in(layer: nn.Module) -> tuple[Stack, ...]:
    """Empty unless it is such a layer, as transformers builds it."""
    return getattr(REBUILT.get(type(layer).__name__), "stacks", ())


def expert_count(layer: Any) -> int:
    return layer.router.layer.out_features


def is_rebuilt(layer: nn.Module) -> bool:
    return isinstance(layer, tuple(REBUILT.values()))


def rebuild_unusual_layers(model: nn.Module, names: Container[str]) -> list[str]:
    """Those whose experts' weights are among `names`. Returns the names of the new `Experts`."""
    owners = []
    for name, layer in list(model.named_modules()):
        if (stacks := stacks_in(layer)) and f"{name}.{stacks[0].layer.format(0)}.weight" in names:
            model.set_submodule(name, REBUILT[type(layer).__name__](layer))
            owners += [f"{name}.{stack.layer.partition('.')[0]}" for stack in stacks]
    return owners
