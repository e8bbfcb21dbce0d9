"""AWQ and SmoothQuant: scales that multiply a weight's columns, and divide its inputs."""

import torch
from torch import Tensor

from ptq.formats.grid import QuantSpec
from ptq.methods.ranges import round_to_nearest, search_qparams
from ptq.methods.rounding import quantizer_for

INPUT_POWERS = (0.0, 0.2, 0.4, 0.6, 0.8)
WEIGHT_POWERS = (0.0, 0.25, 0.5, 0.75)
SMOOTHING_STRENGTHS = (0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
TRIAL_CANDIDATES = 4  # ranges: enough to rank scalings; the winner gets the full search


def _tie_channels(values: Tensor, producer_rows: Tensor, reduce: str) -> Tensor:
    """Channels that come from one row of their producer need one scale, so they get their "mean" or "max"."""
    order = producer_rows.argsort(stable=True)
    by_row = values[..., order].unflatten(-1, (len(producer_rows.unique()), -1))
    pooled = by_row.mean(-1, keepdim=True) if reduce == "mean" else by_row.amax(-1, keepdim=True)
    return pooled.expand_as(by_row).flatten(-2)[..., order.argsort()]


def _centred_log(values: Tensor) -> Tensor:
    # A floor, so that a dead channel gets a finite scale.
    logarithm = values.clamp(min=values.mean(-1, keepdim=True) * 1e-4).clamp(min=1e-30).log()
    return logarithm - logarithm.mean(-1, keepdim=True)


def _with_least(losses: Tensor, candidates: Tensor) -> Tensor:
    """Of candidates [batch, count, n], the best as [batch, 1, n]. Indexing by a tensor spares a wait for the GPU."""
    return candidates.take_along_dim(losses.nan_to_num(torch.inf).argmin(1)[:, None, None], 1)


def awq_scales(
    weight: Tensor, importance: Tensor, hessian: Tensor | None, producer_rows: Tensor, spec: QuantSpec, limit: float
) -> Tensor:
    """For each of weight [batch, out, in], the scales that round with the least output error.

    They are among importance^(a/2) / mean(W²)^(b/2), and stay within 1 / limit and limit.
    With a Hessian that error is tr(ΔW H ΔWᵀ). Without one it is Σ importance · ΔW², which is what GPTQ
    leaves. No scaling is always a candidate, and wins ties.
    """
    batch = len(weight)
    spec = quantizer_for(spec).stand_in()
    log_inputs = _centred_log(_tie_channels(importance, producer_rows, "mean"))[:, None] / 2
    log_weights = _centred_log(_tie_channels(weight.square().mean(1), producer_rows, "mean"))[:, None] / 2

    def candidates_for(a: Tensor, b: Tensor) -> Tensor:
        return (a * log_inputs - b * log_weights).exp().clamp(1 / limit, limit)

    def losses(candidates: Tensor) -> Tensor:
        scaled = (weight[:, None] * candidates[:, :, None]).flatten(0, 1)
        scaled_importance = (importance[:, None] / candidates.square()).flatten(0, 1)
        qparams, errors = search_qparams(scaled, scaled_importance, spec, TRIAL_CANDIDATES)
        if hessian is None:
            return errors.view(batch, -1)
        difference = round_to_nearest(scaled, qparams, spec).dequantize(spec) - scaled
        difference = (difference / candidates.flatten(0, 1)[:, None]).view(batch, -1, weight.shape[-1])
        return (difference @ hessian * difference).view(*candidates.shape[:2], -1).sum(-1)

    # The loss is smooth in both powers, so two lines through the grid do as well as all of it.
    input_powers = weight.new_tensor(INPUT_POWERS)[:, None].expand(batch, -1, -1)
    weight_powers = weight.new_tensor(WEIGHT_POWERS)[:, None]
    input_power = _with_least(losses(candidates_for(input_powers, weight_powers[1])), input_powers)
    candidates = torch.cat([torch.ones_like(log_inputs), candidates_for(input_power, weight_powers)], 1)
    return _with_least(losses(candidates), candidates)[:, 0]


def smoothing_scales(
    weight: Tensor, peaks: Tensor, mean_squares: Tensor, inputs: Tensor, producer_rows: Tensor, limit: float
) -> Tensor:
    """SmoothQuant's peak(X)^a / peak(W)^(1-a), at the strength that adds the least noise to the output.

    Both sides are on integer grids of the same bit width, so each adds noise in proportion to its squared
    range: a weight row's, or that of a row of `inputs`, which stand for what one activation scale covers.
    """
    strengths = torch.tensor(SMOOTHING_STRENGTHS, device=weight.device)[:, None]
    log_inputs = _centred_log(_tie_channels(peaks, producer_rows, "max"))
    log_weights = _centred_log(_tie_channels(weight.abs().amax(0), producer_rows, "max"))
    smoothed = (strengths * log_inputs - (1 - strengths) * log_weights).exp().clamp(1 / limit, limit)
    candidates = torch.cat([torch.ones_like(log_inputs)[None], smoothed])
    column_squares = weight.square().mean(0)

    def noise(scales: Tensor) -> Tensor:
        from_inputs = (inputs / scales).abs().amax(1).square().mean() * (column_squares * scales.square()).sum()
        from_weights = (weight * scales).abs().amax(1).square().mean() * (mean_squares / scales.square()).sum()
        return from_inputs + from_weights

    return _with_least(torch.stack([noise(scales) for scales in candidates])[None], candidates[None])[0, 0]
