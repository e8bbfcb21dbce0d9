"""The Hessian H = XᵀX of a layer's input, summed a batch at a time."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ptq.kernels.gpu import FIRST_BFLOAT16_CAPABILITY, capability
from ptq.kernels.weighing import weigh_tokens
from ptq.util.devices import fastest_dtype
from ptq.util.distributed import all_gather, all_reduce
from ptq.util.numbers import ceil_div, odd_stride, usual_length

# H is symmetric, so it is summed in panels of rows, each from the diagonal on.
MAX_PANEL_ROWS = 2048
MIN_PANEL_ROWS = 256
SAMPLE_TOKENS = 512
HALVES_COLUMNS = 256


def inverse_rms(x: Tensor) -> Tensor:
    """[..., tokens, 1]: 1 / root mean square of each token, or 0 for a token of zeros."""
    rms = token_norms(x) / x.shape[-1] ** 0.5
    return torch.where(rms == 0, 0, 1 / rms.clamp(min=1e-12))


def token_norms(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)


def some_columns(x: Tensor) -> Tensor:
    """Evenly spaced, and at most HALVES_COLUMNS."""
    return x[..., :: max(1, x.shape[-1] // HALVES_COLUMNS)][..., :HALVES_COLUMNS]


@dataclass
class InputStats:
    """What was measured of one input."""

    hessian: Tensor  # [in, in], over weighted tokens
    tokens: int
    sample: Tensor  # some of the weighted tokens
    peaks: Tensor  # each channel's largest unweighted magnitude
    # XᵀM over each half of the tokens, [2, in, out], where M is how far the outputs are from the original model's
    drift: Tensor | None
    halves: Tensor  # [2, n, n]: H over each half of the tokens, for the `some_columns`

    def rescale(self, scales: Tensor) -> None:
        """Become the statistics of X / scales."""
        self.hessian = self.hessian / scales / scales[:, None]
        self.halves = self.halves / some_columns(scales) / some_columns(scales)[:, None]
        self.sample = self.sample / scales
        self.peaks = self.peaks / scales

    def member(self, index: int, tokens: int) -> "InputStats":
        """Of a stack of inputs. Only the caller knows how many of its tokens were no padding."""
        drift = None if self.drift is None else self.drift[:, index]
        return InputStats(self.hessian[index], tokens, self.sample, self.peaks, drift, self.halves[:, index])


def tracked_bytes(rows: int, columns: int) -> int:
    """Of one expert's input under tracking: its drift, and its Hessian before and after any shortfall is made up."""
    return 2 * torch.float32.itemsize * columns * (rows + columns)


def gemm_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """bfloat16 has float32's range, so float16 inputs cannot overflow in it. Before Ampere it has no float32 sums."""
    if device.type == "cpu":
        return fastest_dtype(dtype, device)
    is_native = device.type == "cuda" and capability(device) >= FIRST_BFLOAT16_CAPABILITY
    return torch.bfloat16 if is_native and dtype != torch.float32 else torch.float32


def _add_gemm(total: Tensor, a: Tensor, b: Tensor) -> None:
    """total += aᵀb, summed in float32. They are matrices, or stacks of them."""
    is_stack = a.dim() == 3
    if a.dtype == torch.float32:
        (total.baddbmm_ if is_stack else total.addmm_)(a.mT, b)
    elif a.is_cpu:  # each batch's sum is then rounded once, which moves H far less than its damping does
        total.add_(a.mT @ b)
    elif is_stack:
        total.add_(torch.bmm(a.mT, b, out_dtype=torch.float32))
    else:
        torch.addmm(total, a.T, b, out_dtype=torch.float32, out=total)


def _panel_rows(columns: int, on_gpu: bool) -> int:
    if on_gpu and columns <= MAX_PANEL_ROWS:
        return columns  # more launches would cost more than they save
    quarter = columns // 4 // 64 * 64
    return min(MAX_PANEL_ROWS, max(MIN_PANEL_ROWS, quarter))


