"""GGUF's blocks, against the gguf package's own dequantizer."""

import gguf
import pytest
import torch

from ptq.formats.gguf_blocks import dequantize_blocks, pack_blocks, stored_values
from ptq.formats.gguf_types import GGUF_TYPES
from ptq.formats.grid import QuantSpec
from ptq.formats.scales import scale_codec
from ptq.methods.rounding import RoundingConfig
from ptq.pipeline.stage import Problem, round_stage
from tests.tiny import gap

each_type = pytest.mark.parametrize("kind", GGUF_TYPES.values(), ids=GGUF_TYPES)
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
    assert gap(stored, weight) < 2 ** (1.5 - kind.grid.element.bits) + 0.1 * (calibrator == "percentile")


@each_type
def test_each_step_of_the_solver_gains_on_each_type(kind):
    weight, hessian = torch.randn(32, 256), correlated_hessian(256)
    steps = [(RTN, "minmax"), (RTN, "mse"), (GPTQ, "mse"), (REFINED, "mse")]
    errors = [solve(weight, hessian, kind, *step).error for step in steps]
    assert errors == sorted(set(errors), reverse=True)
