"""Rounding to a codebook's vectors in plain torch: the CPU path, and what the kernel is tested against.

A group's loss is Σ pivot · residual², where residual = feedback + (weight − rounded)·U. Its spans of eight are rounded
in turn. Each aims at the values that would leave it no residual, and takes the vector nearest to them under the
diagonal of its own metric, U D Uᵀ. The whole group is rounded so under each scale, and the true loss picks one.
"""

import torch
from torch import Tensor

from ptq.formats.codebooks import SPAN, Codebook

COSTS_AT_ONCE = 2**18  # for each of a CPU's threads, so that they stay in its cache
GPU_COSTS_AT_ONCE = 2**26
FOLDS = 16


def _argmin(costs: Tensor) -> Tensor:
    """Along the last dimension. On a CPU, `argmin` is ten times slower than `amin`, so it gets few values."""
    folded = costs.unflatten(-1, (FOLDS, -1))
    column = folded.amin(-2).min(-1, keepdim=True).indices
    fold = folded.gather(-1, column[..., None, :].expand(*folded.shape[:-1], 1))[..., 0].min(-1).indices
    return fold * folded.shape[-1] + column[..., 0]


def _nearest_vectors(aims: Tensor, metric: Tensor, book: Tensor) -> Tensor:
    """With the least Σ metric · (vector − aim)². That is one GEMM, less the part that no vector changes."""
    table = torch.cat([book.square(), -2 * book], 1).T
    terms = torch.cat([metric.expand_as(aims), metric * aims], -1).flatten(0, -2)
    costs_at_once = GPU_COSTS_AT_ONCE if aims.is_cuda else COSTS_AT_ONCE * torch.get_num_threads()
    indices = torch.cat([_argmin(part @ table) for part in terms.split(costs_at_once // len(book))])
    return book.index_select(0, indices).view(aims.shape)


def _round_span(aims: Tensor, metric: Tensor, book: Tensor, signs: str) -> Tensor:
    if signs == "none":
        return _nearest_vectors(aims, metric, book)
    chosen_signs = torch.ones_like(aims).masked_fill_(aims < 0, -1)
    if signs == "even":
        cheapest = (metric * aims.abs()).min(-1, keepdim=True).indices
        chosen_signs.scatter_(-1, cheapest, chosen_signs.gather(-1, cheapest) * chosen_signs.prod(-1, keepdim=True))
    in_vectors = (-1, book.shape[1])
    magnitudes = _nearest_vectors(
        (aims * chosen_signs).unflatten(-1, in_vectors), metric.unflatten(-1, in_vectors), book
    )
    return magnitudes.flatten(-2) * chosen_signs


def _try_scales(
    weight: Tensor, feedback: Tensor, upper: Tensor, pivots: Tensor, scales: Tensor, book: Tensor, signs: str
) -> tuple[Tensor, Tensor]:
    """Codes [batch, out, trials, group] and their losses."""
    trials = scales.shape[-1]
    weight = weight.repeat_interleave(trials, 1)
    residuals = feedback.repeat_interleave(trials, 1)
    scales = scales.flatten(1)[..., None]
    codes = torch.empty_like(weight)
    identity = torch.eye(SPAN, dtype=upper.dtype, device=upper.device)
    for start in range(0, weight.shape[-1], SPAN):
        span = slice(start, start + SPAN)
        own = upper[:, span, span]
        inverse = torch.linalg.solve_triangular(own, identity, upper=True, unitriangular=True)
        aims = torch.baddbmm(weight[..., span], residuals[..., span], inverse) / scales
        metric = pivots[:, None, span] @ own.square().mT
        codes[..., span] = _round_span(aims, metric, book, signs)
        residuals.baddbmm_(weight[..., span] - codes[..., span] * scales, upper[:, span])
    losses = residuals.square_() @ pivots[..., None]
    return codes.unflatten(1, (-1, trials)), losses.view(len(losses), -1, trials)


def round_group(
    weight: Tensor, feedback: Tensor, upper: Tensor, pivots: Tensor, scales: Tensor, codebook: Codebook
) -> tuple[Tensor, Tensor, Tensor]:
    """Of weight [batch, out, group] under scales [batch, out, trials]: the best scale, its codes and its loss."""
    books = codebook.vectors.to(weight.dtype)
    by_book = [_try_scales(weight, feedback, upper, pivots, scales, book, codebook.signs) for book in books]
    codes, losses = (torch.cat(parts, 2) for parts in zip(*by_book, strict=True))
    loss, best = losses.min(-1, keepdim=True)
    return scales.take_along_dim(best % scales.shape[-1], -1), codes.take_along_dim(best[..., None], 2)[:, :, 0], loss
