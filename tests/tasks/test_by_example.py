"""Embedders, classifiers and encoder-decoders, against a judge that has no code of ptq's."""

import json
import shutil
from functools import partial

import pytest
import task_judge
import torch
import transformers

import ptq
from ptq.pipeline import loop
from ptq.tasks import sequence_to_sequence
from tests.pretend_gpu import pretend_gpu
from tests.tasks.tiny_tasks import save_bert, save_embedder, save_t5, save_vit, save_whisper
from tests.test_cli import run
from tests.tiny import contents, gap, tensors_in

TAGGER = partial(save_bert, loader="AutoModelForTokenClassification", num_labels=5)
RERANKER = partial(save_bert, loader="AutoModelForSequenceClassification", num_labels=1)
KINDS = {
    "embedder": (save_embedder, "passages.txt"),
    "reranker": (RERANKER, "queries.jsonl"),
    "tagger": (TAGGER, "passages.txt"),
    "images": (save_vit, "images"),
    "text-to-text": (save_t5, "prompts.txt"),
    "speech": (save_whisper, "sounds"),
}


@pytest.fixture(autouse=True)
def short_answers(monkeypatch):
    """A random decoder never stops."""
    monkeypatch.setattr(sequence_to_sequence, "MOST_TOKENS", 6)
    monkeypatch.setattr(task_judge, "write_greedily", partial(task_judge.write_greedily, most_tokens=6))


def check_against_judge(kind, source, settings, result):
    (judged,) = task_judge.JUDGES[kind](str(source), settings["eval_dataset"], [result["output"]])
    figures = {key: result["validation"][key] for key in judged}
    assert figures == pytest.approx(judged, rel=2e-3)
    if "cosine" in judged:
        assert 1 - figures["cosine"] == pytest.approx(1 - judged["cosine"], rel=0.01)


@pytest.mark.parametrize("kind", KINDS)
def test_the_verdict_is_what_the_outside_runtime_gives(kind, data, tmp_path):
    save, name = KINDS[kind]
    source = save(tmp_path / "in")
    result = ptq.quantize(source, tmp_path / "out", **data(name))
    assert result["validation"]["loss"] > 0
    assert result["runtimes"]["transformers"] is None
    if transformers.__version__.startswith("5.17.") and "5.17 stops" in str(result["conditions"]):
        with pytest.raises(AttributeError, match="weight"):
            check_against_judge(kind, source, data(name), result)
    else:
        check_against_judge(kind, source, data(name), result)


@pytest.mark.parametrize(("pooling", "with_dense"), [("cls", True), ("max", False)])
def test_an_embedder_is_judged_on_its_own_pooling(pooling, with_dense, data, tmp_path):
    source = save_embedder(tmp_path, pooling, with_dense)
    result = ptq.quantize(source, tmp_path / "out", method="rtn", **data("passages.txt"))
    check_against_judge("embedder", source, data("passages.txt"), result)


def test_compare_ranks_the_default_above_rounding_to_nearest(bert, data, tmp_path):
    settings = data("passages.txt")
    solved = ptq.quantize(bert, tmp_path / "solved", **settings)
    ptq.quantize(bert, tmp_path / "rtn", method="rtn", **settings)
    options = ("--reference", bert, "--dataset", settings["eval_dataset"], "--report", tmp_path / "page.html")
    printed = run("compare", tmp_path / "rtn", tmp_path / "solved", *options, "--json").stdout
    best, worst = json.loads(printed)["candidates"]
    assert best["model"].endswith("solved")
    assert best["loss"] == pytest.approx(solved["validation"]["loss"], rel=1e-3)
    assert best["loss"] < 0.7 * worst["loss"]
    assert "Cosine" in (tmp_path / "page.html").read_text()


def test_masked_tokens_are_scored_behind_their_masks(data, tmp_path):
    source = save_bert(tmp_path / "in", "AutoModelForMaskedLM")
    (tmp_path / "line.txt").write_text("w1 w2 w3 w4 w5 w6")
    result = ptq.quantize(source, tmp_path / "out", method="rtn", eval_dataset=tmp_path / "line.txt")
    inputs = transformers.AutoTokenizer.from_pretrained(source)("w1 w2 <unk> w4 w5 w6", return_tensors="pt")
    models = map(transformers.AutoModelForMaskedLM.from_pretrained, (tmp_path / "out", source))
    expected = task_judge.kl_of(*(model(**inputs).logits[:, 3] for model in models))
    assert result["validation"]["kl"] == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize(
    "settings", [{"bits": 8, "activations": "int8"}, {"layers": {"intermediate": {"bits": 8}}}], ids=str
)
def test_transformers_is_not_asked_to_dequantize_what_it_would_get_wrong(settings, bert, tmp_path):
    result = ptq.quantize(bert, tmp_path / "out", method="rtn", **settings)
    assert "sentence-transformers" in str(result["conditions"])
    tokens = torch.arange(5, 25)[None]
    own = ptq.load(tmp_path / "out", device="cpu", backend="reference")(input_ids=tokens)[0]
    assert gap(transformers.AutoModel.from_pretrained(tmp_path / "out")(input_ids=tokens)[0], own) < 1e-5


