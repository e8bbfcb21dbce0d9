"""Launch the solver's kernels. Their plain-torch forms are in solver_reference.py and methods/."""

import math
import struct
from typing import NamedTuple

import torch
from torch import Tensor

from ptq.formats.grid import QParams, QuantSpec
from ptq.formats.scheme import Element
from ptq.kernels.launch import launch, prepare_arguments
from ptq.util.numbers import ceil_div

MAX_SWEEP_COLUMNS = 128
SWEEP_THREADS = 128
SWEEP_SHARED_BYTES = 72192
RANGE_THREADS = 256
FIT_WARPS = 4  # each takes a row


class RangeSearch(NamedTuple):
    pivots: Tensor  # [batch, in]: what a unit of squared residual costs in each column
    ratios: Tensor  # [2, candidates]: the candidates, as multiples of a group's lowest and highest value


class ScaleFitTerms(NamedTuple):
    """See methods/refine.py."""

    levels: Tensor
    weighted_levels: Tensor
    slopes: Tensor
    curvatures: Tensor


def _contiguous(*tensors: Tensor | None) -> list[Tensor | None]:
    return [None if tensor is None else tensor.contiguous() for tensor in tensors]


def _element_constants(element: Element) -> dict[str, int]:
    constants = {"EXPONENT_BITS": element.exponent_bits, "MANTISSA_BITS": element.mantissa_bits}
    if element.levels:
        constants["LEVEL_BYTES_LOW"], constants["LEVEL_BYTES_HIGH"] = struct.unpack(
            "<2q", struct.pack("16b", *element.levels)
        )
    return constants


def _spec_constants(spec: QuantSpec) -> dict[str, int]:
    stored = torch.finfo(spec.codec.dtype)
    return _element_constants(spec.grid.element) | {
        "ZEROS": not spec.grid.symmetric,
        "OFFSETS": spec.codec.has_offsets and not spec.grid.symmetric,
        "HIGHEST_MULTIPLE": spec.codec.multiples.highest if spec.codec.multiples else 0,
        "SIGNED": spec.signed_scales,
        "SCALE_MANTISSA": -round(math.log2(stored.eps)),
        "SCALE_EXPONENT": round(math.log2(stored.tiny)),
    }


def sweep_constants(spec: QuantSpec, candidates: int) -> dict[str, int]:
    return _spec_constants(spec) | {"CANDIDATES": candidates, "HOPPER": False}  # plain copies suffice


def range_errors(weight: Tensor, importance: Tensor, candidates: QParams, group_size: int, element: Element) -> Tensor:
    """As solver_reference.range_errors."""
    errors = torch.empty(candidates.scales.shape, device=weight.device)
    inputs = _contiguous(weight, importance, candidates.scales, candidates.zeros)
    sizes = (*weight.shape[1:], group_size, *errors.shape[2:])
    arguments = (*inputs, errors, *sizes, float(element.lowest), float(element.highest))
    blocks = (ceil_div(errors[0].numel(), RANGE_THREADS), len(weight))
    launch("range_errors", _element_constants(element), weight.device, blocks, RANGE_THREADS, arguments)
    return errors


def sweep(
    weight: Tensor,
    feedback: Tensor,
    upper: Tensor,
    qparams: QParams,
    spec: QuantSpec,
    block_size: int,
    *,
    groups: Tensor | None = None,
    search: RangeSearch | None = None,
) -> Tensor:
    """GPTQ's codes for all columns, `block_size` at a time.

    Give `groups`, which says which of `qparams` each column has; or `search`, which fills their scales and zero
    points in.
    """
    batch, rows, columns = weight.shape
    element = spec.grid.element
    pivots, ratios = search or (None, None)
    candidates = 0 if ratios is None else ratios.shape[1]
    constants = sweep_constants(spec, candidates)
    rows_per_block = SWEEP_THREADS // max(4, candidates)
    blocks = (ceil_div(rows, rows_per_block), batch)
    inputs = _contiguous(weight, feedback, upper, pivots, ratios, groups, *qparams)
    codes = weight.new_empty(weight.shape)
    errors = weight.new_empty(weight.shape)
    limits = (float(element.lowest), float(element.highest), torch.finfo(spec.codec.dtype).max)
    fixed = prepare_arguments(*inputs, codes, errors, rows, columns, qparams.scales.shape[2], *limits)
    for start in range(0, columns, block_size):
        carried = errors.narrow(2, 0, start).bmm(upper[:, :start, start : start + block_size]) if start else None
        arguments = (*fixed, carried, start, min(block_size, columns - start))
        launch("sweep", constants, weight.device, blocks, SWEEP_THREADS, arguments, SWEEP_SHARED_BYTES)
    return codes


def fit_scales_(terms: ScaleFitTerms, scales: Tensor, errors: Tensor, ratios: Tensor, spec: QuantSpec) -> None:
    """refine.py's loop over the groups. It updates `scales` and `errors`."""
    batch, rows, columns = errors.shape
    group_size = columns // scales.shape[2]
    inputs = _contiguous(*terms)
    largest_scale = torch.finfo(spec.codec.dtype).max
    fixed = prepare_arguments(*inputs, scales, errors, batch * rows, columns, group_size, largest_scale)
    constants = _spec_constants(spec)
    blocks = (ceil_div(batch * rows, FIT_WARPS), 1)
    for group, group_ratios in enumerate(ratios.split(group_size, 2)):
        launch("fit_scale", constants, errors.device, blocks, 32 * FIT_WARPS, (*fixed, errors.bmm(group_ratios), group))
