"""A Linear whose weight stays quantized."""

import torch
from torch import Tensor, nn

from ptq.errors import PtqError
from ptq.formats.compressed import Layer, read_layer, write_layer
from ptq.formats.scheme import Scheme
from ptq.kernels import eight_bit, reference, weight_only


def kernel_obstacle(scheme: Scheme) -> str | None:
    """Why no kernel runs the scheme, if none does."""
    if scheme.is_eight_bit:
        return eight_bit.obstacle(scheme)
    return "they need a group size that is a multiple of 8" if (scheme.weights.group_size or 8) % 8 else None


def is_emulated(scheme: Scheme) -> bool:
    """Whether a card rounds the activations but then multiplies in 16 bits, for want of a kernel."""
    return scheme.activations is not None and not scheme.is_eight_bit


def _repack(layer: Layer, dtype: torch.dtype) -> dict[str, Tensor]:
    if layer.scheme.is_eight_bit:
        return eight_bit.repack(layer)
    stored = {"input_scale": layer.input_scale, "input_zero": layer.input_zero}
    return weight_only.repack(layer.weight, dtype) | {name: x for name, x in stored.items() if x is not None}


class QuantizedLinear(nn.Module):
    def __init__(self, layer: Layer, bias: nn.Parameter | None, dtype: torch.dtype, backend: str) -> None:
        super().__init__()
        self.scheme, self.backend, self.bias, self.dtype = layer.scheme, backend, bias, dtype
        self.out_features, self.in_features = layer.weight.codes.shape
        if backend == "reference":
            tensors = write_layer(layer, layer.weight.scales.dtype)
            tensors.pop("weight_shape", None)
        elif obstacle := kernel_obstacle(layer.scheme):
            raise PtqError(f"The CUDA kernels cannot run {layer.scheme}: {obstacle}. Use --backend reference.")
        else:
            tensors = _repack(layer, dtype)
            # The kernels fetch weights without waiting for earlier work on the stream.
            torch.cuda.current_stream(layer.weight.codes.device).synchronize()
        # Held as integers, which Module.to(dtype) leaves alone.
        self.dtypes = {name: tensor.dtype for name, tensor in tensors.items()}
        for name, tensor in tensors.items():
            integer = {1: torch.int8, 2: torch.int16, 4: torch.int32}[tensor.element_size()]
            self.register_buffer(f"raw_{name}", tensor.contiguous().view(integer))

    @property
    def weight(self) -> Tensor:
        """Holds no values. Some models ask a layer's weight for its dtype or device."""
        return torch.empty(0, dtype=self.dtype, device=next(self.buffers()).device)

    def _tensors(self) -> dict[str, Tensor]:
        return {name: getattr(self, f"raw_{name}").view(dtype) for name, dtype in self.dtypes.items()}

    def layer(self) -> Layer:
        """On the reference back end only."""
        return read_layer("", self._tensors(), self.scheme, self.out_features, self.in_features)

    def forward(self, x: Tensor) -> Tensor:
        tensors, rows = self._tensors(), x.reshape(-1, self.in_features)
        if self.backend == "reference":
            out = reference.linear(rows, self.layer(), self.bias)
        elif self.scheme.is_eight_bit:
            out = eight_bit.linear(rows, tensors, self.scheme, self.bias)
        else:
            if self.scheme.activations and len(rows):
                stored = tensors.get("input_scale"), tensors.get("input_zero")
                rows = reference.cast(rows, self.scheme.activations, *stored).dense().to(x.dtype)
            out = weight_only.linear(rows, tensors, self.scheme.weights, self.bias, self.out_features)
        return out.view(*x.shape[:-1], self.out_features)

    def extra_repr(self) -> str:
        return f"{self.in_features} -> {self.out_features}, {self.scheme}, backend={self.backend}"
