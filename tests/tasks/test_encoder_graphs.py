"""Encoders as ONNX, in ONNX Runtime itself."""

import onnx
import onnxruntime
import pytest
import task_judge
import torch
import transformers

import ptq
from ptq.pipeline import loop
from tests.export.test_onnx import check_tensorrt_rules
from tests.tasks.tiny_tasks import save_bert, save_vit
from tests.tiny import gap

pytestmark = pytest.mark.slow
INT8 = {"method": "int8", "static": True}


@pytest.fixture(scope="module")
def with_outliers(tmp_path_factory):
    """One channel after each GELU is thirty times as large as it was, and read as much more weakly."""
    folder = save_bert(tmp_path_factory.mktemp("outliers"))
    model = transformers.AutoModel.from_pretrained(folder).requires_grad_(False)
    for block in model.encoder.layer:
        block.intermediate.dense.weight[0] *= 30
        block.output.dense.weight[:, 0] /= 30
    model.save_pretrained(folder)
    return folder


def test_an_embedder_runs_on_padded_batches_with_its_outliers_smoothed(with_outliers, data, tmp_path):
    settings = data("passages.txt") | INT8
    result = ptq.quantize(with_outliers, tmp_path / "out", format="onnx-qdq", **settings)
    check_tensorrt_rules(tmp_path / "out", 12)
    graph = onnx.load(tmp_path / "out" / "model.onnx").graph
    assert [entry.name for entry in graph.input] == ["input_ids", "attention_mask"]
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    onnxruntime.InferenceSession(tmp_path / "out" / "model.onnx", options)
    optimized = onnx.load(tmp_path / "optimized.onnx", load_external_data=False).graph
    assert sum(node.op_type == "MatMulIntegerToFloat" for node in optimized.node) == 12  # none runs in float
    (judged,) = task_judge.judge_embedder(str(with_outliers), settings["eval_dataset"], [result["output"]])
    assert 1 - judged["cosine"] == pytest.approx(result["validation"]["loss"], rel=0.1)
    without_gains = ptq.quantize(with_outliers, tmp_path / "plain", **settings)
    assert result["validation"]["loss"] < 0.5 * without_gains["validation"]["loss"]


def test_a_stopped_run_keeps_the_gains_of_its_finished_blocks(with_outliers, data, tmp_path, monkeypatch):
    settings, solve = (
        data("passages.txt") | INT8 | {"format": "onnx-qdq", "validate": False, "eval_dataset": None},
        loop.solve_block,
    )
    ptq.quantize(with_outliers, tmp_path / "whole", **settings)

    def stopping(job, config):
        if job.prefix.endswith(".1."):
            raise KeyboardInterrupt
        return solve(job, config)

    with monkeypatch.context() as patches, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patches.setattr(loop, "solve_block", stopping)
        ptq.quantize(with_outliers, tmp_path / "out", **settings)
    ptq.quantize(with_outliers, tmp_path / "out", **settings)
    assert len({(tmp_path / name / "model.onnx.data").read_bytes() for name in ("whole", "out")}) == 1


def test_an_image_classifier_gives_logits_for_any_batch(data, tmp_path):
    source = save_vit(tmp_path / "in")
    ptq.quantize(source, tmp_path / "out", format="onnx-qdq", **data("images"), **INT8)
    pixels = torch.rand(3, 3, 32, 32) * 2 - 1
    (found,) = onnxruntime.InferenceSession(tmp_path / "out" / "model.onnx").run(
        ["logits"], {"pixel_values": pixels.numpy()}
    )
    expected = transformers.AutoModelForImageClassification.from_pretrained(source)(pixels).logits
    assert gap(torch.from_numpy(found), expected) < 0.05
