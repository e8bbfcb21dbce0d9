"""Tune a finished checkpoint's scales by gradient descent on its KL from the original, one block at a time.

A step carries one row forward through the blocks, and its gradient back. Only the block at work is widened.
The codes stay as they were solved: given so little text, they learn it by heart.
"""

from collections.abc import Sequence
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
from ptq.model.loader import load_block, load_outside, read_ahead
from ptq.model.runtime import prepare
from ptq.model.skeleton import Skeleton
from ptq.model.source import open_source
from ptq.model.store import Store
from ptq.model.stream import Mark, Stream, hidden_of
from ptq.model.writer import shard_paths, write_shard
from ptq.plan import Plan
from ptq.progress import note, progress

TUNED = ".tuned.safetensors"  # once it exists the tuning is over, and shards may hold its scales
HELD_OUT = 16  # one row in so many
RATE = 0.012  # of a scale's logarithm in a step, over the grid's number of levels; four times this does harm
WARM_UP = 4  # steps


class _Block(nn.Module):
    """A quantized block whose tensors wait in the store, with a learned stretch on each scale."""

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
        self.keys = {name: f"{skeleton.stored_name(skeleton.prefix(index) + name)}.weight_scale" for name in found}
        self.stretches = {name: torch.zeros_like(w.scales, dtype=torch.float32) for name, w in found.items()}

    def _stretched(self, name: str, scales: Tensor) -> Tensor:
        """As they will be stored, with the gradient passed straight through the rounding."""
        exact = scales * self.stretches[name].exp()
        return storable(exact.detach(), scales.dtype) + (exact - exact.detach())

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        (others, layers), weights = self.fetch(), {}
        for name, (codes, scales, zeros) in layers.items():
            weight = Quantized(self.grids[name], codes, self._stretched(name, scales), zeros)
            weights[f"{name}.weight"] = weight.dense().to(self.skeleton.model.config.dtype)
        return functional_call(self.block, others | weights, args, kwargs)

    def scales(self) -> dict[str, Tensor]:
        return {self.keys[n]: self._stretched(n, s).to(s.dtype).cpu() for n, (_, s, _) in self.fetch()[1].items()}


def _divergence(stream: Stream, hidden: Tensor, original: Stream, row: int) -> Tensor:
    """Summed, not averaged, over a row's tokens, so that its gradients stay within float16."""
    tokens, wanted = original.batches[row].tokens[0], original.batches[row].fetch()[0]
    p = original.row_logits(tokens, hidden_of(wanted), wanted).float().log_softmax(-1)
    q = stream.row_logits(tokens, hidden, stream.batches[0].fetch()[0]).float().log_softmax(-1)
    return nn.functional.kl_div(q, p, reduction="sum", log_target=True)


def _forward(skeleton: Skeleton, blocks: Sequence[_Block], original: Stream, row: int) -> tuple[Stream, list[Mark]]:
    stream = Stream(skeleton, [original.batches[row].tokens], original.device, original.store, remembers=False)
    marks = []
    for block in blocks:
        marks.append(stream.mark())
        stream.advance(block)
    return stream, marks


def _add_gradients(skeleton: Skeleton, blocks: Sequence[_Block], original: Stream, row: int) -> None:
    stream, marks = _forward(skeleton, blocks, original, row)
    with repeatable_gradients():
        hidden = hidden_of(stream.batches[0].fetch()[0]).detach().requires_grad_()
        _divergence(stream, hidden, original, row).backward()
        for block in reversed(blocks):
            stream.go_back(marks.pop())
            call, carried = stream.enter(stream.batches[0]), hidden.grad
            hidden = call.hidden.detach().requires_grad_()
            hidden_of(call.with_hidden(hidden).run(block)).backward(carried)


def _descend(plan: Plan, skeleton: Skeleton, blocks: Sequence[_Block], original: Stream) -> tuple[float, float]:
    """Returns the KL on the held-out rows, before and after."""
    steps, rows = plan.method.tune, len(original.batches)
    seen = rows - -(-rows // HELD_OUT)

    def held_out_kl() -> float:
        total = 0.0
        for row in range(seen, rows):
            stream, _ = _forward(skeleton, blocks, original, row)
            total += _divergence(stream, hidden_of(stream.batches[0].fetch()[0]), original, row).item()
        return total / sum(batch.tokens.numel() for batch in original.batches[seen:])

    groups = [
        {"params": [stretch.requires_grad_()], "lr": RATE / 2 ** block.grids[name].element.bits}
        for block in blocks
        for name, stretch in block.stretches.items()
    ]
    optimizer = torch.optim.Adam(groups, betas=(0.9, 0.99), eps=1e-12, foreach=False)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / WARM_UP, 1 - step / steps))
    before = held_out_kl()
    for step in progress(range(steps), "Tuning", steps):
        _add_gradients(skeleton, blocks, original, step % seen)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return before, held_out_kl()


def _tuned_scales(plan: Plan, work: Path, rows: Sequence[Tensor], store: Store) -> tuple[dict[str, Tensor], str]:
    device, dtype = plan.device, plan.skeleton.model.config.dtype
    original = Stream(plan.skeleton, [row[None] for row in rows], device, store, remembers=False)
    for block in progress(read_ahead(plan.skeleton, device), "Running the original", len(plan.skeleton.blocks)):
        original.advance(block)
    skeleton, _ = prepare(open_source(work), device, dtype, "reference", plan.trust_remote_code)
    load_outside(skeleton, device)
    blocks = [_Block(skeleton, index, device, store) for index in range(len(skeleton.blocks))]
    try:
        before, after = _descend(plan, skeleton, blocks, original)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        return {}, f"Nothing is tuned, as the model cannot be differentiated ({first_line(error)[:80]})."
    if not after < before:
        return {}, "Tuning was dropped, as it did not lower the KL on its held-out rows."
    scales = {key: value for block in blocks for key, value in block.scales().items()}
    return scales, f"Tuning lowered the KL on its held-out rows by {1 - after / before:.1%}."


def tune(plan: Plan, work: Path, rows: Sequence[Tensor], store: Store) -> Plan:
    """Rewrites the scales of the checkpoint in `work`. Returns the plan with a note of what that gained."""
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
