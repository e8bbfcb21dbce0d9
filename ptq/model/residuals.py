"""Find the sums in a block by least squares, and so the residual stream that each layer is added to.

Sums end at a norm's input or at the block's output. This covers sequential, parallel and post-norm
blocks, and scaled branches.
"""

import torch
from torch import Tensor, nn

from ptq.model.call import BlockCall, hidden_states_of
from ptq.model.experts import Experts
from ptq.model.folds import is_norm
from ptq.model.hooks import on_inputs, on_outputs
from ptq.model.structure import BLOCK_INPUT, Residual

EXACT_FIT = 1e-5  # relative error
SMALLEST_FACTOR = 1e-3


def _fit_sum(total: Tensor, terms: dict[str, Tensor]) -> list[tuple[str, float]]:
    """The terms and factors that add up to `total`. Empty if none do."""
    basis = torch.stack(list(terms.values()), 1).cpu()
    total = total.cpu()
    factors = torch.linalg.lstsq(basis, total[:, None], driver="gelsd").solution[:, 0]
    if (basis @ factors - total).norm() > EXACT_FIT * total.norm():
        return []
    pairs = zip(terms, factors.tolist(), strict=True)
    return [(name, factor) for name, factor in pairs if abs(factor) > SMALLEST_FACTOR]


def find_residuals(probe: nn.Module, call: BlockCall) -> dict[str, Residual]:
    """By layer. One that is in no exact sum gets no entry."""
    norms = [name for name, module in probe.named_modules() if is_norm(module)]
    # An expert is no term, though it may happen to get every token of the probe.
    experts = tuple(f"{name}." for name, module in probe.named_modules() if isinstance(module, Experts))
    linears = [name for name, module in probe.named_modules() if isinstance(module, nn.Linear)]
    linears = [name for name in linears if not name.startswith(experts)]
    children = {name.partition(".")[0] for name in linears if "." in name}
    size = call.hidden_states.numel()
    terms = {BLOCK_INPUT: call.hidden_states.flatten().double()}
    sums: list[tuple[Tensor, dict[str, Tensor]]] = []  # each with the terms that existed by then
    stand_ins: dict[str, str] = {}  # a child that only passes on a term of its own can stand for it

    def keep_term(name: str, y: Tensor) -> None:
        if y.numel() == size:
            terms[name] = y.flatten().double()

    def keep_sum(_: str, x: Tensor) -> None:
        if x.numel() == size:
            sums.append((x.flatten().double(), dict(terms)))

    def keep_stand_in(child: str, y: Tensor) -> None:
        latest = next(reversed(terms))
        if latest.startswith(f"{child}.") and torch.equal(y.flatten().double(), terms[latest]):
            stand_ins[latest] = child

    with (
        on_outputs(probe, norms + linears, keep_term),
        on_inputs(probe, norms, keep_sum),
        on_outputs(probe, children, keep_stand_in),
    ):
        keep_sum("", hidden_states_of(call.run(probe)))

    residuals = {}
    for total, earlier_terms in sums:
        fitted = _fit_sum(total, earlier_terms)
        for position, (layer, own_factor) in enumerate(fitted):
            if layer in linears and position > 0:
                residuals[layer] = tuple(
                    (stand_ins.get(name, name), round(factor / own_factor, 5)) for name, factor in fitted[:position]
                )
    return residuals
