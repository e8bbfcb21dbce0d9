"""vLLM's two W4A16 kernels as modules, for gemm.py. Their codes are random, since only the time matters."""

import torch
from torch import Tensor, nn
from vllm import _custom_ops as ops
from vllm.model_executor.layers.quantization.utils import marlin_utils
from vllm.scalar_type import scalar_types

GROUP_SIZE = 128
CODES_PER_WORD = 8
CODE_TYPE = scalar_types.uint4b8


def _random_words(*shape: int) -> Tensor:
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32, device="cuda")


def _random_scales(weight: Tensor) -> Tensor:
    rows, columns = weight.shape
    return weight.new_empty(columns // GROUP_SIZE, rows).uniform_(0.005, 0.01)


class Marlin(nn.Module):
    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.rows, self.columns = weight.shape
        words = _random_words(self.columns // CODES_PER_WORD, self.rows)
        self.codes = nn.Buffer(ops.gptq_marlin_repack(words, size_k=self.columns, size_n=self.rows, num_bits=4))
        self.scales = nn.Buffer(_random_scales(weight))
        self.zeros = marlin_utils.marlin_make_empty(weight.device)
        self.workspace = marlin_utils.marlin_make_workspace_new(weight.device, marlin_utils.MARLIN_MAX_BLOCKS_PER_SM)

    def forward(self, x: Tensor) -> Tensor:
        return marlin_utils.apply_gptq_marlin_linear(
            x,
            self.codes,
            self.scales,
            self.zeros,
            workspace=self.workspace,
            wtype=CODE_TYPE,
            input_size_per_partition=self.columns,
            output_size_per_partition=self.rows,
        )


class Machete(nn.Module):
    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        rows, columns = weight.shape
        words = _random_words(rows, columns // CODES_PER_WORD).T
        self.codes = nn.Buffer(ops.machete_prepack_B(words, weight.dtype, CODE_TYPE, group_scales_type=weight.dtype))
        self.scales = nn.Buffer(_random_scales(weight))

    def forward(self, x: Tensor) -> Tensor:
        return ops.machete_mm(x, self.codes, CODE_TYPE, b_group_scales=self.scales, b_group_size=GROUP_SIZE)
