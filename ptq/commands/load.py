"""`ptq.load`"""

from pathlib import Path
from typing import Any

import torch

from ptq.model.opening import open_runnable
from ptq.runtime.runnable import load_for_inference, make_runnable
from ptq.util.devices import choose_device
from ptq.util.dtypes import dtype_name
from ptq.util.progress import note


def load(
    model: str | Path,
    *,
    device: str | torch.device = "auto",
    dtype: str | torch.dtype = "auto",
    backend: str = "auto",
    trust_remote_code: bool = False,
    revision: str | None = None,
) -> Any:
    """A transformers model whose quantized layers run on ptq's kernels, or on their reference without a GPU."""
    chosen_device = choose_device(device)
    runnable = make_runnable(open_runnable(model, trust_remote_code, revision), chosen_device, dtype, backend)
    loaded = load_for_inference(runnable)
    note(
        f"Loaded {model} on {chosen_device} in {dtype_name(loaded.config.dtype)}, with the {runnable.backend} backend."
    )
    return loaded
