import json
import re
from unittest import mock
from xml.etree import ElementTree

import pytest
from click.testing import CliRunner

import ptq
from ptq.cli import main
from ptq.commands import run
from ptq.pipeline import mixed_precision, rotation_learning, sequences
from tests.export.gguf.models import TEXT, save_model
from tests.tiny import contents, tiny_model, tiny_tokenizer

RTN = {"method": "rtn", "validate": False, "device": "cpu"}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("source"), intermediate_size=256)


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    path = tmp_path_factory.mktemp("private-folder") / "text.txt"
    path.write_text(TEXT * 12)
    return {"dataset": path, "samples": 4, "seq_len": 32, "device": "cpu"}


def spy(module, name):
    return mock.patch.object(module, name, wraps=getattr(module, name))


def weights_in(folder):
    return {name: data for name, data in contents(folder).items() if name.suffix in (".gguf", ".safetensors")}


@pytest.mark.slow
def test_gguf_rungs_share_their_work_and_are_the_lone_runs_files(source, settings, tmp_path):
    mixes = ["q5_k_m", "q4_0", "q3_k_m"]
    settings = settings | {"name": "My-Model", "rotate": True}
    with (
        spy(sequences, "gather_sequences") as text,
        spy(rotation_learning, "_learn") as rotations,
        spy(mixed_precision, "_measure_costs") as sensitivities,
    ):
        result = ptq.quantize(source, tmp_path / "out", weights=mixes, **settings)
    assert (text.call_count, rotations.call_count, sensitivities.call_count) == (1, 1, 1)
    for mix, variant in zip(mixes, result["variants"], strict=True):
        lone = ptq.quantize(source, tmp_path / mix, weights=mix, **settings)
        assert (variant["weights"], variant["file"]) == (mix, f"My-Model-{mix.upper()}.gguf")
        assert (tmp_path / "out" / variant["file"]).read_bytes() == (tmp_path / mix / lone["file"]).read_bytes()
        assert (variant["bytes"], variant["validation"]["kl"]) == (lone["bytes"], lone["validation"]["kl"])
    card = (tmp_path / "out" / "README.md").read_text()
    assert all(f"[{each['file']}]({each['file']})" in card for each in result["variants"])
    recommended = re.search(r"llama-cli -m (\S+)", card)[1]
    assert (tmp_path / "out" / "Modelfile").read_text().startswith(f"FROM {recommended}\n")
    assert len(ElementTree.parse(tmp_path / "out" / "ladder.svg").findall("{*}circle")) == 3
    assert not any(b"private-folder" in data for data in contents(tmp_path / "out").values())


def test_other_formats_get_a_subfolder_each(llama, quick, tmp_path):
    settings = quick | {"validate": True, "method": "gptq"}
    result = ptq.quantize(llama, tmp_path / "out", bits=[8, 4], **settings)
    assert {each["file"]: each["weights"] for each in result["variants"]} == {"W8A16": "int8", "W4A16": "int4"}
    ptq.quantize(llama, tmp_path / "lone", bits=4, **settings)
    assert weights_in(tmp_path / "out" / "W4A16") == weights_in(tmp_path / "lone")
    card = (tmp_path / "out" / "README.md").read_text()
    assert "[W4A16](W4A16)" in card
    assert "vllm serve ./W" in card
    assert card.count("The original itself scores a perplexity of") == 1
    assert not any(str(quick["dataset"]).encode() in data for data in contents(tmp_path / "out").values())


@pytest.mark.parametrize(("first", "added"), [("q8_0,q4_0", "q5_0"), ("int8,int4", "int3")])
def test_one_more_rung_adds_only_that_one(first, added, source, tmp_path):
    ptq.quantize(source, tmp_path, weights=first, **RTN)
    before = weights_in(tmp_path)
    with spy(run, "run_plan") as solving:
        assert len(ptq.quantize(source, tmp_path, weights=first, dry_run=True, **RTN)["variants"]) == 2
        result = ptq.quantize(source, tmp_path, weights=f"{added},{first}", **RTN)
    assert (solving.call_count, len(result["variants"])) == (1, 3)
    assert weights_in(tmp_path).items() > before.items()
    assert (tmp_path / "README.md").read_text().count("\n| [") == 3


