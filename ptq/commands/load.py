"""`ptq.load`"""

from pathlib import Path
from typing import Any

import torch

from ptq.model.opening import check_base_is_used, open_runnable
from ptq.runtime.runnable import load_for_inference, make_runnable
from ptq.sources.source import ModelRef, Source
from ptq.util.devices import choose_device
from ptq.util.dtypes import dtype_name
from ptq.util.progress import note


def load_model(
    source: Source,
    *,
    device: str | torch.device = "auto",
    dtype: str | torch.dtype = "auto",
    backend: str = "auto",
    attention: str | None = None,
    for_speed: bool = False,
) -> Any:
    runnable = make_runnable(source, choose_device(device), dtype, backend, for_speed=for_speed)
    loaded = load_for_inference(runnable, attention)
    place = f"on {runnable.device} in {dtype_name(loaded.config.dtype)}"
    note(f"Loaded {source.name} {place}, with the {runnable.backend} backend.")
    return loaded


def load(
    model: str | Path,
    *,
    device: str | torch.device = "auto",
    dtype: str | torch.dtype = "auto",
    backend: str = "auto",
    trust_remote_code: bool = False,
    revision: str | None = None,
    attn_implementation: str | None = None,
    base: str | Path | None = None,
) -> Any:
    """A transformers model whose quantized layers stay packed. PEFT can train and serve a LoRA on it."""
    ref = ModelRef(model, revision, trust_remote_code, base=base)
    source = open_runnable(ref)
    check_base_is_used(ref, source)
    return load_model(source, device=device, dtype=dtype, backend=backend, attention=attn_implementation)
