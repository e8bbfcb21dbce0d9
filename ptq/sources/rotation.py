"""A model with orthogonal matrices fused into its weights. It computes the same, with its outliers spread out."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from ptq.sources.source import Source, WrappedSource
from ptq.util.devices import copy_to

ROWS, COLUMNS = 0, 1
VALUES_AT_ONCE = 2**23


class Rotate(NamedTuple):
    """Mix the rows or the columns from `start` on, in runs of `size`. One size always has one matrix."""

    dim: int
    size: int
    start: int = 0


class AbsorbGain(NamedTuple):
    """Multiply the columns by a norm's gain, which is its weight plus `offset`. A gain would not commute."""

    norm_weight: str
    offset: float


class ResetGain(NamedTuple):
    """Of a norm whose gain has been absorbed."""

    offset: float


Step = Rotate | AbsorbGain | ResetGain


Rotation = Mapping[str, Sequence[Step]]  # by key


def rotate(values: Tensor) -> Tensor:
    """Along the last dimension: random signs, then a Hartley transform.

    Like a Hadamard matrix it has no large entry, and it exists in every size.
    """
    size = values.shape[-1]
    signs = 2 * torch.randint(2, (size,), generator=torch.Generator().manual_seed(size)) - 1
    spectrum = torch.fft.fft(values * signs.to(values.device), norm="ortho")
    return spectrum.real - spectrum.imag


def _rotate_part_(
    matrix: Tensor, step: Rotate, gain: Tensor | None, device: torch.device, learned: Tensor | None
) -> None:
    vectors = (matrix.T if step.dim == ROWS else matrix)[:, step.start :]
    for part in vectors.split(max(1, VALUES_AT_ONCE // vectors.shape[1])):
        values = part.to(device).float()
        if gain is not None:
            values = values * gain
        values = rotate(values.unflatten(1, (-1, step.size)))
        if learned is not None and len(learned) == step.size:
            values = values @ learned
        part.copy_(values.flatten(1).to(part.dtype))


def apply_steps(
    tensor: Tensor,
    steps: Sequence[Step],
    read: Callable[[str], Tensor],
    device: torch.device,
    learned: Tensor | None = None,
) -> Tensor:
    """Returns a new tensor like `tensor`, computed on `device`. `read` gives a norm's original weight.

    A `learned` matrix follows each rotation of its size.
    """
    result = tensor.clone(memory_format=torch.contiguous_format)
    gain = None
    for step in steps:
        if isinstance(step, ResetGain):
            result.fill_(1 - step.offset)
        elif isinstance(step, AbsorbGain):  # it waits for the rotation, so that the weight is rounded only once
            gain = read(step.norm_weight).to(device).float() + step.offset
        else:
            _rotate_part_(result.view(len(result), -1), step, gain, device, learned)
            gain = None
    return result


class RotatedSource(WrappedSource):
    def __init__(self, inner: Source, rotation: Rotation, device: torch.device, learned: Tensor | None = None) -> None:
        super().__init__(inner)
        self.rotation = rotation
        self.device = device
        self.learned = None if learned is None else learned.to(device)
        self.stream = None
        if device.type == "cuda":  # a block is read while another is solved, and its copies would hold up that work
            torch.cuda.synchronize(device)
            self.stream = torch.cuda.Stream(device)

    def _rotated(self, key: str, tensor: Tensor) -> Tensor:
        return apply_steps(
            tensor, self.rotation[key], lambda norm: self.inner.read([norm])[norm], self.device, self.learned
        )

    def read_on_device(self, key: str) -> Tensor:
        """Of a tensor that is rotated."""
        return self._rotated(key, copy_to(self.inner.read([key])[key], self.device))

    def read(self, keys: Iterable[str]) -> dict[str, Tensor]:
        tensors = self.inner.read(keys)
        with torch.cuda.stream(self.stream) if self.stream else nullcontext():
            for key in tensors.keys() & self.rotation.keys():
                tensors[key] = self._rotated(key, tensors[key])
        return tensors