class HessianAccumulator:
    def __init__(self, weight: Tensor, batches: int, with_drift: bool = False) -> None:
        """`weight` is the rows of all the layers that read the input.

        A leading dimension on it, and on all that is added, makes a stack of inputs. Those have no peaks or sample.
        """
        *stack, _, columns = weight.shape
        device = weight.device
        self.weight = weight
        self.tokens = 0
        self.dtype = gemm_dtype(weight.dtype, device)
        self.panel_rows = _panel_rows(columns, weight.is_cuda)
        self.panels = {
            start: torch.zeros(*stack, min(self.panel_rows, columns - start), columns - start, device=device)
            for start in range(0, columns, self.panel_rows)
        }
        side = min(columns, HALVES_COLUMNS)
        self.halves = torch.zeros(2, *stack, side, side, device=device)
        self.samples_per_batch = ceil_div(SAMPLE_TOKENS, batches)
        self.samples = [torch.zeros(0, columns, device=device)]
        self.peaks = torch.zeros(columns, device=device)
        self.with_drift = with_drift
        self.drift: Tensor | None = None
        self.drift_is_of_outputs = True

    def _weighted(self, x: Tensor, token_weights: Tensor) -> Tensor:
        """At a usual length. The zeros go at both ends, so that each half keeps its tokens."""
        *stack, tokens, columns = x.shape
        length = usual_length(tokens)
        allocate = x.new_empty if length == tokens else x.new_zeros
        padded = allocate((*stack, length, columns), dtype=self.dtype)
        start = ceil_div(length, 2) - ceil_div(tokens, 2)
        weigh_tokens(x, token_weights, out=padded.narrow(-2, start, tokens))
        return padded

    def add(self, x: Tensor, token_weights: Tensor, with_peaks: bool = False) -> Tensor:
        """Returns what `add_drift` takes."""
        weighted = self._weighted(x, token_weights)
        for start, panel in self.panels.items():
            _add_gemm(panel, weighted[..., start : start + self.panel_rows], weighted[..., start:])
        for total, half in zip(self.halves, some_columns(weighted).contiguous().chunk(2, -2), strict=False):
            _add_gemm(total, half, half)
        self.tokens += x.shape[-2]
        if with_peaks:
            stride = odd_stride(len(x), self.samples_per_batch)
            self.samples.append(x[::stride].float() * token_weights[::stride])
            self.peaks = torch.maximum(self.peaks, x.abs().amax(0))
        return weighted

    def add_drift(
        self, weighted: Tensor, token_weights: Tensor, input_gap: Tensor, residual_gap: Tensor | None
    ) -> None:
        """The gaps are the original model's values minus the quantized model's."""
        *stack, rows, columns = self.weight.shape
        # XᵀΔX Wᵀ is cheaper with W applied to each batch if the layer has few outputs, and else once at the end.
        self.drift_is_of_outputs = residual_gap is not None or 2 * rows < columns
        gap = input_gap @ self.weight.mT if self.drift_is_of_outputs else input_gap
        if residual_gap is not None:
            gap = gap + residual_gap
        if self.drift is None:
            self.drift = torch.zeros(2, *stack, columns, gap.shape[-1], device=gap.device)
        gap = self._weighted(gap, token_weights)
        for total, x, y in zip(self.drift, weighted.chunk(2, -2), gap.chunk(2, -2), strict=False):
            _add_gemm(total, x, y)

    def _finish_hessian(self) -> Tensor:
        *stack, _, columns = self.weight.shape
        hessian = torch.zeros(*stack, columns, columns, device=self.weight.device)
        for start, own_panel in self.panels.items():
            panel = all_reduce(own_panel)
            hessian[..., start:, start : start + self.panel_rows] = panel.mT
            hessian[..., start : start + self.panel_rows, start:] = panel
        self.panels.clear()
        return hessian

    def _finish_drift(self) -> Tensor:
        if self.drift is None:  # an expert that got no tokens on this rank
            *stack, rows, columns = self.weight.shape
            return all_reduce(torch.zeros(2, *stack, columns, rows, device=self.weight.device))
        if self.drift_is_of_outputs:
            return all_reduce(self.drift)
        return all_reduce(self.drift @ self.weight.float().mT)

    def finish(self) -> InputStats:
        """The statistics of all ranks' tokens."""
        hessian = self._finish_hessian()
        drift = self._finish_drift() if self.with_drift else None
        by_rank = all_gather((self.tokens, torch.cat(self.samples), self.peaks), self.weight.device)
        tokens, samples, peaks = zip(*by_rank, strict=True)
        return InputStats(
            hessian, sum(tokens), torch.cat(samples), torch.stack(peaks).amax(0), drift, all_reduce(self.halves)
        )
