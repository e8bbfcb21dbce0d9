"""What errors in the head and in the embeddings would add to the KL, in the terms of mixed_precision.py."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from ptq.calibrate.hessian import HessianAccumulator, token_norms
from ptq.methods.hessian import USUAL_DAMP, column_pivots, median_damp
from ptq.model.linears import weight_of
from ptq.model.stream import Stream
from ptq.planning.plan import Plan
from ptq.util.distributed import all_reduce
from ptq.util.torch_settings import deterministic_gradients


class MatrixSensitivity(NamedTuple):
    """An error e in row r and column c adds about ½ e² · row_shares[r] · importance[c]."""

    weight: Tensor
    importance: Tensor
    row_shares: Tensor  # they sum to 1


def _shares(sums: Tensor) -> Tensor:
    total = all_reduce(sums)
    return total / total.sum().clamp(min=1e-30)


class HeadCosts:
    def __init__(self, plan: Plan, stream: Stream) -> None:
        assert plan.head
        self.name = plan.head
        self.uses_gptq = plan.method.gptq
        self.weight = weight_of(plan.skeleton.model, plan.head)
        self.hessian = HessianAccumulator(self.weight, len(stream.batches))
        self.row_sums = torch.zeros(len(self.weight), device=self.weight.device)

    def add(self, x: Tensor, logit_gradient: Tensor) -> None:
        self.hessian.add(x, token_norms(logit_gradient))
        self.row_sums += token_norms(x).square()[:, 0] @ logit_gradient.square()

    def finish(self) -> MatrixSensitivity:
        hessian = self.hessian.finish().hessian
        importance = hessian.diagonal()
        if self.uses_gptq:
            importance = column_pivots(hessian, median_damp(hessian, USUAL_DAMP)) * importance.mean()
        return MatrixSensitivity(self.weight, importance, _shares(self.row_sums))


def embedding_sensitivity(plan: Plan, stream: Stream, gradients: list[Tensor]) -> MatrixSensitivity:
    """`stream` waits at the first block, and `gradients` are those at its input."""
    embeddings = plan.skeleton.model.get_input_embeddings()
    weight = embeddings.weight
    importance = torch.zeros(weight.shape[1], device=weight.device)
    row_sums = torch.zeros(len(weight))  # on the CPU, whose sums keep their order
    shifts: list[Tensor] = []

    def shift_rows(module: nn.Module, args: tuple[Tensor], output: Tensor) -> Tensor:
        """Some embeddings scale the rows that they look up."""
        shifts.append(torch.zeros_like(output, requires_grad=True))
        return output + shifts[-1] * (output.norm() / weight[args[0]].norm().clamp(min=1e-30))

    for batch, gradient in zip(stream.batches, gradients, strict=True):
        with embeddings.register_forward_hook(shift_rows), deterministic_gradients():
            (at_rows,) = torch.autograd.grad(stream.call_for(batch).hidden_states, shifts.pop(), gradient)
        squares = at_rows.flatten(0, -2).float().square()
        importance += squares.sum(0)
        row_sums.index_add_(0, batch.tokens.flatten().cpu(), squares.sum(1).cpu())
    return MatrixSensitivity(weight, all_reduce(importance), _shares(row_sums.to(weight.device)))
