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
    by_row = values[order].view(len(producer_rows.unique()), -1)
    pooled = by_row.mean(1, keepdim=True) if reduce == "mean" else by_row.amax(1, keepdim=True)
    return pooled.expand_as(by_row).flatten()[order.argsort()]


def _centred_log(values: Tensor) -> Tensor:
    floored = values.clamp(min=values.mean() * 1e-4).clamp(min=1e-30)  # so that a dead channel gets a finite scale
    logarithm = floored.log()
    return logarithm - logarithm.mean()


def _with_least(losses: Tensor, candidates: Tensor) -> Tensor:
    """The best candidate, as a batch of one. Indexing by a tensor spares a wait for the GPU."""
    return candidates[losses.nan_to_num(torch.inf).argmin()[None]]


def awq_scales(
    weight: Tensor, importance: Tensor, hessian: Tensor | None, producer_rows: Tensor, spec: QuantSpec, limit: float
) -> Tensor:
    """The scales, among importance^(a/2) / mean(W²)^(b/2), that round with the least output error.

    With a Hessian that error is tr(ΔW H ΔWᵀ). Without one it is Σ importance · ΔW², which is what GPTQ
    leaves. No scaling is always a candidate, and wins ties. Scales stay within 1 / limit and limit.
    """
    spec = quantizer_for(spec).stand_in()
    log_inputs = _centred_log(_tie_channels(importance, producer_rows, "mean")) / 2
    log_weights = _centred_log(_tie_channels(weight.square().mean(0), producer_rows, "mean")) / 2

    def candidates_for(a: Tensor, b: Tensor) -> Tensor:
        return (a[:, None] * log_inputs - b[:, None] * log_weights).exp().clamp(1 / limit, limit)

    def losses(candidates: Tensor) -> Tensor:
        scaled = weight * candidates[:, None]
        qparams, errors = search_qparams(scaled, importance / candidates.square(), spec, TRIAL_CANDIDATES)
        if hessian is None:
            return errors
        difference = (round_to_nearest(scaled, qparams, spec).dequantize(spec) - scaled) / candidates[:, None]
        return (difference @ hessian * difference).sum((1, 2))

    # The loss is smooth in both powers, so two lines through the grid do as well as all of it.
    input_powers = torch.tensor(INPUT_POWERS, device=weight.device)
    weight_powers = torch.tensor(WEIGHT_POWERS, device=weight.device)
    input_power = _with_least(losses(candidates_for(input_powers, weight_powers[1:2])), input_powers)
    no_scaling = torch.ones_like(log_inputs)[None]
    candidates = torch.cat([no_scaling, candidates_for(input_power, weight_powers)])
    return _with_least(losses(candidates), candidates)[0]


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

    return _with_least(torch.stack([noise(scales) for scales in candidates]), candidates)[0]
