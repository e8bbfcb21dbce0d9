"""One rank of vLLM on a CPU: its own config, model classes and loaders, but plain attention in place of its kernels.

    python one_rank.py JOBS.json RANK RANKS

A job has a checkpoint's `folder`, the `quantization` flag, and the file `out` for the logits or the error.
"""

import json
import sys
import traceback
from pathlib import Path
from unittest import mock

import torch
from torch.nn.functional import scaled_dot_product_attention
from vllm import ModelRegistry
from vllm.config import set_current_vllm_config
from vllm.distributed import destroy_model_parallel, ensure_model_parallel_initialized, init_distributed_environment
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.model_loader import get_model


def attend(layer, *tensors):
    heads = (each.unflatten(-1, (-1, layer.head_size)).transpose(0, 1) for each in tensors)
    out = scaled_dot_product_attention(*heads, is_causal=True, scale=layer.impl.scale, enable_gqa=True)
    return out.transpose(0, 1).flatten(1)


def run(job, rank, ranks, meeting_place):
    # A class that is not loaded would be inspected in another process, which is slow.
    (name,) = json.loads(Path(job["folder"], "config.json").read_text())["architectures"]
    ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())
    arguments = EngineArgs(
        job["folder"],
        quantization=job["quantization"],
        tensor_parallel_size=ranks,
        dtype="float32",
        enforce_eager=True,
        compilation_config={"custom_ops": ["none"]},
    )
    with mock.patch("vllm.triton_utils.HAS_TRITON", True):  # only its scheduler's kernels would need that
        config = arguments.create_engine_config()
    with set_current_vllm_config(config):
        if not torch.distributed.is_initialized():
            init_distributed_environment(ranks, rank, meeting_place, rank, "gloo")
        destroy_model_parallel()
        ensure_model_parallel_initialized(ranks, 1)
        model = get_model(vllm_config=config)
        tokens = torch.tensor(job["tokens"])
        with set_forward_context(None, config):
            logits = model.compute_logits(model(tokens, torch.arange(len(tokens))))
    methods = {type(module.quant_method).__module__ for module in model.modules() if hasattr(module, "quant_method")}
    return {"logits": logits, "methods": sorted(methods), "modules": sorted(sys.modules)}


if __name__ == "__main__":
    Attention.forward = attend
    torch.accelerator.empty_cache = lambda: None  # as its worker for CPUs has it
    path, rank, ranks = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
    for job in json.loads(path.read_text()):
        try:
            with torch.inference_mode():
                outcome = run(job, rank, ranks, path.with_suffix(".ranks").as_uri())
        except Exception as error:
            traceback.print_exc()
            outcome = {"error": str(error)}
        if rank == 0:
            torch.save(outcome, job["out"])
