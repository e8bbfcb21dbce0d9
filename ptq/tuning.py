"""Tune a finished checkpoint's scales and norms by gradient descent on its KL from the original.

A step carries a few rows forward through the blocks, and their gradient back. Only the block at work is
widened. The codes stay as they were solved.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.func import functional_call

from ptq.calibrate.sensitivity import repeatable_gradients
from ptq.errors import first_line
from ptq.formats.grid import Quantized, storable
from ptq.kernels.linear import ReferenceLinear
from ptq.model.files import write_shard
from ptq.model.folds import is_norm
from ptq.model.loader import load_block, load_outside, read_ahead
from ptq.model.runtime import prepare
from ptq.model.skeleton import Skeleton
from ptq.model.source import open_source
from ptq.model.store import Store
from ptq.model.stream import Mark, Stream, batched, hidden_of
from ptq.model.writer import shard_paths
from ptq.plan import Plan
from ptq.planning.budget import rows_per_step
from ptq.progress import note, progress

TUNED = ".tuned.safetensors"  # once it exists the tuning is over, and shards may hold its scales
HELD_OUT = 32  # one row in so many
RATE = 0.006  # of a scale's logarithm in a step, over the grid's number of levels; five times this halves the gain
WARM_UP = 4  # steps
DECAYS = 0.5, 0.99  # of Adam's averages; with the usual 0.9 first, less of the gain carries over to other text


class _Block(nn.Module):
    """A quantized block whose tensors wait in the store, with a learned stretch on each scale and norm weight."""

    def __init__(self, skeleton: Skeleton, index: int, device: torch.device, store: Store) -> None:
        super().__init__()
        self.block, self.skeleton = load_block(skeleton, index, device), skeleton
        packed = {name: module for name, module in self.block.named_modules() if isinstance(module, ReferenceLinear)}
        # FP4's scales are too coarse to learn.
        found = {name: m.layer().weight for name, m in packed.items() if not m.scheme.weights.element.scale_type}
        for name, weight in found.items():
            rows, columns = weight.codes.shape
            plain = nn.Linear(columns, rows, bias=False, device="meta")
            plain.register_parameter("bias", packed[name].bias)
            self.block.set_submodule(name, plain)
        others = {name: value.detach() for name, value in self.block.named_parameters() if not value.is_meta}
        layers = {name: (weight.codes, weight.scales, weight.zeros) for name, weight in found.items()}
        self.fetch = store.keep((others | dict(self.block.named_buffers()), layers), device)
        self.block.to("meta")
        self.grids = {name: weight.grid for name, weight in found.items()}
        prefix, headers = skeleton.prefix(index), skeleton.source.headers
        self.keys = {name: f"{skeleton.stored_name(prefix + name)}.weight_scale" for name in found}
        norms = [f"{name}.weight" for name, module in self.block.named_modules() if is_norm(module)]
        self.norms = [name for name in norms if skeleton.stored.get(prefix + name) in headers]
        self.keys |= {name: skeleton.stored[prefix + name] for name in self.norms}
        self.dtypes = {name: headers[key].dtype for name, key in self.keys.items()}
        self.stretches = {name: torch.zeros_like(x, dtype=torch.float32) for name, x in self._starts().items()}

    def _starts(self) -> dict[str, Tensor]:
        others, layers = self.fetch()
        return {name: scales for name, (_, scales, _) in layers.items()} | {name: others[name] for name in self.norms}

    def _stretched(self, name: str, start: Tensor) -> Tensor:
        """As it will be stored, with the gradient passed straight through the rounding."""
        exact, dtype = start * self.stretches[name].exp(), self.dtypes[name]
        stored = storable(exact.detach(), dtype) if name in self.grids else exact.detach().to(dtype)
        return stored + (exact - exact.detach())

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        others, layers = self.fetch()
        weights = {name: self._stretched(name, others[name]).to(others[name].dtype) for name in self.norms}
        for name, (codes, scales, zeros) in layers.items():
            weight = Quantized(self.grids[name], codes, self._stretched(name, scales), zeros)
            weights[f"{name}.weight"] = weight.dense().to(self.skeleton.dtype)
        return functional_call(self.block, others | weights, args, kwargs)

    def tuned(self) -> dict[str, Tensor]:
        return {self.keys[n]: self._stretched(n, x).to("cpu", self.dtypes[n]) for n, x in self._starts().items()}


def _divergences(stream: Stream, hidden: Tensor, original: Stream, batch: int) -> Iterator[Tensor]:
    """Each row's: summed, not averaged, over its tokens, so that the gradients stay within float16."""
    wanted, found = original.batches[batch].fetch()[0], stream.batches[0].fetch()[0]
    for row, tokens in enumerate(original.batches[batch].tokens):
        p = original.row_logits(tokens, hidden_of(wanted)[row, None], wanted).float().log_softmax(-1)
        q = stream.row_logits(tokens, hidden[row, None], found).float().log_softmax(-1)
        yield nn.functional.kl_div(q, p, reduction="sum", log_target=True)


