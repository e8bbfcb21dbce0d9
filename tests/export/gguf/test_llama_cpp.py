"""Real llama.cpp runs our files as ptq does."""

import json
import re
import subprocess
from copy import deepcopy

import gguf
import pytest
import torch
from transformers import AutoTokenizer

import ptq
from ptq.export.gguf import architectures
from ptq.export.gguf.gguf_layers import CODEBOOK_TYPES
from ptq.export.gguf.gguf_source import open_gguf
from ptq.formats.gguf_types import GGUF_MIXES
from ptq.model.loader import load_whole_model
from ptq.model.opening import open_source
from ptq.model.skeleton import build_skeleton
from ptq.model.stacked_experts import with_experts_split
from ptq.planning.plan import make_plan
from ptq.sources.model_ref import ModelRef
from tests.export.gguf.models import (
    CHAT,
    MODELS,
    TEMPLATE,
    TEXT,
    UNSEEN,
    largest_difference,
    llama_cpp_tokens,
    run_llama_cpp,
    save_model,
    tokenizer_of,
    write_unquantized,
)
from tests.tiny import FAMILIES, RELATIVES, gap, logits, stock

pytestmark = pytest.mark.llama_cpp
CPU = torch.device("cpu")
RTN = {"method": "rtn", "validate": False, "device": "cpu"}
TOLERANCE = 0.02  # llama.cpp looks GELU up in a float16 table
QUANTIZED_TOLERANCE = 0.15  # and it may round the activations of quantized layers to 8 bits
MIXES = ("q8_0", "q5_k_m", "q5_1", "q4_k_m", "q4_1", "iq4_nl", "q3_k_l", "iq3_xs", "iq2_m", "q2_k")
MIXES += ("q4_k_s", "q5_0", "q4_k_m", "iq3_xxs", "iq4_xs", "q4_k_m", "q3_k_m", "q6_k")


def save_without_routing(folder, family):
    """Every token goes to all experts. Rounded activations would tip a near tie in the router."""
    is_routed = "num_experts_per_tok" in (FAMILIES | RELATIVES)[family]
    is_grouped = "n_group" in MODELS[family][1]
    settings = ({"num_experts_per_tok": 4} if is_routed else {}) | ({"n_group": 1} if is_grouped else {})
    return save_model(folder, family, **settings)


def as_ptq_reads_it(path, source, template=None):
    original = with_experts_split(build_skeleton(open_source(ModelRef(source))))
    return load_whole_model(build_skeleton(open_gguf(path, original, template, CPU)), CPU)


@pytest.mark.parametrize("family", MODELS)
def test_the_conversion_alone_gives_the_models_log_probabilities(family, tmp_path):
    source = save_model(tmp_path / "in", family)
    assert largest_difference(write_unquantized(source, tmp_path / "a.gguf"), stock(source)) < TOLERANCE


def test_a_wrong_permutation_would_be_seen(tmp_path, monkeypatch):
    monkeypatch.setitem(architectures.ARCHITECTURES, "llama", architectures.LLAMA._replace(interleaves_rope=False))
    source = save_model(tmp_path / "in")
    assert largest_difference(write_unquantized(source, tmp_path / "a.gguf"), stock(source)) > 3 * QUANTIZED_TOLERANCE


@pytest.mark.parametrize(("family", "mix"), list(zip(MODELS, MIXES, strict=True)))
@pytest.mark.slow
def test_a_quantized_file_gives_ptqs_log_probabilities_and_the_same_tokens(family, mix, tmp_path):
    source = save_without_routing(tmp_path / "in", family)
    (tmp_path / "text.txt").write_text(TEXT * 4)
    text = {"dataset": str(tmp_path / "text.txt"), "samples": 4, "seq_len": 64}
    result = ptq.quantize(source, tmp_path / "out", weights=mix, **RTN | text | {"method": "awq"})
    path = tmp_path / "out" / result["file"]
    as_validated = as_ptq_reads_it(path, source)
    assert largest_difference(path, as_validated) < 2 * QUANTIZED_TOLERANCE  # recurrent layers pile that rounding up
    run_llama_cpp("quantize", "--allow-requantize", path, tmp_path / "widened.gguf", "f32", 1)
    assert largest_difference(tmp_path / "widened.gguf", as_validated) < 3 * TOLERANCE
    tokenizer = AutoTokenizer.from_pretrained(source)
    assert llama_cpp_tokens(path, f"\n{UNSEEN}")[-20:] == tokenizer(f"\n{UNSEEN}").input_ids[-20:]
    chat = tokenizer.apply_chat_template(CHAT, tokenize=False)
    assert llama_cpp_tokens(path, chat, "--no-bos") == tokenizer.apply_chat_template(CHAT)["input_ids"]
    assert gguf.GGUFReader(path).get_field("tokenizer.chat_template").contents() == tokenizer.chat_template


