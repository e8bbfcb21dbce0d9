"""What would stop vLLM from serving a compressed-tensors checkpoint. The rules follow its source as of 0.35."""

import torch

from ptq.export.shards import Schemes
from ptq.formats.scheme import Scheme
from ptq.model.linears import Shapes, expert_owners
from ptq.model.skeleton import Skeleton


def _layer_obstacle(scheme: Scheme, shape: tuple[int, int], is_expert: bool, dtype: torch.dtype) -> str | None:
    grid = scheme.weights
    rows, columns = shape
    if grid.element.is_fp8:
        if grid.granularity == "group" or grid.group_size not in (None, 128):
            return "it takes FP8 per tensor, per channel or in 128x128 blocks"
        if grid.group_size and (scheme.static or columns % 128):
            return "its FP8 blocks need dynamic activations, and input sizes that 128 divides"
    elif scheme.is_w8a8:
        if grid.group_size or (is_expert and scheme.static):
            return "it takes W8A8 INT8 per channel or tensor, and for experts only with dynamic activations"
    elif scheme.activations and scheme.activations.element.is_fp8:
        if grid.group_size != 128 or dtype != torch.bfloat16 or rows % 128:
            return "its W4A8 with FP8 needs bfloat16, groups of 128, and layer sizes that 128 divides"
    elif not grid.element.is_fp4 and grid.group_size not in (None, 32, 64, 128):
        return "its kernels take groups of 32, 64 or 128, or whole channels"
    return None


def vllm_obstacle(skeleton: Skeleton, schemes: Schemes, shapes: Shapes) -> str | None:
    if any(f"{name}.weight" in skeleton.transposed for name in schemes):
        return "it expects Conv1D layers transposed"
    experts = expert_owners(skeleton)
    for name, scheme in schemes.items():
        if obstacle := _layer_obstacle(scheme, shapes[name], name in experts, skeleton.stored_dtype):
            return obstacle
    return None
