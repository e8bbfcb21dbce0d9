"""The model that samples text: the original, or a copy rounded to fewer bits where that alone fits or is quick.

Every choice depends on the device's total memory and the limit, never on what is free, so the text repeats.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ptq.formats.grid import QuantizedLayer, minmax_qparams, quantize_matrix
from ptq.formats.scales import scale_codec
from ptq.formats.scheme import ELEMENTS, Grid, Scheme, weight_count
from ptq.kernels.cpu import reorder_linears
from ptq.kernels.gpu import has_kernels
from ptq.kernels.linear import ReferenceLinear
from ptq.model.architecture import parameter_count
from ptq.model.attention import use_quicker_attention
from ptq.model.linears import block_linears, expert_owners, names_under
from ptq.model.loader import load_outside_blocks, prefetch_blocks
from ptq.model.skeleton import Skeleton, build_skeleton
from ptq.runtime.decoding import cache_bytes_per_sequence
from ptq.runtime.fusion import move_to_cpu_kernels, move_to_kernels
from ptq.util.devices import CPU, fastest_dtype, free_memory, total_memory
from ptq.util.messages import PtqError
from ptq.util.numbers import format_memory

ROUNDED_BITS = (8, 4)
GROUP_SIZE = 32
MAX_MODEL_SHARE = 0.8  # of the memory
# Of the memory that the model leaves. A host has other programs to run, and gains less from a large batch.
CACHE_SHARE = {"cuda": 0.6, "cpu": 0.25}
BYTES_PER_LOGIT = 16  # four float32 copies, while a token is drawn
OTHER_TEXT = "Pass text instead, such as --dataset allenai/c4,config=en."


class SamplerModel:
    def __init__(self, skeleton: Skeleton, device: torch.device, memory_limit: int | None) -> None:
        """Loads nothing yet."""
        self.skeleton = skeleton
        self.device = device
        self.dtype = fastest_dtype(skeleton.stored_dtype, device)
        self.memory = min(total_memory(device), memory_limit or total_memory(device))
        self.shapes = {name: shape for name, shape in block_linears(skeleton).items() if shape[1] % GROUP_SIZE == 0}
        self.can_use_kernels = has_kernels(device) and self.dtype != torch.float32
        # Dense experts are launched one by one, which at a few tokens each is many times slower than the grouped GEMM.
        experts = expert_owners(skeleton).keys()
        packs_experts = self.can_use_kernels and experts and experts <= self.shapes.keys()
        self.bits = None
        if packs_experts or not self.fits(None):
            self.bits = next(filter(self.fits, ROUNDED_BITS), ROUNDED_BITS[-1])

    def size(self, bits: int | None) -> int:
        size = parameter_count(self.skeleton.model) * self.dtype.itemsize
        if bits is None:
            return size
        rounded = weight_count(self.shapes)
        return size - rounded * self.dtype.itemsize + rounded * bits // 8 + rounded // GROUP_SIZE * self.dtype.itemsize

    def fits(self, bits: int | None) -> bool:
        return self.size(bits) <= MAX_MODEL_SHARE * self.memory

    @property
    def obstacle(self) -> str | None:
        if self.fits(self.bits):
            return None
        return (
            f"Even in {self.bits} bits the model takes {format_memory(self.size(self.bits))}, too much of "
            f"{format_memory(self.memory)} on {self.device} to sample its own text. {OTHER_TEXT}"
        )

    def notes(self) -> list[str]:
        if self.obstacle:
            return [self.obstacle]
        if not self.bits:
            return []
        reason = "Experts run faster packed" if self.fits(None) else f"The model does not fit {self.device} whole"
        return [f"{reason}, so the text is sampled from a copy in {self.bits} bits."]

    def _round_(self, block: nn.Module, layers: list[str]) -> None:
        grid = Grid(ELEMENTS[f"int{self.bits}"], "group", GROUP_SIZE)
        for name in layers:
            linear: Any = block.get_submodule(name)
            weight = linear.weight.float()
            scales, _ = minmax_qparams(weight, grid, scale_codec(grid.element, self.dtype))
            layer = QuantizedLayer(Scheme(grid), quantize_matrix(weight, grid, scales.to(self.dtype), None))
            block.set_submodule(name, ReferenceLinear(layer, linear.bias, self.dtype))

    def _check_free(self, needed: int, already_taken: int = 0) -> None:
        free = free_memory(self.device) + already_taken
        if needed > free:
            raise PtqError(
                f"Sampling its own text needs {format_memory(needed)} on {self.device}, which has only "
                f"{format_memory(free)} free. Free it, or give --max-memory what is free. Or: {OTHER_TEXT}"
            )

    def load(self) -> Any:
        if self.obstacle:
            raise PtqError(self.obstacle)
        self._check_free(self.size(self.bits))
        skeleton = build_skeleton(self.skeleton.source, self.dtype, as_language_model=True)
        skeleton = replace(skeleton, kept=self.skeleton.kept)
        layers = block_linears(skeleton)  # a classifier's own skeleton may name them otherwise
        layers = {name: shape for name, shape in layers.items() if shape[1] % GROUP_SIZE == 0}
        load_outside_blocks(skeleton, self.device)
        for index, block in enumerate(prefetch_blocks(skeleton, self.device)):
            if self.bits:
                self._round_(block, names_under(skeleton.prefix(index), layers))
            skeleton.set_block(index, block)
        if self.bits and self.can_use_kernels:
            move_to_kernels(skeleton.model)
        elif self.bits and self.device.type == "cpu":
            move_to_cpu_kernels(skeleton.model)
        elif self.device == CPU:
            reorder_linears(skeleton.model, layers)
        use_quicker_attention(skeleton.model)
        return skeleton.model

    def batch_size(self, model: Any, count: int, seq_len: int) -> int:
        """The most of `count` sequences that the loaded model can write at once."""
        model_bytes = self.size(self.bits)
        sequence_bytes = cache_bytes_per_sequence(model, seq_len)
        sequence_bytes += BYTES_PER_LOGIT * self.skeleton.text_config.vocab_size
        room = int(CACHE_SHARE[self.device.type] * (self.memory - model_bytes))
        size = min(count, max(1, room // sequence_bytes))
        self._check_free(model_bytes + size * sequence_bytes, already_taken=model_bytes)
        return size
