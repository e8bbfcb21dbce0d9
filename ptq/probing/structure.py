"""What the solver must know of a block, and the residual stream that each of its layers is added to.

The sums are found by least squares. They end at a norm's input or at the block's output, which covers sequential,
parallel and post-norm blocks, and scaled branches.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ptq.model.call import BlockCall, hidden_states_of, on_inputs, on_outputs
from ptq.model.experts import Experts
from ptq.model.linears import is_norm
from ptq.probing.folds import Fold

BLOCK_INPUT = ""  # stands among module names for the hidden states that enter the block

Residual = tuple[tuple[str, float], ...]  # a sum of (module, factor) terms over modules' outputs and BLOCK_INPUT
EXACT_FIT = 1e-5  # relative error
SMALLEST_FACTOR = 1e-3


def child_of(name: str) -> str:
    """The block's own child that holds this module, or is it."""
    return name.partition(".")[0]


@dataclass(frozen=True)
class SharedInput:
    """Layers that read the same tensor, such as q, k and v, and so have one Hessian."""

    layers: tuple[str, ...]
    residual: Residual = ()  # the residual stream that the layer's output is added to, in that output's units
    experts: str | None = None  # the Experts module that routes tokens here
    bypasses: tuple[str, ...] = ()  # Experts that need not run for it, as for a shared expert's input

    @property
    def name(self) -> str:
        """An input goes by the name of the first layer that reads it."""
        return self.layers[0]


Stage = tuple[SharedInput, ...]  # what is solved together: one input, or the same input of every expert


@dataclass(frozen=True)
class BlockStructure:
    stages: tuple[Stage, ...]  # in running order
    folds: tuple[Fold, ...]
    repeated: frozenset[str] = frozenset()  # modules that run more than once in a pass, and so have no one output

    @property
    def inputs(self) -> list[SharedInput]:
        return [shared for stage in self.stages for shared in stage]

    def finished_children(self, stage_index: int) -> list[str]:
        """The block's children that were solved before this stage, and that no later stage looks into."""
        still_needed: set[str] = set()
        for stage in self.stages[stage_index:]:
            for shared in stage:
                still_needed.update(shared.layers)
                still_needed.update(name for name, _ in shared.residual)
        finished = []
        for stage in self.stages[:stage_index]:
            child, is_nested, _ = stage[0].name.partition(".")
            is_needed = any(name.startswith(f"{child}.") for name in still_needed)
            if is_nested and not stage[0].experts and not is_needed and child not in finished:
                finished.append(child)
        return [child for child in finished if child not in self.repeated]

    def finished_layers(self, stage_index: int) -> list[str]:
        """Those just ahead of the last stage, such as an MLP's gate and up, which the pass on would run again."""
        if stage_index == 0 or stage_index + 1 < len(self.stages):
            return []
        shared = self.stages[stage_index - 1][0]
        child = child_of(shared.name)
        if shared.experts or child in self.finished_children(stage_index):
            return []
        return [name for name in shared.layers if name not in self.repeated]


def _fit_sum(total: Tensor, terms: dict[str, Tensor]) -> list[tuple[str, float]]:
    """The terms and factors that add up to `total`. Empty if none do."""
    basis = torch.stack(list(terms.values()), 1).cpu()
    total = total.cpu()
    factors = torch.linalg.lstsq(basis, total[:, None], driver="gelsd").solution[:, 0]
    if (basis @ factors - total).norm() > EXACT_FIT * total.norm():
        return []
    pairs = zip(terms, factors.tolist(), strict=True)
    return [(name, factor) for name, factor in pairs if abs(factor) > SMALLEST_FACTOR]


def find_residuals(probe: nn.Module, call: BlockCall) -> dict[str, Residual]:
    """By layer. One that is in no exact sum gets no entry."""
    norms = [name for name, module in probe.named_modules() if is_norm(module)]
    # An expert is no term, though it may happen to get every token of the probe.
    experts = tuple(f"{name}." for name, module in probe.named_modules() if isinstance(module, Experts))
    linears = [name for name, module in probe.named_modules() if isinstance(module, nn.Linear)]
    linears = [name for name in linears if not name.startswith(experts)]
    children = {child_of(name) for name in linears if "." in name}
    size = call.hidden_states.numel()
    terms = {BLOCK_INPUT: call.hidden_states.flatten().double()}
    sums: list[tuple[Tensor, dict[str, Tensor]]] = []  # each with the terms that existed by then
    stand_ins: dict[str, str] = {}  # a child that only passes on a term of its own can stand for it

    def keep_term(name: str, y: Tensor) -> None:
        if y.numel() == size:
            terms[name] = y.flatten().double()

    def keep_sum(_: str, x: Tensor) -> None:
        if x.numel() == size:
            sums.append((x.flatten().double(), dict(terms)))

    def keep_stand_in(child: str, y: Tensor) -> None:
        latest = next(reversed(terms))
        if latest.startswith(f"{child}.") and torch.equal(y.flatten().double(), terms[latest]):
            stand_ins[latest] = child

    with (
        on_outputs(probe, norms + linears, keep_term),
        on_inputs(probe, norms, keep_sum),
        on_outputs(probe, children, keep_stand_in),
    ):
        keep_sum("", hidden_states_of(call.run(probe)))

    residuals = {}
    for total, earlier_terms in sums:
        fitted = _fit_sum(total, earlier_terms)
        for position, (layer, own_factor) in enumerate(fitted):
            if layer in linears and position > 0:
                residuals[layer] = tuple(
                    (stand_ins.get(name, name), round(factor / own_factor, 5)) for name, factor in fitted[:position]
                )
    return residuals
