import json
import random

import lm_eval
import pytest
import yaml
from lm_eval.tasks import TaskManager

import ptq
from tests.data.test_draw import write_lines
from tests.test_cli import run
from tests.tiny import WORDS

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    folder = tmp_path_factory.mktemp("task")
    generator = random.Random(0)
    rows = [
        {"question": " ".join(generator.sample(WORDS, 6)), "choices": generator.sample(WORDS, 3), "answer": number % 3}
        for number in range(60)
    ]
    definition = {
        "task": "local",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": write_lines(folder / "a.jsonl", rows)}, "cache_dir": str(folder)},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "{{question}}",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}],
    }
    (folder / "local.yaml").write_text(yaml.safe_dump(definition))
    return folder / "local.yaml"


def marks_by_lm_eval(model, task):
    arguments = {"pretrained": str(model), "dtype": "float32"}
    manager = TaskManager(include_path=str(task.parent), include_defaults=False)
    output = lm_eval.simple_evaluate("hf", arguments, tasks=["local"], task_manager=manager, device="cpu")
    return [sample["acc"] for sample in sorted(output["samples"]["local"], key=lambda sample: sample["doc_id"])]


def test_scores_are_lm_evals_own(task, llama, text, tmp_path):
    output = tmp_path / "out"
    ptq.quantize(llama, output, method="rtn", bits=3, validate=False)
    ours, original = (marks_by_lm_eval(model, task) for model in (output, llama))
    common = ["--reference", llama, "--tasks", task, "--device", "cpu"]
    (row,) = json.loads(run("eval", "tasks", output, *common, "--json").stdout)["tasks"]
    assert (row["score"], row["reference_score"]) == pytest.approx((sum(ours) / 60, sum(original) / 60))
    assert row["recovery"] == pytest.approx(sum(ours) / sum(original))
    assert row["flipped"] == sum(one != other for one, other in zip(ours, original, strict=True)) / 60 > 0
    printed = run("compare", output, *common, "--dataset", text, "--report", tmp_path / "a.html").stdout
    assert f"{row['flipped']:.1%}" in printed
    assert "Flipped" in (tmp_path / "a.html").read_text()


@pytest.mark.parametrize(("name", "message"), [("no_such_task", "has no task"), ("none.yaml", "no task file")])
def test_an_unknown_task_is_named(name, message, llama):
    assert message in run("eval", "tasks", llama, "--tasks", name).stderr
