"""Which tokens go to which expert, for stacks of experts. One at a time, they would leave a GPU waiting for Python."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from ptq.model.experts import Experts
from ptq.util.numbers import ceil_div, usual_length

MIN_STACKS = 4  # finishing one takes about twice the memory of its sums
LEAST_SHARE = 7 / 8  # of the tokens that the busiest expert of a stack gets, since the rest is padding

Stack = list[int]  # of experts


def make_stacks(wanted: Sequence[int], counts: Sequence[int], most_tokens: float) -> list[Stack]:
    """Each is of experts that are about equally busy. Only a lone one may have more than `most_tokens`."""

    def can_join(stack: Stack, index: int) -> bool:
        size = len(stack) + 1
        busiest = counts[stack[0]]
        has_room = MIN_STACKS * size <= len(wanted) and size * busiest <= most_tokens
        return has_room and counts[index] >= LEAST_SHARE * busiest

    stacks: list[Stack] = []
    for index in sorted(wanted, key=lambda index: -counts[index]):
        if stacks and can_join(stacks[-1], index):
            stacks[-1].append(index)
        else:
            stacks.append([index])
    return stacks


class Route(NamedTuple):
    """The tokens that chose each expert of a stack, at one length.

    Padding lies at both ends, so that each half keeps its tokens. It repeats the first and the last of them.
    """

    rows: Tensor  # [stack, length]
    is_real: Tensor  # [stack, length, 1]
    input_weights: Tensor | None  # likewise

    def take(self, hidden_states: Tensor) -> Tensor:
        inputs = hidden_states.index_select(0, self.rows.flatten()).unflatten(0, self.rows.shape)
        return inputs if self.input_weights is None else inputs * self.input_weights


def find_routes(experts: Experts, choices: Tensor, weights: Tensor, stacks: Sequence[Stack]) -> Iterator[Route | None]:
    """From the router's choices and their weights. A stack that no token chose has none."""
    all_counts = experts.count_tokens(choices)
    members = choices.new_tensor(list(chain(*stacks)))
    sizes = list(map(len, stacks))
    all_starts = all_counts.cumsum(0) - all_counts
    order = choices.flatten().argsort(stable=True)
    on_host = all_counts.tolist()
    by_stack = zip(stacks, all_counts[members, None].split(sizes), all_starts[members, None].split(sizes), strict=True)
    for stack, counts, starts in by_stack:
        length = usual_length(max(on_host[index] for index in stack))
        if not length:
            yield None
            continue
        ranks = torch.arange(length, device=choices.device) - ceil_div(length, 2) + (counts + 1) // 2
        nearest_ranks = ranks.clamp(min=0).minimum(counts - 1)
        picks = order[starts + nearest_ranks]
        is_real = ((ranks >= 0) & (ranks < counts))[..., None]
        # An expert that got nothing has no token to repeat. Another's might overflow in it, so it is given zeros.
        input_weights = weights.flatten()[picks, None] * is_real if experts.weighs_inputs else None
        if input_weights is None and not all(on_host[index] for index in stack):
            input_weights = is_real
        yield Route(picks // choices.shape[1], is_real, input_weights)
