"""`ptq quantize` to GGUF, and `eval` and `inspect` on the result."""

import json
import sys

import gguf
import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

import ptq
from ptq.commands.inspect import inspect
from ptq.pipeline import loop
from ptq.sources.model_ref import ModelRef
from tests.export.gguf.models import MODELS, SIZES, TEXT, save_model, tokenizer_of
from tests.pretend_gpu import pretend_gpu
from tests.test_cli import run
from tests.tiny import BASE, FAMILIES, contents, tiny_tokenizer

RTN = {"method": "rtn", "validate": False}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("source"))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "text.txt"
    path.write_text("".join(f"{number} {TEXT[number:]}" for number in range(20)))
    return {"dataset": str(path), "samples": 8, "seq_len": 64, "device": "cpu"}


@pytest.fixture(scope="module")
def made(source, data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("made")
    return folder, ptq.quantize(source, folder, weights="Q3_K_M", **data)


def types_in(folder):
    (path,) = folder.glob("*.gguf")
    return {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}


def test_the_folder_holds_one_file_of_the_planned_size(made, source, data, tmp_path):
    folder, result = made
    assert {path.name for path in folder.iterdir()} == {
        "model-Q3_K_M.gguf",
        "Modelfile",
        "README.md",
        "ptq.json",
        "report.html",
    }
    assert (folder / "Modelfile").read_text().startswith("FROM ./model-Q3_K_M.gguf\n")
    assert "llama-cli -m THIS_MODEL/model-Q3_K_M.gguf" in (folder / "README.md").read_text()
    tensors = gguf.GGUFReader(folder / result["file"]).tensors
    assert result["bytes"] == (folder / result["file"]).stat().st_size
    assert result["tensor_bytes"] == sum(tensor.n_bytes for tensor in tensors)
    planned = ptq.quantize(source, tmp_path, weights="q3_k", dry_run=True, **data)["tensor_bytes"]
    assert 0.98 * planned < sum(tensor.n_bytes for tensor in tensors if tensor.name != "rope_freqs.weight") <= planned


@pytest.mark.slow
def test_the_record_repeats_the_run(made, source, tmp_path):
    ptq.quantize(source, tmp_path, made[0] / "ptq.json")
    assert contents(tmp_path) == contents(made[0])


def test_the_full_solver_beats_rounding_on_the_written_file(made, source, data, tmp_path):
    ptq.quantize(source, tmp_path, weights="q3_k_m", **RTN)
    how = {"dataset": data["dataset"], "reference": source, "seq_len": 64}
    solved, rounded = (ptq.perplexity(model, **how) for model in (made[0] / made[1]["file"], tmp_path))
    assert solved["kl"] == pytest.approx(made[1]["validation"]["kl"], rel=0.5)
    assert 0 < solved["kl"] < 0.6 * rounded["kl"]


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3_moe"])
@pytest.mark.slow
def test_a_target_is_met_and_chooses_types(family, data, tmp_path):
    source = save_model(tmp_path / "in", family)
    size = ptq.quantize(source, tmp_path / "out", weights="q4_k_s", dry_run=True)["bytes"]
    ptq.quantize(source, tmp_path / "out", format="gguf", target_size=size, **data | RTN)
    assert 0.97 * size < (tmp_path / "out" / "model-mixed.gguf").stat().st_size <= size
    assert len(set(types_in(tmp_path / "out").values()) - {"F32"}) > 2


@pytest.mark.slow
def test_an_interrupted_run_ends_with_the_same_bytes(made, source, tmp_path, monkeypatch):
    solve = loop.solve_block
    with monkeypatch.context() as patch:
        patch.setattr(
            loop, "solve_block", lambda job, config: solve(job, config) if ".0." in job.prefix else sys.exit()
        )
        with pytest.raises(SystemExit):
            ptq.quantize(source, tmp_path, made[0] / "ptq.json")
    assert [path.name for path in tmp_path.iterdir()] == [".partial"]
    ptq.quantize(source, tmp_path, made[0] / "ptq.json")
    assert contents(tmp_path) == contents(made[0])


@pytest.mark.parametrize("mix", ["q2_k", "q4_1", "iq2_xs"])
@pytest.mark.slow
def test_tuning_gains_on_the_written_file(mix, source, data, tmp_path):
    settings = data | {"weights": mix, "method": "rtn", "calibrator": "mse" if mix.startswith("iq") else "minmax"}
    plain = ptq.quantize(source, tmp_path / "plain", **settings)
    tuned = ptq.quantize(source, tmp_path / "tuned", tune=16, **settings)
    assert tuned["bytes"] == plain["bytes"]
    assert tuned["validation"]["kl"] < 0.98 * plain["validation"]["kl"]


def test_overwriting_keeps_other_mixes_and_other_files(source, tmp_path):
    ptq.quantize(source, tmp_path, weights="q4_0", **RTN)
    (tmp_path / "model-F16.gguf").write_text("mine")
    with pytest.raises(ptq.PtqError, match="--overwrite"):
        ptq.quantize(source, tmp_path, weights="q8_0", **RTN)
    ptq.quantize(source, tmp_path, weights="q8_0", overwrite=True, **RTN)
    assert {path.name for path in tmp_path.glob("*.gguf")} == {"model-F16.gguf", "model-Q4_0.gguf", "model-Q8_0.gguf"}


def test_patterns_set_types_and_reach_a_tied_head(tmp_path):
    source = save_model(tmp_path / "in", "qwen3", intermediate_size=96)
    layers = {"lm_head": {"weights": "Q5_1"}, "k_proj": {"weights": "iq4_xs"}}
    result = ptq.quantize(source, tmp_path / "out", format="gguf", layers=layers, ignore=["layers.0.mlp"], **RTN)
    expected = {"token_embd": "Q5_1", "blk.1.attn_k": "IQ4_XS", "blk.1.attn_q": "Q4_K", "blk.0.ffn_up": "F32"}
    assert types_in(tmp_path / "out").items() >= {f"{name}.weight": kind for name, kind in expected.items()}.items()
    assert any("256 does not divide the input size of 1 layer" in note for note in result["notes"])
    ptq.quantize(source, tmp_path / "float-head", format="gguf", ignore=["lm_head"], **RTN)
    assert types_in(tmp_path / "float-head")["token_embd.weight"] == "F32"


@pytest.mark.parametrize(
    ("family", "overrides", "settings", "message"),
    [
        ("llama", {"hidden_act": "gelu"}, {}, "only with hidden_act = silu"),
        ("qwen3_moe", {"norm_topk_prob": False}, {}, "norm_topk_prob"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, {}, "dynamic rope"),
        ("llama", {"tokenizer": tiny_tokenizer()}, {}, "WordLevel tokenizer"),
        ("llama", {}, {"weights": "int4"}, "GGUF has no int4"),
        ("llama", {}, {"group_size": 32}, "--group-size does not apply"),
        ("llama", {}, {"format": "compressed-tensors", "weights": "q4_0"}, "needs --format gguf"),
        ("llama", {}, {"layers": {"mlp": {"bits": 4}}}, "can only be given"),
        ("llama", {"intermediate_size": 96}, {"layers": {"mlp": {"weights": "q4_k"}}}, r"down_proj \(96\)"),
        ("qwen3_moe", {}, {"ignore": ["experts.1"]}, "GGUF stacks"),
        ("llama", {}, {"max_memory": "100MB"}, "needs at least"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_plan_refuses_what_it_cannot_write(family, overrides, settings, message, tmp_path):
    source = save_model(tmp_path / "in", family, **overrides)
    with pytest.raises(ptq.PtqError, match=message):
        ptq.quantize(source, tmp_path / "out", dry_run=True, **{"format": "gguf"} | settings)


def test_an_unknown_splitting_rule_is_never_guessed(tmp_path):
    path = save_model(tmp_path / "in", tokenizer=tokenizer_of("dbrx")) / "tokenizer.json"
    path.write_text(path.read_text().replace("{1,3}", "{1,2}"))
    with pytest.raises(ptq.PtqError, match="pre-tokenizer"):
        ptq.quantize(tmp_path / "in", tmp_path / "out", format="gguf", dry_run=True)


def test_a_file_is_scored_only_against_its_own_original(made, data, tmp_path):
    for overrides, message in (
        ({"num_hidden_layers": 1}, "it has blk.1"),
        ({"intermediate_size": 256}, r"ffn_gate.weight is \[512, 256\]"),
        ({"rms_norm_eps": 0.1}, "layer_norm_rms_epsilon is"),
    ):
        with pytest.raises(ptq.PtqError, match=message):
            ptq.perplexity(made[0], reference=save_model(tmp_path / "other", **overrides), dataset=data["dataset"])
    with pytest.raises(ptq.PtqError, match="as the reference"):
        ptq.perplexity(made[0], dataset=data["dataset"])
    with pytest.raises(ptq.PtqError, match=r"Run it with llama\.cpp"):
        ptq.load(made[0])


def test_inspect_summarizes_and_finds_damage(made, tmp_path):
    folder, result = made
    found = json.loads(run("inspect", folder, "--json").stdout)
    counts = {name.split()[0].lower(): totals["layers"] for name, totals in found["schemes"].items()}
    assert (counts, found["damage"]) == (result["layers_by_type"], [])
    assert found["validation"]["kl"] == result["validation"]["kl"]
    content = bytearray((folder / result["file"]).read_bytes())
    path = tmp_path / result["file"]
    head = next(tensor for tensor in gguf.GGUFReader(folder / result["file"]).tensors if tensor.name == "output.weight")
    content[head.data_offset : head.data_offset + 210] = b"\xff" * 210  # so the first block's unit is NaN, in any type
    path.write_bytes(content)
    assert inspect(ModelRef(path))["damage"] == ["output.weight holds inf or NaN."]
    (tmp_path / "ptq.json").write_bytes((folder / "ptq.json").read_bytes())
    assert f"{path.name} has changed since it was written." in inspect(ModelRef(path))["damage"]
    causes = {0: "empty file", 3: "ends within its header", 100: "ends within its header|states a length"}
    for length, cause in (causes | {len(content) - 100: r"ends within \S+\.weight"}).items():
        path.write_bytes(content[:length])
        with pytest.raises(ptq.PtqError, match=cause):
            inspect(ModelRef(path))


@pytest.mark.slow
def test_no_tensor_is_left_on_the_host(data, tmp_path):
    source = save_model(tmp_path / "in", num_hidden_layers=1, intermediate_size=32)
    with pretend_gpu() as device:
        result = ptq.quantize(source, tmp_path / "out", format="gguf", target_bits=4.5, **data | {"device": device})
    assert result["validation"]["device"] == device


@pytest.mark.gpu
@pytest.mark.parametrize("settings", [{"weights": "q2_k"}, {"weights": "iq4_xs"}, {"target_bits": 5}], ids=str)
def test_a_gpu_does_as_well_as_a_cpu(settings, data, tmp_path):
    source = save_model(tmp_path / "in", dtype=torch.bfloat16)
    kl = {}
    for device in ("cpu", "cuda"):
        result = ptq.quantize(source, tmp_path / device, format="gguf", **settings | data | {"device": device})
        kl[device] = result["validation"]["kl"]
    assert kl["cuda"] == pytest.approx(kl["cpu"], rel=0.3)


def test_a_tower_that_is_left_out_is_no_saving(tmp_path):
    language = BASE | FAMILIES["gemma3_text"] | SIZES | MODELS["gemma3_text"][1]
    vision = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = AutoModelForImageTextToText.from_config(
        AutoConfig.for_model("gemma3", text_config=language, vision_config=vision)
    )
    model.save_pretrained(tmp_path / "in")
    tokenizer_of("gemma").save_pretrained(tmp_path / "in")
    plan = ptq.quantize(tmp_path / "in", tmp_path / "out", format="gguf", dry_run=True)
    assert plan["original_bytes"] == sum(weight.nbytes for weight in model.model.language_model.parameters())


@pytest.mark.parametrize("name", ["imatrix.gguf", "imatrix_unsloth.dat", "Model-8B.imatrix"])
@pytest.mark.parametrize("role", ["model", "dataset", "calibration"])
def test_an_importance_matrix_as_input_gets_what_to_pass_instead(name, role, llama, tmp_path):
    (tmp_path / name).write_bytes(b"GGUF")
    settings = {"model": llama, "method": "int8", "static": True, "dry_run": True} | {role: tmp_path / name}
    with pytest.raises(ptq.PtqError, match=r"is an importance matrix.*--dataset"):
        ptq.quantize(settings.pop("model"), tmp_path / "out", **settings)


def test_a_folder_of_gguf_files_as_the_model_gets_what_to_pass_instead(tmp_path):
    for name in ("a-Q4_K_M-imatrix.gguf", "a-Q8_0.gguf"):
        (tmp_path / name).write_bytes(b"GGUF")
    for model in (tmp_path, tmp_path / "a-Q4_K_M-imatrix.gguf"):
        with pytest.raises(ptq.PtqError, match=r"is in GGUF.*pass the original"):
            ptq.quantize(model, tmp_path / "out", dry_run=True)
