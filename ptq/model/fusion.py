"""Put a whole model's quantized layers on the kernels, in as few launches as its code allows."""

import operator
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, fx, nn

from ptq.kernels.layout import stack_rows
from ptq.kernels.linear import KernelLinear, ReferenceLinear
from ptq.model.experts import Experts
from ptq.model.hooks import on_inputs


@dataclass
class _Latest:
    pair: tuple[Tensor, Tensor] | None = None  # an input and all the outputs


class Sibling(nn.Module):
    """One of several layers that read the same input. The first computes for all."""

    def __init__(self, fused: KernelLinear, latest: _Latest, start: int, plain: ReferenceLinear) -> None:
        super().__init__()
        self.fused, self.latest, self.start, self.bias = fused, latest, start, plain.bias
        self.in_features, self.out_features = plain.in_features, plain.out_features

    @property
    def weight(self) -> Tensor:
        return self.fused.weight

    def forward(self, x: Tensor) -> Tensor:
        pair, end = self.latest.pair, self.start + self.out_features
        if self.start == 0 or pair is None or pair[0] is not x:
            pair = x, self.fused(x)
        self.latest.pair = pair if end < self.fused.out_features else None
        return pair[1][..., self.start : end].contiguous()


class PackedExperts(nn.Module):
    """All experts in two launches. Nothing waits for the host, so a CUDA graph can hold it."""

    def __init__(self, up: KernelLinear, down: KernelLinear, activate: Callable[[Tensor], Tensor], count: int) -> None:
        super().__init__()
        self.up, self.down, self.count = up, down, count
        self.__dict__["activate"] = activate
        self.activate: Callable[[Tensor], Tensor]

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        choices, order = top_k_index.flatten().sort(stable=True)
        ends = torch.searchsorted(choices, torch.arange(self.count, device=order.device), right=True, out_int32=True)
        outputs = self.down(self.activate(self.up(hidden_states[order // top_k_index.shape[1]], ends)), ends)
        routed = torch.empty_like(outputs).index_copy_(0, order, outputs).unflatten(0, top_k_index.shape)
        return (routed * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)


def _kind(module: nn.Module) -> Any:
    """Equal for layers that one launch can serve."""
    if not isinstance(module, ReferenceLinear):
        return module
    stored = tuple(buffer.item() for name, buffer in module.named_buffers() if name.startswith("raw_input"))
    return module.scheme, module.in_features, module.bias is None, stored


def _fused(stacks: Sequence[Sequence[Any]], gated: bool = False) -> KernelLinear:
    first, biases = stacks[0][0], [module.bias for module in stacks[0]]
    bias = None if first.bias is None else nn.Parameter(stack_rows(biases, gated), requires_grad=False)
    return KernelLinear([[module.layer() for module in stack] for stack in stacks], bias, first.dtype, gated)


def _pack_experts(experts: Experts) -> nn.Module:
    """Experts of several schemes or stored input scales still run packed, but one by one."""
    members = [list(expert.children()) for expert in experts]
    stages = [[each[:-1] for each in members], [each[-1:] for each in members]]
    for stage in stages:
        if len({_kind(m) for stack in stage for m in stack}) > 1 or not isinstance(stage[0][0], ReferenceLinear):
            return experts
    return PackedExperts(_fused(stages[0]), _fused(stages[1]), experts.activate, len(experts))


class _Tracer(fx.Tracer):
    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        return isinstance(module, ReferenceLinear)


def _as_gated(parent: nn.Module) -> list[Any] | None:
    """Its gate, value and down layers, if the module's code is down(silu(gate(x)) * value(x)) and no more."""
    if sum(isinstance(child, ReferenceLinear) for child in parent.children()) != 3:
        return None
    try:
        x, gate, silu, value, times, down, output = _Tracer().trace(parent).nodes
    except Exception:  # other code has more steps, or fails to trace in any way
        return None
    wiring = [node.args for node in (gate, silu, value, times, down, output)]
    if wiring != [(x,), (gate,), (x,), (silu, value), (times,), (down,)]:
        return None
    if (silu.target, times.target) != (nn.functional.silu, operator.mul):
        return None
    layers = [parent.get_submodule(node.target) for node in (gate, value, down) if node.op == "call_module"]
    return layers if len(layers) == 3 and _kind(layers[0]) == _kind(layers[1]) else None


def _siblings(model: Any) -> list[list[str]]:
    """Layers that are seen to read one tensor, in running order."""
    plain = [name for name, module in model.named_modules() if isinstance(module, ReferenceLinear)]
    seen: list[tuple[str, Tensor, int]] = []  # the tensors are held, so that no id is used twice
    with on_inputs(model, plain, lambda name, x: seen.append((name, x, x._version))):
        model(input_ids=torch.ones(1, 2, dtype=torch.long, device=model.device), use_cache=False)
    groups: dict[Any, list[str]] = {}
    for name, x, version in seen:
        groups.setdefault((id(x), version, name.rpartition(".")[0], _kind(model.get_submodule(name))), []).append(name)
    calls = [name for name, _, _ in seen]
    return [names for names in groups.values() if len(names) > 1 and all(calls.count(name) == 1 for name in names)]


@torch.inference_mode(False)  # its tensors have no version
@torch.no_grad()
def move_to_kernels(model: Any) -> None:
    """`model` is on the reference back end. Each layer is freed as soon as it is repacked."""
    for name in [name for name, module in model.named_modules() if isinstance(module, Experts)]:
        model.set_submodule(name, _pack_experts(model.get_submodule(name)))
    for names in _siblings(model):
        parent, members = names[0].rpartition(".")[0], [model.get_submodule(name) for name in names]
        is_expert = isinstance(model.get_submodule(parent), nn.ModuleDict)
        if not is_expert and not members[0].scheme.is_eight_bit and (gated := _as_gated(model.get_submodule(parent))):
            down = next(name for name, child in model.get_submodule(parent).named_children() if child is gated[2])
            steps: dict[str, nn.Module] = {"gated": _fused([gated[:2]], gated=True), down: gated[2]}
            model.set_submodule(parent, nn.Sequential(OrderedDict(steps)))
        elif not is_expert:
            fused, latest = _fused([members]), _Latest()
            starts = accumulate((member.out_features for member in members), initial=0)
            for name, start, member in zip(names, starts, members, strict=False):
                model.set_submodule(name, Sibling(fused, latest, start, member))
    for name in [name for name, module in model.named_modules() if isinstance(module, ReferenceLinear)]:
        model.set_submodule(name, _fused([[model.get_submodule(name)]]))
