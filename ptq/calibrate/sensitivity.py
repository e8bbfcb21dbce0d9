"""How much an error at each layer's output matters further on: for which tokens, and in which directions.

A random vector at the block's output is backpropagated to its layers, once. Nothing is trained, and no
other block is needed, so memory does not grow with depth.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from ptq.calibrate.hessian import HessianAccumulator, inverse_rms, token_norms
from ptq.calibrate.observe import BlockRun
from ptq.data.examples import Shapes
from ptq.model.call import BlockCall, hidden_states_of, on_inputs, on_outputs
from ptq.model.linears import weight_of
from ptq.model.stream import Batch, Stream
from ptq.probing.structure import BLOCK_INPUT, SharedInput
from ptq.util.distributed import all_reduce, get_rank, get_world_size
from ptq.util.torch_modes import NotDifferentiableError, deterministic_gradients

HEAD_SHARE = 0.8  # of the vector at the last block, which comes from the head; the rest is even in all directions
HEAD_FALLOFF = 4  # the head's share fades with this power of the depth
SMALLEST_HEAD_SHARE = 0.01
ENOUGH_TOKENS = {"cpu": 2**13, "cuda": 2**16}  # of more, some batches are left out, which costs about 1% of KL
MAX_STRIDE = 4
MAX_OUTPUT_HESSIAN_SIZE = 3  # in hidden sizes: a fused q/k/v


@dataclass
class Sensitivity:
    tokens: dict[SharedInput, list[Tensor]] = field(default_factory=dict)  # for each batch, [tokens, 1]
    output_hessians: dict[str, Tensor] = field(default_factory=dict)  # G [out, out]: an error e costs e G eᵀ


def _normalize_by_(x: Tensor, reference: Tensor) -> Tensor:
    """Divide each of x's tokens by the root mean square of that token of `reference`."""
    return x.mul_(inverse_rms(reference.flatten(0, -2)).view(*x.shape[:-1], 1))


def _random_output_gradient(stream: Stream, batch: Batch, generator: torch.Generator, output: object) -> Tensor:
    """Late blocks are read mostly by the head, so their vector leans to what tells one token from another."""
    hidden = hidden_states_of(output)
    vector = torch.randn(hidden.shape, generator=generator, device=hidden.device, dtype=hidden.dtype)
    relative_depth = (stream.position + 1) / len(stream.blocks)
    head_share = HEAD_SHARE * relative_depth**HEAD_FALLOFF
    head = stream.model.get_output_embeddings()
    if stream.skeleton.is_language_model and head is not None and head_share > SMALLEST_HEAD_SHARE:
        tokens = batch.tokens.flatten().clamp(max=len(head.weight) - 1)  # an image's token may have no row
        picks = torch.randint(len(tokens), (2, *batch.tokens.shape), generator=generator, device=tokens.device)
        first, second = head.weight[tokens[picks]]
        (from_head,) = torch.autograd.grad(stream.head_input(batch, output), hidden, first - second)
        vector.mul_((1 - head_share) ** 0.5)
        vector.add_(_normalize_by_(from_head, from_head), alpha=head_share**0.5)
    # The next norm divides by the residual stream's size, and with it any error.
    return _normalize_by_(vector, hidden.detach())


