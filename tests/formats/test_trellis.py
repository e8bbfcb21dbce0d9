"""A trellis's bits, against a reading of them one by one, and against GPTQModel's."""

import math

import pytest
import torch

from ptq.formats import trellis
from ptq.formats.exl3_layer import RATES, decode_exl3, encode_exl3, exl3_bits
from ptq.formats.trellis import MULTIPLIERS, pack_rings, state_values, unpack_states
from ptq.util.devices import CPU
from ptq.util.messages import PtqError
from tests.export.exl3_oracle import oracle_weight
from tests.kernels.layers import random_trellis
from tests.tiny import gap


def states_bit_by_bit(ring, rate):
    """[out, in] of one tile, from the words of its ring."""
    bits = "".join(f"{word % 2**32:032b}" for word in ring.view(torch.int32).tolist())
    states = torch.empty(16, 16, dtype=torch.int32)
    for position in range(256):
        end = len(bits) + math.floor((position + 1) * rate)
        lane, index = divmod(position, 8)
        row = lane // 4 + 8 * (index // 4)
        column = 2 * (lane % 4) + index % 2 + 8 * (index // 2 % 2)
        states[row, column] = int((2 * bits)[end - 16 : end], 2)
    return states


@pytest.mark.parametrize("rate", RATES)
def test_a_state_is_the_16_bits_that_end_with_its_symbol(rate):
    rings = torch.randint(-(2**15), 2**15, (3, 2, int(16 * rate)), dtype=torch.int16)
    expected = [torch.cat([states_bit_by_bit(ring, rate) for ring in column]) for column in rings]
    assert torch.equal(unpack_states(rings), torch.cat(expected, 1))


@pytest.mark.parametrize("bits", range(1, 9))
@pytest.mark.parametrize("seed", range(3))
def test_symbols_come_back_as_their_states_last_bits(bits, seed):
    torch.manual_seed(seed)
    rows, columns = (16 * torch.randint(1, 6, (2,))).tolist()
    symbols = torch.randint(2**bits, (2, rows, columns), dtype=torch.uint8)
    for rings, expected in zip(pack_rings(symbols, bits), symbols, strict=True):
        assert rings.shape == (columns // 16, rows // 16, 16 * bits)
        assert torch.equal(unpack_states(rings) % 2**bits, expected.int())


def test_mul1_has_the_values_of_its_definition():
    values = state_values("mul1", CPU)[[0, 1, 2, 65535]]
    assert values.tolist() == pytest.approx([-3.4531, 0.6411, -0.4485, -0.6514], abs=1e-4)


@pytest.mark.gptqmodel
@pytest.mark.parametrize("codebook", MULTIPLIERS)
@pytest.mark.parametrize("bits", range(1, 9))
def test_gptqmodel_reads_the_same_weight(bits, codebook, monkeypatch):
    monkeypatch.setattr(trellis, "WEIGHTS_AT_ONCE", 1)
    weight = random_trellis(bits, 200, 300, codebook).weight
    assert gap(weight.dequantize(), oracle_weight(encode_exl3(weight))[:200, :300]) < 5e-4


@pytest.mark.parametrize("codebook", MULTIPLIERS)
def test_a_layer_round_trips_in_the_size_that_is_planned(codebook):
    weight = random_trellis(3, 130, 64, codebook).weight
    tensors = encode_exl3(weight)
    assert torch.equal(decode_exl3("", tensors, 130, 64).weight.dequantize(), weight.dequantize())
    marker_bits = 32 if codebook == "3inst" else 0
    assert 8 * sum(tensor.nbytes for tensor in tensors.values()) + marker_bits == exl3_bits(3, 130, 64)


def test_early_files_hold_only_the_signs_of_their_scales():
    tensors = encode_exl3(random_trellis(2, 128, 128).weight)
    del tensors["suh"]
    tensors["su"] = torch.tensor([5, -(2**15), 0, 0, 0, 0, 0, 0], dtype=torch.int16)
    scales = decode_exl3("", tensors, 128, 128).weight.input_scales
    assert (scales == -1).nonzero().flatten().tolist() == [0, 2, 31]
    assert (scales.abs() == 1).all()


@pytest.mark.parametrize(
    ("suffix", "value", "message"),
    [
        ("svh", None, "svh is missing"),
        ("trellis", None, "trellis is missing"),
        ("suh", torch.ones(64).half(), r"suh is torch.float16 \[64\]"),
        ("trellis", torch.ones(8, 4, 48).short(), "does not match its config"),
        ("trellis", torch.ones(8, 8, 47).short(), "2.9375 bits per weight"),
        ("mul1", torch.tensor(7).int(), "a codebook that ptq does not know"),
    ],
)
def test_damage_is_named(suffix, value, message):
    tensors = encode_exl3(random_trellis(3, 128, 128).weight) | {suffix: value}
    with pytest.raises(PtqError, match=message):
        decode_exl3("layer", {name: tensor for name, tensor in tensors.items() if tensor is not None}, 128, 128)
