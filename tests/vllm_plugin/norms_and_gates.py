"""Builds vLLM's norm and gate as a model would, and prints what runs for each: python norms_and_gates.py FOLDER

On a GPU, their outputs are compared with those of vLLM's own code too.
"""

import json
import sys
from unittest import mock

import torch
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.platforms import current_platform

from ptq.vllm_plugin.between_gemms import replace_norms_and_gates

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def config_for(**arguments):
    with mock.patch("vllm.triton_utils.HAS_TRITON", True):  # only its scheduler's kernels would need that
        return EngineArgs(sys.argv[1], compilation_config={"mode": 0}, **arguments).create_engine_config()


def ptqs_ops(layer, *inputs):
    if DEVICE == "cuda":
        torch.testing.assert_close(layer(*inputs), layer.forward_native(*inputs), rtol=0.02, atol=0.02)
    graph = torch.export.export(layer, inputs, strict=True).graph
    return [str(node.target) for node in graph.nodes if str(node.target).startswith("ptq.")]


def ops_under(config, size=64, dtype=torch.bfloat16):
    with set_current_vllm_config(config), torch.device(DEVICE):
        replace_norms_and_gates()
        norm, gate = RMSNorm(size, 0.1, dtype=dtype), SiluAndMul()
        norm.weight.normal_()
        x = torch.randn(5, 2 * size, dtype=dtype)
        return ptqs_ops(norm, x[:, :size], 2 * x[:, size:]) + ptqs_ops(norm, x[:, :size]) + ptqs_ops(gate, x[None])


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    type(current_platform).has_device_capability = lambda *_: True
    asked = config_for(quantization="ptq")
    ops = {
        "asked": ops_under(asked),
        "odd size": ops_under(asked, size=60),
        "float32": ops_under(asked, dtype=torch.float32),
        "eager": ops_under(config_for(quantization="ptq", enforce_eager=True)),
        "unasked, in the same process": ops_under(config_for()),
    }
    print(json.dumps(ops))
