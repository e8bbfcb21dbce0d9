"""Experts as ordinary Linears, in place of the 3-D parameters that transformers fuses them into."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ptq.model.call import replaced_forward
from ptq.util.numbers import usual_length

POST_NORM = "post_expert_norm"
PROBE_SIZE = 8
Activate = Callable[[Tensor], Tensor]


class FusedForm(NamedTuple):
    """How a module holds its experts: in `down_proj`, and in `gate_up_proj` or `up_proj`."""

    is_transposed: bool  # as [experts, in, out]
    has_gate: bool
    has_bias: bool
    is_interleaved: bool  # the gate's rows and the up projection's take turns

    @property
    def up_name(self) -> str:
        return "gate_up_proj" if self.has_gate else "up_proj"

    @property
    def projections(self) -> tuple[str, ...]:
        """The usual names of one expert's Linears."""
        if self.has_gate and not self.is_interleaved:
            return "gate_proj", "up_proj", "down_proj"
        return self.up_name, "down_proj"


def _is_llama4(module: nn.Module) -> bool:
    """It alone is called with every token once for each expert, in place of the router's choices."""
    return type(module).__name__ == "Llama4TextExperts"


def _is_described(module: nn.Module) -> bool:
    """The three names are those by which transformers' `use_experts_implementation` describes a module."""
    return all(hasattr(module, name) for name in ("is_transposed", "has_gate", "has_bias"))


def _computes_as_usual(module: Any) -> bool:
    """Whether a module with no description is seen to be plain gated experts."""
    if module._parameters.keys() != {"gate_up_proj", "down_proj"} or not hasattr(module, "_apply_gate"):
        return False
    if module.down_proj.dim() != 3 or any(parameter.dim() < 3 for parameter in module.parameters()):
        return False
    generator = torch.Generator().manual_seed(0)
    sizes = {"gate_up_proj": (2 * PROBE_SIZE, PROBE_SIZE), "down_proj": (PROBE_SIZE, PROBE_SIZE)}
    probe = copy.copy(module)
    probe._parameters = {name: torch.randn(2, *size, generator=generator) for name, size in sizes.items()}
    x = torch.randn(2, PROBE_SIZE, generator=generator)
    try:
        expected = probe._apply_gate(x @ probe.gate_up_proj[1].T) @ probe.down_proj[1].T / 4
        return torch.allclose(probe(x, torch.ones(2, 1, dtype=torch.long), torch.full((2, 1), 1 / 4)), expected, 1e-3)
    except (RuntimeError, TypeError, ValueError, LookupError):  # it takes something else
        return False


def is_fused_experts(module: nn.Module) -> bool:
    return _is_llama4(module) or _is_described(module) or _computes_as_usual(module)


def fused_form(module: Any) -> FusedForm | None:
    """None unless it is fused experts that `Experts` computes the same as."""
    if not is_fused_experts(module):
        return None
    if not _is_described(module):
        return FusedForm(is_transposed=_is_llama4(module), has_gate=True, has_bias=False, is_interleaved=False)
    is_interleaved = not getattr(module, "is_concatenated", True)
    form = FusedForm(module.is_transposed, module.has_gate, module.has_bias, is_interleaved)
    if getattr(module, "has_post_expert_norm", False) != hasattr(module, POST_NORM):
        return None
    expected = {form.up_name, "down_proj"}
    if form.has_bias:
        expected |= {f"{name}_bias" for name in expected}
    found = {name for name, _ in module.named_parameters() if not name.startswith(f"{POST_NORM}.")}
    return form if found == expected else None