@pytest.mark.parametrize(
    ("save", "settings", "message"),
    [
        (save_bert, {}, "cannot write its own data.*a line or a row for each passage"),
        (RERANKER, {}, "rows with a query"),
        (save_vit, {}, "Give --dataset some images"),
        (save_whisper, {}, "Give --dataset some sound"),
        (save_bert, {"format": "gguf"}, "language model"),
        (save_bert, {"format": "mlx"}, "language models"),
        (save_bert, {"format": "exl3"}, "language model"),
        (save_t5, {"format": "onnx-qdq"}, "language models and encoders"),
        (save_bert, {"kv_cache": "fp8"}, "--kv-cache needs"),
        (save_bert, {"max_kl": 0.1}, "--max-kl needs"),
    ],
)
def test_what_cannot_be_done_is_refused_in_the_plan(save, settings, message, tmp_path):
    with pytest.raises(ptq.PtqError, match=message):
        ptq.quantize(save(tmp_path / "in"), tmp_path / "out", dry_run=True, **settings)


def test_data_of_another_kind_is_refused_in_the_plan(data, tmp_path):
    with pytest.raises(ptq.PtqError, match="holds no image"):
        ptq.quantize(save_vit(tmp_path / "in"), tmp_path / "out", dry_run=True, **data("passages.txt"))


@pytest.mark.parametrize("kind", ["reranker", "images", "text-to-text"])
def test_no_text_or_file_name_of_the_data_is_published(kind, data, tmp_path):
    save, name = KINDS[kind]
    dataset = tmp_path / name
    if kind == "images":
        dataset.mkdir()
        for path in data(name)["dataset"].iterdir():
            shutil.copy(path, dataset / f"PRIVATE{path.name}")
    else:
        dataset.write_text(data(name)["dataset"].read_text().replace(" w", " PRIVATE w"))
    result = ptq.quantize(save(tmp_path / "in"), tmp_path / "out", dataset=dataset, method="gptq")
    assert "PRIVATE" in str(result["passages"])
    assert [path for path, content in contents(tmp_path / "out").items() if b"PRIVATE" in content] == []


def test_an_encoders_activations_are_not_clipped_by_default(bert, data, tmp_path):
    settings = data("passages.txt") | {"method": "int8", "static": True, "validate": False, "eval_dataset": None}
    for calibrator in (None, "minmax", "mse"):
        ptq.quantize(bert, tmp_path / str(calibrator), calibrator=calibrator, **settings)
    key = "encoder.layer.0.output.dense.input_scale"
    assert (
        tensors_in(tmp_path / "None")[key] == tensors_in(tmp_path / "minmax")[key] > tensors_in(tmp_path / "mse")[key]
    )
    found = ptq.calibrate.collect(bert, tmp_path / "ranges.safetensors", dataset=settings["dataset"])
    assert (found["method"], len(found["layers"])) == ("minmax", 8)


def test_a_run_that_stops_in_the_decoder_resumes_to_the_same_bytes(data, tmp_path, monkeypatch):
    source, settings, solve = (
        save_t5(tmp_path / "in"),
        data("prompts.txt") | {"validate": False, "eval_dataset": None},
        loop.solve_block,
    )
    ptq.quantize(source, tmp_path / "whole", **settings)

    def stopping(job, config):
        if job.prefix.startswith("decoder"):
            raise KeyboardInterrupt
        return solve(job, config)

    with monkeypatch.context() as patches, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patches.setattr(loop, "solve_block", stopping)
        ptq.quantize(source, tmp_path / "out", **settings)
    ptq.quantize(source, tmp_path / "out", **settings)
    torch.testing.assert_close(tensors_in(tmp_path / "out"), tensors_in(tmp_path / "whole"), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_no_tensor_is_left_on_the_host(kind, data, tmp_path):
    save, name = KINDS[kind]
    source = save(tmp_path / "in")
    expected = ptq.quantize(source, tmp_path / "host", **data(name), samples=2)["validation"]
    with pretend_gpu() as device:
        found = ptq.quantize(source, tmp_path / "out", **data(name) | {"device": device}, samples=2)["validation"]
    assert found["device"] == device
    assert found["loss"] == pytest.approx(expected["loss"], rel=0.5)
