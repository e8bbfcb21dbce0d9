"""Second moments of a layer's input, summed a batch at a time."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ptq import ranks

PANEL = 2048  # a Gram matrix is symmetric, so only the panels from the diagonal on are multiplied
SAMPLE_TOKENS = 512


def _add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    """total += aᵀb, summed in float32."""
    if a.dtype == torch.float32:
        total.addmm_(a.T, b)
    else:
        torch.addmm(total, a.T, b, out_dtype=torch.float32, out=total)


def inverse_sizes(x: Tensor) -> Tensor:
    """1 / root mean square of each token, or 0 for a token of zeros."""
    size = torch.linalg.vector_norm(x, dim=1, keepdim=True, dtype=torch.float32) / x.shape[1] ** 0.5
    return torch.where(size == 0, 0, 1 / size.clamp(min=1e-12))


@dataclass
class Moments:
    gram: Tensor  # H = XᵀX over weighted tokens, [in, in]
    tokens: int
    sample: Tensor  # some of the weighted tokens
    peaks: Tensor  # each channel's largest unweighted magnitude
    # XᵀM over each half of the tokens, [2, in, out], where M is how far the outputs are from the original model's
    drift: Tensor | None

    def rescale(self, scales: Tensor) -> None:
        """Become the moments of X / scales."""
        self.gram = self.gram / scales / scales[:, None]
        self.sample, self.peaks = self.sample / scales, self.peaks / scales


class Accumulator:
    def __init__(self, weight: Tensor, batches: int, tracked: bool = False) -> None:
        """`weight` is all the layers that read the input, stacked."""
        self.weight, self.tokens, self.quota = weight, 0, -(-SAMPLE_TOKENS // batches)
        # bfloat16 has float32's range, so float16 inputs cannot overflow in it.
        self.dtype = torch.bfloat16 if weight.is_cuda and weight.dtype != torch.float32 else torch.float32
        columns = weight.shape[1]
        self.step = min(PANEL, max(256, columns // 4 // 64 * 64)) if columns > PANEL or not weight.is_cuda else columns
        self.panels = [
            torch.zeros(min(self.step, columns - start), columns - start, device=weight.device)
            for start in range(0, columns, self.step)
        ]
        self.samples = [torch.zeros(0, columns, device=weight.device)]
        self.peaks = torch.zeros(columns, device=weight.device)
        self.tracked, self.applied = tracked, True
        self.drift: Tensor | None = None

    def _weighted(self, x: Tensor, token_scales: Tensor) -> Tensor:
        # Token weights need no precision, and a product within one dtype is twice as fast.
        return torch.mul(x, token_scales.to(self.dtype), out=torch.empty_like(x, dtype=self.dtype))

    def add(self, x: Tensor, token_scales: Tensor, with_peaks: bool = False) -> Tensor:
        """Returns the weighted tokens."""
        weighted = self._weighted(x, token_scales)
        for index, panel in enumerate(self.panels):
            start = index * self.step
            _add_product(panel, weighted[:, start : start + self.step], weighted[:, start:])
        self.tokens += len(x)
        if with_peaks:
            self.samples.append(weighted[:: max(1, len(x) // self.quota) | 1].to(torch.float32, copy=True))
            self.peaks = torch.maximum(self.peaks, x.abs().amax(0))
        return weighted

    def add_drift(self, weighted: Tensor, token_scales: Tensor, input_gap: Tensor, residual_gap: Tensor | None) -> None:
        """The gaps are the original model's values minus the quantized model's."""
        rows, columns = self.weight.shape
        # XᵀΔX Wᵀ is cheaper summed before the weight is applied if the layer widens, and after if it narrows.
        self.applied = residual_gap is not None or 2 * rows < columns
        gap = input_gap @ self.weight.T if self.applied else input_gap
        gap = gap if residual_gap is None else gap + residual_gap
        if self.drift is None:
            self.drift = torch.zeros(2, columns, gap.shape[1], device=gap.device)
        gap = self._weighted(gap, token_scales)
        for half, x, y in zip(self.drift, weighted.chunk(2), gap.chunk(2), strict=False):
            _add_product(half, x, y)

    def finish(self) -> Moments:
        """The moments of all ranks' tokens."""
        columns, device = len(self.peaks), self.peaks.device
        gram = torch.zeros(columns, columns, device=device)
        for index, panel in enumerate(map(ranks.combine, self.panels)):
            start = index * self.step
            gram[start:, start : start + self.step] = panel.T
            gram[start : start + self.step, start:] = panel
        self.panels.clear()
        drift = self.drift if self.drift is None or self.applied else self.drift @ self.weight.float().T
        if self.tracked:
            drift = ranks.combine(gram.new_zeros(2, columns, len(self.weight)) if drift is None else drift)
        tokens, samples, peaks = zip(
            *ranks.gather((self.tokens, torch.cat(self.samples), self.peaks), device), strict=True
        )
        return Moments(gram, sum(tokens), torch.cat(samples), torch.stack(peaks).amax(0), drift)
