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


def clone_block(block: nn.Module, without: Iterable[nn.Parameter] = ()) -> nn.Module:
    """A copy with weights of its own, sharing the model's config. Those that it is `without` are left empty."""
    configs = [getattr(module, "config", None) for module in block.modules()]
    given: dict[int, Any] = {id(config): config for config in configs if isinstance(config, PretrainedConfig)}
    given |= {id(each): nn.Parameter(torch.empty_like(each, device="meta"), requires_grad=False) for each in without}
    return copy.deepcopy(block, given)


def expert_layers(block: nn.Module) -> list[Any]:
    owners = (module for module in block.modules() if isinstance(module, Experts))
    return [layer for experts in owners for expert in experts for layer in expert.children()]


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
