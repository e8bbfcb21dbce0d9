"""GGUF's blocks, against the gguf package's own dequantizer."""

import gguf
import pytest
import torch

from ptq.formats.gguf_blocks import dequantize_blocks, map_rows, pack_blocks, scale_blocks, stored_values
from ptq.formats.gguf_types import GGUF_TYPES
from ptq.formats.grid import QuantSpec
from ptq.formats.scales import scale_codec
from ptq.methods.rounding import RoundingConfig
from ptq.pipeline.problems import Problem
from ptq.pipeline.stage import round_stage
from ptq.util.messages import PtqError
from tests.tiny import gap

BLOCK_TYPES = {name: kind for name, kind in GGUF_TYPES.items() if not kind.grid.element.is_half}
each_type = pytest.mark.parametrize("kind", BLOCK_TYPES.values(), ids=BLOCK_TYPES)
RTN, GPTQ, REFINED = RoundingConfig(), RoundingConfig(gptq=True), RoundingConfig(gptq=True, refine=True)


def by_gguf(blocks, kind):
    return torch.from_numpy(gguf.dequantize(blocks.numpy(), gguf.GGMLQuantizationType[kind.name.upper()]))


def solve(weight, hessian, kind, config, calibrator="mse"):
    grid = kind.grid
    spec = QuantSpec(grid, scale_codec(grid.element), grid.symmetric and grid.element.bits < 8, calibrator, 99.0)
    (rounded,) = round_stage([Problem([weight], hessian)], spec, config, weights_at_once=2**20)
    return rounded


def correlated_hessian(columns):
    x = torch.randn(600, 40) @ torch.randn(40, columns) + torch.randn(600, columns)
    return x.T @ x


@each_type
@pytest.mark.filterwarnings("ignore:invalid value")
def test_any_bytes_are_read_as_gguf_reads_them(kind):
    ggml_type = gguf.GGMLQuantizationType[kind.name.upper()]
    assert gguf.GGML_QUANT_SIZES[ggml_type] == (kind.block_size, kind.block_bytes)
    blocks = torch.randint(256, (50, 3 * kind.block_bytes), dtype=torch.uint8)
    torch.testing.assert_close(dequantize_blocks(blocks, kind), by_gguf(blocks, kind), rtol=0, atol=0, equal_nan=True)


@each_type
@pytest.mark.parametrize(
    ("config", "calibrator"), [(RTN, "mse"), (RTN, "minmax"), (GPTQ, "percentile"), (REFINED, "mse")], ids=str
)
def test_what_the_solver_chose_is_what_gguf_reads(kind, config, calibrator):
    weight = torch.randn(24, 512) * torch.logspace(-7, 2, 24)[:, None] * torch.randn(32).exp().repeat_interleave(16)
    weight[0] = 0
    weight[-2].abs_()
    weight[-3] = -weight[-3].abs()
    weight[-4, :300] = 0
    solved = solve(weight, correlated_hessian(512), kind, config, calibrator).weight
    stored = by_gguf(pack_blocks(solved), kind)
    assert stored.equal(stored_values(solved))
    # A zero point stands for each offset in the solver, which costs float32's last bits.
    error = (stored - solved.dequantize()).abs()
    assert (error <= 1e-6 * stored.abs().amax(1, keepdim=True) + 1e-7).all()
    assert gap(stored, weight) < min(0.7, 2 ** (1.5 - kind.grid.element.bits)) + 0.1 * (calibrator == "percentile")


@each_type
def test_each_step_of_the_solver_gains_on_each_type(kind):
    weight, hessian = torch.randn(32, 256), correlated_hessian(256)
    steps = [(RTN, "minmax")] * (not kind.grid.element.has_codebook) + [(RTN, "mse"), (GPTQ, "mse"), (REFINED, "mse")]
    errors = [solve(weight, hessian, kind, *step).error for step in steps]
    assert errors == sorted(set(errors), reverse=True)


@each_type
def test_scaling_blocks_changes_only_their_size(kind):
    blocks = pack_blocks(solve(torch.randn(6, 512), torch.ones(512), kind, RTN).weight)
    factors = 2.0 ** torch.randint(-2, 3, (blocks.numel() // kind.block_bytes, 1))
    expected = by_gguf(blocks, kind).view(len(factors), -1) * factors
    torch.testing.assert_close(
        by_gguf(scale_blocks(blocks, kind, factors), kind).view_as(expected), expected, rtol=1e-3, atol=1e-3
    )


@each_type
@pytest.mark.parametrize("config", [RTN, GPTQ, REFINED], ids=["rtn", "gptq", "refined"])
def test_a_lone_huge_weight_survives(kind, config):
    """Some models have a few such weights, which read a huge input. To clip one ruins the model."""
    weight = 0.02 * torch.randn(32, 512)
    weight[:, 77] = torch.logspace(-0.5, 1.5, 32) * (-1) ** torch.arange(32)

    def share_kept(input_size):
        sizes = torch.ones(512).index_fill(0, torch.tensor(77), input_size)
        solved = solve(weight, correlated_hessian(512) * sizes * sizes[:, None], kind, config).weight
        return by_gguf(pack_blocks(solved), kind)[:, 77] / weight[:, 77]

    assert (share_kept(30) - 1).abs().max() < 0.1
    # A codebook has no zero, so the errors of the weight's small neighbours hold its scale down.
    assert share_kept(1).min() > 0.3


@pytest.mark.parametrize(("name", "dtype"), [("f16", torch.float16), ("bf16", torch.bfloat16)])
@pytest.mark.parametrize("config", [RTN, REFINED], ids=["rtn", "refined"])
def test_sixteen_bits_are_a_plain_cast(name, dtype, config):
    weight = torch.randn(8, 100) * torch.logspace(-9, 3, 8)[:, None]
    blocks = pack_blocks(solve(weight, correlated_hessian(100), GGUF_TYPES[name], config).weight)
    assert by_gguf(blocks, GGUF_TYPES[name]).equal(weight.to(dtype).float())
    assert dequantize_blocks(blocks, GGUF_TYPES[name]).equal(weight.to(dtype).float())


def test_a_weight_that_float16_cannot_hold_is_refused():
    with pytest.raises(PtqError, match="Use bf16"):
        solve(torch.full((2, 32), 1e5), torch.ones(32), GGUF_TYPES["f16"], RTN)


@each_type
def test_weights_that_are_packed_together_get_their_own_blocks(kind, monkeypatch):
    monkeypatch.setattr("ptq.formats.gguf_blocks.WEIGHTS_AT_ONCE", 4 * 256)
    weights = [solve(torch.randn(rows, 256), torch.ones(256), kind, RTN).weight for rows in (2, 2, 2, 5, 1, 1)]
    for blocks, weight in zip(map_rows(pack_blocks, weights), weights, strict=True):
        torch.testing.assert_close(by_gguf(blocks, kind), weight.dequantize())
