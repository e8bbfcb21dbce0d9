"""GPTQModel's reader of EXL3, without the rest of that package, and a model of stock transformers on top of it."""

import functools
import importlib.util
import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from safetensors.torch import save_file

from tests.tiny import stock, tensors_in

SUFFIXES = ("trellis", "suh", "svh", "su", "sv", "bias", "mcg", "mul1")


@functools.cache
def _linear_class():
    path = Path(os.environ["GPTQMODEL"]) / "gptqmodel/nn_modules/exllamav3_torch.py"
    spec = importlib.util.spec_from_file_location("oracle.nn_modules.exllamav3_torch", path)
    module = importlib.util.module_from_spec(spec)
    neighbours = {f"oracle.utils.{name}": mock.Mock() for name in ("cpu_features", "env", "logger", "torch")}
    neighbours["oracle.nn_modules.exllamav3"] = SimpleNamespace(_EXL3_BUFFER_NAMES=SUFFIXES, _torch_dtype=None)
    with mock.patch.dict(sys.modules, neighbours):
        spec.loader.exec_module(module)
    return module.ExllamaV3TorchLinear


def oracle_weight(tensors):
    """[out, in], padded, from a layer's tensors by suffix."""
    inputs, outputs = (16 * size for size in tensors["trellis"].shape[:2])
    layer = _linear_class().from_tensors(in_features=inputs, out_features=outputs, name="", tensors=tensors)
    return layer.get_weight_tensor(torch.float32).T


def oracle_model(folder, scratch):
    """It finds the layers by `tensor_storage`. A scale of zero marks padding."""
    tensors = tensors_in(folder)
    storage = json.loads((folder / "quantization_config.json").read_text())["tensor_storage"]
    assert {key for module in storage.values() for key in module["stored_tensors"]} == tensors.keys()
    for name, module in storage.items():
        if module.get("quant_format") == "exl3":
            own = {key.rpartition(".")[2]: tensors.pop(key) for key in module["stored_tensors"]}
            tensors[f"{name}.weight"] = oracle_weight(own)[own["svh"] != 0][:, own["suh"] != 0].contiguous()
            if "bias" in own:
                assert own["bias"].dtype == torch.float16
                tensors[f"{name}.bias"] = own["bias"][own["svh"] != 0]
    config = json.loads((folder / "config.json").read_text())
    del config["quantization_config"]
    scratch.mkdir()
    (scratch / "config.json").write_text(json.dumps(config))
    save_file(tensors, scratch / "model.safetensors")
    return stock(scratch)
