"""Random quantized layers."""

import torch

from ptq.formats.grid import QuantizedLayer, QuantizedTensor, code_dtype, round_to_element_
from ptq.formats.scheme import Scheme, trellis_grid
from ptq.formats.trellis import TrellisTensor, padded_size


def random_layer(scheme, rows, columns, dtype, device="cuda"):
    grid, element = scheme.weights, scheme.weights.element

    def integers(shape):
        return torch.randint(element.lowest, element.highest + 1, shape).float()

    codes = torch.randn(rows, columns) * min(90, element.highest) if element.is_float else integers((rows, columns))
    codes = round_to_element_(codes, element)
    scales = (torch.rand(grid.scale_shape(rows, columns)) + 0.5) / codes.std() / columns**0.5
    if not scheme.activations:
        scales *= torch.randn_like(scales).sign()
    zeros = None if grid.symmetric else integers(scales.shape).to(device)
    scales, unit = scales.to(dtype).to(device), None
    if element.name == "nvfp4":  # with zeros and subnormal numbers among the stored scales
        unit = 400 / scales.float().abs().max()
        stored = scales * unit * torch.tensor([1, 1, 1, 1e-5, 0]).to(device)[torch.randint(5, scales.shape)]
        scales = stored.to(torch.float8_e4m3fn).float() / unit
    weight = QuantizedTensor(grid, codes.to(code_dtype(element)).to(device), scales, zeros, unit)
    if not scheme.static:
        return QuantizedLayer(scheme, weight)
    zero = None if scheme.activations.symmetric else torch.tensor([-9], dtype=torch.int8).to(device)
    return QuantizedLayer(
        scheme, weight, torch.tensor([3 / scheme.activations.element.highest]).to(dtype).to(device), zero
    )


def random_trellis(rate, rows, columns, codebook="mul1", device="cpu"):
    outputs, inputs = padded_size(rows), padded_size(columns)
    rings = torch.randint(-(2**15), 2**15, (inputs // 16, outputs // 16, int(16 * rate)), dtype=torch.int16)
    weight = TrellisTensor(
        trellis_grid(rate),
        rings.to(device),
        torch.randn(outputs).half().to(device),
        input_scales=(torch.randn(inputs) / columns**0.5).half().to(device),
        unpadded_shape=(rows, columns),
        codebook=codebook,
    )
    return QuantizedLayer(Scheme(weight.grid), weight)
