"""Where each tensor of a GGUF file comes from. Whole rows move, and that commutes with quantizing them."""

from dataclasses import dataclass, field
from typing import Any

import torch
from gguf import GGUFValue, GGUFValueType
from torch import Tensor

from ptq.model.skeleton import Skeleton

EMBEDDING = "token_embd.weight"
HEAD = "output.weight"
LONG_FACTORS = "rope_factors_long.weight"

Metadata = dict[str, GGUFValue]


@dataclass(frozen=True)
class Placement:
    """One tensor of the file."""

    name: str
    shape: tuple[int, ...]
    parameters: tuple[str, ...]  # of the model; their rows are stacked
    dtype: torch.dtype  # unless it is quantized
    rows: Tensor | None = None  # which of the stacked rows it takes, if not all in order
    offset: float = 0.0  # added to each value

    @property
    def layers(self) -> list[str]:
        return [name.removesuffix(".weight") for name in self.parameters]


@dataclass(frozen=True)
class Layout:
    architecture: str  # llama.cpp's name for it
    placements: list[Placement]
    constants: dict[str, Tensor]  # tensors that come from no parameter, such as rotary tables
    metadata: Metadata
    conditions: list[str] = field(default_factory=list)  # where llama.cpp will not compute what transformers does

    @property
    def parameters(self) -> set[str]:
        return {name for placement in self.placements for name in placement.parameters}


def block_of(name: str, blocks_name: str) -> int | None:
    """The number of the block that a tensor is in."""
    return int(name.removeprefix(f"{blocks_name}.").partition(".")[0]) if name.startswith(f"{blocks_name}.") else None


def is_in_language_model(skeleton: Skeleton, parameter: str) -> bool:
    decoder = skeleton.blocks_name.rpartition(".")[0]
    return parameter.startswith((f"{decoder}.", f"{skeleton.head_name}."))


def stored_shapes(skeleton: Skeleton) -> dict[str, tuple[int, ...]]:
    """Of each parameter that has a tensor of its own in the checkpoint. A tied pair counts once."""
    state = skeleton.model.state_dict()
    copies = {copy for copy, original in skeleton.tied.items() if original in skeleton.keys}
    return {name: tuple(value.shape) for name, value in state.items() if name in skeleton.keys and name not in copies}


def _value_type(value: Any) -> GGUFValueType:
    return GGUFValueType.UINT32 if type(value) is int else GGUFValueType.get_type(value)


def to_metadata(values: dict[str, Any]) -> Metadata:
    """With the types that llama.cpp expects. A value of None is left out."""
    return {key: GGUFValue(value, _value_type(value)) for key, value in values.items() if value is not None}
