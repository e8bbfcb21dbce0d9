"""A checkpoint with the device, dtype and backend that it will run on."""

from dataclasses import dataclass
from typing import Any, NoReturn

import torch

from ptq.kernels.gpu import kernel_obstacle, slow_gpu_notes
from ptq.kernels.linear import KernelLinear, ReferenceLinear
from ptq.model.architecture import position_limit, stored_dtype
from ptq.model.loader import load_whole_model
from ptq.model.skeleton import Skeleton, build_skeleton
from ptq.runtime.fusion import move_to_kernels
from ptq.sources.source import Source
from ptq.util.dtypes import dtype_name, inference_dtype, requested_dtype
from ptq.util.errors import PtqError
from ptq.util.progress import note


@dataclass(frozen=True)
class Runnable:
    skeleton: Skeleton
    backend: str  # "cuda" or "reference"; "dense" for a model that is not quantized
    device: torch.device


def _choose_backend(request: str, device: torch.device, dtype: torch.dtype | None) -> str:
    if request not in ("auto", "cuda", "reference"):
        raise PtqError(f"The backend must be auto, cuda or reference, not {request!r}.")
    if request == "reference":
        return "reference"
    obstacle = kernel_obstacle(device)
    if not obstacle and dtype == torch.float32:
        obstacle = "The cuda backend needs float16 or bfloat16, and the dtype is float32."
    if not obstacle:
        return "cuda"
    if request == "cuda":
        raise PtqError(f"{obstacle} Use --backend reference.")
    for message in slow_gpu_notes(device):
        note(message)
    return "reference"


def make_runnable(source: Source, device: torch.device, dtype: str | torch.dtype, backend: str = "auto") -> Runnable:
    """No weight is read yet."""
    compute_dtype = requested_dtype(dtype)
    if getattr(source.load_config(), "quantization_config", None):
        backend = _choose_backend(backend, device, compute_dtype)
    elif backend == "cuda":
        raise PtqError(f"{source.name} is not quantized, so no kernel of ptq would run. Leave --backend out.")
    else:
        backend = "dense"
    if compute_dtype is None:
        compute_dtype = inference_dtype(stored_dtype(source), device, on_kernels=backend == "cuda")
    return Runnable(build_skeleton(source, compute_dtype), backend, device)


def _refuse_to_save(*_: Any, **__: Any) -> NoReturn:
    raise PtqError("A loaded model's weights are in the kernels' private layout. Copy its folder instead.")


def load_for_inference(runnable: Runnable) -> Any:
    """The whole transformers model, with its weights still packed."""
    model = load_whole_model(runnable.skeleton, runnable.device)
    if runnable.backend == "cuda":
        move_to_kernels(model)
    if generation_config := runnable.skeleton.source.load_generation_config():
        model.generation_config = generation_config
    model.save_pretrained = _refuse_to_save
    if runnable.backend != "dense":
        model.ptq_source = runnable.skeleton.source  # from which ptq.perplexity streams it
    return model


def describe_placement(model: Any) -> dict[str, str]:
    backends = (module.backend for module in model.modules() if isinstance(module, ReferenceLinear | KernelLinear))
    return {"backend": next(backends, "dense"), "device": str(model.device), "dtype": dtype_name(model.config.dtype)}


def check_writes_text(model: Any) -> None:
    if not model.can_generate():
        raise PtqError(f"{type(model).__name__} has no language-model head, so it predicts no tokens.")


def check_total_length(model: Any, tokens: int) -> None:
    limit = position_limit(model)
    if limit and tokens > limit:
        raise PtqError(
            f"The prompt and the new tokens come to {tokens}, over the model's limit of {limit}. Ask for fewer."
        )
