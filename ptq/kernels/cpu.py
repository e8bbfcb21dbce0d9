"""Linears on PyTorch's own CPU kernels."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad

from ptq.formats.grid import QuantizedLayer, expand_to_groups
from ptq.formats.packing import pack_bytes
from ptq.formats.scheme import Scheme
from ptq.kernels.linear import QuantizedLinear
from ptq.util.numbers import padding_to

# For more tokens than this, dequantizing the weight and calling a dense GEMM is quicker.
MAX_INT4_TOKENS = 128
MAX_TABLE_TOKENS = 16
# PyTorch packs this many rows together. Without these instructions its int4 kernel is a scalar loop.
INT4_BLOCK_ROWS = {"AVX512": 64, "AVX2": 32}.get(torch.backends.cpu.get_cpu_capability(), 0)
INT4_GROUP_SIZES = (32, 64, 128, 256)
TABLE_OPS = {
    2: "embedding_bag_2bit_rowwise_offsets",
    4: "embedding_bag_4bit_rowwise_offsets",
    8: "embedding_bag_byte_rowwise_offsets",
}


class Int4Linear(QuantizedLinear):
    """The quickest, and on all cores, but only in bfloat16."""

    backend = "cpu"

    def __init__(self, layer: QuantizedLayer, bias: nn.Parameter | None, dtype: torch.dtype) -> None:
        weight = layer.weight
        rows, columns = weight.codes.shape
        group_size = _int4_group_size(layer.scheme, columns)
        padding = (0, 0, 0, padding_to(rows, INT4_BLOCK_ROWS))
        scales = weight.scales.float()
        offsets = torch.zeros_like(scales) if weight.zeros is None else -weight.zeros * scales
        tables = [expand_to_groups(table, weight.grid, rows, columns, group_size) for table in (scales, offsets)]
        qparams = pad(torch.stack(tables), padding)
        packed = torch._convert_weight_to_int4pack_for_cpu(pad(weight.codes.int() + 8, padding), 1)
        super().__init__([layer], {"codes": packed, "qparams": qparams.permute(2, 1, 0).bfloat16()}, bias, dtype)
        self.group_size = group_size

    def dequantize(self, dtype: torch.dtype, expert: int = 0) -> Tensor:
        tensors = self._tensors()
        # In each block of rows, a byte holds a row of the first half and one of the second, column by column.
        pairs = tensors["codes"].view(-1, self.in_features, INT4_BLOCK_ROWS // 2).transpose(0, 1)
        fields = torch.cat([pairs & 15, pairs >> 4], 2).view(-1, self.group_size, len(tensors["codes"]))
        scales, offsets = tensors["qparams"].to(dtype).permute(2, 0, 1)[:, :, None].contiguous()
        values = fields.to(dtype).sub_(8).mul_(scales).add_(offsets)
        return values.flatten(0, 1).T[: self.out_features]

    def multiply(self, x: Tensor) -> Tensor:
        if len(x) > MAX_INT4_TOKENS or x.dtype != torch.bfloat16 or not x.is_cpu:
            return linear(x, self.dequantize(x.dtype), self.bias)
        tensors = self._tensors()
        out = torch._weight_int4pack_mm_for_cpu(x.contiguous(), tensors["codes"], self.group_size, tensors["qparams"])
        out = out[:, : self.out_features].contiguous()
        return out if self.bias is None else out + self.bias


class TableLinear(QuantizedLinear):
    """Any integer weights, in float32 arithmetic.

    A GEMM sums the weight's columns, each times an input. PyTorch's quantized embedding bag does that: the
    table has a row for each column, and a bag is one token's group of columns.
    """

    backend = "cpu"

    def __init__(self, layer: QuantizedLayer, bias: nn.Parameter | None, dtype: torch.dtype) -> None:
        weight = layer.weight
        bits = _table_bits(layer.scheme)
        lowest = -(2 ** (bits - 1))
        codes = pack_bytes(weight.codes.T.contiguous().view(torch.uint8) + -lowest, bits)
        # Each row ends with a scale and an offset of its own, which here only turn its fields into codes.
        ending = torch.tensor([1, lowest], dtype=torch.float32 if bits == 8 else torch.float16).view(torch.uint8)
        tensors = {
            "table": torch.cat([codes, ending.to(codes.device).expand(len(codes), -1)], 1),
            "scales": weight.scales.T,
        }
        if weight.zeros is not None:
            tensors["zeros"] = weight.zeros.T
        super().__init__([layer], tensors, bias, dtype)
        self.bits = bits
        self.code_bytes = codes.shape[1]

    def dequantize(self, dtype: torch.dtype, expert: int = 0) -> Tensor:
        tensors = self._tensors()
        packed = tensors["table"][:, : self.code_bytes]
        fields = torch.stack([(packed >> shift) & (2**self.bits - 1) for shift in range(0, 8, self.bits)], -1)
        values = fields.flatten(1)[:, : self.out_features].to(dtype).sub_(2 ** (self.bits - 1))
        groups = values.unflatten(0, (len(tensors["scales"]), -1))
        if "zeros" in tensors:
            groups -= tensors["zeros"][:, None].to(dtype)
        groups *= tensors["scales"][:, None].to(dtype)
        return values.T

    def multiply(self, x: Tensor) -> Tensor:
        if not 0 < len(x) <= MAX_TABLE_TOKENS or not x.is_cpu or torch.compiler.is_compiling():
            return linear(x, self.dequantize(x.dtype), self.bias)
        tensors = self._tensors()
        scales = tensors["scales"]
        inputs = x.float().reshape(len(x), len(scales), -1)
        columns = torch.arange(self.in_features, device=x.device).repeat(len(x))
        bag_starts = torch.arange(0, x.numel(), inputs.shape[2], device=x.device)
        bag = getattr(torch.ops.quantized, TABLE_OPS[self.bits])
        sums = bag(tensors["table"], columns, bag_starts, per_sample_weights=inputs.flatten().contiguous())
        sums = sums.view(len(x), len(scales), -1)[..., : self.out_features]
        if "zeros" in tensors:
            sums = sums - inputs.sum(2, keepdim=True) * tensors["zeros"]
        out = (sums * scales).sum(1).to(x.dtype)
        return out if self.bias is None else out + self.bias


class ReorderedLinear(nn.Module):
    """A float Linear whose weight is in oneDNN's own layout. For a few tokens it is up to twice as quick."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.reordered = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), MAX_INT4_TOKENS)
        self.weight = layer.weight.new_empty(0)  # some models ask it for its dtype
        self.bias = layer.bias

    def forward(self, x: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(x, self.reordered, self.bias, "none", [], "")


def reorder_linears(model: nn.Module, names: Iterable[str]) -> None:
    """oneDNN is built into PyTorch for x86."""
    for name in names if INT4_BLOCK_ROWS and torch.backends.mkldnn.is_available() else ():
        layer = model.get_submodule(name)
        if isinstance(layer, nn.Linear):
            model.set_submodule(name, ReorderedLinear(layer))


def _int4_group_size(scheme: Scheme, columns: int) -> int:
    """A larger group goes as several with one scale."""
    return math.gcd(scheme.weights.columns_per_scale(columns), INT4_GROUP_SIZES[-1])


def _table_bits(scheme: Scheme) -> int:
    return next(bits for bits in TABLE_OPS if bits >= scheme.weights.element.bits)


def packed_class(scheme: Scheme, columns: int, dtype: torch.dtype) -> type[Int4Linear | TableLinear] | None:
    """None if no CPU kernel runs the scheme."""
    grid = scheme.weights
    if scheme.activations or grid.element.is_float or not grid.has_row_scales or columns % (grid.group_size or 1):
        return None
    suits_int4 = grid.element.bits in (3, 4) and _int4_group_size(scheme, columns) in INT4_GROUP_SIZES
    if suits_int4 and dtype == torch.bfloat16 and INT4_BLOCK_ROWS:
        return Int4Linear
    return TableLinear
