"""What the solver must know of a block. `tracer.py` finds it out."""

from dataclasses import dataclass

from ptq.model.folds import Fold

BLOCK_INPUT = ""  # stands among module names for the hidden states that enter the block

Residual = tuple[tuple[str, float], ...]  # a sum of (module, factor) terms over modules' outputs and BLOCK_INPUT


@dataclass(frozen=True)
class SharedInput:
    """Layers that read the same tensor, such as q, k and v, and so have one Hessian."""

    layers: tuple[str, ...]
    residual: Residual = ()  # the residual stream that the layer's output is added to, in that output's units
    experts: str | None = None  # the Experts module that routes tokens here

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
        child = shared.name.partition(".")[0]
        if shared.experts or child in self.finished_children(stage_index):
            return []
        return [name for name in shared.layers if name not in self.repeated]