def _forward(skeleton: Skeleton, blocks: Sequence[_Block], original: Stream, batch: int) -> tuple[Stream, list[Mark]]:
    stream = Stream(skeleton, [original.batches[batch].tokens], original.device, original.store, remembers=False)
    marks = []
    for block in blocks:
        marks.append(stream.mark())
        stream.advance(block)
    return stream, marks


def _add_gradients(skeleton: Skeleton, blocks: Sequence[_Block], original: Stream, batch: int) -> None:
    stream, marks = _forward(skeleton, blocks, original, batch)
    with repeatable_gradients():
        hidden = hidden_of(stream.batches[0].fetch()[0]).detach().requires_grad_()
        for divergence in _divergences(stream, hidden, original, batch):
            divergence.backward()
        for block in reversed(blocks):
            stream.go_back(marks.pop())
            call, carried = stream.enter(stream.batches[0]), hidden.grad
            hidden = call.hidden.detach().requires_grad_()
            hidden_of(call.with_hidden(hidden).run(block)).backward(carried)


def _descend(
    plan: Plan, skeleton: Skeleton, blocks: Sequence[_Block], original: Stream, seen: int
) -> tuple[float, float]:
    """Learns from the first `seen` batches. Returns the KL on the others, before and after."""
    steps = plan.method.tune

    def held_out_kl() -> float:
        total = 0.0
        for batch in range(seen, len(original.batches)):
            stream, _ = _forward(skeleton, blocks, original, batch)
            total += float(sum(_divergences(stream, hidden_of(stream.batches[0].fetch()[0]), original, batch)))
        return total / sum(batch.tokens.numel() for batch in original.batches[seen:])

    groups = []
    for block in (block for block in blocks if block.grids):
        bits = {name: grid.element.bits for name, grid in block.grids.items()}
        for name, stretch in block.stretches.items():
            groups.append({"params": [stretch.requires_grad_()], "lr": RATE / 2 ** bits.get(name, min(bits.values()))})
    optimizer = torch.optim.Adam(groups, betas=DECAYS, eps=1e-12, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / WARM_UP, 1 - step / steps))
    before = held_out_kl()
    for step in progress(range(steps), "Tuning", steps):
        _add_gradients(skeleton, blocks, original, step % seen)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return before, held_out_kl()


def _tuned_scales(plan: Plan, work: Path, rows: Sequence[Tensor], store: Store) -> tuple[dict[str, Tensor], str]:
    device, dtype = plan.device, plan.skeleton.dtype
    kept, tokens = len(rows) - -(-len(rows) // HELD_OUT), rows_per_step(plan.seq_len) * plan.seq_len
    batches = batched(rows[:kept], tokens)
    original = Stream(plan.skeleton, batches + batched(rows[kept:], tokens), device, store, remembers=False)
    for block in progress(read_ahead(plan.skeleton, device), "Running the original", len(plan.skeleton.blocks)):
        original.advance(block)
    skeleton, _ = prepare(open_source(work), device, dtype, "reference", plan.trust_remote_code)
    load_outside(skeleton, device)
    blocks = [_Block(skeleton, index, device, store) for index in range(len(skeleton.blocks))]
    try:
        before, after = _descend(plan, skeleton, blocks, original, len(batches))
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        return {}, f"Nothing is tuned, as the model cannot be differentiated ({first_line(error)[:80]})."
    if not after < before:
        return {}, "Tuning was dropped, as it did not lower the KL on its held-out rows."
    scales = {key: value for block in blocks for key, value in block.tuned().items()}
    return scales, f"Tuning lowered the KL on its held-out rows by {1 - after / before:.1%}."


def tune(plan: Plan, work: Path, rows: Sequence[Tensor], store: Store) -> Plan:
    """Rewrites the scales and norms of the checkpoint in `work`. Returns the plan with a note of what that gained."""
    if not (work / TUNED).exists():
        scales, outcome = _tuned_scales(plan, work, rows, store)
        write_shard(work / TUNED, scales, {"outcome": outcome})
    with safe_open(work / TUNED, "pt") as tuned:
        for path in shard_paths(work, plan.skeleton):
            shard = load_file(path)
            if keys := shard.keys() & tuned.keys():
                write_shard(path, shard | {key: tuned.get_tensor(key) for key in keys})
        note(outcome := tuned.metadata()["outcome"])
    return replace(plan, notes=(*plan.notes, outcome))
