"""Experts as ordinary Linears, in place of the 3-D parameters that transformers fuses them into."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn


class Experts(nn.ModuleList):
    """One module per expert. Its projections keep the checkpoint's names, in the order gate, up, down."""

    activate: Callable[[Tensor], Tensor]

    def __init__(self, fused: nn.Module, projections: Sequence[str], shapes: Sequence[torch.Size], count: int) -> None:
        super().__init__()
        dtype = next(fused.parameters()).dtype
        for _ in range(count):
            expert = nn.ModuleDict()
            for name, (out_features, in_features) in zip(projections, shapes, strict=True):
                expert[name] = nn.Linear(in_features, out_features, bias=False, device="meta", dtype=dtype)
            self.append(expert)
        # The fused module stays on only for its activation, out of sight of the state dict.
        for name, _ in list(fused.named_parameters(recurse=False)):
            delattr(fused, name)
        vars(self)["activate"] = fused._apply_gate if fused.has_gate else fused.act_fn

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        choices = top_k_index.flatten()
        order = choices.argsort(stable=True)
        counts = torch.bincount(choices, minlength=len(self)).tolist()
        sorted_inputs = hidden_states[order // top_k_index.shape[1]]
        outputs = []
        for expert, inputs in zip(self, sorted_inputs.split(counts), strict=True):
            if len(inputs):
                *ups, down = expert.children()
                outputs.append(down(self.activate(torch.cat([up(inputs) for up in ups], -1))))
        del sorted_inputs, inputs  # as large as the copies below
        # Gathering and summing, unlike index_add_, gives the same bits every time.
        routed = torch.cat(outputs)[order.argsort()].unflatten(0, top_k_index.shape)
        return (routed * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)


def is_fused_experts(module: nn.Module) -> bool:
    """Whether transformers' `use_experts_implementation` describes this module."""
    return all(hasattr(module, name) for name in ("is_transposed", "has_gate", "has_bias"))


def can_split(fused: nn.Module) -> bool:
    """Whether `Experts` computes the same."""
    if fused.has_bias or getattr(fused, "has_post_expert_norm", False):
        return False
    return getattr(fused, "is_concatenated", True) and len(list(fused.parameters())) == 2
