"""A head of its own under a config that says it is tied, as a merged adapter leaves it. transformers unties it."""

import json

import pytest

import ptq
from tests.export.gguf.models import largest_difference, save_model
from tests.export.runtimes import genai_logits, mlx_logits, ptq_logits
from tests.tiny import gap, stock

RTN = {"method": "rtn", "validate": False}


@pytest.fixture
def source(tmp_path):
    folder = save_model(tmp_path / "in", "qwen3", tie_word_embeddings=False)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": True}))
    return folder


@pytest.mark.parametrize(
    ("format", "read"), [("mlx", mlx_logits), pytest.param("onnx", genai_logits, marks=pytest.mark.slow)]
)
def test_the_runtime_uses_it(format, read, source, tmp_path):
    ptq.quantize(source, tmp_path / "out", format=format, bits=8, **RTN)
    assert gap(read(tmp_path / "out"), ptq_logits(stock(source))) < 0.1


@pytest.mark.llama_cpp
def test_so_does_llama_cpp(source, tmp_path):
    result = ptq.quantize(source, tmp_path / "out", weights="q8_0", **RTN)
    assert largest_difference(tmp_path / "out" / result["file"], stock(source)) < 0.5
