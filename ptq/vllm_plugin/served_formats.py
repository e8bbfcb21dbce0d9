"""For each format, which of vLLM's layers are quantized, and to what."""

from typing import Any

import torch
from torch import nn
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import CompressedTensorsConfig
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.transformers_utils.config import get_safetensors_params_metadata

from ptq.export.plugin_rules import integer_obstacle, trellis_obstacle
from ptq.formats.compressed_config import check_config, decode_group
from ptq.formats.exl3_layer import METHOD, RINGS
from ptq.formats.scheme import Scheme
from ptq.kernels.gpu import OLDEST_CAPABILITY
from ptq.util.messages import PtqError
from ptq.vllm_plugin.expert_method import ExpertMethod
from ptq.vllm_plugin.linear_method import LinearMethod
from ptq.vllm_plugin.shares import Storage

MIN_CAPABILITY = 10 * OLDEST_CAPABILITY[0] + OLDEST_CAPABILITY[1]


class Exl3Config(QuantizationConfig):
    """Its config.json names no layers, so the weight files' headers are read for them."""

    def __init__(self) -> None:
        super().__init__()
        self.rings: set[str] = set()  # their keys

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Exl3Config":
        return cls()

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def get_min_capability(cls) -> int:
        return MIN_CAPABILITY

    def get_name(self) -> str:
        return METHOD

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    def maybe_update_config(self, model_name: str, hf_config: Any = None, revision: str | None = None) -> None:
        if obstacle := trellis_obstacle(hf_config.get_text_config().model_type):
            raise PtqError(f"vLLM cannot serve {model_name}: {obstacle}. Use ptq.load.")
        keys = get_safetensors_params_metadata(model_name, revision=revision)
        self.rings = {key for key in keys if key.endswith(f".{RINGS}")}

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        self.rings = set(hf_to_vllm_mapper.apply_list(list(self.rings)))

    def _stored_layers(self, prefix: str) -> list[str]:
        """Those that vLLM fuses into this one."""
        parent, dot, name = prefix.rpartition(".")
        if f"{prefix}.{RINGS}" in self.rings:
            return [prefix]
        return [parent + dot + part for part in self.packed_modules_mapping.get(name, [name])]

    def get_quant_method(self, layer: nn.Module, prefix: str) -> Any:
        if isinstance(layer, RoutedExperts):
            is_quantized = any(key.startswith(f"{prefix}.") for key in self.rings)
            return ExpertMethod(layer.moe_config, Storage()) if is_quantized else None
        if not isinstance(layer, LinearBase | ParallelLMHead):
            return None
        are_quantized = [f"{name}.{RINGS}" in self.rings for name in self._stored_layers(prefix)]
        if any(are_quantized):
            return LinearMethod(Storage(has_floats=not all(are_quantized)))
        return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None


class IntegerConfig(CompressedTensorsConfig):
    """vLLM's own class matches the layers' names, and keeps the embeddings and the KV cache."""

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "IntegerConfig":
        check_config(config)
        for name, group in config["config_groups"].items():
            if group.get("weights") and (obstacle := integer_obstacle(decode_group(group, name))):
                raise PtqError(f"Leave --quantization ptq out: {obstacle}.")
        return super().from_config(config)

    @classmethod
    def get_min_capability(cls) -> int:
        return MIN_CAPABILITY

    def _scheme(self, layer: nn.Module, name: str) -> Scheme | None:
        group = self.get_scheme_dict(layer, name)
        return decode_group({"weights": group["weights"].model_dump(mode="json")}, name) if group else None

    def _expert_scheme(self, layer: Any, prefix: str) -> Scheme | None:
        self._add_fused_moe_to_target_scheme_map()
        names = filter(None, (layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name, layer.ckpt_down_proj_name))
        scheme, *others = {self._scheme(layer, f"{prefix}.0.{name}") for name in names}
        if others:
            raise PtqError(f"In vLLM, all projections of {prefix} need one scheme. Use ptq.load.")
        return scheme

    def get_quant_method(self, layer: nn.Module, prefix: str) -> Any:
        if isinstance(layer, RoutedExperts) and (scheme := self._expert_scheme(layer, prefix)):
            return ExpertMethod(layer.moe_config, Storage(scheme))
        if isinstance(layer, LinearBase | ParallelLMHead) and (scheme := self._scheme(layer, prefix)):
            return LinearMethod(Storage(scheme))
        return super().get_quant_method(layer, prefix)
