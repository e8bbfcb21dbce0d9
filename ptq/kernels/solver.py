"""The solvers' inner loops. Each has a plain-torch form, which is the CPU path and the kernel's oracle."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ptq.formats.grid import nearest_
from ptq.formats.scheme import Element
from ptq.kernels.launch import has_kernels, launch

CACHED_VALUES = 2**17  # what a CPU works on at a time, so that twenty passes stay in its cache


def _element_constants(element: Element) -> dict[str, int]:
    return {"EXPONENT_BITS": element.exponent_bits, "MANTISSA_BITS": element.mantissa_bits}


def plain_range_errors(
    weight: Tensor, importance: Tensor, scales: Tensor, zeros: Tensor | None, width: int, element: Element
) -> Tensor:
    errors = torch.empty_like(scales)
    weight, importance = (pad(x, (0, -x.shape[-1] % width)).unflatten(-1, (-1, width)) for x in (weight, importance))
    step = max(1, (2**26 if weight.is_cuda else CACHED_VALUES) // importance[0].numel())
    for matrix in range(len(weight)):
        for start in range(0, weight.shape[1], step):
            rows = (matrix, slice(start, start + step))
            for candidate in range(scales.shape[-1]):
                exact = weight[rows] / scales[rows][..., candidate, None]
                if zeros is not None:
                    exact += zeros[rows][..., candidate, None]
                error = nearest_(exact.clone(), element).sub_(exact).square_()
                errors[rows][..., candidate] = error.mul_(importance[matrix]).sum(-1)
    return errors * scales.square()


def range_errors(
    weight: Tensor, importance: Tensor, scales: Tensor, zeros: Tensor | None, width: int, element: Element
) -> Tensor:
    """Σ importance · error² for each group of `width` columns under each candidate range.

    weight [batch, out, in]; importance [batch, in]; scales, zeros and the result [batch, out, groups, candidates].
    """
    if not has_kernels(weight.device):
        return plain_range_errors(weight, importance, scales, zeros, width, element)
    errors = torch.empty(scales.shape, device=scales.device)
    tensors = [None if x is None else x.contiguous() for x in (weight, importance, scales, zeros)]
    sizes = (*weight.shape[1:], width, *scales.shape[2:], float(element.lowest), float(element.highest))
    blocks = (-(-errors[0].numel() // 256), len(weight))
    launch("range_errors", _element_constants(element), weight.device, blocks, 256, (*tensors, errors, *sizes))
    return errors
