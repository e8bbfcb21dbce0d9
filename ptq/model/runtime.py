"""A whole model for inference, with its weights still packed."""

from pathlib import Path
from typing import Any, NoReturn

import torch

from ptq.errors import PtqError
from ptq.model.fp8_source import widened
from ptq.model.fusion import move_to_kernels
from ptq.model.loader import load_generation_config, load_whole
from ptq.model.placement import choose_backend, choose_device, dtype_name, inference_dtype, requested_dtype
from ptq.model.skeleton import Skeleton, build_skeleton, load_config, stored_dtype
from ptq.model.source import Source, open_source
from ptq.progress import note


def prepare(
    source: Source, device: torch.device, dtype: str | torch.dtype, backend: str, trust_remote_code: bool
) -> tuple[Skeleton, str]:
    """The skeleton in the dtype to run in, and the back end: "dense" for a model that is not quantized."""
    if (source.config.get("quantization_config") or {}).get("quant_method") == "fp8":
        source = widened(source)  # DeepSeek's layout, which no kernel of ours reads
    config, wanted = load_config(source, trust_remote_code), requested_dtype(dtype)
    if getattr(config, "quantization_config", None):
        backend = choose_backend(backend, device, wanted)
    elif backend == "cuda":
        raise PtqError(f"{source.name} is not quantized, so no kernel of ptq would run. Leave --backend out.")
    else:
        backend = "dense"
    wanted = wanted or inference_dtype(stored_dtype(source, config), device, backend == "cuda")
    return build_skeleton(source, wanted, trust_remote_code), backend


def _refuse_to_save(*_: Any, **__: Any) -> NoReturn:
    raise PtqError("A loaded model's weights are in the kernels' private layout. Copy its folder instead.")


def load(
    model: str | Path,
    *,
    device: str | torch.device = "auto",
    dtype: str | torch.dtype = "auto",
    backend: str = "auto",
    trust_remote_code: bool = False,
) -> Any:
    """A transformers model whose quantized layers run on ptq's kernels, or on their reference without a GPU."""
    place = choose_device(device)
    skeleton, backend = prepare(open_source(model), place, dtype, backend, trust_remote_code)
    loaded = load_whole(skeleton, place)
    if backend == "cuda":
        move_to_kernels(loaded)
    load_generation_config(skeleton)
    loaded.save_pretrained = _refuse_to_save
    note(f"Loaded {model} on {place} in {dtype_name(loaded.config.dtype)}, with the {backend} back end.")
    return loaded
