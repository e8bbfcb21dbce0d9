import pytest
from compressed_tensors.compressors import unpack_from_int32

import ptq
from ptq.commands.inspect import inspect
from ptq.sources.model_ref import ModelRef
from tests.tiny import gap, logits, save_tiny, stock, tensors_in

TABLE = "model.embed_tokens"


def dequantized_table(folder, bits):
    tensors = tensors_in(folder)
    codes = unpack_from_int32(tensors[f"{TABLE}.weight_packed"], bits, tensors[f"{TABLE}.weight_shape"].tolist())
    scales = tensors[f"{TABLE}.weight_scale"]
    return codes * scales.repeat_interleave(codes.shape[1] // scales.shape[1], 1)


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma3_text"])
def test_the_table_is_stored_once_and_runs_as_its_dense_form(family, bits, tmp_path, quick):
    source = save_tiny(tmp_path / "in", family)
    settings = quick | {"method": "rtn", "validate": True}
    plain = ptq.quantize(source, tmp_path / "plain", **settings)
    plan = ptq.quantize(source, tmp_path / "out", embeddings=f"int{bits}", dry_run=True, **settings)
    result = ptq.quantize(source, tmp_path / "out", embeddings=f"int{bits}", **settings)
    assert plan["tensor_bytes"] == result["tensor_bytes"] < plain["tensor_bytes"] - 256 * 128 * 2.9
    assert inspect(ModelRef(tmp_path / "out"))["damage"] == []
    dense = stock(tmp_path / "plain")
    dense.get_input_embeddings().weight.copy_(dequantized_table(tmp_path / "out", bits))
    assert gap(logits(ptq.load(tmp_path / "out", device="cpu")), logits(dense)) < 1e-4
    assert bool(result["runtimes"]["vllm"]) == (family != "llama")
    with pytest.raises(ValueError, match="not for stock transformers"):
        stock(tmp_path / "out")


def test_a_head_with_a_scheme_of_its_own_is_untied_for_vllm(tmp_path, quick):
    source = save_tiny(tmp_path / "in", "qwen3")
    result = ptq.quantize(source, tmp_path / "out", bits=8, embeddings="int8", layers={"lm_head": {}}, **quick)
    assert result["runtimes"]["vllm"] is None
    assert {"lm_head.weight_packed", f"{TABLE}.weight_packed"} <= tensors_in(tmp_path / "out").keys()
    assert gap(logits(ptq.load(tmp_path / "out", device="cpu")), logits(stock(source))) < 0.06
