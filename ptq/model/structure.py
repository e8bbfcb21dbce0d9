"""What a block does, learned by running a scrambled float32 copy of it on a few tokens.

Random weights exercise every channel, and float32 tells an exact identity from a near one.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ptq.model.experts import Experts
from ptq.model.folds import Fold, find_folds, is_norm
from ptq.model.hooks import on_inputs, on_outputs
from ptq.model.loader import clone
from ptq.model.placement import float32_products
from ptq.model.skeleton import Skeleton, window_length
from ptq.model.stream import Call, Stream, hidden_of

BLOCK_INPUT = ""
PROBE_LENGTH = 16


@dataclass(frozen=True)
class Group:
    """Layers that read the same tensor."""

    layers: tuple[str, ...]
    # If the layer's output is added to the residual stream: that stream, in the layer's own units,
    # as (module, factor) terms over modules' outputs and BLOCK_INPUT.
    residual: tuple[tuple[str, float], ...] = ()
    experts: str | None = None  # the Experts module that routes tokens here


@dataclass(frozen=True)
class Structure:
    stages: tuple[tuple[Group, ...], ...]  # in running order; a stage is one group, or the same group of each expert
    folds: tuple[Fold, ...]

    @property
    def groups(self) -> list[Group]:
        return [group for stage in self.stages for group in stage]

    def settled(self, stage: int) -> list[str]:
        """The block's children that are finished with by this stage, and that no later one looks into."""
        earlier = (group.layers[0] for groups in self.stages[:stage] for group in groups if not group.experts)
        later = [group for groups in self.stages[stage:] for group in groups]
        needed = {name for group in later for name in (*group.layers, *(term for term, _ in group.residual))}
        children = dict.fromkeys(name.partition(".")[0] for name in earlier if "." in name)
        return [child for child in children if not any(name.startswith(f"{child}.") for name in needed)]


def signature(block: nn.Module) -> str:
    """Equal for blocks that are built alike."""
    switches = [
        (name, type(module).__name__, sorted(key for key, value in vars(module).items() if value is True))
        for name, module in block.named_modules()
    ]
    return repr((switches, [(name, parameter.shape) for name, parameter in block.named_parameters()]))


def _scrambled(block: nn.Module, call: Call) -> tuple[nn.Module, Call]:
    device = call.hidden.device
    generator = torch.Generator(device).manual_seed(0)
    probe = clone(block)
    for experts in [module for module in probe.modules() if isinstance(module, Experts)]:
        # Experts are alike, so the first stands for all and takes every token.
        for index in reversed(range(1, len(experts))):
            delattr(experts, str(index))
        experts.register_forward_pre_hook(lambda _, args: (args[0], torch.zeros_like(args[1]), *args[2:]))
    for parameter in probe.float().parameters():
        if parameter.dim() == 1:
            parameter.uniform_(0.5, 1.5, generator=generator)
        else:
            parameter.normal_(0, parameter.shape[-1] ** -0.5, generator=generator)
    widen = partial(tree_map_only, Tensor, lambda x: x.float() if x.is_floating_point() else x)
    args, kwargs = widen((call.args, call.kwargs))
    for mapping in Call(args, kwargs).mappings().values():  # these need not be plain dicts
        mapping.update(widen(dict(mapping)))
    hidden = torch.randn(call.hidden.shape, generator=generator, device=device)
    return probe, Call(args, kwargs).with_hidden(hidden)


def _shared_inputs(probe: nn.Module, call: Call, layers: Collection[str]) -> list[tuple[str, ...]]:
    seen: dict[str, Tensor] = {}  # held, so that no address is used twice
    with on_inputs(probe, layers, seen.__setitem__):
        call.run(probe)
    groups: dict[tuple[int, int, int], list[str]] = {}
    for name, x in seen.items():
        groups.setdefault((x.data_ptr(), x.numel(), x.shape[-1]), []).append(name)
    return [tuple(names) for names in groups.values()]


