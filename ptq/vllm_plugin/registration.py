"""vLLM runs this in each of its processes, whatever it serves. So the rest is imported only once it is asked for."""

from typing import Any

import vllm
from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS, register_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from ptq.util.messages import PtqError
from ptq.vllm_plugin import EXL3, FLAG

INTEGERS = "compressed-tensors"
OLDEST_VLLM = (0, 35)


class Chooser(QuantizationConfig):
    """Never made itself: it leads to the config of the checkpoint's format."""

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, hf_config: Any = None
    ) -> str | None:
        return FLAG if user_quant == FLAG else None

    @staticmethod
    def get_config_filenames() -> list[str]:
        raise PtqError("--quantization ptq takes a checkpoint that is already quantized. Run `ptq quantize` first.")

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> QuantizationConfig:
        method = config.get("quant_method")
        if method not in (EXL3, INTEGERS):
            raise PtqError(f"In vLLM, ptq serves EXL3 and compressed-tensors, and this checkpoint is {method!r}.")
        if vllm.__version_tuple__[:2] < OLDEST_VLLM:
            raise PtqError(f"ptq needs vLLM {OLDEST_VLLM[0]}.{OLDEST_VLLM[1]} or later, not {vllm.__version__}.")
        try:
            from ptq.vllm_plugin.served_formats import Exl3Config, IntegerConfig
        except ImportError as error:
            raise PtqError(f"ptq does not fit vLLM {vllm.__version__} ({error}). Upgrade ptq.") from error
        return Exl3Config() if method == EXL3 else IntegerConfig.from_config(config)


def register() -> None:
    """A name that is taken stays so, and a plugin that comes later takes it over."""
    for name in (FLAG, EXL3):
        if name not in QUANTIZATION_METHODS:
            register_quantization_config(name)(Chooser)
