"""A model with orthogonal matrices fused into its weights. It computes the same, with its outliers spread out."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from ptq.sources.source import Source, WrappedSource
from ptq.sources.weight_files import check_finite_weights
from ptq.util.devices import CPU, copy_to
from ptq.util.torch_modes import PRECISION_LOCK

ROWS, COLUMNS = 0, 1
VALUES_AT_ONCE = 2**23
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
        return (matrix.T if self.dim == ROWS else matrix)[:, self.start :]

    def in_runs(self, lines: Tensor) -> Tensor:
        """[lines, learned matrices, runs, size]"""
        return lines.unflatten(1, (self.matrix_count, -1, self.size))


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


def _rotate_part_(matrix: Tensor, step: Rotate, gain: Tensor | None, learned: Tensor | None) -> None:
    lines = step.lines_of(matrix)
    for part in lines.split(max(1, VALUES_AT_ONCE // lines.shape[1])):
        values = part.float()
        if gain is not None:
            values = values * gain
        values = rotate(step.in_runs(values))
        if learned is not None:
            with PRECISION_LOCK:
                values = torch.einsum("lmri,mij->lmrj", values, learned)
        part.copy_(values.flatten(1))


def apply_steps(
    tensor: Tensor, steps: Sequence[Step], read: Callable[[str], Tensor], device: torch.device, learned: Learned
) -> Tensor:
    """Returns a new tensor like `tensor`, on `device`. `read` gives a norm's original weight."""
    result = copy_to(tensor, device)
    gain = None
    for step in steps:
        if isinstance(step, ResetGain):
            result.fill_(1 - step.offset)
        elif isinstance(step, AbsorbGain):  # it waits for the rotation, so that the weight is rounded only once
            gain = read(step.norm_weight).to(device).float() + step.offset
        else:
            _rotate_part_(result.view(len(result), -1), step, gain, learned.get(step.name))
            gain = None
    return result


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

    def _rotated(self, key: str, tensor: Tensor) -> Tensor:
        return apply_steps(tensor, self.rotation[key], self._read_gain, self.device, self.learned)

    def read_on_device(self, keys: Iterable[str]) -> dict[str, Tensor]:
        """Of tensors that are rotated."""
        return {key: self._rotated(key, tensor) for key, tensor in self.inner.read(keys).items()}

    def read(self, keys: Iterable[str]) -> dict[str, Tensor]:
        tensors = self.inner.read(keys)
        with torch.cuda.stream(self.stream) if self.stream else nullcontext():
            for key in tensors.keys() & self.rotation.keys():
                # A non-blocking copy from a GPU goes to pinned memory, which is many times faster.
                tensors[key] = self._rotated(key, tensors[key]).to(CPU, non_blocking=True)
        if self.stream:
            self.stream.synchronize()
        return tensors
