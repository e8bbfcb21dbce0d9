"""How much an error at each layer's output matters further on: for which tokens, and in which directions.

A random vector at the block's output is carried back to its layers, once. Nothing is trained, and no
other block is needed, so memory does not grow with depth.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ptq import ranks
from ptq.calibrate.moments import Accumulator, inverse_sizes
from ptq.model.hooks import on_inputs, on_outputs
from ptq.model.stream import Batch, Call, Stream, hidden_of
from ptq.model.structure import BLOCK_INPUT, Group

HEAD_SHARE = 0.8  # of the vector at the last block, which comes from the head; the rest is even in all directions
HEAD_FALLOFF = 4  # the head's share fades with this power of the depth


@dataclass
class Sensitivity:
    tokens: dict[Group, list[Tensor]] = field(default_factory=dict)  # for each batch, [tokens, 1]
    outputs: dict[str, Tensor] = field(default_factory=dict)  # G [out, out]: an error e costs e G eᵀ


@contextmanager
def repeatable_gradients() -> Iterator[None]:
    """Attention's backward pass would otherwise add in a different order each time."""
    before = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    torch._C._set_deterministic_algorithms(True)
    try:
        # Autograd's own thread would start without a CUDA context, and warn of it.
        with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        torch._C._set_deterministic_algorithms(before[0], warn_only=before[1])


def _over_size(x: Tensor, measure: Tensor) -> Tensor:
    """x, divided in place by the size of each of `measure`'s tokens."""
    return x.mul_(inverse_sizes(measure.flatten(0, -2)).view(*x.shape[:-1], 1))


def _vector(stream: Stream, batch: Batch, generator: torch.Generator, output: object) -> Tensor:
    """Late blocks are read mostly by the head, so their vector leans to what tells one word from another."""
    hidden = hidden_of(output)
    vector = torch.randn(hidden.shape, generator=generator, device=hidden.device, dtype=hidden.dtype)
    share = HEAD_SHARE * ((stream.position + 1) / len(stream.blocks)) ** HEAD_FALLOFF
    head = stream.model.get_output_embeddings()
    if head is not None and share > 0.01:
        tokens = batch.tokens.flatten()
        picks = torch.randint(len(tokens), (2, *batch.tokens.shape), generator=generator, device=tokens.device)
        words = head.weight[tokens[picks]]
        (lean,) = torch.autograd.grad(stream.head_input(batch, output), hidden, words[0] - words[1])
        vector.mul_((1 - share) ** 0.5).add_(_over_size(lean, lean), alpha=share**0.5)
    # The next norm divides by the stream's size, and with it any error.
    return _over_size(vector, hidden.detach())


def layer_gradients(
    block: nn.Module,
    call: Call,
    groups: Sequence[Group],
    vector: Tensor | Callable[[Any], Tensor],
    to_input: bool = False,
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Carry a vector, or `vector(output)`, back from the block's output.

    Returns it at each layer's output, and with `to_input` at BLOCK_INPUT; and also each group's input.
    """
    edges, inputs = {}, {}

    def keep_edge(name: str, y: Tensor) -> None:
        edges[name] = torch.autograd.graph.get_gradient_edge(y)  # unlike y, unmoved by later work in place

    def keep_input(name: str, x: Tensor) -> None:
        inputs[name] = x.detach().flatten(0, -2)

    layers, firsts = [name for group in groups for name in group.layers], [group.layers[0] for group in groups]
    with repeatable_gradients():
        hidden = call.hidden.detach().requires_grad_()
        with on_outputs(block, layers, keep_edge), on_inputs(block, firsts, keep_input):
            output = call.with_hidden(hidden).run(block)
        if to_input:
            keep_edge(BLOCK_INPUT, hidden)
        wanted = list(edges.values())
        found = torch.autograd.grad(hidden_of(output), wanted, vector(output) if callable(vector) else vector)
    return {name: gradient.flatten(0, -2) for name, gradient in zip(edges, found, strict=True)}, inputs


def metric_sums(block: nn.Module, stream: Stream, groups: Sequence[Group]) -> dict[str, Accumulator]:
    """For each layer that gets a G. An MLP's wide outputs are gated one by one, so G is nearly diagonal, and large."""
    weights = {name: block.get_parameter(f"{name}.weight") for g in groups if not g.experts for name in g.layers}
    hidden = stream.model.config.get_text_config().hidden_size
    widest = max((weight.shape[1] for weight in weights.values()), default=0)
    return {
        name: Accumulator(weight.T, len(stream.batches))
        for name, weight in weights.items()
        if len(weight) <= 3 * hidden and (len(weight) < widest or len(weight) <= hidden)
    }


def measure_sensitivity(block: nn.Module, stream: Stream, groups: Sequence[Group]) -> Sensitivity:
    """Raises RuntimeError if the block has no repeatable, finite backward pass."""
    sums = metric_sums(block, stream, groups)
    found = Sensitivity({group: [] for group in groups})
    generator = torch.Generator(stream.batches[0].tokens.device).manual_seed(ranks.mine())
    for batch, call in zip(stream.batches, stream.calls(), strict=True):
        gradients, inputs = layer_gradients(block, call, groups, partial(_vector, stream, batch, generator))
        sizes = {n: torch.linalg.vector_norm(g, dim=1, keepdim=True, dtype=torch.float32) for n, g in gradients.items()}
        for group in groups:
            length = torch.linalg.vector_norm(inputs.pop(group.layers[0]), dim=1, keepdim=True, dtype=torch.float32)
            found.tokens[group].append(torch.cat([sizes[name] for name in group.layers], 1).norm(dim=1, keepdim=True))
            for name in sums.keys() & group.layers:
                # Rounding errs in proportion to the input. A token far above the mean is damped.
                effect = sizes[name] * length
                sums[name].add(gradients[name], length * (effect / effect.mean().clamp(min=1e-30)).clamp(min=1).rsqrt())
        del gradients
    found.outputs = {name: accumulator.finish().gram for name, accumulator in sums.items()}
    totals = [*(gram.trace() for gram in found.outputs.values()), *(torch.cat(t).sum() for t in found.tokens.values())]
    if not ranks.combine(torch.stack(totals)).isfinite().all():
        raise RuntimeError("its gradients are not finite")
    return found
