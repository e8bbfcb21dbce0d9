"""A model with orthogonal matrices fused into its weights. It computes the same, with its outliers spread out."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from ptq.sources.source import Source, WrappedSource
from ptq.sources.weight_files import check_finite_weights
from ptq.util.devices import CPU, stack_on
from ptq.util.numbers import batched
from ptq.util.torch_modes import PRECISION_LOCK

ROWS, COLUMNS = 0, 1
VALUES_AT_ONCE = 2**23
VALUES_PER_STACK = 2**25
STREAM = "stream"  # the name of the residual stream's learned matrix


class Rotate(NamedTuple):
    """Mix the rows or the columns from `start` on, in runs of `size`.

    One size always has one random matrix. Learned ones may follow it, each for an equal share of the runs.
    """

    dim: int
    size: int
    start: int = 0
    name: str = STREAM  # of the learned matrices
    matrix_count: int = 1

    def lines_of(self, matrix: Tensor) -> Tensor:
        """A view, with what is mixed along its rows."""
        return (matrix.mT if self.dim == ROWS else matrix)[..., self.start :]

    def in_runs(self, lines: Tensor) -> Tensor:
        """[..., lines, learned matrices, runs, size]"""
        return lines.unflatten(-1, (self.matrix_count, -1, self.size))


class AbsorbGain(NamedTuple):
    """Multiply the columns by a norm's gain, which is its weight plus `offset`. A gain would not commute."""

    norm_weight: str
    offset: float


class ResetGain(NamedTuple):
    """Of a norm whose gain has been absorbed."""

    offset: float


Step = Rotate | AbsorbGain | ResetGain


Rotation = Mapping[str, Sequence[Step]]  # by key
Learned = Mapping[str, Tensor]  # by name, [matrices, size, size]


@cache
def _signs(size: int, device: torch.device) -> Tensor:
    return (2 * torch.randint(2, (size,), generator=torch.Generator().manual_seed(size)) - 1).to(device)


def rotate(values: Tensor) -> Tensor:
    """Along the last dimension: random signs, then a Hartley transform.

    Like a Hadamard matrix it has no large entry, and it exists in every size.
    """
    spectrum = torch.fft.fft(values * _signs(values.shape[-1], values.device), norm="ortho")
    return spectrum.real - spectrum.imag


def _rotate_part_(matrices: Tensor, step: Rotate, gain: Tensor | None, learned: Tensor | None) -> None:
    lines = step.lines_of(matrices)
    for part in lines.split(max(1, VALUES_AT_ONCE // lines[:, 0].numel()), 1):
        values = part.float()
        if gain is not None:
            values = values * gain
        values = rotate(step.in_runs(values))
        if learned is not None:
            with PRECISION_LOCK:
                values = torch.einsum("blmri,mij->blmrj", values, learned)
        part.copy_(values.flatten(2))


def apply_steps_(stack: Tensor, steps: Sequence[Step], read: Callable[[str], Tensor], learned: Learned) -> Tensor:
    """To each of a stack of tensors. `read` gives a norm's original weight."""
    gain = None
    for step in steps:
        if isinstance(step, ResetGain):
            stack.fill_(1 - step.offset)
        elif isinstance(step, AbsorbGain):  # it waits for the rotation, so that the weight is rounded only once
            gain = read(step.norm_weight).float() + step.offset
        else:
            _rotate_part_(stack.view(*stack.shape[:2], -1), step, gain, learned.get(step.name))
            gain = None
    return stack


class RotatedSource(WrappedSource):
    def __init__(self, inner: Source, rotation: Rotation, device: torch.device, learned: Learned | None = None) -> None:
        super().__init__(inner)
        self.rotation = rotation
        self.device = device
        self.learned = {name: matrices.to(device) for name, matrices in (learned or {}).items()}
        self.gains: dict[str, Tensor] = {}  # by key; hundreds of experts may absorb one
        self.stream = None
        if device.type == "cuda":  # a block is read while another is solved, and its copies would hold up that work
            torch.cuda.synchronize(device)
            self.stream = torch.cuda.Stream(device)

    def with_learned(self, learned: Learned) -> "RotatedSource":
        return RotatedSource(self.inner, self.rotation, self.device, learned)

    def _read_gain(self, key: str) -> Tensor:
        """A damaged gain would show only in the layers that absorb it."""
        if key not in self.gains:
            tensors = self.inner.read([key])
            check_finite_weights(tensors)
            self.gains[key] = tensors[key].to(self.device, copy=True)
        return self.gains[key]

    def _rotated_stacks(self, tensors: Mapping[str, Tensor]) -> Iterator[tuple[list[str], Tensor]]:
        """With their keys. One at a time, hundreds of small experts would leave a GPU waiting for Python."""
        alike = defaultdict(list)
        for key in filter(self.rotation.__contains__, tensors):
            alike[tuple(self.rotation[key]), tensors[key].shape, tensors[key].dtype].append(key)
        for (steps, shape, _), keys in alike.items():
            at_once = max(1, VALUES_PER_STACK // shape.numel())
            for some in batched(keys, at_once):
                stack = stack_on([tensors[key] for key in some], self.device)
                yield some, apply_steps_(stack, steps, self._read_gain, self.learned)

    def read_on_device(self, keys: Iterable[str]) -> dict[str, Tensor]:
        """Of tensors that are rotated."""
        stacks = self._rotated_stacks(self.inner.read(keys))
        return {key: tensor for some, stack in stacks for key, tensor in zip(some, stack, strict=True)}

    def read(self, keys: Iterable[str]) -> dict[str, Tensor]:
        tensors = self.inner.read(keys)
        with torch.cuda.stream(self.stream) if self.stream else nullcontext():
            for some, stack in self._rotated_stacks(tensors):
                # A non-blocking copy from a GPU goes to pinned memory, which is many times faster.
                tensors.update(zip(some, stack.to(CPU, non_blocking=True), strict=True))
        if self.stream:
            self.stream.synchronize()
        return tensors
