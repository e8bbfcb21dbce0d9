"""Put a whole model's quantized layers on the kernels, in as few launches as its code allows."""

import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from ptq.kernels.cpu import packed_class
from ptq.kernels.layout import stack_rows
from ptq.kernels.linear import DenseLinear, KernelLinear, QuantizedLinear, ReferenceLinear, needs_gradient
from ptq.kernels.trellis_linear import KernelTrellis
from ptq.model.call import on_inputs
from ptq.model.experts import Experts
from ptq.model.model_class import is_decoder
from ptq.util.devices import CPU, free_memory
from ptq.util.messages import note
from ptq.util.numbers import counted, format_memory

MAX_DENSE_SHARE = 0.5  # of the free memory
Stacks = Sequence[Sequence[Any]]  # of ReferenceLinears; see KernelLinear


@dataclass
class LatestCall:
    input_and_output: tuple[Tensor, Tensor] | None = None


class PackedLinear(nn.Linear):
    """Some or all outputs of a quantized layer. Being a Linear, it takes PEFT's adapters.

    Layers that read one input, such as q, k and v, may share `packed` and `latest`. The first computes for all.
    """

    def __init__(self, packed: QuantizedLinear, rows: range | None = None, latest: LatestCall | None = None) -> None:
        nn.Module.__init__(self)  # a Linear's own would make a dense weight
        rows = rows or range(packed.out_features)
        self.packed = packed
        self.latest = latest
        self.start = rows.start
        self.stop = rows.stop
        self.step = rows.step
        self.is_last = packed.out_features - 1 in rows
        self.in_features = packed.in_features
        self.out_features = len(rows)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return self.packed.weight

    @property
    def bias(self) -> Tensor | None:  # type: ignore[override]
        return None if self.packed.bias is None else self.packed.bias[self.start : self.stop : self.step]

    def forward(self, x: Tensor) -> Tensor:
        return self.strided(x).contiguous()

    def strided(self, x: Tensor) -> Tensor:
        """The output, as a view of all that its launch computed."""
        if self.latest is None:
            return self.packed.forward(x)
        call = self.latest.input_and_output
        if self.start == 0 or call is None or call[0] is not x:
            call = (x, self.packed.forward(x))
        self.latest.input_and_output = None if self.is_last else call
        return call[1][..., self.start : self.stop : self.step]


def reference_layers(model: nn.Module) -> list[str]:
    return [name for name, module in model.named_modules() if isinstance(module, ReferenceLinear)]


def move_to_cpu_kernels(model: Any) -> None:
    """`model` is on the reference backend. What no kernel runs is dequantized once, if there is room."""
    classes = {}
    dense_bytes = 0
    for name in reference_layers(model):
        module = model.get_submodule(name)
        classes[name] = packed_class(module.scheme, module.in_features, module.dtype)
        if classes[name] is None:
            dense_bytes += module.in_features * module.out_features * module.dtype.itemsize
    has_room = dense_bytes <= MAX_DENSE_SHARE * free_memory(CPU)
    if not has_room:
        layers = counted(list(classes.values()).count(None), "layer")
        note(f"Dequantizing {layers} at every call, which is slow, as they would take {format_memory(dense_bytes)}.")
    for name, linear_class in classes.items():
        module = model.get_submodule(name)
        if linear_class or has_room:
            module = (linear_class or DenseLinear)(module.layer(), module.bias, module.dtype)
        model.set_submodule(name, PackedLinear(module))


class SideBySide(nn.ModuleList):
    """Layers that read one input, with their outputs joined."""

    def forward(self, x: Tensor, *expert_ends: Tensor) -> Tensor:
        return torch.cat([layer(x, *expert_ends) for layer in self], -1)


