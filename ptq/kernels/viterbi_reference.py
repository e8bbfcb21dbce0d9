"""The search for the ring that lies nearest to some values, in plain torch. It is narrower than the kernel's.

An *edge* is the bits that one state passes on to the next. Viterbi's algorithm keeps the best path to every edge. This
keeps one for each value of an edge's last few bits. The ring starts on a fixed edge and must end there, which only
few paths can do cheaply, so its last steps keep them all.
"""

import torch
from torch import Tensor

from ptq.util.numbers import ceil_div

BRANCHES_PER_STEP = 1024  # the time goes as this, and twice as many lower the error by about 6%
FEWEST_PATHS = 64
WIDE_BITS = 4  # of symbols before the closing ones, whose steps keep all paths
RINGS_AT_ONCE = 64
CLOSING_BITS = 0x9E37  # any will do but a plain pattern, whose states hash badly


def _path_counts(steps: int, bits: int, edges: int, paths: int) -> list[int]:
    """After each step."""
    first_wide = steps - ceil_div(WIDE_BITS, bits) - 1
    counts = [1]
    for step in range(steps):
        wanted = max(paths, edges >> bits * max(0, first_wide - step))
        counts.append(min(wanted, edges, counts[-1] << bits))
    return counts[1:]


def _least(costs: Tensor) -> tuple[Tensor, Tensor]:
    """As `costs.min(1)`, but many times faster: the index rides in a cost's last bits. It spoils `costs`."""
    count = costs.shape[1]
    indices = torch.arange(count, dtype=torch.int32, device=costs.device)[:, None]
    least = costs.view(torch.int32).bitwise_and_(-count).bitwise_or_(indices).amin(1)
    return least.view(torch.float32), least & (count - 1)


def _forward(targets: Tensor, values: Tensor, bits: int, counts: list[int]) -> tuple[Tensor, list[Tensor]]:
    """The cost of each last path, and for each step the branch that each path took: its earlier path and its symbol."""
    by_edge = values.view(-1, 2**bits)
    edges = targets.new_full((len(targets), 1), CLOSING_BITS % len(by_edge), dtype=torch.int32)
    costs = targets.new_zeros(len(targets), 1)
    history = []
    for target, count in zip(targets.T, counts, strict=False):
        keeps_all = edges.shape[1] == len(by_edge)  # a path's number is then its edge
        reached = by_edge if keeps_all else by_edge.index_select(0, edges.flatten()).unflatten(0, edges.shape)
        gaps = reached - target[:, None, None]
        costs, choices = _least(torch.addcmul(costs[..., None], gaps, gaps, out=gaps).view(len(targets), -1, count))
        branches = torch.arange(count, dtype=torch.int32, device=targets.device).add(choices, alpha=count)
        edges = (edges.gather(1, branches >> bits) << bits | branches & (2**bits - 1)) & (len(by_edge) - 1)
        history.append(branches)
    return costs, history


def _search(targets: Tensor, values: Tensor, bits: int, paths: int) -> Tensor:
    edge_bits = len(values).bit_length() - 1 - bits
    closing_steps = ceil_div(edge_bits, bits)
    steps = targets.shape[1] - closing_steps
    costs, history = _forward(targets, values, bits, _path_counts(steps, bits, 2**edge_bits, paths))

    # An ending is the last edge, any bits that are still free, and the closing edge.
    free_bits = closing_steps * bits - edge_bits
    endings = torch.arange(2 ** (edge_bits + free_bits), device=targets.device) << edge_bits
    endings |= CLOSING_BITS % 2**edge_bits
    shifts = bits * torch.arange(closing_steps, device=targets.device).flip(0)
    closing_states = endings[:, None] >> shifts & (len(values) - 1)
    gaps = torch.cdist(targets[:, steps:].double(), values[closing_states].double())
    ending = (costs.repeat_interleave(2**free_bits, 1) + gaps.square_()).argmin(1)

    path = (ending >> free_bits)[:, None]
    taken = [closing_states[ending]]
    for branches in reversed(history):
        taken.append(branches.gather(1, path))
        path = taken[-1] >> bits
    return torch.cat(taken[::-1], 1) & (2**bits - 1)


def states_of(symbols: Tensor, bits: int, state_bits: int) -> Tensor:
    """Of whole-number symbols [rings, length]."""
    earlier = (symbols.roll(steps, 1) << bits * steps for steps in range(ceil_div(state_bits, bits)))
    return torch.stack(list(earlier)).sum(0) & (2**state_bits - 1)


def nearest_rings(targets: Tensor, values: Tensor, bits: int, paths: int | None = None) -> tuple[Tensor, Tensor]:
    """For float32 targets [rings, length] and each state's value: the symbols, and the values that they stand for."""
    paths = paths or max(FEWEST_PATHS, BRANCHES_PER_STEP >> bits)
    values = values.float()
    symbols = torch.cat([_search(part, values, bits, paths) for part in targets.split(RINGS_AT_ONCE)])
    return symbols.to(torch.uint8), values[states_of(symbols, bits, len(values).bit_length() - 1)]
