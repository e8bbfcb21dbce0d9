"""Where each tensor of a GGUF file comes from. Whole rows move, and that commutes with quantizing them.

A parameter's rows are the values of a vector, and else all that lies ahead of its last dimension.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch
from gguf import GGUFValue, GGUFValueType
from torch import Tensor

from ptq.model.skeleton import Skeleton
from ptq.util.messages import PtqError

EMBEDDING = "token_embd.weight"
HEAD = "output.weight"
LONG_FACTORS = "rope_factors_long.weight"

Metadata = dict[str, GGUFValue]


class NotListedError(PtqError):
    """ptq's own table does not have this model, though llama.cpp may run it."""


def row_count(shape: tuple[int, ...]) -> int:
    return math.prod(shape[:-1]) if len(shape) > 1 else math.prod(shape)


def as_rows(values: Tensor) -> Tensor:
    return values.flatten(0, -2) if values.dim() > 1 else values.flatten()


@dataclass(frozen=True)
class Placement:
    """One tensor of the file."""

    name: str
    shape: tuple[int, ...]
    parameters: tuple[str, ...]  # of the model, or the keys of tensors that it does not load; their rows are stacked
    dtype: torch.dtype  # unless it is quantized
    rows: Tensor | None = None  # which of the stacked rows it takes, if not all in order
    offset: float = 0.0  # added to each value
    columns: Tensor | None = None  # their order, if it is another
    is_transposed: bool = False  # whether each matrix that those rows make up is
    is_decay: bool = False  # whether each value x becomes -exp(x)

    @property
    def layers(self) -> list[str]:
        return [name.removesuffix(".weight") for name in self.parameters]

    def take_rows(self, parts: list[Tensor]) -> Tensor:
        """Of each parameter's values, or of its rows' blocks."""
        stacked = as_rows(parts[0]) if len(parts) == 1 else torch.cat(list(map(as_rows, parts)))
        return stacked if self.rows is None else stacked[self.rows]

    def arrange(self, parts: list[Tensor]) -> Tensor:
        """From each parameter's values."""
        values = self.take_rows(parts)
        if self.columns is not None:
            values = values[:, self.columns]
        if self.is_transposed:
            values = values.reshape(*self.shape[:-2], self.shape[-1], self.shape[-2]).mT
        if self.is_decay:
            values = -values.float().exp()
        return (values.float() + self.offset if self.offset else values).reshape(self.shape)

    def restore(self, rows: Tensor) -> Tensor:
        """The inverse of `arrange` for some of its rows, once any transposition is undone."""
        rows = (-rows.float()).log() if self.is_decay else rows.float() - self.offset
        return rows if self.columns is None else rows[:, self.columns.argsort().to(rows.device)]


class Constant(NamedTuple):
    """A tensor that comes from no parameter, such as a rotary table, or that ptq cannot follow back to one."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[], Tensor]


def constant(values: Tensor) -> Constant:
    return Constant(tuple(values.shape), values.dtype, lambda: values)


@dataclass(frozen=True)
class Layout:
    architecture: str  # llama.cpp's name for it
    placements: list[Placement]
    constants: dict[str, Constant]
    metadata: Metadata
    conditions: list[str] = field(default_factory=list)  # where llama.cpp will not compute what transformers does
    converter: Any = None  # if it came from one, whose file the constants are read from

    @cached_property
    def tensors(self) -> dict[str, Constant | Placement]:
        """In the file's order."""
        return {**self.constants, **{placement.name: placement for placement in self.placements}}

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


def _to_value(value: Any) -> GGUFValue:
    kind = _value_type(value)
    return GGUFValue(value, kind, GGUFValueType.get_type(value[0]) if kind == GGUFValueType.ARRAY else None)


def to_metadata(values: dict[str, Any]) -> Metadata:
    """With the types that llama.cpp expects. A value of None is left out."""
    return {key: _to_value(value) for key, value in values.items() if value is not None}
