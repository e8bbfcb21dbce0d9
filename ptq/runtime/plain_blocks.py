"""Run a model's blocks on ptq's own kernels, if they are seen to be plain ones.

A plain block is a norm, causal attention with rotary embeddings, a norm and an MLP, with both outputs added to the
residual stream. Its projections and its MLP stay the model's own modules.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from ptq.kernels import block_ops
from ptq.kernels.block_ops import Cache, Norm, Rotary
from ptq.model.linears import rms_norm_epsilon
from ptq.runtime.fusion import PackedLinear

PROBE_TOKENS = 8
# What the projections give while probing: q and k so large that a soft cap shows, and v so large that a clamp does.
PROBE_SIZES = (4.0, 4.0, 1000.0, 1.0)
PROBE_TOLERANCE = 0.01  # an FP8 cache errs by more


class PlainBlock(NamedTuple):
    norms: Sequence[Any]  # ahead of attention, and of the MLP
    projections: Sequence[Any]  # q, k, v and the output
    head_norms: Sequence[Any]  # of q and k, or none
    mlp: nn.Module
    head_size: int
    scale: float


class _Seen(NamedTuple):
    """One call of a module."""

    input: Any
    keywords: dict[str, Any]
    output: Any


def _guess_parts(block: nn.Module) -> PlainBlock | None:
    """By their kinds and order. The probe tells if the guess is right."""
    norms = [child for child in block.children() if rms_norm_epsilon(child)]
    others: list[Any] = [child for child in block.children() if child not in norms]
    if len(norms) != 2 or len(others) != 2:
        return None
    mlp, attention = sorted(others, key=lambda child: hasattr(child, "scaling"))
    head_size = getattr(attention, "head_dim", None)
    if head_size not in block_ops.HEAD_SIZES or not hasattr(attention, "scaling"):
        return None
    projections = [child for child in attention.children() if hasattr(child, "in_features")]
    head_norms = [child for child in attention.children() if rms_norm_epsilon(child)]
    if len(projections) != 4 or projections[0].in_features % block_ops.VALUES_PER_CHUNK:
        return None
    if [len(norm.weight) for norm in head_norms] not in ([], [head_size] * 2):
        return None
    if len({rms_norm_epsilon(norm) for norm in head_norms}) > 1:
        return None
    return PlainBlock(norms, projections, head_norms, mlp, head_size, float(attention.scaling))


def _probe(model: Any, blocks: Sequence[nn.Module], guesses: list[PlainBlock], capacity: int) -> dict[Any, list[_Seen]]:
    """Runs the last positions, where anything that grows with the position shows most."""
    generator = torch.Generator(model.device).manual_seed(0)
    sizes = {layer: size for parts in guesses for layer, size in zip(parts.projections, PROBE_SIZES, strict=True)}
    watched = [*blocks, *sizes, *(module for parts in guesses for module in (*parts.norms, parts.mlp))]
    seen: dict[Any, list[_Seen]] = {module: [] for module in watched}

    def watch(module: nn.Module, args: tuple[Any, ...], keywords: dict[str, Any], output: Any) -> Any:
        if module in sizes:
            output = torch.empty_like(output).normal_(0, sizes[module], generator=generator)
        seen[module].append(_Seen(args[0] if args else None, keywords, output))
        return output

    positions = torch.arange(max(0, capacity - PROBE_TOKENS), capacity, device=model.device)[None]
    with ExitStack() as stack:
        for module in watched:
            stack.enter_context(module.register_forward_hook(watch, with_kwargs=True))
        model(input_ids=torch.ones_like(positions), position_ids=positions, use_cache=False)
    return seen


def _by_head(x: Tensor, head_size: int) -> Tensor:
    return x.unflatten(-1, (-1, head_size)).transpose(1, 2)


def _causal_attention(queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
    out = scaled_dot_product_attention(queries, keys, values, is_causal=True, scale=scale, enable_gqa=True)
    return out.transpose(1, 2).flatten(2)


def _expected_attention(parts: PlainBlock, outputs: Sequence[Tensor], cosines: Tensor, sines: Tensor) -> Tensor:
    q, k, v = (_by_head(output, parts.head_size) for output in outputs)
    if parts.head_norms:
        q, k = parts.head_norms[0](q), parts.head_norms[1](k)

    def rotate(x: Tensor) -> Tensor:
        first, second = x.chunk(2, -1)
        return x * cosines + torch.cat([-second, first], -1) * sines

    return _causal_attention(rotate(q), rotate(k), v, parts.scale)


def _is_plain(block: _Seen, parts: PlainBlock, seen: dict[Any, list[_Seen]]) -> bool:
    first_norm, second_norm, q, k, v, o, mlp = (seen[each][0] for each in (*parts.norms, *parts.projections, parts.mlp))
    cosines, sines = block.keywords["position_embeddings"]
    if cosines.shape != (*block.input.shape[:2], parts.head_size) or cosines.dtype != block.input.dtype:
        return False
    if k.output.shape != v.output.shape or q.output.shape != o.input.shape:
        return False
    wiring = [
        (first_norm.input, block.input),
        *((projection.input, first_norm.output) for projection in (q, k, v)),
        (second_norm.input, block.input + o.output),
        (mlp.input, second_norm.output),
        (block.output, second_norm.input + mlp.output),
    ]
    if not all(found.dtype == block.input.dtype and torch.equal(found, expected) for found, expected in wiring):
        return False
    expected = _expected_attention(parts, [q.output, k.output, v.output], cosines, sines).float()
    return bool((o.input - expected).norm() <= PROBE_TOLERANCE * expected.norm())


def find_plain_blocks(model: Any, blocks: Sequence[nn.Module], capacity: int) -> list[PlainBlock] | None:
    """None unless all blocks are plain, and nothing happens between them. The caller rules out sliding windows."""
    guesses = [parts for parts in map(_guess_parts, blocks) if parts]
    if len(guesses) < len(blocks):
        return None
    seen = _probe(model, blocks, guesses, capacity)
    for calls in seen.values():
        if len(calls) != 1 or not isinstance(calls[0].input, Tensor) or not isinstance(calls[0].output, Tensor):
            return None
    calls = [seen[block][0] for block in blocks]
    hidden = calls[0].input
    rotary = calls[0].keywords.get("position_embeddings")
    for call, parts in zip(calls, guesses, strict=True):
        follows_on = call.input is hidden and call.keywords.get("position_embeddings") is rotary
        if not (follows_on and isinstance(rotary, tuple) and _is_plain(call, parts, seen)):
            return None
        hidden = call.output
    return guesses


def _as_norm(module: Any) -> Norm:
    return Norm(module.weight, rms_norm_epsilon(module) or 0.0)


class FusedBlocks:
    """All blocks of a model, with their KV cache. A call takes a whole prompt, or one more token."""

    def __init__(self, blocks: Sequence[PlainBlock], sequences: int, capacity: int) -> None:
        self.blocks = [
            parts._replace(norms=tuple(map(_as_norm, parts.norms)), head_norms=tuple(map(_as_norm, parts.head_norms)))
            for parts in blocks
        ]
        self.caches = []
        for parts in self.blocks:
            kv_heads = parts.projections[1].out_features // parts.head_size
            self.caches.append(Cache(*parts.norms[0].gain.new_empty(2, sequences, kv_heads, capacity, parts.head_size)))

    def _attention(self, parts: PlainBlock, x: Tensor, rotary: Rotary, cache: Cache) -> Tensor:
        *inputs, output = parts.projections
        q, k, v = (layer.strided(x) if isinstance(layer, PackedLinear) else layer(x) for layer in inputs)
        queries = block_ops.rope(q, k, v, tuple(parts.head_norms), rotary, cache)
        tokens = x.shape[1]
        if tokens == 1:
            return output(block_ops.attend(queries, cache, rotary.positions, parts.scale))
        keys, values = cache.keys[:, :, :tokens], cache.values[:, :, :tokens]
        return output(_causal_attention(_by_head(queries, parts.head_size), keys, values, parts.scale))

    def __call__(self, positions: Tensor, hidden: Tensor, *_: Any, position_embeddings: Any, **__: Any) -> Tensor:
        cosines, sines = position_embeddings
        rotary = Rotary(cosines.contiguous(), sines.contiguous(), positions)
        hidden = hidden.contiguous()
        update = None
        for parts, cache in zip(self.blocks, self.caches, strict=True):
            hidden, normed = block_ops.add_norm(hidden, update, parts.norms[0])
            update = self._attention(parts, normed, rotary, cache)
            hidden, normed = block_ops.add_norm(hidden, update, parts.norms[1])
            update = parts.mlp(normed).contiguous()
        return hidden if update is None else hidden + update
