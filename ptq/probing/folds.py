"""Folds: scaling a layer's input channels at no cost, by scaling the rows of the module that produces them."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ptq.model.call import BlockCall, hidden_states_of, on_inputs
from ptq.model.linears import is_matrix, is_norm, weight_of

TOLERANCE = 1e-3  # valid folds err near 1e-6 in float32, invalid ones near 0.1
FIRST_MARK = 1.25  # rows are marked by factors from this to one more


@dataclass(frozen=True, eq=False)
class Fold:
    producer: str
    offset: float  # 1 for a norm that multiplies by (1 + weight)
    consumers: tuple[str, ...]  # every matrix that reads the channels, quantized or not
    rows: Tensor  # the producer's row behind each channel; under grouped-query attention, rows repeat


def _divide_rows(producer: nn.Module, offset: float, factors: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns the factors that took effect, which for a norm follow from the value that is stored."""
    weight = producer.get_parameter("weight")
    if weight.dim() == 2:
        weight.copy_(weight / factors[:, None])
    else:
        gain = weight.float() + offset
        stored = (gain / factors - offset).to(dtype).to(weight.dtype)
        achieved = gain / (stored.float() + offset)
        usable = achieved.isfinite() & (achieved > 0)  # a gain may be zero, or round to it
        weight.copy_(torch.where(usable, stored, weight))
        factors = torch.where(usable, achieved, 1.0)
    bias = getattr(producer, "bias", None)
    if bias is not None:
        bias.copy_(bias / factors)
    return factors


