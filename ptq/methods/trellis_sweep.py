"""Round a mixed matrix to a trellis, with error feedback from tile to tile.

Factors are block unit upper triangular here, with blocks as large as a tile.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ptq.formats.trellis import CODEBOOK, RING, STATE_BITS, TILE, ring_places, state_values
from ptq.kernels import viterbi, viterbi_reference
from ptq.methods.quantizer import sweep_tiles


class Rounded(NamedTuple):
    symbols: Tensor
    errors: Tensor  # the matrix, less the values that its symbols stand for


def _nearest_tiles(aims: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """The symbols and the values, in the places of aims [..., 16, 16]."""
    places = ring_places(aims.device)
    search = viterbi if viterbi.can_search(aims.device, bits, STATE_BITS) else viterbi_reference
    found = search.nearest_rings(aims.reshape(-1, RING)[:, places], state_values(CODEBOOK, aims.device), bits)
    symbols, values = (torch.empty_like(rings).index_copy_(1, places, rings).view(aims.shape) for rings in found)
    return symbols, values


def round_to_nearest(matrix: Tensor, bits: int) -> Rounded:
    """For [batch, out, in]."""
    tiles = matrix.unflatten(2, (-1, TILE)).unflatten(1, (-1, TILE)).transpose(2, 3)
    symbols, values = (found.transpose(2, 3).reshape(matrix.shape) for found in _nearest_tiles(tiles, bits))
    return Rounded(symbols, matrix - values)


def sweep_columns(matrix: Tensor, upper: Tensor, bits: int) -> Rounded:
    rounded = Rounded(torch.empty_like(matrix, dtype=torch.uint8), torch.empty_like(matrix))

    def round_strip(columns: slice, carried: Tensor) -> None:
        rounded.symbols[..., columns], missed = round_to_nearest(matrix[..., columns] + carried, bits)
        rounded.errors[..., columns] = missed - carried

    sweep_tiles(rounded.errors, upper, TILE, round_strip)
    return rounded


def _flip_tiles(matrix: Tensor, dim: int) -> Tensor:
    return matrix.unflatten(dim, (-1, TILE)).flip(dim).flatten(dim, dim + 1)


def _diagonal_tiles(matrix: Tensor, offset: int) -> Tensor:
    """A view of [groups, out, in], as [groups, tiles, 16, 16]."""
    return matrix.unflatten(2, (-1, TILE)).unflatten(1, (-1, TILE)).diagonal(offset, 1, 3).movedim(-1, 1)


def _strips(matrix: Tensor) -> Tensor:
    """A view of [..., rows, columns], as [..., columns / 16, rows, 16]."""
    return matrix.unflatten(-1, (-1, TILE)).transpose(-2, -3)


def sweep_both_ways(matrix: Tensor, upper: Tensor, row_upper: Tensor, bits: int) -> Rounded:
    """For a batch of one, whose rows pass their errors on too, within each group of `row_upper` [groups, size, size].

    A tile waits for those above it and to its left, so all on an anti-diagonal are rounded at once. The rows are
    turned upside down, which makes that a diagonal, and so a view.
    """
    groups, size, _ = row_upper.shape
    matrix = _flip_tiles(matrix.view(groups, size, -1), 1)
    row_strips = _strips(_flip_tiles(_flip_tiles(row_upper, 1), 2)).mT
    column_strips = _strips(upper[0])
    high, wide = size // TILE, len(column_strips)
    symbols = torch.empty_like(matrix, dtype=torch.uint8)
    errors = matrix.new_zeros(high, groups, TILE, matrix.shape[2])  # one GEMM then serves all groups
    residuals = torch.zeros_like(matrix)  # errors · upper
    for offset in range(1 - high, wide):
        rows = slice(max(0, -offset), min(high, wide - offset))
        columns = slice(rows.start + offset, rows.stop + offset)
        left, above = slice(TILE * columns.stop), slice(TILE * rows.start, None)
        from_columns = errors[rows, ..., left].flatten(1, 2) @ column_strips[columns, left]
        from_columns = from_columns.unflatten(1, (groups, TILE)).transpose(0, 1)
        from_rows = row_strips[:, rows, :, above] @ _strips(residuals)[:, columns, above]
        tiles = _diagonal_tiles(matrix, offset)
        found, values = _nearest_tiles(tiles + from_columns + from_rows, bits)
        made = tiles - values
        _diagonal_tiles(symbols, offset).copy_(found)
        errors.unflatten(3, (-1, TILE)).diagonal(offset, 0, 3).movedim(-1, 1).copy_(made)
        torch.add(from_columns, made, out=_diagonal_tiles(residuals, offset))
    errors = errors.flip(0).transpose(0, 1)
    return Rounded(_flip_tiles(symbols, 1).view(1, groups * size, -1), errors.reshape(1, groups * size, -1))
