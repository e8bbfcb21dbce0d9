"""Folds: scaling a layer's input channels at no cost, by scaling the rows of the module that makes them."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ptq.model.hooks import on_inputs
from ptq.model.stream import Call, hidden_of

TOLERANCE = 1e-3  # valid folds err near 1e-6 in float32, invalid ones near 0.1


@dataclass(frozen=True, eq=False)
class Fold:
    producer: str
    offset: float  # 1 for a norm that multiplies by (1 + weight)
    consumers: tuple[str, ...]  # every matrix that reads the channels, quantized or not
    rows: Tensor  # the producer's row behind each channel; under grouped-query attention, rows repeat


def is_norm(module: nn.Module) -> bool:
    weight = getattr(module, "weight", None)
    return isinstance(weight, nn.Parameter) and weight.dim() == 1


def is_matrix(module: nn.Module) -> bool:
    weight = getattr(module, "weight", None)
    return isinstance(weight, nn.Parameter) and weight.dim() == 2 and not isinstance(module, nn.Embedding)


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
    if (bias := getattr(producer, "bias", None)) is not None:
        bias.copy_(bias / factors)
    return factors


def apply_fold(block: nn.Module, fold: Fold, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Divide the channels by `scales` and multiply the consumers' columns. Returns the scales achieved.

    Channels that share a row must share a scale. `dtype` is what a norm's weight will be saved in.
    """
    producer = block.get_submodule(fold.producer)
    factors = scales.new_ones(len(producer.get_parameter("weight")))
    factors[fold.rows] = scales
    scales = _divide_rows(producer, fold.offset, factors, dtype)[fold.rows]
    for name in fold.consumers:
        weight = block.get_parameter(f"{name}.weight")
        weight.copy_(weight * scales)
    return scales


@contextmanager
def _restoring(block: nn.Module, names: Collection[str]) -> Iterator[None]:
    saved = [(p, p.clone()) for name in names for p in block.get_submodule(name).parameters(recurse=False)]
    try:
        yield
    finally:
        for parameter, value in saved:
            parameter.copy_(value)


def _row_choices(count: int, widths: Collection[int], head_sizes: Collection[int]) -> list[Tensor]:
    """Which rows of a Linear might feed another: all, or one part of a fused gate/up or q/k/v."""
    rows = torch.arange(count)
    choices = [rows] if count <= max(widths) else []
    if count % 2 == 0 and count // 2 in widths:
        choices += [rows[count // 2 :], rows[: count // 2]]
    choices += [rows[-((count - width) // 2) :] for width in widths if 2 <= count - width <= 2 * width]
    if count % 3 == 0 and count // 3 in widths:
        choices += [rows.view(-1, 3, size)[:, 2].flatten() for size in head_sizes if count % (3 * size) == 0]
    return choices


def _trace(
    block: nn.Module, call: Call, inputs: dict[str, Tensor], name: str, offset: float, rows: Tensor
) -> Fold | None:
    """Scale each row by a factor of its own, and read off where each factor arrives."""
    producer = block.get_submodule(name)
    marks = torch.linspace(1.25, 2.25, len(rows), device=rows.device)
    factors = marks.new_ones(len(producer.get_parameter("weight")))
    factors[rows] = 1 / marks
    arrived: dict[str, Tensor] = {}

    def isolate(consumer: str, x: Tensor) -> Tensor:
        arrived[consumer] = x
        return inputs[consumer]  # the original input, so that the change goes no further

    with _restoring(block, [name]), on_inputs(block, inputs, isolate):
        _divide_rows(producer, offset, factors, torch.float32)
        call.run(block)
    maps = {}
    for consumer, after in arrived.items():
        before, after = (x.reshape(-1, x.shape[-1]).double() for x in (inputs[consumer], after))
        if (after - before).norm() <= TOLERANCE * before.norm():
            continue
        ratios = (after * before).sum(0) / before.square().sum(0)
        places = ((ratios - 1.25) * (len(rows) - 1)).nan_to_num(-1).round().long()
        if places.min() < 0 or places.max() >= len(rows):
            return None
        if (after - before * marks[places]).norm() > TOLERANCE * after.norm():
            return None
        maps[consumer] = rows[places]
    if not maps or any(not torch.equal(other, next(iter(maps.values()))) for other in maps.values()):
        return None
    return Fold(name, offset, tuple(maps), next(iter(maps.values())))


def _holds(block: nn.Module, call: Call, expected: Tensor, fold: Fold) -> bool:
    # Factors up to 32 drive the activations into any clamp on their way.
    exponents = torch.rand(int(fold.rows.max()) + 1, generator=torch.Generator().manual_seed(0)) * 8 - 5
    with _restoring(block, [fold.producer, *fold.consumers]):
        apply_fold(block, fold, exponents.exp2().to(fold.rows.device)[fold.rows], torch.float32)
        error = hidden_of(call.run(block)) - expected
    return bool(error.norm() <= TOLERANCE * (expected - call.hidden).norm())


def find_folds(probe: nn.Module, call: Call) -> list[Fold]:
    """Every fold that leaves the probe's output as it is, in running order."""
    modules = dict(probe.named_modules())
    seen: dict[str, Tensor] = {}
    with on_inputs(probe, filter(lambda name: is_matrix(modules[name]), modules), seen.__setitem__):
        expected = hidden_of(call.run(probe))
    inputs = {name: x for name, x in seen.items() if x.shape[-1] == modules[name].weight.shape[1]}
    widths = sorted({x.shape[-1] for x in inputs.values()})
    head_sizes = {getattr(m, key) for m in modules.values() for key in ("head_dim", "head_size") if hasattr(m, key)}
    folds = []
    for name, module in modules.items():
        if is_norm(module):
            attempts = [(offset, torch.arange(len(module.weight))) for offset in (0.0, 1.0)]
        elif isinstance(module, nn.Linear):
            attempts = [(0.0, rows) for rows in _row_choices(module.out_features, widths, head_sizes)]
        else:
            continue
        traced = (_trace(probe, call, inputs, name, offset, rows.to(expected.device)) for offset, rows in attempts)
        if fold := next((fold for fold in traced if fold and _holds(probe, call, expected, fold)), None):
            folds.append(fold)
    return sorted(folds, key=lambda fold: list(inputs).index(fold.consumers[0]))
