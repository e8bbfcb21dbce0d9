"""Tune a solved model's scales and norms by gradient descent on its KL from the original.

A step carries a few sequences forward through the blocks, and their gradient back. Only the block at work is
dequantized. The codes stay as they were solved.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from ptq.data.examples import as_example
from ptq.export.shards import SolvedModel, restore_weights, shard_paths
from ptq.model.activation_store import ActivationStore
from ptq.model.attention import masks_as_outside_graphs
from ptq.model.call import hidden_states_of
from ptq.model.loader import load_outside_blocks, prefetch_blocks
from ptq.model.skeleton import build_skeleton
from ptq.model.stream import Batch, Snapshot, Stream, by_sequence, make_batches
from ptq.pipeline.tunable_block import TunableBlock
from ptq.pipeline.work import TUNED
from ptq.planning.method import TextSize
from ptq.sources.weight_files import read_headers
from ptq.util.files import write_tensors
from ptq.util.messages import first_line, progress
from ptq.util.numbers import ceil_div
from ptq.util.torch_modes import NotDifferentiableError, capture_graph, deterministic_gradients

HELD_OUT_EVERY = 32  # sequences
LEARNING_RATE = 0.006  # of a scale's logarithm, over the grid's number of levels; five times this halves the gain
GRAPH_BYTES = 2**32
WARMUP_STEPS = 4
ADAM_BETAS = (0.5, 0.99)  # with the usual 0.9 first, less of the gain carries over to other text


class _Student:
    """The quantized model, beside a stream that has passed through the whole original."""

    def __init__(self, solved: SolvedModel, teacher: Stream) -> None:
        skeleton = build_skeleton(solved.skeleton.source, solved.skeleton.dtype)
        *block_shards, last_shard = shard_paths(solved.folder, skeleton)
        load_outside_blocks(skeleton, teacher.device)
        restore_weights(skeleton, skeleton.model.named_parameters(), load_file(last_shard), solved.schemes)
        self.skeleton = skeleton
        self.teacher = teacher
        self.blocks = [
            TunableBlock(skeleton, index, load_file(path), solved.schemes, teacher.device, teacher.store)
            for index, path in enumerate(block_shards)
        ]

    def _forward(self, batch: Batch) -> tuple[Stream, list[Snapshot]]:
        """Also returns the entrance of each block."""
        stream = Stream(self.skeleton, [batch.tokens], self.teacher.device, self.teacher.store, caching=False)
        entrances = []
        for block in self.blocks:
            entrances.append(stream.snapshot())
            stream.advance(block)
        return stream, entrances

    def _divergences(self, stream: Stream, hidden: Tensor, batch: Batch) -> Iterator[Tensor]:
        """Each sequence's KL: summed, not averaged, over its tokens, so that the gradients stay within float16."""
        teacher_output = batch.output()
        output = stream.batches[0].output()
        for index, tokens in enumerate(batch.tokens):
            teacher_hidden = by_sequence(hidden_states_of(teacher_output), batch.tokens)[index]
            log_p = self.teacher.sequence_logits(tokens, teacher_hidden, teacher_output).float().log_softmax(-1)
            log_q = (
                stream.sequence_logits(tokens, by_sequence(hidden, batch.tokens)[index], output).float().log_softmax(-1)
            )
            yield nn.functional.kl_div(log_q, log_p, reduction="sum", log_target=True)

    def mean_kl(self, batches: Sequence[Batch]) -> float:
        total = 0.0
        for batch in batches:
            stream, _ = self._forward(batch)
            hidden = hidden_states_of(stream.batches[0].output())
            total += float(sum(self._divergences(stream, hidden, batch)))
        return total / sum(batch.tokens.numel() for batch in batches)

    def backward(self, batch: Batch) -> None:
        stream, entrances = self._forward(batch)
        with deterministic_gradients():
            hidden = hidden_states_of(stream.batches[0].output()).detach().requires_grad_()
            for divergence in self._divergences(stream, hidden, batch):
                divergence.backward()
            for block in reversed(self.blocks):
                output_gradient = hidden.grad
                stream.rewind(entrances.pop())
                call = stream.call_for(stream.batches[0])
                hidden = call.hidden_states.detach().requires_grad_()
                hidden_states_of(call.with_hidden_states(hidden).run(block)).backward(output_gradient)


