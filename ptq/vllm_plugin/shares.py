"""One rank's share of a stored layer: cut from its tensors as they arrive, and then made a module. No vLLM here."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor, nn

from ptq.export.plugin_rules import split_unit
from ptq.formats.compressed_layer import decode_layer
from ptq.formats.exl3_layer import INPUT_SCALES, MARKED_CODEBOOKS, OUTPUT_SCALES, RINGS, SIGNS, decode_exl3
from ptq.formats.scheme import Scheme
from ptq.formats.trellis import TILE, padded_size
from ptq.kernels.gpu import kernel_obstacle
from ptq.kernels.linear import ReferenceLinear
from ptq.kernels.trellis_linear import ReferenceTrellis
from ptq.util.messages import PtqError

TRELLIS_DTYPES = {
    **dict.fromkeys((RINGS, *SIGNS.values()), torch.int16),
    **dict.fromkeys(SIGNS, torch.float16),
    **dict.fromkeys(MARKED_CODEBOOKS, torch.int32),
}
INTEGER_DTYPES = {
    **dict.fromkeys(("weight_packed", "weight_zero_point", "weight_g_idx"), torch.int32),
    "weight_shape": torch.int64,
}
WORD_BITS = 32
SIGNS_IN_WORD = 16


def _entries(channels: range, per_channel: Fraction | int = 1) -> slice:
    return slice(int(channels.start * per_channel), math.ceil(channels.stop * per_channel))


def _trellis_cuts(rows: range, columns: range) -> dict[str, tuple[slice, ...]]:
    rows, columns = (range(channels.start, padded_size(channels.stop)) for channels in (rows, columns))
    return {
        RINGS: (_entries(columns, Fraction(1, TILE)), _entries(rows, Fraction(1, TILE))),
        INPUT_SCALES: (_entries(columns),),
        OUTPUT_SCALES: (_entries(rows),),
        SIGNS[INPUT_SCALES]: (_entries(columns, Fraction(1, SIGNS_IN_WORD)),),
        SIGNS[OUTPUT_SCALES]: (_entries(rows, Fraction(1, SIGNS_IN_WORD)),),
    }


def _integer_cuts(scheme: Scheme, rows: range, columns: range) -> dict[str, tuple[slice, ...]]:
    grid = scheme.weights
    words = Fraction(grid.element.bits, WORD_BITS)
    groups = _entries(columns, Fraction(1, grid.group_size)) if grid.group_size else slice(None)
    return {
        "weight_packed": (_entries(rows), _entries(columns, words)),
        "weight_scale": (_entries(rows), groups),
        "weight_zero_point": (_entries(rows, words), groups),
    }


@dataclass(frozen=True)
class Storage:
    scheme: Scheme | None = None  # None for trellises, whose tensors tell their bits
    has_floats: bool = False  # whether some of the layers that vLLM fuses are not quantized

    def add_inlets(self, layer: nn.Module, prefix: str, dtype: torch.dtype, load: Callable[..., Any]) -> None:
        """An empty parameter for each tensor that may be stored. vLLM hands the tensor to its `weight_loader`."""
        dtypes = INTEGER_DTYPES | {"weight_scale": dtype} if self.scheme else TRELLIS_DTYPES
        for suffix, own_dtype in (dtypes | ({"weight": dtype} if self.has_floats else {})).items():
            inlet = nn.Parameter(torch.empty(0, dtype=own_dtype), requires_grad=False)
            vars(inlet).update(weight_loader=load, suffix=suffix)
            if suffix in ("weight_packed", "weight_scale", "weight_zero_point"):
                vars(inlet)["output_dim"] = 0  # by which some models reorder the rows
            layer.register_parameter(prefix + suffix, inlet)


def checked_device(dtype: torch.dtype) -> torch.device:
    """The one that vLLM builds the model on. A CPU runs it in plain torch."""
    device = torch.empty(0).device
    if device.type != "cpu" and (obstacle := kernel_obstacle(device)):
        raise PtqError(obstacle)
    if device.type != "cpu" and dtype == torch.float32:
        raise PtqError("ptq's kernels do not run in float32. Pass --dtype bfloat16.")
    return device


@dataclass
class Share:
    """Channels that are stored together cannot be cut apart, so it may hold some ahead of those that are wanted."""

    name: str
    storage: Storage
    wanted_rows: range
    wanted_columns: range
    tensors: dict[str, Tensor] = field(default_factory=dict)

    def _held(self, wanted: range) -> range:
        return range(wanted.start - wanted.start % split_unit(self.storage.scheme), wanted.stop)

    @property
    def rows(self) -> range:
        return self._held(self.wanted_rows)

    @property
    def columns(self) -> range:
        return self._held(self.wanted_columns)

    def take(self, suffix: str, tensor: Tensor, device: torch.device) -> None:
        scheme, rows, columns = self.storage.scheme, self.rows, self.columns
        cuts = _integer_cuts(scheme, rows, columns) if scheme else _trellis_cuts(rows, columns)
        cuts["weight"] = (_entries(rows), _entries(columns))
        # Some loaders use the tensor's memory again.
        self.tensors[suffix] = tensor[cuts.get(suffix, ())].to(device, copy=True).contiguous()

    def to_module(self, dtype: torch.dtype) -> nn.Module:
        """On the reference backend. The tensors go to it."""
        tensors, self.tensors = self.tensors, {}
        shape = len(self.rows), len(self.columns)
        if scheme := self.storage.scheme:
            return ReferenceLinear(decode_layer(self.name, tensors, scheme, *shape), None, dtype)
        if tensors.keys() != {"weight"}:
            return ReferenceTrellis(decode_exl3(self.name, tensors, *shape), None, dtype)
        linear = nn.Linear(len(self.columns), len(self.rows), bias=False, device="meta")
        linear.weight = nn.Parameter(tensors["weight"].to(dtype), requires_grad=False)
        return linear
