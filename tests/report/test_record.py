"""The record, the card and the report, and `ptq inspect`."""

import json
import shutil
from html.parser import HTMLParser

import pytest
import torch
import yaml
from click.testing import CliRunner
from safetensors.torch import load_file, save_file

import ptq
from ptq.cli import main
from ptq.tasks.task import grade
from tests.tiny import contents, save_tiny, tiny_model

NAME = '<img src=x onerror="alert(1)">&\''
SHARD, LAYER = "model-00001-of-00003.safetensors", "model.layers.0.mlp.up_proj"


@pytest.fixture(scope="module")
def made(tmp_path_factory, quick):
    root = tmp_path_factory.mktemp("record")
    source, data = save_tiny(root / NAME), shutil.copy(quick["dataset"], root / f"{NAME}.jsonl")
    (source / "README.md").write_text("---\nlicense: apache-2.0\n---\nThe original.")
    (source / "training_args.bin").write_text("x")
    settings = quick | {"dataset": data, "validate": True, "method": "awq", "max_kl": 1e-6}
    return source, root / "out", ptq.quantize(source, root / "out", **settings)


def inspect(folder):
    result = CliRunner().invoke(main, ["inspect", str(folder), "--json"], catch_exceptions=False)
    found = json.loads(result.stdout)
    assert result.exit_code == bool(found["damage"])
    return found


def test_the_record_repeats_the_run_and_accounts_for_every_file(made, tmp_path):
    source, folder, result = made
    ptq.quantize(source, tmp_path, ptq.Recipe.from_yaml(folder / "ptq.json"))
    assert contents(tmp_path) == contents(folder)
    record = json.loads((folder / "ptq.json").read_text())
    assert (record["version"], record["result"]["validation"]["kl"]) == (3, result["validation"]["kl"])
    assert record["left_out"]["files"] == ["training_args.bin"]
    assert (folder / "original-README.md").read_text().endswith("The original.")


def test_the_card_keeps_the_licence_and_gives_the_verdict(made):
    _, folder, result = made
    _, matter, body = (folder / "README.md").read_text().split("---\n", 2)
    assert yaml.safe_load(matter)["license"] == "apache-2.0"
    assert f"Verdict: {result['verdict']}" in body
    assert "over --max-kl" in body
    assert [grade(kl) for kl in (0.005, 0.07, 1.2)] == ["nearly lossless", "noticeable loss", "ruined"]


def test_the_report_plots_every_layer_fetches_nothing_and_keeps_names_as_text(made):
    tags, attributes, texts, parser = [], set(), [], HTMLParser()
    parser.handle_starttag = lambda tag, pairs: (tags.append(tag), attributes.update(name for name, _ in pairs))
    parser.handle_data = texts.append
    parser.feed((made[1] / "report.html").read_text("utf-8"))
    assert (tags.count("svg"), tags.count("circle")) == (7 + 1, 14 + 2)  # and the KL by position
    assert not {"img", "script", "link"} & set(tags)
    assert not {"src", "href", "onerror"} & attributes
    assert NAME in texts


def test_a_sound_checkpoint_is_summarized(made):
    found = inspect(made[1])
    assert (found["damage"], found["unchecked"], found["validation"]["kl"]) == ([], [], made[2]["validation"]["kl"])
    assert found["schemes"][made[2]["scheme"]]["layers"] == 14


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop(f"{LAYER}.weight_scale"), "weight_scale is missing"),
        (lambda t: t.pop("model.layers.0.input_layernorm.weight"), "no tensor for model.layers.0.input_layernorm"),
        (lambda t: t[f"{LAYER}.weight_scale"][0].fill_(torch.nan), "weight_scale holds inf or NaN"),
        (lambda t: t.update({f"{LAYER}.weight_packed": t[f"{LAYER}.weight_packed"][1:]}), "does not match its config"),
        (lambda t: t[f"{LAYER}.weight_packed"][0, 0].bitwise_xor_(1), f"{SHARD} has changed"),
    ],
)
def test_damage_is_found(change, message, made, tmp_path):
    folder = shutil.copytree(made[1], tmp_path / "copy")
    tensors = {key: tensor.clone() for key, tensor in load_file(folder / SHARD).items()}
    change(tensors)
    save_file(tensors, folder / SHARD, {"format": "pt"})
    assert any(message in line for line in inspect(folder)["damage"])


@pytest.mark.parametrize("preset", ["W4A16_ASYM", "FP8_DYNAMIC", "NVFP4A16"])
def test_another_writers_checkpoint(preset, tmp_path):
    library = pytest.importorskip("compressed_tensors")
    scheme, model = library.quantization.preset_name_to_scheme(preset, ["Linear"]), tiny_model(dtype=torch.bfloat16)
    config = library.QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"])
    library.quantization.apply_quantization_config(model, config)
    for name, parameter in model.named_parameters():
        if name.endswith("_scale"):
            parameter.fill_(0.03125)
    compressor = library.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    found = inspect(tmp_path)
    assert [totals["layers"] for totals in found["schemes"].values()] == [14]
    assert (found["damage"], len(found["unchecked"])) == ([], 1)


@pytest.mark.parametrize(
    "card",
    [
        "---\nlicense: mit\ndate: 2024-02-30\n---\n",
        "\n---\nlicense: mit\n---\nText",
        "--- \nlicense: mit\n--- \nText",
        "\ufeff---\r\nlicense: mit\r\n---",
    ],
)
def test_the_licence_survives_an_untidy_card(card, tmp_path):
    (save_tiny(tmp_path / "in") / "README.md").write_bytes(card.encode())
    ptq.quantize(tmp_path / "in", tmp_path / "out", method="rtn", validate=False)
    assert yaml.safe_load((tmp_path / "out" / "README.md").read_text().split("---\n")[1])["license"] == "mit"


def test_names_stay_text_in_the_card(made):
    body = (made[1] / "README.md").read_text().split("---\n", 2)[2]
    assert "&lt;img" in body
    assert "<img" not in body


def test_the_report_lists_only_the_settings_that_were_used(made):
    report = (made[1] / "report.html").read_text()
    assert "calibrator" in report
    assert "act_order" not in report


@pytest.mark.parametrize(
    ("name", "change", "status"),
    [
        ("ptq.json", {"files": None}, 1),
        ("ptq.json", {"result": None}, 0),
        ("ptq.json", {"result": {"validation": {"kl": "low"}}}, 0),
        ("config.json", {"quantization_config": "int4"}, 1),
        ("config.json", {"quantization_config": {"quant_method": "compressed-tensors", "config_groups": [1]}}, 1),
    ],
    ids=str,
)
def test_inspect_outlives_malformed_json(name, change, status, made, tmp_path):
    path = shutil.copytree(made[1], tmp_path / "copy") / name
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    assert CliRunner().invoke(main, ["inspect", str(path.parent)], catch_exceptions=False).exit_code == status
