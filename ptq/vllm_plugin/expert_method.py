"""vLLM's experts, on ptq's kernels. vLLM routes the tokens, and adds up the ranks' outputs."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import gelu, relu, silu
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase

from ptq.export.plugin_rules import expert_split_obstacle, split_unit
from ptq.model.experts import Activate, Experts, gated
from ptq.runtime.fusion import pack_experts
from ptq.util.devices import CPU
from ptq.util.messages import PtqError
from ptq.util.numbers import ceil_div
from ptq.vllm_plugin.shares import Share, Storage, checked_device

GATE, UP, DOWN = "w1", "w3", "w2"  # vLLM's names. Experts without a gate have only the first and the last.
ACTIVATIONS: dict[str, Activate] = {
    "silu": partial(gated, silu),
    "gelu": partial(gated, gelu),
    "gelu_tanh": partial(gated, partial(gelu, approximate="tanh")),
    "relu2_no_mul": lambda x: relu(x).square(),
}


def _obstacle(layer: Any, storage: Storage) -> str | None:
    config = layer.moe_config
    parallel = config.moe_parallel_config
    if parallel.use_ep or parallel.dp_size > 1:
        return "ptq splits experts only by tensor parallelism"
    if config.has_bias:
        return "they have biases"
    if layer.activation.value not in ACTIVATIONS or layer.swiglu_limit is not None:
        return f"ptq lacks this form of their activation, {layer.activation.value}"
    return expert_split_obstacle(storage.scheme, config.intermediate_size, config.tp_size)


def _own_channels(size: int, unit: int, rank: int, ranks: int) -> range:
    """Only the sum over the ranks is seen outside the layer, so they may get unequal parts."""
    units = ceil_div(size, unit)
    return range(units * rank // ranks * unit, min(size, units * (rank + 1) // ranks * unit))


class ExpertMethod(FusedMoEMethodBase):
    """Each layer has one of its own."""

    def __init__(self, moe: Any, storage: Storage) -> None:
        super().__init__(moe)
        self.storage = storage

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: Any,
    ) -> None:
        if obstacle := _obstacle(layer, self.storage):
            raise PtqError(f"{layer.layer_name} cannot run on ptq's kernels in vLLM: {obstacle}.")
        self.device = checked_device(params_dtype)
        moe = self.moe
        inner = _own_channels(moe.intermediate_size, split_unit(self.storage.scheme), moe.tp_rank, moe.tp_size)
        outer = range(hidden_size)
        channels = dict.fromkeys((GATE, UP) if moe.is_act_and_mul else (GATE,), (inner, outer)) | {DOWN: (outer, inner)}
        self.shares = [
            {name: Share(f"{layer.layer_name}.{index}.{name}", self.storage, *own) for name, own in channels.items()}
            for index in range(num_experts)
        ]
        for prefix in ("w13_", "w2_"):
            self.storage.add_inlets(layer, prefix, params_dtype, self._load)

    def _load(
        self, param: Any, loaded_weight: Tensor, weight_name: str, shard_id: str, expert_id: int, **_: Any
    ) -> bool:
        self.shares[expert_id][shard_id].take(param.suffix, loaded_weight, self.device)
        return True

    def process_weights_after_loading(self, layer: Any) -> None:
        experts = Experts(len(self.shares), {}, layer.params_dtype, ACTIVATIONS[layer.activation.value])
        experts.weighs_inputs = layer.apply_router_weight_on_input
        for expert, shares in zip(experts, self.shares, strict=True):
            for name, share in shares.items():
                expert.add_module(name, share.to_module(layer.params_dtype))
        layer.packed = experts if self.device == CPU else pack_experts(experts)
        if self.device != CPU and layer.packed is experts:  # one by one, they would wait for the host in a CUDA graph
            raise PtqError(f"In vLLM, each projection of {layer.layer_name} needs the same bits in all experts.")

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        """It is for vLLM's own kernels."""

    def apply(self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **_shared_experts: Any) -> Tensor:
        return layer.packed(x, topk_ids.long(), topk_weights.to(x.dtype))
