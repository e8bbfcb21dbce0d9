"""Round a layer's inputs as a runtime will, so that tracking sees that error too."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from ptq.formats.scheme import Scheme
from ptq.kernels.reference import cast

TOKENS_AT_ONCE = 2048  # rounding holds several float32 copies

RoundInput = Callable[[Tensor], Tensor]


def input_rounding(scheme: Scheme, scale: Tensor | None, zero: Tensor | None) -> RoundInput | None:
    """None where it would not repay its time: dynamic scales under 8-bit weights."""
    grid = scheme.activations
    if grid is None or (scheme.is_w8a8 and not scheme.static):
        return None

    def round_input(x: Tensor) -> Tensor:
        parts = x.reshape(-1, x.shape[-1]).split(TOKENS_AT_ONCE)
        return torch.cat([cast(part, grid, scale, zero).dequantize().to(x.dtype) for part in parts]).view_as(x)

    return round_input


def round_inputs_from_now_on(layer: nn.Module, round_input: RoundInput | None) -> None:
    if round_input:
        layer.register_forward_pre_hook(lambda _, args: (round_input(args[0]), *args[1:]))