def _make_optimizer(blocks: Sequence[TunableBlock]) -> torch.optim.Adam:
    by_bits = defaultdict(list)
    for block in blocks:
        if not block.bits:
            continue
        for name, log_factor in block.log_factors.items():
            bits = block.bits.get(name, min(block.bits.values()))  # a norm moves as fast as its coarsest layer
            by_bits[bits].append(log_factor.requires_grad_())
    groups = [{"params": factors, "lr": LEARNING_RATE / 2**bits} for bits, factors in by_bits.items()]
    return torch.optim.Adam(groups, betas=ADAM_BETAS, eps=1e-12, fused=True)


def _backward_in_a_graph(student: _Student, example: Batch) -> Callable[[Batch], None]:
    """As `student.backward`, which has run. A small model's step is thousands of launches, each brief."""
    store = student.teacher.store
    # A graph keeps its own memory beside that of any step outside it.
    if student.teacher.device.type != "cuda" or store.has_overflowed or store.free["device"] < GRAPH_BYTES:
        return student.backward

    def tensors_of(batch: Batch) -> list[Tensor]:
        return [leaf for leaf in tree_leaves((batch.tokens, batch.output())) if isinstance(leaf, Tensor)]

    output = tree_map_only(Tensor, torch.clone, example.output())
    fixed = Batch(as_example(example.tokens.clone()), lambda: (output, {}))
    with masks_as_outside_graphs():
        graph = capture_graph(partial(student.backward, fixed), student.teacher.device)

    def backward(batch: Batch) -> None:
        if graph is None or batch.tokens.shape != fixed.tokens.shape:
            student.backward(batch)
            return
        for place, tensor in zip(tensors_of(fixed), tensors_of(batch), strict=True):
            place.copy_(tensor)
        graph.replay()

    return backward


def _train(student: _Student, batches: Sequence[Batch], steps: int) -> None:
    def rate_factor(step: int) -> float:
        return min((step + 1) / WARMUP_STEPS, 1 - step / steps)

    optimizer = _make_optimizer(student.blocks)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, rate_factor)
    backward: Callable[[Batch], None] = student.backward
    for step in progress(range(steps), "Tuning", steps):
        if step == 1:
            backward = _backward_in_a_graph(student, batches[len(batches) // 2])
        backward(batches[step % len(batches)])
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)  # a graph adds to these very tensors
        schedule.step()


def _tuned_tensors(
    solved: SolvedModel, sequences: Sequence[Tensor], text: TextSize, store: ActivationStore, device: torch.device
) -> tuple[dict[str, Tensor], str]:
    """Also returns the outcome, as a note."""
    original = solved.skeleton
    training_count = len(sequences) - ceil_div(len(sequences), HELD_OUT_EVERY)
    training_tokens = make_batches(sequences[:training_count], text.tokens_per_step)
    held_out_tokens = make_batches(sequences[training_count:], text.tokens_per_step)
    teacher = Stream(original, training_tokens + held_out_tokens, device, store, caching=False)
    for block in progress(prefetch_blocks(original, device), "Running the original", original.depth):
        teacher.advance(block)
    training = teacher.batches[: len(training_tokens)]
    held_out = teacher.batches[len(training_tokens) :]

    student = _Student(solved, teacher)
    kl_before = student.mean_kl(held_out)
    try:
        _train(student, training, text.tuning_steps)
    except NotDifferentiableError as error:
        return {}, f"Nothing is tuned, as the model cannot be differentiated ({first_line(error, 80)})."
    kl_after = student.mean_kl(held_out)
    if not kl_after < kl_before:  # which NaN also fails
        return {}, "Tuning was dropped, as it did not lower the KL on its held-out sequences."
    tensors: dict[str, Tensor] = {}
    for tunable in student.blocks:
        tensors |= tunable.tuned_tensors()
    return tensors, f"Tuning lowered the KL on its held-out sequences by {1 - kl_after / kl_before:.1%}."


def tune(
    solved: SolvedModel, sequences: Sequence[Tensor], text: TextSize, store: ActivationStore, device: torch.device
) -> str:
    """Rewrites the scales and norms in the shards. Returns a note of what that gained."""
    tuned_path = solved.folder / TUNED
    if not tuned_path.exists():
        tensors, outcome = _tuned_tensors(solved, sequences, text, store, device)
        write_tensors(tuned_path, tensors, {"outcome": outcome})
    with safe_open(tuned_path, "pt") as tuned:
        for path in shard_paths(solved.folder, solved.skeleton):
            if keys := read_headers(path).keys() & tuned.keys():
                shard = {key: tensor.clone() for key, tensor in load_file(path).items()}  # so the file is not mapped
                write_tensors(path, shard | {key: tuned.get_tensor(key) for key in keys})
        return str(tuned.metadata()["outcome"])