def backpropagate(
    block: nn.Module,
    call: BlockCall,
    inputs: Sequence[SharedInput],
    output_gradient: Callable[[Any], Tensor],
    to_block_input: bool = False,
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Carry `output_gradient(output)` back through the block.

    Returns the gradient at each layer's output (with `to_block_input`, also at BLOCK_INPUT), and each input.
    """
    edges: dict[str, Any] = {}
    received: dict[str, Tensor] = {}

    def keep_edge(name: str, y: Tensor) -> None:
        if name not in edges:  # of a layer that runs twice, the first call counts, as it does in its Hessian
            edges[name] = torch.autograd.graph.get_gradient_edge(y)  # unlike y, unmoved by later work in place

    def keep_input(name: str, x: Tensor) -> Tensor | None:
        """Cross-attention's keys and values do not follow from the block's input, and need a gradient of their own."""
        received.setdefault(name, x.detach().flatten(0, -2))
        return None if x.requires_grad else x.detach().requires_grad_()

    layers = [name for shared in inputs for name in shared.layers]
    with deterministic_gradients():
        hidden = call.hidden_states.detach().requires_grad_()
        with on_outputs(block, layers, keep_edge), on_inputs(block, layers, keep_input):
            output = call.with_hidden_states(hidden).run(block)
        if to_block_input:
            keep_edge(BLOCK_INPUT, hidden)
        gradients = torch.autograd.grad(hidden_states_of(output), list(edges.values()), output_gradient(output))
    return {name: gradient.flatten(0, -2) for name, gradient in zip(edges, gradients, strict=True)}, received


def output_hessian_accumulators(run: BlockRun, inputs: Sequence[SharedInput]) -> dict[str, HessianAccumulator]:
    """For each layer that gets a G. An MLP's many outputs are gated one by one, so their G is large and diagonal."""
    weights = {name: weight_of(run.block, name) for shared in inputs if not shared.experts for name in shared.layers}
    hidden_size = run.stream.hidden_size
    intermediate_size = max((weight.shape[1] for weight in weights.values()), default=0)
    accumulators = {}
    for name, weight in weights.items():
        feeds_mlp = len(weight) >= intermediate_size and len(weight) > hidden_size
        if len(weight) <= MAX_OUTPUT_HESSIAN_SIZE * hidden_size and not feeds_mlp:
            accumulators[name] = HessianAccumulator(weight.T, len(run.stream.batches))
    return accumulators


def _batches_to_measure(stream: Stream) -> list[int]:
    """An even sample, with one of each shape."""
    enough = ENOUGH_TOKENS["cuda" if stream.device.type == "cuda" else "cpu"]
    stride = max(1, min(MAX_STRIDE, stream.token_count * get_world_size() // enough))
    first_of_shape: dict[Shapes, int] = {}
    for index, batch in enumerate(stream.batches):
        first_of_shape.setdefault(batch.inputs.shapes, index)
    return sorted({*range(0, len(stream.batches), stride), *first_of_shape.values()})


def _for_all_batches(measured: Mapping[int, Tensor], batches: Sequence[Batch]) -> list[Tensor]:
    """In a batch that was left out, a token counts as those at its position do on average."""

    @cache
    def typical(shapes: Shapes, size: int) -> Tensor:
        alike = [values.view(size, -1) for index, values in measured.items() if batches[index].inputs.shapes == shapes]
        return torch.cat(alike).mean(0).repeat(size)[:, None]

    return [
        measured[index] if index in measured else typical(batch.inputs.shapes, batch.inputs.size)
        for index, batch in enumerate(batches)
    ]


def measure_sensitivity(run: BlockRun, inputs: Sequence[SharedInput], with_diagonals: bool = False) -> Sensitivity:
    """Raises NotDifferentiableError if the block has no deterministic, finite backward pass.

    `with_diagonals`, a layer that gets no G gets its diagonal. That tells something only where rows are mixed.
    """
    stream = run.stream
    accumulators = output_hessian_accumulators(run, inputs)
    others = [name for shared in inputs for name in shared.layers if with_diagonals and name not in accumulators]
    diagonals = {name: torch.zeros_like(weight_of(run.block, name)[:, 0], dtype=torch.float32) for name in others}
    by_token: dict[SharedInput, dict[int, Tensor]] = {shared: {} for shared in inputs}
    generator = torch.Generator(stream.device).manual_seed(get_rank())

    def add_batch(index: int, batch: Batch) -> None:
        output_gradient = partial(_random_output_gradient, stream, batch, generator)
        gradients, received = backpropagate(run.block, stream.call_for(batch), inputs, output_gradient)
        for shared in inputs:
            input_norms = token_norms(received.pop(shared.name))
            gradient_norms = {name: token_norms(gradients[name]) for name in shared.layers}
            by_token[shared][index] = torch.cat(list(gradient_norms.values()), 1).norm(dim=1, keepdim=True)
            for name in {*accumulators, *diagonals}.intersection(shared.layers):
                # Rounding errs in proportion to the input. A token far above the mean is damped.
                effect = gradient_norms[name] * input_norms
                damping = (effect / effect.mean().clamp(min=1e-30)).clamp(min=1).rsqrt()
                if name in diagonals:
                    diagonals[name] += (input_norms * damping).square()[:, 0] @ gradients[name].float().square()
                else:
                    accumulators[name].add(gradients[name], input_norms * damping)

    for index in _batches_to_measure(stream):
        add_batch(index, stream.batches[index])
    tokens = {shared: _for_all_batches(measured, stream.batches) for shared, measured in by_token.items()}
    output_hessians = {name: accumulator.finish().hessian for name, accumulator in accumulators.items()}
    totals = [hessian.trace() for hessian in output_hessians.values()]
    output_hessians |= {name: all_reduce(diagonal) for name, diagonal in diagonals.items()}
    totals += [torch.cat(batches).sum() for batches in tokens.values()]
    if not all_reduce(torch.stack(totals)).isfinite().all():
        raise NotDifferentiableError("its gradients are not finite")
    return Sensitivity(tokens, output_hessians)