class PackedExperts(nn.Module):
    """All experts in two or three launches. Nothing waits for the host, so a CUDA graph can hold it."""

    activate: Callable[[Tensor], Tensor]
    up_bias: Tensor | None
    down_bias: Tensor | None

    def __init__(self, experts: Experts, ups: Stacks, downs: Stacks) -> None:
        super().__init__()
        self.up = on_kernels(ups)
        self.down = on_kernels(downs)
        self.count = len(experts)
        self.post_expert_norm = experts.post_expert_norm
        self.weighs_inputs = experts.weighs_inputs
        vars(self)["activate"] = experts.activate
        for name, stacks in (("up_bias", ups), ("down_bias", downs)):
            biases = None
            if stacks[0][0].bias is not None:
                biases = torch.stack([torch.cat([module.bias for module in stack]) for stack in stacks])
            self.register_buffer(name, biases)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        order = top_k_index.flatten().argsort(stable=True)
        inputs = hidden_states[order // top_k_index.shape[1]]
        if self.weighs_inputs:
            inputs = inputs * top_k_weights.flatten()[order, None]
        choices = top_k_index.flatten()[order]
        experts = torch.arange(self.count, device=order.device)
        ends = torch.searchsorted(choices, experts, right=True, out_int32=True)

        def project(layers: nn.Module, biases: Tensor | None, x: Tensor) -> Tensor:
            return layers(x, ends) if biases is None else layers(x, ends) + biases[choices]

        outputs = project(self.down, self.down_bias, self.activate(project(self.up, self.up_bias, inputs)))
        if self.post_expert_norm:
            outputs = self.post_expert_norm(outputs, choices)
        routed = torch.empty_like(outputs).index_copy_(0, order, outputs).unflatten(0, top_k_index.shape)
        if not self.weighs_inputs:
            routed = routed * top_k_weights[..., None]
        return routed.sum(1).to(hidden_states.dtype)


class GatedMlp(NamedTuple):
    """The names of the layers in down(silu(gate(x)) * up(x))."""

    gate: str
    up: str
    down: str


class FusedMlp(nn.Module):
    """The gate, the up projection and their product in one launch, unless an adapter or a gradient needs them apart."""

    def __init__(self, names: GatedMlp, gate_and_up: QuantizedLinear, down: nn.Module) -> None:
        super().__init__()
        self.names = names
        latest = LatestCall()
        for start, name in enumerate((names.gate, names.up)):
            self.add_module(name, PackedLinear(gate_and_up, range(start, gate_and_up.out_features, 2), latest))
        self.add_module(names.down, down)

    def forward(self, x: Tensor) -> Tensor:
        gate, up, down = (getattr(self, name) for name in self.names)
        if isinstance(gate, PackedLinear) and isinstance(up, PackedLinear) and not needs_gradient(x, gate.packed.bias):
            packed: Any = gate.packed
            return down(packed.gated(x))
        return down(nn.functional.silu(gate(x)) * up(x))


def _launch_key(module: nn.Module) -> Any:
    return module.launch_key() if isinstance(module, ReferenceLinear) else module


def _fuse(stacks: Stacks, interleave: bool = False, with_bias: bool = True) -> QuantizedLinear:
    first = stacks[0][0]
    bias = None
    if with_bias and first.bias is not None:
        bias = nn.Parameter(stack_rows([module.bias for module in stacks[0]], interleave), requires_grad=False)
    layers = [[module.layer() for module in stack] for stack in stacks]
    linear_class = KernelTrellis if first.scheme.weights.element.is_trellis else KernelLinear
    return linear_class(layers, bias, first.dtype, interleave)


def on_kernels(stacks: Stacks) -> nn.Module:
    """Without their biases. Neighbours share a launch where they can, and a plain Linear stays as it is."""
    launches = []
    for _, run in groupby(zip(*stacks, strict=True), lambda layers: _launch_key(layers[0])):
        own = list(zip(*run, strict=True))
        launches.append(_fuse(own, with_bias=False) if isinstance(own[0][0], ReferenceLinear) else own[0][0])
    return SideBySide(launches) if len(launches) > 1 else launches[0]


def pack_experts(experts: Experts) -> nn.Module:
    """They run one by one if a projection's scheme or static scale differs among them, or if inputs are binary."""
    ups = [list(expert.children())[:-1] for expert in experts]
    downs = [list(expert.children())[-1:] for expert in experts]
    for first, *others in zip(*(expert.children() for expert in experts), strict=True):
        is_uniform = all(_launch_key(other) == _launch_key(first) for other in others)
        if not is_uniform or not isinstance(first, ReferenceLinear) or first.scheme.is_w1a1:
            return experts
    return PackedExperts(experts, ups, downs) if ups[0] else experts


class _Tracer(fx.Tracer):
    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        return isinstance(module, ReferenceLinear)


def _as_gated_mlp(module: nn.Module) -> GatedMlp | None:
    """None unless the module's code is that and no more."""
    if sum(isinstance(child, ReferenceLinear) for child in module.children()) != 3:
        return None
    try:
        x, gate, silu, up, multiply, down, output = _Tracer().trace(module).nodes
    except Exception:  # other code has more steps, or fails to trace in any way
        return None
    expected_arguments = {gate: (x,), silu: (gate,), up: (x,), multiply: (silu, up), down: (multiply,), output: (down,)}
    if any(node.args != arguments for node, arguments in expected_arguments.items()):
        return None
    if silu.target != nn.functional.silu or multiply.target != operator.mul:
        return None
    if any(node.op != "call_module" for node in (gate, up, down)):
        return None
    if _launch_key(module.get_submodule(gate.target)) != _launch_key(module.get_submodule(up.target)):
        return None
    return GatedMlp(gate.target, up.target, down.target)


def _layers_sharing_an_input(model: Any) -> list[list[str]]:
    """Layers of one module that are seen to read one tensor, in running order."""
    calls: list[tuple[str, Tensor, int]] = []  # the tensors are held, so that no id is used twice
    with on_inputs(model, reference_layers(model), lambda name, x: calls.append((name, x, x._version))):
        model(input_ids=torch.ones(1, 2, dtype=torch.long, device=model.device), use_cache=False)
    readers = defaultdict(list)
    for name, x, version in calls:
        parent = name.rpartition(".")[0]
        readers[id(x), version, parent, _launch_key(model.get_submodule(name))].append(name)
    call_counts = Counter(name for name, _, _ in calls)
    return [names for names in readers.values() if len(names) > 1 and all(call_counts[name] == 1 for name in names)]


def _fuse_siblings(model: Any, names: list[str]) -> None:
    parent_name = names[0].rpartition(".")[0]
    parent = model.get_submodule(parent_name)
    layers = [model.get_submodule(name) for name in names]
    if isinstance(parent, nn.ModuleDict):  # an expert that could not be packed
        return
    if not layers[0].scheme.is_w8a8 and (mlp := _as_gated_mlp(parent)):
        gate_and_up = _fuse([[parent.get_submodule(mlp.gate), parent.get_submodule(mlp.up)]], interleave=True)
        model.set_submodule(parent_name, FusedMlp(mlp, gate_and_up, parent.get_submodule(mlp.down)))
        return
    fused = _fuse([layers])
    latest = LatestCall()
    start = 0
    for name, layer in zip(names, layers, strict=True):
        model.set_submodule(name, PackedLinear(fused, range(start, start + layer.out_features), latest))
        start += layer.out_features


@torch.inference_mode(False)  # its tensors have no version
@torch.no_grad()
def move_to_kernels(model: Any) -> None:
    """`model` is on the reference backend. Each layer is freed as soon as it is repacked."""
    for name in [name for name, module in model.named_modules() if isinstance(module, Experts)]:
        model.set_submodule(name, pack_experts(model.get_submodule(name)))
    for names in _layers_sharing_an_input(model) if is_decoder(model.config) else ():  # it gains at few tokens
        _fuse_siblings(model, names)
    for name in reference_layers(model):
        model.set_submodule(name, PackedLinear(_fuse([[model.get_submodule(name)]])))
