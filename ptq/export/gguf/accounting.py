"""Whether a template holds this very model, in the tensors that ptq cannot follow row by row and so copies from it.

A converter may transpose, split or reorder a tensor. That leaves the count of each value as it was.
"""

from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor

from ptq.export.gguf.layout import EMBEDDING, HEAD, Layout, block_of, is_in_language_model
from ptq.model.skeleton import Skeleton, stored_twice
from ptq.model.trial import NEVER_CALLED

VALUES_AT_ONCE = 2**22
# What a converter may do to the values: nothing, a norm's offset, or the decay of a state-space layer.
CONVERSIONS: tuple[Callable[[Tensor], Tensor], ...] = (
    lambda values: values,
    lambda values: values.float() + 1,
    lambda values: values + 1,
    lambda values: -values.float().exp(),
)


def _counts(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Of each bfloat16 number, once the values are stored in `dtype`."""
    parts = (
        part.to(dtype).bfloat16().view(torch.int16).int() + 2**15 for part in values.flatten().split(VALUES_AT_ONCE)
    )
    return torch.stack([torch.bincount(part, minlength=2**16) for part in parts]).sum(0)


def _take(pools: dict[torch.dtype, Tensor], values: Tensor) -> bool:
    """Takes the values out of a pool that holds them all."""
    for convert in CONVERSIONS:
        for dtype, pool in pools.items():
            if (counts := _counts(convert(values), dtype)).le(pool).all():
                pool -= counts
                return True
    return False


def _unplaced_rows(skeleton: Skeleton, layout: Layout) -> dict[str, Tensor]:
    """By key, for each parameter that has a place: which of its rows have none."""
    unplaced: dict[str, Tensor] = {}
    for placement in layout.placements:
        sizes = [len(skeleton.model.get_parameter_or_buffer(name)) for name in placement.parameters]
        is_left = torch.ones(sum(sizes), dtype=torch.bool)
        is_left[slice(None) if placement.rows is None else placement.rows] = False
        if placement.name in (EMBEDDING, HEAD) and is_left.any():  # rows beyond the tokenizer's may be trimmed
            is_left[len(skeleton.source.load_tokenizer()) :] = False
        for name, own in zip(placement.parameters, is_left.split(sizes), strict=True):
            key = skeleton.keys[name]
            unplaced[key] = unplaced.get(key, own) & own
    return unplaced


def unaccounted_tensors(skeleton: Skeleton, layout: Layout) -> list[str]:
    """The keys of the language model's tensors whose values the file would not hold."""
    unused = {f"{layer}.weight" for layer, reason in skeleton.kept.items() if reason == NEVER_CALLED}
    parameters = dict(skeleton.model.named_parameters()).keys() - unused
    names = {key: name for name, key in skeleton.keys.items() if name in parameters} | skeleton.converted
    names = {key: name for key, name in names.items() if is_in_language_model(skeleton, name)}
    for copy, _ in stored_twice(skeleton):
        names.pop(copy, None)
    unplaced = _unplaced_rows(skeleton, layout)
    keys = [key for key in names if key not in unplaced or unplaced[key].any()]

    pools: dict[int | None, dict[torch.dtype, Tensor]] = defaultdict(dict)  # by block
    for name, values in layout.constants.items():
        pool = pools[block_of(name, "blk")]
        pool[values.dtype] = _counts(values, values.dtype) + pool.get(values.dtype, 0)
    missing = []
    # The largest go first, as a small tensor's values could be found among theirs by chance.
    for key in sorted(keys, key=lambda key: -skeleton.source.headers[key].numel()):
        values = skeleton.oriented(names[key], skeleton.source.read([key])[key])
        pool = pools[block_of(names[key], skeleton.blocks_name)]
        if not _take(pool, values[unplaced[key]] if key in unplaced else values):
            missing.append(key)
    return missing