@pytest.mark.parametrize("weights", ["q8_0,q4_0", "int8,int4"])
def test_a_rung_of_other_settings_or_with_damage_is_replaced_only_if_asked(weights, source, tmp_path):
    ptq.quantize(source, tmp_path, weights=weights, **RTN)
    before = contents(tmp_path)
    with pytest.raises(ptq.PtqError, match="--overwrite"):
        ptq.quantize(source, tmp_path, weights=weights, calibrator="minmax", **RTN)
    assert contents(tmp_path) == before
    damaged = tmp_path / min(weights_in(tmp_path))
    damaged.write_bytes(damaged.read_bytes()[:-1] + b"?")
    with pytest.raises(ptq.PtqError, match="--overwrite"):
        ptq.quantize(source, tmp_path, weights=weights, **RTN)
    with spy(run, "run_plan") as solving:
        ptq.quantize(source, tmp_path, weights=weights, overwrite=True, **RTN)
    assert solving.call_count == 1
    assert weights_in(tmp_path).items() <= before.items()


@pytest.mark.parametrize("weights", ["q8_0,q4_0", "int8,int4"])
def test_it_resumes(weights, source, tmp_path):
    ptq.quantize(source, tmp_path / "whole", weights=weights, **RTN)
    stopping = mock.Mock(wraps=run.write_reports, side_effect=[mock.DEFAULT, KeyboardInterrupt])
    with mock.patch.object(run, "write_reports", stopping), pytest.raises(KeyboardInterrupt):
        ptq.quantize(source, tmp_path / "out", weights=weights, **RTN)
    with mock.patch("ptq.pipeline.loop.solve_block", side_effect=AssertionError):
        ptq.quantize(source, tmp_path / "out", weights=weights, **RTN)
    assert weights_in(tmp_path / "out") == weights_in(tmp_path / "whole")


@pytest.mark.parametrize("weights", ["q8_0,q4_0", "int8,int4"])
def test_another_result_is_left_alone(weights, source, tmp_path):
    ptq.quantize(source, tmp_path, **RTN)
    before = contents(tmp_path)
    with pytest.raises(ptq.PtqError, match="another folder"):
        ptq.quantize(source, tmp_path, weights=weights, **RTN)
    assert contents(tmp_path) == before


def test_a_model_in_memory_is_taken_too(tmp_path):
    result = ptq.quantize(tiny_model(), tmp_path, tokenizer=tiny_tokenizer(), bits=[8, 4], **RTN)
    assert len(result["variants"]) == 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"weights": "q8_0,int4"}, "one format"),
        ({"weights": "q8_0,q9"}, "'q9' is not one of"),
        ({"bits": [4, 7]}, "bits must be one of"),
        ({"weights": "q8_0,q4_0", "target_kl": 0.1}, "Give one of them"),
        ({"weights": "q8_0,q4_0", "name": "../up"}, "name must be"),
        ({"layers": {"mlp": {"bits": [3, 4]}}}, "only one value"),
    ],
    ids=str,
)
def test_what_is_refused_before_any_work(settings, message, source, tmp_path):
    with pytest.raises(ptq.PtqError, match=message):
        ptq.quantize(source, tmp_path / "out", **{"method": "rtn"} | settings)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("flags", ["--bits 8 --bits 4", "--weights INT8,int4", "--config ladder.yaml"])
def test_flags_and_recipes_ask_alike(flags, llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ladder.yaml").write_text("bits: [8, 4]")
    command = ["quantize", str(llama), "--dry-run", *flags.split()]
    planned = json.loads(CliRunner().invoke(main, [*command, "--json"]).stdout)
    assert [each["weights"] for each in planned["variants"]] == ["int8", "int4"]
    assert "W8A16" in CliRunner().invoke(main, command).stdout
