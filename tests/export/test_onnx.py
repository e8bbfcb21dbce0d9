"""Both kinds of ONNX graph, in onnxruntime-genai and ONNX Runtime themselves."""

import json

import onnx
import pytest
import torch
from onnx import TensorProto, numpy_helper

import ptq
from ptq.export.onnx import genai, graph_file
from ptq.runtime.runnable import load_for_inference
from tests.export.runtimes import genai_logits, onnxruntime_logits, ptq_logits
from tests.tiny import gap, save_tiny, stock

ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 77.0}}
OVERRIDES = {
    "llama": ROPE,
    "qwen3": ROPE,
    "mistral": {"sliding_window": None},
    "phi3": {"max_position_embeddings": 4096},
}
ONE_BLOCK = {"num_hidden_layers": 1}  # tracing takes seconds for each
INT8 = {"bits": 8, "activations": "int8", "static": True}
FP8 = {"weights": "fp8", "activations": "fp8", "static": True}


@pytest.fixture
def unrounded_activations(monkeypatch):
    monkeypatch.setattr(genai, "ACCURACY_LEVEL", 1)


@pytest.fixture
def solved_logits(monkeypatch):
    """Receives ptq's own logits for the codes of a run, which are gone once it ends."""
    found = []
    honest = graph_file.streamed_logits

    def with_the_solved_model(runnable, tokens):
        logits = honest(runnable, tokens)
        found.append(ptq_logits(load_for_inference(runnable)))
        return logits

    monkeypatch.setattr(graph_file, "streamed_logits", with_the_solved_model)
    return found


@pytest.mark.usefixtures("unrounded_activations")
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"group_size": 32}),
        pytest.param("qwen3", {"embeddings": "int4"}, marks=pytest.mark.slow),
        pytest.param("qwen3", {"symmetric": False}, marks=pytest.mark.slow),
        pytest.param(
            "llama", {"bits": 2, "embeddings": "int8", "layers": {"mlp": {"bits": 8}}}, marks=pytest.mark.slow
        ),
        pytest.param("llama", {"layers": {"lm_head": {"bits": 8}}}, marks=pytest.mark.slow),
        *(pytest.param(family, {}, marks=pytest.mark.slow) for family in genai.ARCHITECTURES if family != "llama"),
    ],
    ids=str,
)
def test_onnxruntime_genai_gives_ptqs_logits(family, settings, checkpoint, export):
    source = checkpoint(family, OVERRIDES.get(family), **settings)
    assert gap(genai_logits(export(source, "onnx")), ptq_logits(ptq.load(source, device="cpu"))) < 3e-3


@pytest.mark.slow
def test_a_run_validates_and_plans_the_size(tmp_path, quick):
    source = save_tiny(tmp_path / "in", "qwen3", dtype=torch.bfloat16, max_position_embeddings=32)
    settings = quick | {"format": "onnx", "symmetric": False, "validate": True}
    plan = ptq.quantize(source, tmp_path / "out", dry_run=True, **settings)
    result = ptq.quantize(source, tmp_path / "out", **settings)
    assert result["tensor_bytes"] < result["bytes"] <= plan["bytes"] < 1.1 * result["bytes"]
    assert 0 < result["validation"]["kl"] < 0.2
    assert not list((tmp_path / "out").glob("*.safetensors"))
    nodes = [node for node in onnx.load(tmp_path / "out" / "model.onnx").graph.node if node.op_type == "MatMulNBits"]
    assert {onnx.helper.get_node_attr_value(node, "accuracy_level") for node in nodes} == {4}
    assert gap(genai_logits(tmp_path / "out"), ptq_logits(stock(source))) < 0.5


@pytest.mark.slow
def test_the_context_ends_at_a_sliding_window_that_the_builder_ignores(checkpoint, export):
    config = json.loads((export(checkpoint("mistral"), "onnx") / "genai_config.json").read_text())
    assert config["model"]["context_length"] == config["search"]["max_length"] == 8


@pytest.mark.slow
def test_a_code_that_the_builder_changed_is_caught(checkpoint, export, monkeypatch, tmp_path):
    honest = genai.gptq_tensors

    def with_one_code_changed(*arguments):
        tensors = honest(*arguments)
        tensors["qweight"][0, 0] ^= 1
        return tensors

    monkeypatch.setattr(genai, "gptq_tensors", with_one_code_changed)
    with pytest.raises(ptq.PtqError, match="changed some weights"):
        export(checkpoint(), "onnx")
    assert not (tmp_path / "onnx").exists()


