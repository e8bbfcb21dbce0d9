import json
import os
import random
import shutil
from importlib import import_module

import pytest
import torch

from tests.tiny import WORDS, save_tiny


def pytest_configure():
    if os.environ.get("PTQ_TESTS_NEED_ALL"):  # then a missing package is a failure
        pytest.importorskip = lambda name, **_: import_module(name)


def pytest_collection_modifyitems(items):
    missing = {}
    if not torch.cuda.is_available():
        missing["gpu"] = "needs an NVIDIA GPU, and PyTorch sees none"
    if not os.environ.get("PTQ_TESTS_NEED_ALL"):
        if not shutil.which("llama-perplexity"):
            missing["llama_cpp"] = "needs llama.cpp's programs on the PATH"
        if not shutil.which("ollama"):
            missing["ollama"] = "needs Ollama on the PATH"
        if not os.environ.get("LLAMA_CPP"):
            missing["converter"] = "needs a checkout of llama.cpp in $LLAMA_CPP"
        if not os.environ.get("VLLM_SITE"):
            missing["vllm"] = "needs vLLM's Python code in $VLLM_SITE"
        if not os.environ.get("GPTQMODEL"):
            missing["gptqmodel"] = "needs GPTQModel's source in $GPTQMODEL"
    for item in items:
        for marker, reason in missing.items():
            if item.get_closest_marker(marker):
                item.add_marker(pytest.mark.skip(reason=reason))


@pytest.fixture(autouse=True)
def seeded_and_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture(scope="session", autouse=True)
def state_of_its_own(tmp_path_factory):
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def moe(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("moe"), "qwen3_moe")


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    """A JSON Lines file of documents whose words are far from equally likely."""
    generator = random.Random(0)
    weights = [1 / rank for rank in range(1, len(WORDS) + 1)]
    documents = (" ".join(generator.choices(WORDS, weights, k=generator.randint(20, 90))) for _ in range(120))
    path = tmp_path_factory.mktemp("data") / "text.jsonl"
    path.write_text("".join(json.dumps({"text": document}) + "\n" for document in documents))
    return str(path)


@pytest.fixture(scope="session")
def quick(text):
    """Settings for a fast run."""
    return {"dataset": text, "samples": 8, "seq_len": 32, "validate": False, "device": "cpu"}
