"""Both searches of a trellis, against trying every ring of a small one."""

import pytest
import torch

from ptq.formats.trellis import CODEBOOK, state_values
from ptq.kernels import viterbi, viterbi_reference
from ptq.methods.trellis_scales import STRETCH

STATE_BITS = 9
SMALL_TRELLISES = [(1, 18), (2, 10), (3, 6)]  # bits, and the ring's length


def states_in(rings, bits, length, state_bits=STATE_BITS):
    """[rings, length], of rings that are given as whole numbers, first symbol highest."""
    twice = rings << bits * length | rings
    return twice[:, None] >> bits * torch.arange(length).flip(0) & (2**state_bits - 1)


def as_numbers(symbols, bits):
    return (symbols.cpu().long() << bits * torch.arange(symbols.shape[1]).flip(0)).sum(1)


def check_is_best_on_its_edge(search, bits, length, device):
    """Of all rings that close on the edge that it chose."""
    values = torch.randn(2**STATE_BITS).half()
    targets = torch.randn(40, length).half().float()
    symbols, found = search(targets.to(device), values.to(device), bits)
    chosen = as_numbers(symbols, bits)
    assert torch.equal(found.cpu(), values[states_in(chosen, bits, length)].float())
    edge_bits = STATE_BITS - bits
    for target, ring, own in zip(targets, chosen, found.cpu(), strict=True):
        rivals = torch.arange(2 ** (bits * length - edge_bits)) << edge_bits | ring % 2**edge_bits
        least = (values[states_in(rivals, bits, length)] - target).square().sum(1).min()
        assert (own - target).square().sum() <= 1.005 * least


@pytest.mark.parametrize(("bits", "length"), SMALL_TRELLISES)
def test_with_all_paths_plain_torch_finds_the_best_ring(bits, length):
    def search(*arguments):
        return viterbi_reference.nearest_rings(*arguments, paths=2**STATE_BITS)

    check_is_best_on_its_edge(search, bits, length, "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize(("bits", "length"), SMALL_TRELLISES)
def test_the_kernel_finds_the_best_ring(bits, length):
    check_is_best_on_its_edge(viterbi.nearest_rings, bits, length, "cuda")


def gaussian_error(search, bits, rings, device):
    targets = torch.randn(rings, 256, device=device)
    values = state_values(CODEBOOK, targets.device)
    symbols, found = search(targets / STRETCH[bits], values, bits)
    assert torch.equal(found, values[viterbi_reference.states_of(symbols.long(), bits, 16)].float())
    return (STRETCH[bits] * found - targets).square().mean()


# The least squared errors of scalar grids, by Lloyd and Max.
@pytest.mark.parametrize(("bits", "scalar"), [(1, 0.3634), (2, 0.1175), (3, 0.03455), (4, 0.009501), (6, 0.000644)])
def test_the_narrow_search_beats_any_scalar_grid(bits, scalar):
    assert 4**-bits < gaussian_error(viterbi_reference.nearest_rings, bits, 48, "cpu") < 0.93 * scalar


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("bits", "most"),
    [(1, 0.28), (2, 0.070), (3, 0.018), (4, 0.0047), (5, 1.2e-3), (6, 3.4e-4), (7, 1.0e-4), (8, 3.8e-5)],
)
def test_the_kernel_comes_near_the_bound(bits, most):
    assert 4**-bits < gaussian_error(viterbi.nearest_rings, bits, 2000, "cuda") < most


@pytest.mark.gpu
def test_a_huge_target_spoils_no_other():
    targets = torch.randn(64, 256, device="cuda")
    targets[:, 100] = 1e6
    _, found = viterbi.nearest_rings(targets, state_values(CODEBOOK, targets.device), 4)
    assert (found[:, 100] > 2.5).all()
    assert (found - targets)[:, 110:].square().mean() < 0.006