def apply_fold(block: nn.Module, fold: Fold, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Divide the channels by `scales` and multiply the consumers' columns. Returns the scales achieved.

    Channels that share a row must share a scale. `dtype` is what a norm's weight will be saved in.
    """
    factors = scales.new_ones(len(weight_of(block, fold.producer)))
    factors[fold.rows] = scales
    scales = _divide_rows(block.get_submodule(fold.producer), fold.offset, factors, dtype)[fold.rows]
    for name in fold.consumers:
        weight = weight_of(block, name)
        weight.copy_(weight * scales)
    return scales


@contextmanager
def _restoring_parameters(block: nn.Module, names: Collection[str]) -> Iterator[None]:
    parameters = [parameter for name in names for parameter in block.get_submodule(name).parameters(recurse=False)]
    saved = [parameter.clone() for parameter in parameters]
    try:
        yield
    finally:
        for parameter, value in zip(parameters, saved, strict=True):
            parameter.copy_(value)


def _candidate_rows(count: int, input_sizes: Collection[int], head_sizes: Collection[int]) -> list[Tensor]:
    """Which of a Linear's `count` rows might feed another: all, or one part of a fused gate/up or q/k/v."""
    rows = torch.arange(count)
    candidates = []
    if count <= max(input_sizes):
        candidates.append(rows)
    if count % 2 == 0 and count // 2 in input_sizes:  # either half of gate/up
        candidates += [rows[count // 2 :], rows[: count // 2]]
    for query_size in input_sizes:  # v, behind q and k
        if 2 <= count - query_size <= 2 * query_size:
            value_size = (count - query_size) // 2
            candidates.append(rows[-value_size:])
    if count % 3 == 0 and count // 3 in input_sizes:  # v, where each head has its q, k and v together
        for head_size in head_sizes:
            if count % (3 * head_size) == 0:
                candidates.append(rows.view(-1, 3, head_size)[:, 2].flatten())
    return candidates


def _read_marks(before: Tensor, after: Tensor, marks: Tensor) -> Tensor | None:
    """For each channel, the index of the mark that it was multiplied by. None if the change was of another kind."""
    ratios = (after * before).sum(0) / before.square().sum(0)
    indices = ((ratios - FIRST_MARK) * (len(marks) - 1)).nan_to_num(-1).round().long()
    if indices.min() < 0 or indices.max() >= len(marks):
        return None
    if (after - before * marks[indices]).norm() > TOLERANCE * after.norm():
        return None
    return indices


def _trace_fold(
    block: nn.Module, call: BlockCall, inputs: dict[str, Tensor], producer: str, offset: float, rows: Tensor
) -> Fold | None:
    """Mark each row by a factor of its own, and read off where each factor arrives."""
    marks = torch.linspace(FIRST_MARK, FIRST_MARK + 1, len(rows), device=rows.device)
    factors = marks.new_ones(len(weight_of(block, producer)))
    factors[rows] = 1 / marks
    marked_inputs: dict[str, Tensor] = {}

    def record_and_undo(consumer: str, x: Tensor) -> Tensor:
        if x.shape != inputs[consumer].shape:  # another call of a layer that runs twice
            return x
        marked_inputs[consumer] = x
        return inputs[consumer]  # so that the change goes no further

    with _restoring_parameters(block, [producer]), on_inputs(block, inputs, record_and_undo):
        _divide_rows(block.get_submodule(producer), offset, factors, torch.float32)
        call.run(block)

    rows_by_consumer = {}
    for consumer, marked in marked_inputs.items():
        before = inputs[consumer].reshape(-1, marked.shape[-1]).double()
        after = marked.reshape(-1, marked.shape[-1]).double()
        if (after - before).norm() <= TOLERANCE * before.norm():
            continue
        indices = _read_marks(before, after, marks)
        if indices is None:
            return None
        rows_by_consumer[consumer] = rows[indices]
    if not rows_by_consumer:
        return None
    first, *others = rows_by_consumer.values()
    if not all(torch.equal(first, other) for other in others):
        return None
    return Fold(producer, offset, tuple(rows_by_consumer), first)


def _keeps_output(block: nn.Module, call: BlockCall, expected: Tensor, fold: Fold) -> bool:
    # Scales from 1/32 to 8 drive the activations into any clamp on their way.
    exponents = torch.rand(int(fold.rows.max()) + 1, generator=torch.Generator().manual_seed(0)) * 8 - 5
    scales = exponents.exp2().to(fold.rows.device)[fold.rows]
    with _restoring_parameters(block, [fold.producer, *fold.consumers]):
        apply_fold(block, fold, scales, torch.float32)
        error = hidden_states_of(call.run(block)) - expected
    return bool(error.norm() <= TOLERANCE * (expected - call.hidden_states).norm())


def find_folds(probe: nn.Module, call: BlockCall) -> list[Fold]:
    """Every fold that leaves the probe's output as it is, in running order."""
    modules = dict(probe.named_modules())
    matrices = [name for name, module in modules.items() if is_matrix(module)]
    seen: dict[str, Tensor] = {}
    with on_inputs(probe, matrices, seen.__setitem__):
        expected = hidden_states_of(call.run(probe))
    inputs = {name: x for name, x in seen.items() if x.shape[-1] == modules[name].weight.shape[1]}
    input_sizes = sorted({x.shape[-1] for x in inputs.values()})
    head_sizes = set()
    for module in modules.values():
        head_sizes |= {getattr(module, name) for name in ("head_dim", "head_size") if hasattr(module, name)}

    folds = []
    for name, module in modules.items():
        if is_norm(module):
            attempts = [(offset, torch.arange(len(module.weight))) for offset in (0.0, 1.0)]
        elif isinstance(module, nn.Linear):
            attempts = [(0.0, rows) for rows in _candidate_rows(module.out_features, input_sizes, head_sizes)]
        else:
            continue
        for offset, rows in attempts:
            with suppress(RuntimeError):  # a model that trips over the marks loses only this fold
                fold = _trace_fold(probe, call, inputs, name, offset, rows.to(expected.device))
                if fold and _keeps_output(probe, call, expected, fold):
                    folds.append(fold)
                    break
    running_order = list(inputs)
    return sorted(folds, key=lambda fold: running_order.index(fold.consumers[0]))
