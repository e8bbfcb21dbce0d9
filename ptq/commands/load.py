"""`ptq.load`"""

from pathlib import Path
from typing import Any

import torch

from ptq.model.opening import open_runnable
from ptq.runtime.runnable import load_for_inference, make_runnable
from ptq.util.devices import choose_device
from ptq.util.dtypes import dtype_name
from ptq.util.progress import note


def load_model(
    model: str | Path,
    *,
    device: str | torch.device = "auto",
    dtype: str | torch.dtype = "auto",
    backend: str = "auto",
    trust_remote_code: bool = False,
    revision: str | None = None,
    attention: str | None = None,
    for_speed: bool = False,
) -> Any:
    source = open_runnable(model, trust_remote_code, revision)
    runnable = make_runnable(source, choose_device(device), dtype, backend, for_speed=for_speed)
    loaded = load_for_inference(runnable, attention)
    place = f"on {runnable.device} in {dtype_name(loaded.config.dtype)}"
    note(f"Loaded {model} {place}, with the {runnable.backend} backend.")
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
) -> Any:
    """A transformers model whose quantized layers stay packed. PEFT can train and serve a LoRA on it."""
    return load_model(
        model,
        device=device,
        dtype=dtype,
        backend=backend,
        trust_remote_code=trust_remote_code,
        revision=revision,
        attention=attn_implementation,
    )
