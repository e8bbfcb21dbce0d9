"""The plugin under vLLM's own config, model classes and loaders, on one rank and on two."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import ptq
from ptq.formats.exl3_layer import encode_exl3
from tests.kernels.layers import random_trellis
from tests.tiny import gap, save_tiny, some_tokens, stock, tensors_in, update_json

pytestmark = [pytest.mark.vllm, pytest.mark.slow]

TOKENS = some_tokens(rows=1)
ONE_BLOCK = {"num_hidden_layers": 1}
# No rank's part of the head or the MLP starts at a whole run, and both ranks need the one head of keys.
UNEVEN = ONE_BLOCK | {"vocab_size": 300, "intermediate_size": 384, "num_key_value_heads": 1}
PACKED_HEAD = {"layers": {"lm_head": {"bits": 8}, "down_proj": {"bits": 5}}}
TRELLIS = {"format": "exl3", "bits": 2}
# By name: the family, its sizes, ptq's settings, and vLLM's --quantization.
SERVED = {
    "zero points": ("llama", UNEVEN, {"bits": 3, "symmetric": False} | PACKED_HEAD, "ptq"),
    "channels": ("qwen3", {}, {"bits": 8, "granularity": "channel", "ignore": "layers.1.mlp"}, "ptq"),
    "fused in the file": ("phi3", {}, {"group_size": 32}, "ptq"),
    "stacked experts": ("granitemoe", {"intermediate_size": 384}, {}, "ptq"),
    "shared experts": ("qwen2_moe", {}, {"group_size": 32, "symmetric": False}, "ptq"),
    "trellis": ("llama", UNEVEN, TRELLIS, None),
    "trellis experts": ("granitemoe", ONE_BLOCK | {"intermediate_size": 160, "num_local_experts": 3}, TRELLIS, None),
}
COHERE = {"head of embeddings": ("cohere", ONE_BLOCK | {"tie_word_embeddings": True}, TRELLIS, None)}
REFUSED = {
    "floats": ("llama", {}, {"method": "fp8"}, "ptq", "Leave --quantization ptq out"),
    "experts with biases": ("gpt_oss", {}, {}, "ptq", "they have biases"),
    "fused trellis": ("phi3", ONE_BLOCK, TRELLIS, None, "only as separate layers"),
    "narrow experts": ("qwen3_moe", {}, {"group_size": 64}, "ptq", "too few for 2 GPUs"),
}


def environment():
    return os.environ | {"PYTHONPATH": os.environ["VLLM_SITE"], "VLLM_TARGET_DEVICE": "cpu", "GLOO_SOCKET_IFNAME": "lo"}


def write_foreign(original, folder):
    """As other tools may: layers of one input differ in bits and codebooks, and a head is stored though it is tied."""
    tensors = tensors_in(original)
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
    names = [key.removesuffix(".weight") for key in tensors if key.endswith(("_proj.weight", "lm_head.weight"))]
    for name in names:
        rate, codebook = {"k": (2.5, "mcg"), "u": (5, "3inst")}.get(name.rpartition(".")[2][0], (3, "mul1"))
        layer = random_trellis(rate, *tensors.pop(f"{name}.weight").shape, codebook)
        tensors |= {f"{name}.{suffix}": tensor for suffix, tensor in encode_exl3(layer.weight).items()}
    save_tiny(folder, "qwen3_moe", tie_word_embeddings=True, moe_intermediate_size=256)
    save_file(tensors, folder / "model.safetensors")
    update_json(folder / "config.json", quantization_config={"quant_method": "exl3"})


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("served")
    save_tiny(root / "plain")
    for name, (family, sizes, settings, *_) in (SERVED | COHERE | REFUSED).items():
        original = save_tiny(root / f"original {name}", family, **sizes)
        ptq.quantize(original, root / name, **{"method": "rtn", "validate": False, "device": "cpu"} | settings)
    original = save_tiny(root / "original", "qwen3_moe", tie_word_embeddings=True, moe_intermediate_size=256)
    write_foreign(original, root / "foreign")
    return root


@pytest.fixture(scope="module", params=[1, 2], ids=["one rank", "two ranks"])
def served(request, root, tmp_path_factory):
    """By name, what came of each checkpoint."""
    ranks, folder = request.param, tmp_path_factory.mktemp("outcomes")
    jobs = {"plain": ("plain", None), "plain, by flag": ("plain", "ptq"), "foreign": ("foreign", None)}
    jobs |= {"foreign, by flag": ("foreign", "ptq")}
    jobs |= {name: (name, case[3]) for name, case in (SERVED | COHERE | REFUSED).items()}
    rows = [
        {"folder": str(root / stored), "quantization": flag, "tokens": TOKENS[0].tolist(), "out": str(folder / name)}
        for name, (stored, flag) in jobs.items()
    ]
    (folder / "jobs.json").write_text(json.dumps(rows))
    command = [sys.executable, Path(__file__).with_name("one_rank.py"), folder / "jobs.json"]
    processes = [subprocess.Popen([*command, str(rank), str(ranks)], env=environment()) for rank in range(ranks)]
    assert [process.wait() for process in processes] == [0] * ranks
    return {name: torch.load(folder / name) | {"ranks": ranks} for name in jobs}


@pytest.mark.parametrize("name", [*SERVED, "foreign", "foreign, by flag"])
def test_vllm_gives_ptqs_logits(name, served, root):
    outcome = served[name]
    assert "error" not in outcome
    assert "ptq.vllm_plugin.linear_method" in outcome["methods"]
    model = ptq.load(root / name.partition(",")[0], device="cpu", backend="reference", dtype="float32")
    assert gap(outcome["logits"], model(TOKENS).logits[0]) < 1e-4


def test_a_model_that_skips_its_stored_head_gets_the_originals(served, root):
    (name,) = COHERE
    model = ptq.load(root / name, device="cpu", backend="reference", dtype="float32")
    model.lm_head = stock(root / f"original {name}").lm_head
    assert gap(served[name]["logits"], model(TOKENS).logits[0]) < 1e-4


@pytest.mark.parametrize("name", REFUSED)
def test_what_it_cannot_serve_is_refused_with_the_reason(name, served):
    if name == "narrow experts" and served[name]["ranks"] == 1:
        assert "ptq.vllm_plugin.expert_method" in served[name]["methods"]
    else:
        assert REFUSED[name][-1] in served[name]["error"]


def test_unasked_it_is_not_even_imported(served):
    assert "ptq.vllm_plugin.registration" in served["plain"]["modules"]
    assert not [name for name in served["plain"]["modules"] if name.startswith(("ptq.kernels", "ptq.model"))]
    assert "Run `ptq quantize` first" in served["plain, by flag"]["error"]


def test_norms_and_gates_run_on_ptqs_kernels_only_where_asked_and_able(tmp_path):
    ptq.quantize(save_tiny(tmp_path / "original"), tmp_path / "out", method="rtn", validate=False, device="cpu")
    command = [sys.executable, Path(__file__).with_name("norms_and_gates.py"), tmp_path / "out"]
    printed = subprocess.run(command, env=environment(), check=True, stdout=subprocess.PIPE).stdout
    ops = json.loads(printed.splitlines()[-1])
    assert ops.pop("asked") == ["ptq.normed_and_sum.default", "ptq.gated.default"]
    assert not any(ops.values())


def test_it_yields_to_another_plugin_and_leaves_the_environment_alone():
    program = """
import os
from vllm.model_executor.layers import quantization
from vllm.plugins import load_general_plugins

class Other(quantization.QuantizationConfig): ...
quantization.register_quantization_config("exl3")(Other)
before = dict(os.environ)
load_general_plugins()
assert dict(os.environ) == before
assert "ptq" in quantization.QUANTIZATION_METHODS
assert quantization.get_quantization_config("exl3") is Other
"""
    without_ptqs = {name: value for name, value in environment().items() if not name.startswith(("GOMP_", "KMP_"))}
    subprocess.run([sys.executable, "-c", program], env=without_ptqs, check=True)
