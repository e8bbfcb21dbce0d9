"""A checkpoint whose experts are in MXFP4, as gpt-oss is published, read as the unquantized one that it stands for."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ptq.formats.packing import from_fields, unpack
from ptq.formats.scales import scale_codec
from ptq.formats.scheme import MXFP4
from ptq.sources.source import Source, WrappedSource, fingerprint_of
from ptq.util.errors import PtqError

CODES = "_blocks"  # uint8 [experts, out, groups, bytes of a group]
SCALES = "_scales"  # uint8 [experts, out, groups]
GROUP_SIZE = 32


def is_mxfp4(source: Source) -> bool:
    return (source.config.get("quantization_config") or {}).get("quant_method") == "mxfp4"


def _unquantized_header(source: Source, key: str) -> Tensor:
    codes = source.headers[key + CODES]
    scales = source.headers.get(key + SCALES)
    if scales is None or codes.shape != (*scales.shape, GROUP_SIZE // 2) or codes.dim() != 4:
        raise PtqError(f"{key}{CODES} has no scales that fit it. The checkpoint is damaged.")
    experts, rows, groups = scales.shape
    return torch.empty(experts, groups * GROUP_SIZE, rows, dtype=torch.bfloat16, device="meta")


def _dequantize(packed: Tensor, scales: Tensor) -> Tensor:
    """One expert's matrix, [out, in]. bfloat16 holds it exactly."""
    columns = scales.shape[1] * GROUP_SIZE
    codes = from_fields(unpack(packed.flatten(1).view(torch.int32), MXFP4.bits, columns), MXFP4)
    groups = codes.float().unflatten(1, (-1, GROUP_SIZE))
    return (groups * scale_codec(MXFP4).decode(scales, None)[..., None]).flatten(1).bfloat16()


class Mxfp4Source(WrappedSource):
    def __init__(self, inner: Source) -> None:
        super().__init__(inner)
        self.packed = [key.removesuffix(CODES) for key in inner.headers if key.endswith(CODES)]
        self.dropped_keys += tuple(key + SCALES for key in self.packed)
        replaced = {key + suffix for key in self.packed for suffix in (CODES, SCALES)}
        self.headers = {key: header for key, header in inner.headers.items() if key not in replaced}
        self.headers |= {key: _unquantized_header(inner, key) for key in self.packed}
        self.config = {key: value for key, value in inner.config.items() if key != "quantization_config"}
        self.notes += ("The source's MXFP4 experts are dequantized first. At 4 bits, they will hardly shrink.",)

    def stored_size(self, key: str) -> int:
        parts = (key + CODES, key + SCALES) if key in self.packed else (key,)
        return sum(map(self.inner.stored_size, parts))

    def read(self, keys: Iterable[str]) -> dict[str, Tensor]:
        keys = list(keys)
        tensors = self.inner.read(key for key in keys if key not in self.packed)
        for key in filter(self.packed.__contains__, keys):
            stored = self.inner.read([key + CODES, key + SCALES])
            experts = torch.empty(self.headers[key].mT.shape, dtype=torch.bfloat16)
            for expert, packed, scales in zip(experts, stored[key + CODES], stored[key + SCALES], strict=True):
                expert.copy_(_dequantize(packed, scales))
            tensors[key] = experts.mT
        return tensors

    def load_config(self) -> Any:
        config = self.inner.load_config()
        vars(config).pop("quantization_config", None)
        return config

    def fingerprint(self) -> str:
        return fingerprint_of(self.inner.read(self.inner.headers))
