"""Plain weights under a config that still speaks of bitsandbytes, as a merged QLoRA leaves them."""

from typing import Any

from ptq.sources.source import Source, WrappedSource


def has_stale_quantization(source: Source) -> bool:
    settings = source.config.get("quantization_config") or {}
    is_bitsandbytes = settings.get("quant_method") == "bitsandbytes" or {"load_in_4bit", "load_in_8bit"} & set(settings)
    has_codes = any(header.element_size() == 1 for key, header in source.headers.items() if "weight" in key)
    return bool(is_bitsandbytes) and not has_codes


class WithoutStaleQuantization(WrappedSource):
    def __init__(self, inner: Source) -> None:
        super().__init__(inner)
        self.config = {key: value for key, value in inner.config.items() if key != "quantization_config"}
        self.notes += ("The config speaks of bitsandbytes, but the weights are not quantized, so that is left out.",)

    def load_config(self) -> Any:
        config = self.inner.load_config()
        del config.quantization_config
        return config
