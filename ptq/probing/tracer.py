"""Learn a block's structure by running a probe: a float32 copy of it with random weights.

Random weights exercise every channel, and float32 tells an exact identity from a near one.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ptq.model.architecture import choose_seq_len
from ptq.model.block_copies import clone_block
from ptq.model.call import BlockCall, capture, on_inputs
from ptq.model.experts import Experts, without_experts
from ptq.model.modality import probe_example
from ptq.model.skeleton import Skeleton
from ptq.model.stream import Stream
from ptq.probing.folds import Fold, find_folds
from ptq.probing.structure import BlockStructure, SharedInput, Stage, child_of, find_residuals
from ptq.util.torch_modes import exact_matmuls

PROBE_SEQUENCES = 2
PROBE_LENGTH = 16

ExpertCounts = dict[str, int]  # by the name of each Experts module


def block_signature(block: nn.Module) -> str:
    """Equal for blocks that are built alike."""
    modules = []
    for name, module in block.named_modules():
        switches = sorted(key for key, value in vars(module).items() if value is True)
        modules.append((name, type(module).__name__, switches))
    shapes = [(name, parameter.shape) for name, parameter in block.named_parameters()]
    return repr((modules, shapes))


def _route_to_first_expert(_module: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    hidden_states, expert_indices, *rest = args
    return (hidden_states, torch.zeros_like(expert_indices), *rest)


def _to_float32(value: Any) -> Any:
    return tree_map_only(Tensor, lambda x: x.float() if x.is_floating_point() else x, value)


def randomize_(module: nn.Module, generator: torch.Generator) -> None:
    for parameter in module.parameters():
        if parameter.dim() < 2:
            parameter.uniform_(0.5, 1.5, generator=generator)
        else:
            parameter.normal_(0, parameter.shape[-1] ** -0.5, generator=generator)


def _make_probe(block: nn.Module, call: BlockCall) -> tuple[nn.Module, BlockCall]:
    device = call.hidden_states.device
    generator = torch.Generator(device).manual_seed(0)
    # Experts are alike, so the first stands for all.
    others = [each for module in block.modules() if isinstance(module, Experts) for each in list(module)[1:]]
    probe = clone_block(block, without=[parameter for expert in others for parameter in expert.parameters()])
    for experts in [module for module in probe.modules() if isinstance(module, Experts)]:
        for index in reversed(range(1, len(experts))):
            delattr(experts, str(index))
        experts.register_forward_pre_hook(_route_to_first_expert)
    randomize_(probe.float(), generator)
    float32_call = BlockCall(_to_float32(call.args), _to_float32(call.kwargs))
    for mapping in float32_call.shared_state().values():  # these need not be plain dicts
        mapping.update(_to_float32(dict(mapping)))
    hidden_states = torch.randn(call.hidden_states.shape, generator=generator, device=device)
    return probe, float32_call.with_hidden_states(hidden_states)


def _layers_by_input(probe: nn.Module, call: BlockCall, layers: Collection[str]) -> list[tuple[str, ...]]:
    inputs: dict[str, Tensor] = {}  # held, so that no address is used twice
    with on_inputs(probe, [name for name, _ in probe.named_modules() if name in layers], inputs.__setitem__):
        call.run(probe)
    readers = defaultdict(list)
    for name, x in inputs.items():
        readers[x.data_ptr(), x.numel(), x.shape[-1]].append(name)
    return [tuple(names) for names in readers.values()]


def _repeated_modules(probe: nn.Module, call: BlockCall) -> frozenset[str]:
    """`on_inputs` would miss a module that is called with keywords alone, as attention is."""
    calls: Counter[str] = Counter()
    with ExitStack() as stack:
        for name, module in probe.named_modules():
            stack.enter_context(module.register_forward_pre_hook(lambda *_, name=name: calls.update([name])))
        call.run(probe)
    return frozenset(name for name, count in calls.items() if count > 1)


def _owner(name: str, counts: ExpertCounts) -> str | None:
    return next((experts for experts in counts if name.startswith(f"{experts}.")), None)


def _for_expert(names: Iterable[str], experts: str, index: int) -> tuple[str, ...]:
    """The first expert's names as another's. Other names stay."""
    first = f"{experts}.0."
    return tuple(f"{experts}.{index}.{name.removeprefix(first)}" if name.startswith(first) else name for name in names)


def _bypassed_experts(probe: nn.Module, call: BlockCall, layer: str, counts: ExpertCounts) -> tuple[str, ...]:
    """Only within the layer's own child of the block. Another child's output may be cached, and so must be true."""
    bypassed = []
    for experts in counts:
        if child_of(experts) == child_of(layer):
            usual, _ = capture(probe, call, [layer])
            with without_experts(probe, [experts]):
                without, _ = capture(probe, call, [layer])
            if torch.equal(usual[layer], without[layer]):
                bypassed.append(experts)
    return tuple(bypassed)


def _find_stages(
    probe: nn.Module, call: BlockCall, layers: Collection[str], counts: ExpertCounts, repeated: Collection[str]
) -> list[Stage]:
    # A layer that runs twice may be observed in the call whose output goes elsewhere.
    residuals = {name: terms for name, terms in find_residuals(probe, call).items() if name not in repeated}
    stages = []
    for names in _layers_by_input(probe, call, layers):
        if experts := _owner(names[0], counts):
            indices = range(counts[experts])
            stages.append(tuple(SharedInput(_for_expert(names, experts, index), (), experts) for index in indices))
        else:
            residual = residuals.get(names[0], ()) if len(names) == 1 else ()
            may_bypass = not residual and child_of(names[0]) not in repeated
            bypasses = _bypassed_experts(probe, call, names[0], counts) if may_bypass else ()
            stages.append((SharedInput(names, residual, bypasses=bypasses),))
    return stages


def _for_all_experts(fold: Fold, counts: ExpertCounts) -> list[Fold]:
    """The probe has one expert. A fold within it becomes one for each; a fold into it gains their layers."""
    if experts := _owner(fold.producer, counts):
        folds = []
        for index in range(counts[experts]):
            producer, *consumers = _for_expert((fold.producer, *fold.consumers), experts, index)
            folds.append(replace(fold, producer=producer, consumers=tuple(consumers)))
        return folds
    consumers = list(fold.consumers)
    for experts, count in counts.items():
        for index in range(count):
            consumers += _for_expert(fold.consumers, experts, index)
    return [replace(fold, consumers=tuple(dict.fromkeys(consumers)))]


def trace_block(block: nn.Module, call: BlockCall, layers: Collection[str], with_folds: bool) -> BlockStructure:
    """`layers` are the Linears to quantize. One that the block never calls is in no stage."""
    counts = {name: len(module) for name, module in block.named_modules() if isinstance(module, Experts)}
    probe, call = _make_probe(block, call)
    repeated = _repeated_modules(probe, call)
    stages = _find_stages(probe, call, layers, counts, repeated)
    folds = []
    if with_folds:
        for fold in find_folds(probe, call):
            folds += _for_all_experts(fold, counts)
    return BlockStructure(tuple(stages), tuple(folds), repeated)


def _random_tokens(skeleton: Skeleton) -> Tensor:
    shape = (PROBE_SEQUENCES, choose_seq_len(skeleton.model, None, PROBE_LENGTH))
    return torch.randint(skeleton.vocabulary_size, shape, generator=torch.Generator().manual_seed(0))


class BlockTracer:
    """Follows a model block by block with a small made-up input, and traces each new kind of block."""

    def __init__(self, skeleton: Skeleton, device: torch.device, with_folds: bool) -> None:
        self.stream = Stream(
            skeleton, [_random_tokens(skeleton) if skeleton.is_decoder else probe_example(skeleton)], device
        )
        self.with_folds = with_folds
        self.structures: dict[tuple[str, ...], BlockStructure] = {}

    def trace_next(self, block: nn.Module, layers: Collection[str]) -> BlockStructure:
        kind = (block_signature(block), *layers)
        if kind not in self.structures:
            with exact_matmuls():
                self.structures[kind] = trace_block(block, next(self.stream.calls()), set(layers), self.with_folds)
        self.stream.advance(block)
        return self.structures[kind]
