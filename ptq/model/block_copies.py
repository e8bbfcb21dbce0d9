"""Copies of a block. Its experts may be too large for a device to hold twice."""

import copy
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PretrainedConfig

from ptq.model.activation_store import ActivationStore, Fetch
from ptq.model.experts import Experts


def _clone_expert(module: nn.Module, given: dict[int, Any]) -> nn.Module:
    """As deepcopy, which takes a tenth of a second to go through the empty tables of hundreds of modules."""
    clone = copy.copy(module)
    vars(clone).update({name: table.copy() for name, table in vars(module).items() if isinstance(table, dict | set)})
    for name, parameter in module.named_parameters(recurse=False):
        clone._parameters[name] = copy.deepcopy(parameter, given)
    for name, child in module.named_children():
        clone._modules[name] = _clone_expert(child, given)
    return clone


def _experts(block: nn.Module) -> list[nn.Module]:
    return [expert for module in block.modules() if isinstance(module, Experts) for expert in module]


def clone_block(block: nn.Module, without: Iterable[nn.Parameter] = ()) -> nn.Module:
    """A copy with weights of its own, sharing the model's config. Those that it is `without` are left empty."""
    configs = [getattr(module, "config", None) for module in block.modules()]
    given: dict[int, Any] = {id(config): config for config in configs if isinstance(config, PretrainedConfig)}
    given |= {id(each): nn.Parameter(torch.empty_like(each, device="meta"), requires_grad=False) for each in without}
    given |= {id(expert): _clone_expert(expert, given) for expert in _experts(block)}
    return copy.deepcopy(block, given)


def expert_layers(block: nn.Module) -> list[Any]:
    return [layer for expert in _experts(block) for layer in expert.children()]


def _stored_forward(fetch: Fetch, bias: Tensor | None, x: Tensor) -> Tensor:
    return nn.functional.linear(x, fetch(), bias)


def clone_into_store(block: nn.Module, store: ActivationStore) -> nn.Module:
    """A copy that only runs. Its experts' weights wait wherever the store has room."""
    layers = expert_layers(block)
    clone = clone_block(block, without=[layer.weight for layer in layers])
    for layer, own in zip(layers, expert_layers(clone), strict=True):
        fetch = store.keep(layer.weight.detach().clone(), layer.weight.device)
        vars(own)["forward"] = partial(_stored_forward, fetch, own.bias)
    return clone


def release(block: nn.Module) -> None:
    """Free its weights now, whoever may still refer to it."""
    block.to("meta")
    for layer in expert_layers(block):
        vars(layer).pop("forward", None)
