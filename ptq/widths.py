"""Mixed precision: measure what each width would cost each layer, then spend a size where it buys the most.

To second order, an error e at a layer's output adds ½(g·e)² to the KL, where g is the gradient there of the
loss on words that the model itself draws. One pass forward and one back, a block at a time, give every g.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from ptq import ranks
from ptq.block.solve import target_for
from ptq.calibrate.moments import Accumulator
from ptq.calibrate.sensitivity import layer_gradients, metric_sums, repeatable_gradients
from ptq.errors import PtqError, first_line
from ptq.methods.hessian import column_pivots
from ptq.methods.ranges import search_ranges
from ptq.methods.two_sided import remaining_share
from ptq.model.loader import load_block
from ptq.model.store import Store
from ptq.model.stream import Batch, Mark, Stream, batched, hidden_of
from ptq.model.structure import BLOCK_INPUT, Group, Surveyor
from ptq.plan import Plan
from ptq.planning.layers import fused_sets
from ptq.planning.presets import widest_input
from ptq.planning.sizes import WIDTHS, at_width, layer_price, spendable
from ptq.progress import progress

FEWEST_TOKENS, TOKENS_PER_COLUMN = 16384, 2
SAMPLED_ROWS = 256
ORDINARY = 0.99  # of the tokens. A few huge ones would decide all, though GPTQ easily keeps so few directions exact.
Costs = dict[str, list[float]]  # layer -> the KL that it would add at each of WIDTHS, times the tokens


def _last_gradient(stream: Stream, batch: Batch, generator: torch.Generator) -> Tensor:
    output, gradients = batch.fetch()[0], list[Tensor]()
    for row, tokens in enumerate(batch.tokens):
        with repeatable_gradients():
            hidden = hidden_of(output)[row : row + 1].detach().requires_grad_()
            logits = stream.row_logits(tokens, hidden, output)
            slope = logits.detach().float().softmax(-1)
            drawn = torch.multinomial(slope, 1, generator=generator)
            slope.scatter_(1, drawn, slope.gather(1, drawn) - 1)
            gradients += torch.autograd.grad(logits, hidden, slope.to(logits.dtype))
    return torch.cat(gradients)


def _group_costs(plan: Plan, weights: Mapping[str, Tensor], gram: Tensor, shares: Mapping[str, Tensor]) -> Costs:
    """`gram` has each token weighted by |g|², and `shares` say what part of that each of the layers' rows bears."""
    importance = column_pivots(gram) * gram.diagonal().mean() if plan.method.gptq else gram.diagonal()
    costs = {}
    for name, weight in weights.items():
        # Rounding errs in proportion to a row's size, so the sample is scaled to the weighted size of all rows.
        sample = weight[:: max(1, len(weight) // SAMPLED_ROWS) | 1].float()
        size = weight.float().square().mean(1) @ shares[name]
        factor = size / sample.square().mean(1).sum().clamp(min=1e-30) / 2
        targets = (replace(target_for(plan, at_width(plan.scheme, bits)), calibrator="mse") for bits in WIDTHS)
        costs[name] = [(search_ranges(sample[None], importance[None], t)[1] * factor).item() for t in targets]
    return costs


def _block_costs(
    plan: Plan, prefix: str, block: nn.Module, stream: Stream, groups: Sequence[Group], carried: list[Tensor]
) -> Costs:
    """Replaces the gradients in `carried`, one for each batch, by those at the block's input."""
    weights = {name: block.get_parameter(f"{name}.weight") for group in groups for name in group.layers}
    sums = {group: Accumulator(weights[group.layers[0]], len(carried)) for group in groups}
    shares = {name: torch.zeros(len(weight), device=plan.device) for name, weight in weights.items()}
    ordinary = ORDINARY if plan.method.gptq else 1
    metrics = metric_sums(block, stream, groups) if plan.method.weigh else {}
    for number, call in enumerate(stream.calls()):
        gradients, inputs = layer_gradients(block, call, groups, carried[number], to_input=True)
        carried[number] = gradients.pop(BLOCK_INPUT).view_as(call.hidden)
        for group in (group for group in groups if group.layers[0] in inputs):
            x, squares = inputs[group.layers[0]], {name: gradients[name].float().square() for name in group.layers}
            sizes = torch.stack([square.sum(1, True) for square in squares.values()]).sum(0).sqrt()
            lengths = torch.linalg.vector_norm(x, dim=1, keepdim=True, dtype=torch.float32)
            effects = (sizes * lengths).clamp(min=1e-30)
            damping = (effects.kthvalue(math.ceil(ordinary * len(x)), 0).values / effects).clamp(max=1)
            sums[group].add(x, sizes * damping)
            damped_lengths = lengths * damping
            for name, square in squares.items():
                shares[name] += damped_lengths.square()[:, 0] @ square
                if name in metrics:
                    metrics[name].add(gradients[name], damped_lengths)
    costs: Costs = {}
    for group in groups:
        own = {prefix + name: ranks.combine(shares[name]) for name in group.layers}
        total = sum(share.sum() for share in own.values()) + 1e-30
        for name in group.layers:
            own[prefix + name] *= (remaining_share(metrics.pop(name).finish().gram) if name in metrics else 1) / total
        costs |= _group_costs(plan, {prefix + n: weights[n] for n in group.layers}, sums.pop(group).finish().gram, own)
    return costs


def measure_costs(plan: Plan, rows: Sequence[Tensor], store: Store) -> Costs:
    skeleton, device, depth = plan.skeleton, plan.device, len(plan.skeleton.blocks)
    wanted = max(FEWEST_TOKENS, TOKENS_PER_COLUMN * widest_input(plan.shapes))
    rows = rows[: max(ranks.count(), -(-wanted // plan.seq_len))]
    batches = batched(rows[ranks.my_share(len(rows))], plan.budget.batch_tokens)
    stream = Stream(skeleton, batches, device, store, remembers=False)
    surveyor = Surveyor(skeleton, device, with_folds=False)
    entrances: list[tuple[list[Group], Mark]] = []
    costs: Costs = {}
    with progress(None, "Measuring sensitivity", 4 * depth) as bar:
        for index in range(depth):
            block = load_block(skeleton, index, device)
            groups = surveyor.next_block(block, plan.layers_of(index)).groups
            entrances.append((groups, stream.mark()))
            stream.advance(block)
            bar.update()
        if not stream.is_finite():
            raise PtqError("The model's activations are not finite. Check its weights, or try --dtype bfloat16.")
        generator = torch.Generator(device).manual_seed(ranks.mine())
        carried = [_last_gradient(stream, batch, generator) for batch in stream.batches]
        for index in reversed(range(depth)):
            groups, mark = entrances.pop()
            stream.go_back(mark)
            block = load_block(skeleton, index, device)
            costs |= _block_costs(plan, skeleton.prefix(index), block, stream, groups, carried)
            bar.update(3)
    return costs


def allot(costs: Sequence[Sequence[float]], prices: Sequence[Sequence[int]], budget: int) -> list[int]:
    """For each item, which of its ever dearer options to take: always the step that saves most for its price."""
    chosen, left = [0] * len(costs), budget - sum(price[0] for price in prices)
    while steps := [
        ((cost[now] - cost[option]) / (price[option] - price[now]), item, option)
        for item, (cost, price, now) in enumerate(zip(costs, prices, chosen, strict=True))
        for option in range(now + 1, len(price))
        if price[option] - price[now] <= left
    ]:
        _, item, option = max(steps)
        left -= prices[item][option] - prices[item][chosen[item]]
        chosen[item] = option
    return chosen


def with_widths(plan: Plan, rows: Sequence[Tensor], store: Store) -> Plan:
    try:
        measured = measure_costs(plan, rows, store)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise PtqError(f"A target needs gradients, which failed ({first_line(error)}). Use --bits.") from error
    sets, unused = fused_sets(plan.skeleton, plan.free), [0.0] * len(WIDTHS)
    costs = [[sum(each) for each in zip(*(measured.get(n, unused) for n in names), strict=True)] for names in sets]
    if not torch.tensor(costs).isfinite().all():
        raise PtqError("A target needs gradients, and this model's are not finite. Try --dtype float32, or --bits.")
    options = [at_width(plan.scheme, bits) for bits in WIDTHS]
    prices = [[sum(layer_price(plan, name, option) for name in names) for option in options] for names in sets]
    chosen = ranks.gather(allot(costs, prices, spendable(plan)), plan.device)[0]
    mixed = {name: options[choice] for names, choice in zip(sets, chosen, strict=True) for name in names}
    return replace(plan, schemes=plan.schemes | mixed)