def check_tensorrt_rules(folder, quantized_layers):
    """From TensorRT's pages on explicit quantization and on its Quantize and Dequantize operators."""
    onnx.checker.check_model(folder / "model.onnx", full_check=True)
    model = onnx.load(folder / "model.onnx")
    assert [(entry.domain, entry.version) for entry in model.opset_import] == [("", 21)]
    assert {node.domain for node in model.graph.node} == {""}
    assert not model.functions
    constants = {tensor.name: tensor for tensor in model.graph.initializer}
    producers = {name: node for node in model.graph.node for name in node.output}
    weights = 0
    for node in model.graph.node:
        if node.op_type not in ("QuantizeLinear", "DequantizeLinear"):
            continue
        attributes = {entry.name: entry.i for entry in node.attribute}
        scale = numpy_helper.to_array(constants[node.input[1]])
        assert (scale > 0).all()
        assert str(scale.dtype) in ("float16", "float32")
        for zero_point in node.input[2:]:
            assert not numpy_helper.to_array(constants[zero_point]).any()
            assert constants[zero_point].data_type in (TensorProto.INT8, TensorProto.FLOAT8E4M3FN)
        consumer, *others = (other for other in model.graph.node if node.output[0] in other.input)
        expected = "MatMul" if node.op_type == "DequantizeLinear" else "DequantizeLinear"
        assert {other.op_type for other in (consumer, *others)} == {expected}
        codes = constants.get(node.input[0])
        if codes is None:
            assert scale.shape == ()  # activations are scaled per tensor
            assert len(node.input) == 3  # or they would be unsigned
            continue
        weights += 1
        rounds_input = producers[consumer.input[0]].op_type == "DequantizeLinear"
        if codes.data_type == TensorProto.INT4:
            assert (attributes["block_size"] in (64, 128), attributes["axis"], rounds_input) == (True, 0, False)
            assert scale.shape == (codes.dims[0] // attributes["block_size"], codes.dims[1])
        else:
            assert codes.data_type == constants[producers[consumer.input[0]].input[2]].data_type
            assert scale.shape == () or (attributes["axis"], scale.shape) == (1, (codes.dims[1],))
    assert weights == quantized_layers
    assert b"site-packages" not in (folder / "model.onnx").read_bytes()


@pytest.mark.parametrize(
    ("family", "settings", "tolerance"),
    [
        ("llama", INT8, 0.02),
        ("qwen3", FP8, 0.02),
        ("qwen3", INT8 | {"granularity": "tensor", "calibrator": "kl"}, 0.02),
    ],
    ids=str,
)
@pytest.mark.slow
def test_static_8_bits_as_qdq(family, settings, tolerance, tmp_path, quick, solved_logits):
    folder = tmp_path / "out"
    ptq.quantize(save_tiny(tmp_path / "in", family, **ROPE, **ONE_BLOCK), folder, format="onnx-qdq", **quick | settings)
    check_tensorrt_rules(folder, 7)
    assert gap(onnxruntime_logits(folder), solved_logits[0]) < tolerance
    assert gap(onnxruntime_logits(folder, optimized=True, batch=3), solved_logits[0]) < 5 * tolerance


@pytest.mark.slow
def test_codes_that_would_overflow_onnx_runtimes_sums_are_not_exported(checkpoint, export):
    with pytest.raises(ptq.PtqError, match=r"would overflow(.|\n)*--format onnx-qdq --method int8 --static"):
        export(checkpoint("llama", ROPE | ONE_BLOCK, **INT8), "onnx-qdq")


@pytest.mark.parametrize(
    ("family", "settings", "tolerance"),
    [
        ("qwen3", {}, 1e-4),
        ("llama", {"dtype": "float16", "group_size": 64, "ignore": ["o_proj"]}, 0.01),
        *((family, {}, 1e-4) for family in ("gemma3_text", "gpt2", "phi", "gpt_neox")),
    ],
    ids=str,
)
@pytest.mark.slow
def test_int4_blocks_as_qdq(family, settings, tolerance, tmp_path, quick, solved_logits):
    source = save_tiny(tmp_path / "in", family, **{} if family == "gemma3_text" else ONE_BLOCK)
    settings = quick | settings | {"format": "onnx-qdq", "method": "awq", "validate": True}
    plan = ptq.quantize(source, tmp_path / "out", dry_run=True, **settings) if family == "qwen3" else None
    result = ptq.quantize(source, tmp_path / "out", **settings)
    check_tensorrt_rules(tmp_path / "out", result["layers"])
    assert gap(onnxruntime_logits(tmp_path / "out"), solved_logits[0]) < tolerance
    assert plan is None or result["tensor_bytes"] == pytest.approx(plan["tensor_bytes"], rel=0.02)


@pytest.mark.slow
@pytest.mark.usefixtures("unrounded_activations")
def test_yarn_has_transformers_frequencies_and_no_file_of_the_users_is_run(solved_logits, tmp_path, monkeypatch):
    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
    source = save_tiny(tmp_path / "in", "qwen3", rope_parameters=rope)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "onnx.py").write_text("raise SystemExit('A file of the user was run.')")
    ptq.quantize(source, "out", format="onnx", method="rtn", bits=8, validate=False)
    assert gap(genai_logits(tmp_path / "out"), solved_logits[-1]) < 1e-4


def test_a_head_that_the_builder_would_fail_on_is_refused_in_the_plan(tmp_path):
    source = save_tiny(tmp_path / "in", "qwen3", vocab_size=267)
    with pytest.raises(ptq.PtqError, match="4 divides the vocabulary"):
        ptq.quantize(source, tmp_path / "out", format="onnx", embeddings="int8", dry_run=True)


@pytest.mark.slow
def test_a_builder_that_fails_does_so_in_the_plan(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(genai, "BUILDER", "a_builder_that_fails")
    with pytest.raises(ptq.PtqError, match="fails on a small stand-in"):
        ptq.quantize(llama, tmp_path, format="onnx", dry_run=True)
