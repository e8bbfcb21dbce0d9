"""A checkpoint with the device, dtype and backend that it will run on."""

from dataclasses import dataclass
from typing import Any, NoReturn

import torch

from ptq.kernels.gpu import kernel_obstacle, slow_gpu_notes
from ptq.model.architecture import position_limit, stored_dtype
from ptq.model.attention import WRAPPED, intercept_attention, is_intercepted
from ptq.model.loader import load_whole_model
from ptq.model.model_class import is_decoder
from ptq.model.skeleton import Skeleton, build_skeleton
from ptq.runtime.fusion import PackedLinear, move_to_cpu_kernels, move_to_kernels, reference_layers
from ptq.sources.source import Source
from ptq.util.devices import dtype_name, fastest_dtype, inference_dtype, requested_dtype
from ptq.util.messages import PtqError, first_line, note


@dataclass(frozen=True)
class Runnable:
    skeleton: Skeleton
    backend: str  # "cuda", "cpu" or "reference"; "dense" for a model that is not quantized
    device: torch.device


def _choose_backend(request: str, device: torch.device, dtype: torch.dtype | None) -> str:
    if request not in ("auto", "cuda", "cpu", "reference"):
        raise PtqError(f"The backend must be auto, cuda, cpu or reference, not {request!r}.")
    if request == "reference":
        return "reference"
    if device.type == "cpu" and request != "cuda":
        return "cpu"
    if request == "cpu":
        raise PtqError(f"The cpu backend cannot run on {device}. Add --device cpu.")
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


def scoring_dtype(source: Source, device: torch.device, on_kernels: bool) -> torch.dtype:
    stored = stored_dtype(source)
    dtype = inference_dtype(stored, device, on_kernels)
    may_overflow = dtype == torch.float16 != stored and source.load_config().is_encoder_decoder  # as T5 does
    return torch.bfloat16 if may_overflow else dtype


def make_runnable(
    source: Source, device: torch.device, dtype: str | torch.dtype, backend: str = "auto", *, for_speed: bool = False
) -> Runnable:
    """No weight is read yet. `for_speed` lets a CPU's default dtype be less exact than float32."""
    compute_dtype = requested_dtype(dtype)
    if getattr(source.load_config(), "quantization_config", None):
        backend = _choose_backend(backend, device, compute_dtype)
    elif backend in ("cuda", "cpu"):
        raise PtqError(f"{source.name} is not quantized, so no kernel of ptq would run. Leave --backend out.")
    else:
        backend = "dense"
    if compute_dtype is None and for_speed and device.type == "cpu":
        compute_dtype = fastest_dtype(stored_dtype(source), device)
    elif compute_dtype is None:
        compute_dtype = scoring_dtype(source, device, on_kernels=backend == "cuda")
    return Runnable(build_skeleton(source, compute_dtype), backend, device)


def _refuse_to_save(*_: Any, **__: Any) -> NoReturn:
    raise PtqError("A loaded model's weights are in the kernels' private layout. Copy its folder instead.")


def _set_attention(model: Any, implementation: str) -> None:
    if is_intercepted(model) and implementation not in WRAPPED:
        raise PtqError(f"An FP8 KV cache runs only with {' or '.join(WRAPPED)} attention, not {implementation}.")
    was_intercepted = is_intercepted(model)
    try:
        model.set_attn_implementation(implementation)
    except (ValueError, ImportError) as error:
        raise PtqError(f"{type(model).__name__} cannot use {implementation} attention: {first_line(error)}") from error
    if model.config.get_text_config()._attn_implementation != implementation:
        raise PtqError(f"{type(model).__name__} cannot change its attention. Leave attn_implementation out.")
    if was_intercepted:
        intercept_attention(model)


def load_for_inference(runnable: Runnable, attention: str | None = None) -> Any:
    """The whole transformers model, with its weights still packed."""
    model = load_whole_model(runnable.skeleton, runnable.device)
    if attention:
        _set_attention(model, attention)
    if runnable.backend == "cuda":
        move_to_kernels(model)
    elif runnable.backend == "cpu":
        move_to_cpu_kernels(model)
    else:
        for name in reference_layers(model):
            model.set_submodule(name, PackedLinear(model.get_submodule(name)))
    if generation_config := runnable.skeleton.source.load_generation_config():
        model.generation_config = generation_config
    model.save_pretrained = _refuse_to_save
    if runnable.backend != "dense":
        model.ptq_source = runnable.skeleton.source  # from which ptq.perplexity streams it
    return model


def load_dequantized(runnable: Runnable) -> Any:
    """A whole model of its own. For a few tokens, dequantizing once is quicker than readying any kernel."""
    skeleton = build_skeleton(runnable.skeleton.source, runnable.skeleton.dtype)
    model = load_whole_model(skeleton, runnable.device, backend="cpu")  # which dequantizes, on any device
    model.generation_config = skeleton.source.load_generation_config() or model.generation_config
    return model


def describe_placement(model: Any) -> dict[str, str]:
    backends = (module.packed.backend for module in model.modules() if isinstance(module, PackedLinear))
    return {"backend": next(backends, "dense"), "device": str(model.device), "dtype": dtype_name(model.config.dtype)}


def check_writes_text(model: Any) -> None:
    if not is_decoder(model.config):
        raise PtqError(f"{type(model).__name__} is no decoder-only language model. Score it with `ptq compare`.")
    if not model.can_generate():
        raise PtqError(f"{type(model).__name__} has no language-model head, so it predicts no tokens.")


def check_total_length(model: Any, tokens: int) -> None:
    limit = position_limit(model)
    if limit and tokens > limit:
        raise PtqError(
            f"The prompt and the new tokens come to {tokens}, over the model's limit of {limit}. Ask for fewer."
        )
