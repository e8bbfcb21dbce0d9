"""Mixed precision: measure what each bit width would cost each layer, then spend a size where it buys the most.

To second order, an error e at a layer's output adds ½(g·e)² to the KL, where g is the gradient there of the
loss on tokens that the model itself draws. One pass forward and one back, a block at a time, give every g.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ptq.calibrate.hessian import HessianAccumulator, token_norms
from ptq.calibrate.observe import BlockRun
from ptq.calibrate.sensitivity import backpropagate, output_hessian_accumulators
from ptq.formats.grid import QuantSpec
from ptq.formats.scheme import largest_input_size
from ptq.layers.layer_plan import LayerPlan
from ptq.methods.bit_allocation import allocate
from ptq.methods.pricing import MatrixSensitivity, importance_after_feedback, price
from ptq.methods.two_sided import uncompensated_share
from ptq.model.activation_store import ActivationStore
from ptq.model.block_copies import release
from ptq.model.call import hidden_states_of, returning
from ptq.model.linears import names_under, weight_of
from ptq.model.loader import prefetch_blocks
from ptq.model.stream import Batch, Stream, batch_axis, by_sequence, make_batches
from ptq.pipeline.job import SolverConfig, solver_config
from ptq.planning.forecast import without_numbers
from ptq.planning.method import Method
from ptq.planning.plan import Plan
from ptq.planning.sizes import Target
from ptq.probing.structure import BLOCK_INPUT, SharedInput
from ptq.probing.tracer import BlockTracer
from ptq.util.devices import stacked
from ptq.util.distributed import all_reduce, broadcast, get_rank, get_world_size, rank_slice
from ptq.util.messages import PtqError, first_line, note, progress
from ptq.util.numbers import batched, ceil_div
from ptq.util.torch_modes import NotDifferentiableError, deterministic_gradients

MIN_TOKENS = 16384
TOKENS_PER_COLUMN = 2
# A few huge tokens would decide all, though GPTQ easily keeps so few directions exact. So effects are capped here.
GPTQ_EFFECT_QUANTILE = 0.99
HESSIAN_VALUES_AT_ONCE = 2**26
BACKWARD_STEPS = 3  # for the progress bar: a block's backward pass costs about as much as this many forward

Costs = dict[str, list[float]]  # layer -> the KL that it would add under each option, times the tokens
Options = Callable[[str], list[QuantSpec]]  # of a layer


def _shares(sums: Tensor) -> Tensor:
    total = all_reduce(sums)
    return total / total.sum().clamp(min=1e-30)


def _importances(accumulators: Sequence[HessianAccumulator], uses_gptq: bool) -> Tensor:
    """[accumulators, in], for inputs of one size."""
    stats = [accumulator.finish() for accumulator in accumulators]
    if uses_gptq:
        return importance_after_feedback(
            stacked([each.hessian for each in stats]), stacked([each.halves for each in stats])
        )
    return torch.stack([each.hessian.diagonal() for each in stats])


class HeadCosts:
    def __init__(self, name: str, stream: Stream, uses_gptq: bool) -> None:
        self.name = name
        self.uses_gptq = uses_gptq
        self.weight = weight_of(stream.model, name)
        self.hessian = HessianAccumulator(self.weight, len(stream.batches))
        self.row_sums = torch.zeros(len(self.weight), device=self.weight.device)

    def add(self, x: Tensor, logit_gradient: Tensor) -> None:
        self.hessian.add(x, token_norms(logit_gradient))
        self.row_sums += token_norms(x).square()[:, 0] @ logit_gradient.square()

    def finish(self) -> MatrixSensitivity:
        (importance,) = _importances([self.hessian], self.uses_gptq)
        return MatrixSensitivity(self.weight, importance, _shares(self.row_sums))


def embedding_sensitivity(stream: Stream, gradients: list[Tensor]) -> MatrixSensitivity:
    """`stream` waits at the first block, and `gradients` are those at its input."""
    embeddings = stream.model.get_input_embeddings()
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


def _loss_gradient(stream: Stream, batch: Batch, generator: torch.Generator, head: HeadCosts | None) -> Tensor:
    """At the last block's output, for targets drawn from the model's own predictions."""
    output = batch.output()
    head_inputs = stream.head_input(batch, output) if head else output
    gradients: list[Tensor] = []
    for index, tokens in enumerate(batch.tokens):
        with deterministic_gradients():
            hidden = by_sequence(hidden_states_of(output), batch.tokens)[index].detach().requires_grad_()
            logits = stream.sequence_logits(tokens, hidden, output)
            logit_gradient = logits.detach().float().softmax(-1)
            drawn = torch.multinomial(logit_gradient, 1, generator=generator)
            logit_gradient.scatter_(1, drawn, logit_gradient.gather(1, drawn) - 1)
            gradients += torch.autograd.grad(logits, hidden, logit_gradient.to(logits.dtype))
        if head:
            head.add(head_inputs[index], logit_gradient)
    return torch.cat(gradients, batch_axis(hidden_states_of(output), batch.tokens))


def _price_all(matrices: Mapping[str, MatrixSensitivity], options: Options) -> Costs:
    """Experts are priced together, as each alone would keep a GPU waiting."""
    alike = defaultdict(list)
    for name in matrices:
        alike[without_numbers(name), matrices[name].weight.shape].append(name)
    costs: Costs = {}
    for names in alike.values():
        costs |= zip(names, price([matrices[name] for name in names], options(names[0])), strict=True)
    return costs


class _BlockCosts:
    """Sums each input's Hessian with every token weighted by |g|², and the share of that which each row bears."""

    def __init__(self, run: BlockRun, inputs: Sequence[SharedInput], method: Method) -> None:
        self.method = method
        self.weights = {name: weight_of(run.block, name) for shared in inputs for name in shared.layers}
        batches = len(run.stream.batches)
        self.hessians = {shared: HessianAccumulator(self.weights[shared.name], batches) for shared in inputs}
        self.row_shares = {name: torch.zeros(len(w), device=w.device) for name, w in self.weights.items()}
        self.output_hessians = output_hessian_accumulators(run, inputs) if method.output_weighting else {}

    def add(self, shared: SharedInput, x: Tensor, gradients: Mapping[str, Tensor]) -> None:
        squares = {name: gradients[name].float().square() for name in shared.layers}
        gradient_norms = torch.stack([square.sum(1, keepdim=True) for square in squares.values()]).sum(0).sqrt()
        input_norms = token_norms(x)
        effects = (gradient_norms * input_norms).clamp(min=1e-30)
        quantile = GPTQ_EFFECT_QUANTILE if self.method.gptq else 1
        cap = effects.kthvalue(math.ceil(quantile * len(x)), 0).values
        damping = (cap / effects).clamp(max=1)
        self.hessians[shared].add(x, gradient_norms * damping)
        damped_norms = input_norms * damping
        for name, square in squares.items():
            self.row_shares[name] += damped_norms.square()[:, 0] @ square
            if name in self.output_hessians:
                self.output_hessians[name].add(gradients[name], damped_norms)

    def _finish_input(self, shared: SharedInput, importance: Tensor) -> dict[str, MatrixSensitivity]:
        shares = {name: all_reduce(self.row_shares[name]) for name in shared.layers}
        total = sum(share.sum() for share in shares.values()) + 1e-30
        for name in shared.layers:
            remaining: Tensor | int = 1
            if name in self.output_hessians:
                remaining = uncompensated_share(self.output_hessians.pop(name).finish().hessian)
            shares[name] *= remaining / total
        return {name: MatrixSensitivity(self.weights[name], importance, shares[name]) for name in shared.layers}

    def finish(self) -> dict[str, MatrixSensitivity]:
        """Experts' Hessians are factorized together."""
        matrices: dict[str, MatrixSensitivity] = {}
        for columns, alike in groupby(list(self.hessians), key=lambda shared: self.weights[shared.name].shape[1]):
            inputs = list(alike)
            at_once = max(1, HESSIAN_VALUES_AT_ONCE // columns**2) if inputs[-1].experts else 1
            for some in batched(inputs, at_once):
                importances = _importances([self.hessians.pop(shared) for shared in some], self.method.gptq)
                for shared, importance in zip(some, importances, strict=True):
                    matrices |= self._finish_input(shared, importance)
        return matrices


def _in_passes(block: nn.Module, inputs: Sequence[SharedInput], expert_bytes: int) -> list[Sequence[SharedInput]]:
    """The Hessians of many large experts do not fit at once."""
    sizes = [weight_of(block, shared.name).shape[1] for shared in inputs if shared.experts]
    count = ceil_div(sum(torch.float32.itemsize * size**2 for size in sizes), max(1, expert_bytes))
    count = max(1, min(count, len(sizes)))
    return [inputs[index::count] for index in range(count)]


def _backward_through_block(
    run: BlockRun, inputs: Sequence[SharedInput], gradients: list[Tensor], config: SolverConfig, options: Options
) -> Costs:
    """Replaces `gradients`, one for each batch at the block's output, by those at its input."""
    at_output = list(gradients)
    matrices: dict[str, MatrixSensitivity] = {}
    for some in _in_passes(run.block, inputs, config.expert_bytes_at_once):
        sums = _BlockCosts(run, some, config.method)
        for index, call in enumerate(run.stream.calls()):
            at_layers, received = backpropagate(run.block, call, some, returning(at_output[index]), to_block_input=True)
            gradients[index] = at_layers.pop(BLOCK_INPUT).view_as(call.hidden_states)
            for shared in some:
                if shared.name in received:  # an expert may get no tokens
                    sums.add(shared, received[shared.name], at_layers)
        matrices |= sums.finish()
    return _price_all(matrices, options)


def _open_stream(plan: Plan, sequences: Sequence[Tensor], store: ActivationStore) -> Stream:
    wanted_tokens = max(MIN_TOKENS, TOKENS_PER_COLUMN * largest_input_size(plan.layers.shapes))
    sequences = sequences[: max(get_world_size(), ceil_div(wanted_tokens, plan.text.seq_len))]
    batches = make_batches(sequences[rank_slice(len(sequences))], plan.memory.batch_tokens)
    return Stream(plan.skeleton, batches, plan.device, store, caching=False)


def _measure_costs(plan: Plan, target: Target, stream: Stream) -> tuple[Costs, list[list[str]]]:
    """Also returns the layers that read each input."""
    skeleton = plan.skeleton
    config = solver_config(plan)

    def options(prefix: str, name: str) -> list[QuantSpec]:
        return [replace(config.spec_for(scheme), calibrator="mse") for scheme in target.options(prefix + name)]

    tracer = BlockTracer(skeleton, plan.device, with_folds=False)
    entrances = []
    readers = []
    costs: Costs = {}
    with progress(None, "Measuring sensitivity", (1 + BACKWARD_STEPS) * skeleton.depth) as bar:
        for index, block in enumerate(prefetch_blocks(skeleton, plan.device)):
            structure = tracer.trace_next(block, names_under(skeleton.prefix(index), plan.layers.shapes))
            entrances.append((structure.inputs, stream.snapshot()))
            readers += [[skeleton.prefix(index) + name for name in shared.layers] for shared in structure.inputs]
            stream.advance(block)
            release(block)
            bar.update()
        if not stream.is_finite():
            raise PtqError("The model's activations are not finite. Check its weights, or try --dtype bfloat16.")
        generator = torch.Generator(plan.device).manual_seed(get_rank())
        head = HeadCosts(str(plan.head), stream, plan.method.gptq) if plan.head in plan.layers.unclaimed else None
        gradients = [_loss_gradient(stream, batch, generator, head) for batch in stream.batches]
        if head:
            (costs[head.name],) = price([head.finish()], options("", head.name))
        for block in prefetch_blocks(skeleton, plan.device, last_first=True):
            inputs, snapshot = entrances.pop()
            stream.rewind(snapshot)
            prefix = skeleton.prefix(stream.position)
            run = BlockRun(block, stream)
            block_costs = _backward_through_block(run, inputs, gradients, config, partial(options, prefix))
            costs |= {prefix + name: cost for name, cost in block_costs.items()}
            release(block)
            bar.update(BACKWARD_STEPS)
    if (name := skeleton.embedding_matrix) and name in plan.layers.unclaimed:
        (as_embeddings,) = price([embedding_sensitivity(stream, gradients)], options("", name))
        costs[name] = [
            sum(uses) for uses in zip(as_embeddings, costs.get(name, [0.0] * len(as_embeddings)), strict=True)
        ]
    if not all(math.isfinite(cost) for options_costs in costs.values() for cost in options_costs):
        raise NotDifferentiableError("they are not finite; try --dtype float32")
    return costs, readers


class Choices(NamedTuple):
    """For each set of layers that share a scheme, the KL and the size of each option."""

    sets: list[list[str]]
    costs: list[list[float]]
    sizes: list[list[int]]

    def expected_kl(self, budget: int) -> float:
        chosen = allocate(self.costs, self.sizes, budget)
        return sum(costs[choice] for costs, choice in zip(self.costs, chosen, strict=True))


def _measure_choices(plan: Plan, target: Target, stream: Stream) -> Choices:
    costs, readers = _measure_costs(plan, target, stream)
    tokens = all_reduce(torch.tensor(stream.token_count, device=plan.device)).item()
    choices = Choices(plan.exporter.scheme_sets(plan.layers.unclaimed, readers), [], [])
    for names in choices.sets:
        options = target.options(names[0])
        measured = [costs[name] for name in names if name in costs]  # a layer that is never called costs nothing
        choices.costs.append([sum(cost[index] for cost in measured) / tokens for index in range(len(options))])
        choices.sizes.append([target.size(names, option) for option in options])
    return choices


def measure_choices(plan: Plan, sequences: Sequence[Tensor], store: ActivationStore) -> Choices:
    target = Target(plan.recipe, plan.exporter, plan.layers)
    options = {name: [each.weights for each in target.options(name)] for name in plan.layers.unclaimed}
    key = ("choices", options, plan.layers.shapes, plan.method, plan.is_rotated, plan.text, plan.memory.batch_tokens)
    try:
        return plan.memo.get(key, lambda: _measure_choices(plan, target, _open_stream(plan, sequences, store)))
    except NotDifferentiableError as error:
        if plan.recipe.has_target:
            raise PtqError(f"A target needs gradients, which failed ({first_line(error)}). Use --bits.") from error
        raise


def choose_bit_widths(plan: Plan, sequences: Sequence[Tensor], store: ActivationStore) -> LayerPlan:
    target = Target(plan.recipe, plan.exporter, plan.layers)
    try:
        sets, costs, sizes = measure_choices(plan, sequences, store)
    except NotDifferentiableError as error:
        outcome = f"The mix keeps its usual types, as the gradients that choose them failed ({first_line(error)})."
        note(outcome)
        plan.notes.add(outcome)
        return plan.layers
    choices = broadcast(allocate(costs, sizes, target.budget()), plan.device)
    chosen = {name: target.options(name)[choice] for names, choice in zip(sets, choices, strict=True) for name in names}
    return plan.layers.with_schemes(chosen)