def _residuals(probe: nn.Module, call: Call) -> dict[str, tuple[tuple[str, float], ...]]:
    """Find the sums in a block by least squares, and so the stream that each layer is added to.

    Sums end at a norm's input or at the block's output. This covers sequential, parallel and
    post-norm blocks, and scaled branches. Where no exact sum is found, a layer gets no entry.
    """
    norms = [name for name, module in probe.named_modules() if is_norm(module)]
    linears = [name for name, module in probe.named_modules() if isinstance(module, nn.Linear)]
    terms = {BLOCK_INPUT: call.hidden.flatten().double()}
    sums: list[tuple[Tensor, int]] = []

    def keep_term(name: str, y: Tensor) -> None:
        if y.numel() == call.hidden.numel():
            terms[name] = y.flatten().double()

    def keep_sum(_: str, x: Tensor) -> None:
        if x.numel() == call.hidden.numel():
            sums.append((x.flatten().double(), len(terms)))

    outermost: dict[str, str] = {}  # a child of the block that only passes on a term of its own can stand for it

    def keep_child(child: str, y: Tensor) -> None:
        last = next(reversed(terms))
        if last.startswith(f"{child}.") and torch.equal(y.flatten().double(), terms[last]):
            outermost[last] = child

    parents = {name.partition(".")[0] for name in linears if "." in name}
    with (
        on_outputs(probe, norms + linears, keep_term),
        on_inputs(probe, norms, keep_sum),
        on_outputs(probe, parents, keep_child),
    ):
        keep_sum("", hidden_of(call.run(probe)))
    found = {}
    for total, count in sums:
        basis, total = torch.stack(list(terms.values())[:count], 1).cpu(), total.cpu()
        factors = torch.linalg.lstsq(basis, total[:, None], driver="gelsd").solution[:, 0]
        if (basis @ factors - total).norm() > 1e-5 * total.norm():
            continue
        used = [(name, factor) for name, factor in zip(terms, factors.tolist(), strict=False) if abs(factor) > 1e-3]
        for place, (name, factor) in enumerate(used):
            if name in linears and place:
                found[name] = tuple(
                    (outermost.get(earlier, earlier), round(other / factor, 5)) for earlier, other in used[:place]
                )
    return found


def discover(block: nn.Module, call: Call, layers: Collection[str], with_folds: bool) -> Structure:
    """`layers` are the Linears to quantize. One that the block never calls is in no group."""
    counts = {name: len(module) for name, module in block.named_modules() if isinstance(module, Experts)}
    probe, call = _scrambled(block, call)

    def owner(name: str) -> str | None:
        return next((experts for experts in counts if name.startswith(f"{experts}.")), None)

    def for_expert(names: tuple[str, ...], experts: str, index: int) -> tuple[str, ...]:
        return tuple(re.sub(rf"^{re.escape(experts)}\.0\.", f"{experts}.{index}.", name) for name in names)

    present = [name for name, _ in probe.named_modules() if name in layers]
    residuals = _residuals(probe, call)
    stages = []
    for names in _shared_inputs(probe, call, present):
        if experts := owner(names[0]):
            stages.append(tuple(Group(for_expert(names, experts, i), (), experts) for i in range(counts[experts])))
        else:
            stages.append((Group(names, residuals.get(names[0], ()) if len(names) == 1 else ()),))

    folds: list[Fold] = []
    for fold in find_folds(probe, call) if with_folds else ():
        if experts := owner(fold.producer):
            for index in range(counts[experts]):
                producer, *consumers = for_expert((fold.producer, *fold.consumers), experts, index)
                folds.append(replace(fold, producer=producer, consumers=tuple(consumers)))
            continue
        copies = (for_expert(fold.consumers, experts, i) for experts, count in counts.items() for i in range(count))
        folds.append(replace(fold, consumers=tuple(dict.fromkeys(sum(copies, fold.consumers)))))
    return Structure(tuple(stages), tuple(folds))


class Surveyor:
    """Follows a model block by block with a few tokens, and probes each new kind of block."""

    def __init__(self, skeleton: Skeleton, device: torch.device, with_folds: bool) -> None:
        shape = (2, window_length(skeleton, None, PROBE_LENGTH))
        tokens = torch.randint(skeleton.text_config.vocab_size, shape, generator=torch.Generator().manual_seed(0))
        self.stream, self.with_folds = Stream(skeleton, [tokens], device), with_folds
        self.known: dict[tuple[str, ...], Structure] = {}

    def next_block(self, block: nn.Module, layers: Collection[str]) -> Structure:
        kind = (signature(block), *layers)
        if kind not in self.known:
            with float32_products("ieee"):
                self.known[kind] = discover(block, next(self.stream.calls()), set(layers), self.with_folds)
        self.stream.advance(block)
        return self.known[kind]