@pytest.mark.parametrize("name", [*CODEBOOK_TYPES, "bf16", "f16"])
def test_a_file_all_of_one_type_gives_ptqs_log_probabilities(name, tmp_path):
    source = save_model(tmp_path / "in", num_hidden_layers=1, intermediate_size=256)
    result = ptq.quantize(source, tmp_path / "out", weights=name, layers={"*": {"weights": name}}, **RTN)
    path = tmp_path / "out" / result["file"]
    assert {kind.name for kind in types_in(path).values()} == {name.upper(), "F32"}
    assert largest_difference(path, as_ptq_reads_it(path, source)) < QUANTIZED_TOLERANCE


@pytest.mark.parametrize(
    ("family", "settings", "name"),
    [
        ("llama", {}, "Q4_0"),
        ("qwen3", {"bits": 5, "symmetric": False, "group_size": 32}, "Q5_1"),
        ("gpt2", {"bits": 8, "granularity": "channel"}, "Q8_0"),
        ("qwen3_moe", {"symmetric": False, "embeddings": "int8"}, "mixed"),
    ],
    ids=str,
)
def test_an_exported_checkpoint_keeps_its_weights(family, settings, name, export, tmp_path):
    source = save_without_routing(tmp_path / "in", family)
    ptq.quantize(source, tmp_path / "out", **RTN | settings)
    path = export(tmp_path / "out", "gguf") / f"model-{name}.gguf"
    checkpoint = ptq.load(tmp_path / "out", device="cpu")
    assert gap(logits(as_ptq_reads_it(path, source)), logits(checkpoint)) < 0.01
    assert largest_difference(path, checkpoint) < QUANTIZED_TOLERANCE


def test_a_scheme_that_no_type_holds_is_not_exported(export, tmp_path):
    ptq.quantize(save_model(tmp_path / "in"), tmp_path / "out", bits=3, **RTN)
    with pytest.raises(ptq.PtqError, match="--format gguf --weights q3_k_m"):
        export(tmp_path / "out", "gguf")


@pytest.mark.parametrize(
    "kind",
    ["gpt-2", "smollm", "llama-bpe", "dbrx", "qwen2", "qwen35", "deepseek-v3", "tekken", "gpt-4o", "llama", "gemma"],
)
def test_each_kind_of_tokenizer(kind, tmp_path):
    source = save_model(tmp_path / "in", tokenizer=tokenizer_of(kind, has_template=False), num_hidden_layers=1)
    path = write_unquantized(source, tmp_path / "a.gguf")
    text = TEXT + UNSEEN + ("" if kind == "llama" else "<think>so</s>")  # see the condition on its spaces
    assert llama_cpp_tokens(path, text) == AutoTokenizer.from_pretrained(source)(text).input_ids