class Experts(nn.ModuleList):
    """One module per expert. Its projections keep the checkpoint's names, in the order gate, up, down."""

    activate: Activate
    post_expert_norm: Callable[[Tensor, Tensor], Tensor] | None  # of the outputs, and of each one's expert

    def __init__(
        self,
        count: int,
        shapes: Mapping[str, tuple[int, int]],
        dtype: torch.dtype,
        activate: Activate | None = None,
        has_bias: bool = False,
    ) -> None:
        """`shapes` are [out, in], by projection. A lone projection needs no `activate`."""
        super().__init__()
        make_linear = partial(nn.Linear, bias=has_bias, device="meta", dtype=dtype)
        for _ in range(count):
            self.append(nn.ModuleDict({name: make_linear(columns, rows) for name, (rows, columns) in shapes.items()}))
        self.register_module(POST_NORM, None)
        self.weighs_inputs = False  # by the router's scores, where most weigh the outputs
        vars(self)["activate"] = activate  # out of sight of the state dict

    def __iter__(self) -> Iterator[nn.Module]:
        return (module for name, module in self.named_children() if name != POST_NORM)

    def __len__(self) -> int:
        return len(self._modules) - (POST_NORM in self._modules)

    def count_tokens(self, top_k_index: Tensor) -> Tensor:
        return torch.bincount(top_k_index.flatten(), minlength=len(self))

    def run_expert(self, index: int, inputs: Tensor) -> Tensor:
        *ups, down = self.get_submodule(str(index)).children()
        return down(self.activate(torch.cat([up(inputs) for up in ups], -1)) if ups else inputs)

    def _lengths(self, counts: list[int]) -> list[int]:
        """How many rows each expert is run on. Whatever watches its layers must see no padding."""
        lengths = list(map(usual_length, counts))
        layers = (layer for expert in self for layer in expert.children())
        if lengths != counts and any(layer._forward_pre_hooks or layer._forward_hooks for layer in layers):
            return counts
        return lengths

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        counts = self.count_tokens(top_k_index).tolist()
        lengths = self._lengths(counts)
        padding = top_k_index.new_tensor(lengths) - top_k_index.new_tensor(counts)
        ranks = top_k_index.flatten().argsort(stable=True).argsort().view_as(top_k_index)
        places = ranks + (padding.cumsum(0) - padding)[top_k_index]  # of each choice, among all experts' rows
        tokens = hidden_states[:, None] * top_k_weights[..., None] if self.weighs_inputs else hidden_states[:, None]
        sorted_inputs = tokens.new_zeros(sum(lengths), tokens.shape[-1])
        sorted_inputs[places] = tokens.expand(*places.shape, -1)
        by_expert = sorted_inputs.split(lengths)
        outputs = [self.run_expert(index, inputs) for index, inputs in enumerate(by_expert) if len(inputs)]
        del tokens, sorted_inputs, by_expert  # as large as the copies below
        # Gathering and summing, unlike index_add_, gives the same bits every time.
        routed = torch.cat(outputs)[places.flatten()]
        if self.post_expert_norm:
            routed = self.post_expert_norm(routed, top_k_index.flatten())
        routed = routed.unflatten(0, top_k_index.shape)
        if not self.weighs_inputs:
            routed = routed * top_k_weights[..., None]
        return routed.sum(1).to(hidden_states.dtype)


@contextmanager
def without_experts(block: nn.Module, names: Iterable[str]) -> Iterator[None]:
    """The named Experts give zeros, at no cost."""

    def zeros(width: int, hidden_states: Tensor, *_routing: Tensor) -> Tensor:
        return hidden_states.new_zeros(len(hidden_states), width)

    with ExitStack() as stack:
        for name in names:
            experts: Any = block.get_submodule(name)
            *_, down = experts[0].children()
            stack.enter_context(replaced_forward([experts], partial(zeros, down.out_features)))
        yield


def gated(activation: Activate, gate_and_up: Tensor) -> Tensor:
    gate, up = gate_and_up.chunk(2, -1)
    return activation(gate) * up


class _Llama4Moe(nn.Module):
    """Llama 4's layer, but sending each token only to the experts that its router chose."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.top_k = layer.top_k
        self.experts = layer.experts
        self.router = layer.router
        self.shared_expert = layer.shared_expert

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        hidden_states = hidden_states.flatten(0, -2)
        scores, logits = self.router(hidden_states)
        weights, choices = scores.topk(self.top_k)
        return self.experts(hidden_states, choices, weights) + self.shared_expert(hidden_states), logits


def _experts_like(fused: Any, form: FusedForm, projections: Sequence[str]) -> Experts:
    *ups, down = projections
    count, *down_shape = fused.down_proj.shape
    hidden_size, intermediate_size = reversed(down_shape) if form.is_transposed else down_shape
    up_rows = getattr(fused, form.up_name).shape[2 if form.is_transposed else 1] // len(ups)
    shapes = dict.fromkeys(ups, (up_rows, hidden_size)) | {down: (hidden_size, intermediate_size)}
    activate: Activate
    if _is_llama4(fused):
        activate = partial(gated, fused.act_fn)
    else:
        activate = fused._apply_gate if form.has_gate else fused.act_fn
    experts = Experts(count, shapes, fused.down_proj.dtype, activate, form.has_bias)
    experts.register_module(POST_NORM, getattr(fused, POST_NORM, None))
    experts.weighs_inputs = _is_llama4(fused)
    for name, _ in list(fused.named_parameters(recurse=False)):  # the module stays on only for its activation
        delattr(fused, name)
    return experts


def separate_experts(model: nn.Module, owner: str, form: FusedForm, projections: Sequence[str]) -> None:
    fused = model.get_submodule(owner)
    model.set_submodule(owner, _experts_like(fused, form, projections))
    if _is_llama4(fused):
        parent = owner.rpartition(".")[0]
        model.set_submodule(parent, _Llama4Moe(model.get_submodule(parent)))
