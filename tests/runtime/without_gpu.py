"""The CUDA backend's layer, with its contract kept in plain torch."""

import torch

from ptq.kernels import reference
from ptq.kernels.layout import stack_rows
from ptq.kernels.linear import KernelLinear
from ptq.model.loader import load_whole_model
from ptq.model.opening import open_runnable
from ptq.model.skeleton import build_skeleton
from ptq.runtime import fusion
from ptq.sources.model_ref import ModelRef


class WithoutGpu(KernelLinear):
    def __init__(self, stacks, bias, dtype, interleave):
        super().__init__(stacks, bias, dtype, interleave)
        self.stacks = stacks
        self.interleave = interleave

    def dequantize(self, dtype, expert=0):
        return stack_rows([layer.weight.dequantize(dtype) for layer in self.stacks[expert]], self.interleave)

    def multiply(self, x, ends=None):
        parts = [x] if ends is None else x.tensor_split(ends[:-1].tolist())
        outputs = []
        for part, stack in zip(parts, self.stacks, strict=True):
            outputs.append(stack_rows([reference.linear(part, layer, None).T for layer in stack], self.interleave).T)
        return torch.cat(outputs) + (0 if self.bias is None else self.bias)

    def gated(self, x):
        out = self.multiply(x.detach().flatten(0, -2)).unflatten(0, x.shape[:-1])
        return torch.nn.functional.silu(out[..., ::2]) * out[..., 1::2]


def use_pretend_kernels(monkeypatch):
    monkeypatch.setattr(fusion, "KernelLinear", WithoutGpu)


def load_unfused(folder):
    return load_whole_model(build_skeleton(open_runnable(ModelRef(folder)), torch.float32), torch.device("cpu"))