def types_in(path):
    return {tensor.name: tensor.tensor_type for tensor in gguf.GGUFReader(path).tensors}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"num_hidden_layers": 16, "num_key_value_heads": 1, "intermediate_size": 256}),
        ("gpt2", {"num_hidden_layers": 8, "n_inner": 96}),
        ("qwen3_moe", {"num_experts": 8, "moe_intermediate_size": 32}),
        ("qwen3_moe", {"num_experts": 4, "num_hidden_layers": 8}),
        ("qwen3", {"hidden_size": 96, "num_hidden_layers": 8}),
    ],
    ids=["grouped", "fused-and-tied", "eight-experts", "four-experts", "narrow"],
)
def test_each_mix_has_llama_quantizes_types(family, settings, tmp_path):
    source = save_model(tmp_path / "in", family, **settings)
    unquantized = write_unquantized(source, tmp_path / "a.gguf")
    (tmp_path / "text.txt").write_text(TEXT * 4)
    matrix = tmp_path / "imatrix.gguf"
    run_llama_cpp("imatrix", "-m", unquantized, "-f", tmp_path / "text.txt", "-c", 64, "--no-ppl", "-o", matrix)
    for mix in GGUF_MIXES:
        # An importance matrix makes its IQ mixes smaller, and some others larger.
        flags = ["--imatrix", matrix] * mix.startswith("iq")
        listed = subprocess.check_output(
            ["llama-quantize", "--dry-run", *flags, unquantized, mix],
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        layers = plan_of(source, mix)
        expected = {name: kind.lower() for name, kind in re.findall(r"\] (\S+) +- .* MiB \((\w+)\)", listed)}
        assert len(expected) > 10
        assert layers == {name: expected[name] for name in layers}, mix
        assert set(expected.values()) - set(layers.values()) <= {"f16"}  # its last resort, where ptq changes nothing


def plan_of(source, mix):
    """By the file's names, the type of each quantized tensor."""
    plan = make_plan(ModelRef(source), ptq.Recipe(weights=mix, **RTN), {})
    schemes = {
        placement.name: plan.layers.schemes.get(placement.layers[0]) for placement in plan.exporter.layout.placements
    }
    return {name: scheme.weights.element.name for name, scheme in schemes.items() if scheme}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mix", "family"), [("q4_k_m", "llama"), ("q2_k", "gpt2"), ("iq3_s", "qwen3_moe"), ("q4_0", "llama")]
)
def test_the_default_method_spends_no_more_than_llama_quantize(mix, family, tmp_path):
    source = save_model(tmp_path / "in", family)
    theirs = tmp_path / "theirs.gguf"
    run_llama_cpp("quantize", write_unquantized(source, tmp_path / "a.gguf"), theirs, mix.upper(), 1)
    (tmp_path / "text.txt").write_text(TEXT * 4)
    text = {"dataset": str(tmp_path / "text.txt"), "samples": 4, "seq_len": 64, "method": "auto"}
    result = ptq.quantize(source, tmp_path / "out", weights=mix, **RTN | text)
    ours = tmp_path / "out" / result["file"]
    assert 0.97 * theirs.stat().st_size < ours.stat().st_size <= theirs.stat().st_size
    assert (types_in(ours) == types_in(theirs)) == (mix == "q4_0")
    assert any(name.startswith("iq") for name in result["layers_by_type"]) == mix.startswith("iq")


@pytest.mark.parametrize("mix", ["Q3_K_M", "IQ3_S"])
def test_llama_quantizes_own_file_is_read_as_llama_cpp_runs_it(mix, tmp_path):
    source = save_model(tmp_path / "in")
    theirs = tmp_path / "theirs.gguf"
    run_llama_cpp("quantize", write_unquantized(source, tmp_path / "a.gguf"), theirs, mix, 1)
    assert largest_difference(theirs, as_ptq_reads_it(theirs, source)) < QUANTIZED_TOLERANCE
    assert largest_difference(theirs, stock(source)) > 3 * QUANTIZED_TOLERANCE


def test_every_stop_token_stops_and_a_processors_template_is_kept(tmp_path):
    tokenizer = deepcopy(tokenizer_of("llama-bpe", has_template=False))
    stops = ["<|eot_id|>", "<|eom_id|>", "<|mine|>"]
    tokenizer.add_tokens(stops, special_tokens=True)
    source = save_model(tmp_path / "in", tokenizer=tokenizer, num_hidden_layers=1)
    ids = [tokenizer.eos_token_id, *tokenizer.convert_tokens_to_ids(stops)]
    (source / "generation_config.json").write_text(json.dumps({"eos_token_id": ids}))
    (source / "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    path = write_unquantized(source, tmp_path / "a.gguf")
    log = subprocess.run(["llama-tokenize", "-m", path, "-p", "a"], capture_output=True, text=True, errors="replace")
    assert set(map(int, re.findall(r"EOG token += (\d+)", log.stderr))) == set(ids)
    assert gguf.GGUFReader(path).get_field("tokenizer.chat_template").contents() == TEMPLATE
