"""Streaming, folds and the written files on many architectures, against stock transformers."""

import inspect

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

import ptq
from ptq.model.attention import intercept_attention, on_kv_cache
from ptq.model.call import capture, hidden_states_of
from ptq.model.linears import block_linears
from ptq.model.loader import load_block, load_outside_blocks
from ptq.model.opening import open_source
from ptq.model.skeleton import build_skeleton
from ptq.model.stacked_experts import with_experts_split
from ptq.model.stream import Stream
from ptq.pipeline.block import NO_RESIDUAL
from ptq.probing.folds import apply_fold
from ptq.probing.tracer import BlockTracer
from ptq.sources.model_ref import ModelRef
from tests.tiny import BASE, FAMILIES, gap, logits, save_tiny, some_tokens, stock, tiny_model

CPU = torch.device("cpu")
# compressed-tensors skips Conv1D; two read `.weight` of a packed layer as they load; two need stacked experts.
PTQ_ONLY = {"gpt2", "gpt_bigcode", "falcon", "gpt_oss", "granitemoe"}


def walk(folder):
    """Yields each block with its structure and the stream at its entrance, and advances through it."""
    skeleton = with_experts_split(build_skeleton(open_source(ModelRef(folder))))
    load_outside_blocks(skeleton, CPU)
    stream, tracer = Stream(skeleton, [some_tokens()], CPU), BlockTracer(skeleton, CPU, with_folds=True)
    for index in range(len(skeleton.blocks)):
        block, prefix = load_block(skeleton, index, CPU), skeleton.prefix(index)
        layers = [name.removeprefix(prefix) for name in block_linears(skeleton) if name.startswith(prefix)]
        yield block, tracer.trace_next(block, layers), stream
        stream.advance(block)


@pytest.mark.parametrize("family", FAMILIES)
def test_folds_and_streaming_change_no_logit(family, tmp_path):
    folder = save_tiny(tmp_path, family)
    for block, structure, stream in walk(folder):  # noqa: B007
        assert structure.folds
        for fold in structure.folds:
            apply_fold(block, fold, torch.randn(int(fold.rows.max()) + 1).mul(0.7).exp()[fold.rows], torch.float32)
    assert gap(torch.stack([row for _, row in stream.logits()]), logits(stock(folder))) < 1e-4


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.slow
def test_the_default_method_gives_a_checkpoint_that_loads(family, tmp_path, quick):
    folder, ids = save_tiny(tmp_path / "in", family), tmp_path / "ids.jsonl"
    ids.write_text("\n".join(map(str, some_tokens(8, 32).tolist())))  # some families insist on their own tokenizer
    result = ptq.quantize(folder, tmp_path / "out", bits=8, group_size=32, **quick | {"dataset": ids})
    ours = logits(ptq.load(tmp_path / "out", device="cpu"))
    # The median, since a token near a tie may change experts.
    original = logits(stock(folder))
    assert 0 < ((ours - original).norm(dim=-1) / original.norm(dim=-1)).median() < 0.04
    assert not [what for what in result["fallbacks"] if "differentiated" in what]
    assert bool(result["runtimes"]["transformers"]) == (family in PTQ_ONLY)
    is_warned_of = family in PTQ_ONLY or family in ("llama4_text", "bloom")  # which vLLM gets wrong, or fails on
    assert ("cannot serve" in (tmp_path / "out" / "README.md").read_text()) == is_warned_of
    if family not in PTQ_ONLY:
        pytest.importorskip("compressed_tensors")
        assert gap(logits(stock(tmp_path / "out")), ours) < 1e-4


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.slow
def test_a_bfloat16_model_is_probed_as_a_float32_one_is(family, tmp_path):
    def found(dtype):
        blocks = walk(save_tiny(tmp_path, family, dtype=dtype))
        return [(each.stages, [fold.producer for fold in each.folds]) for _, each, _ in blocks]

    assert found(torch.bfloat16) == found(torch.float32)


@pytest.mark.parametrize(("family", "text_family"), [("gemma3", "gemma3_text"), ("llava", "llama")])
@pytest.mark.slow
def test_the_language_part_of_a_vision_model(family, text_family, tmp_path, quick):
    pytest.importorskip("compressed_tensors")
    vision = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    language = BASE | FAMILIES[text_family] | {"model_type": text_family}
    config = AutoConfig.for_model(family, text_config=language, vision_config=vision)
    source = save_tiny(tmp_path / "in", model=AutoModelForImageTextToText.from_config(config))
    assert ptq.quantize(source, tmp_path / "out", **quick | {"validate": True})["layers"] == 14
    assert all("No image" in (tmp_path / "out" / page).read_text() for page in ("README.md", "report.html"))
    model, report = AutoModelForImageTextToText.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(report.values())
    assert gap(logits(model), logits(ptq.load(tmp_path / "out", device="cpu"))) < 1e-4


@pytest.mark.parametrize("family", FAMILIES)
def test_decoding_through_our_attention_is_the_models_own(family):
    model, tokens = tiny_model(family), some_tokens(2, 3)
    expected = model(tokens, use_cache=False).logits[:, -1]
    if not hasattr(inspect.getmodule(model), "ALL_ATTENTION_FUNCTIONS"):  # which depends on the release
        with pytest.raises(ptq.PtqError, match="cannot reach the keys and values"):
            intercept_attention(model)
        return
    intercept_attention(model)
    cache, seen = model(tokens[:, :2], use_cache=True).past_key_values, []
    if family == "deepseek_v3":  # whose latent is watched only as it is made
        assert gap(model(tokens[:, 2:], past_key_values=cache).logits[:, -1], expected) < 1e-4
        return
    with on_kv_cache(model, lambda _, cached: seen.append(cached.shape[2])):
        assert gap(model(tokens[:, 2:], past_key_values=cache).logits[:, -1], expected) < 1e-4
    assert set(seen) == {3}


def leaves(names):
    return "+".join(name.rpartition(".")[2] for name in names)


@pytest.mark.parametrize(
    ("family", "overrides", "expected"),
    [
        ("llama", {}, "input_layernorm>q_proj+k_proj+v_proj v_proj>o_proj "
         "post_attention_layernorm>gate_proj+up_proj up_proj>down_proj"),
        ("gemma3_text", {}, "input_layernorm>q_proj+k_proj+v_proj v_proj>o_proj "
         "pre_feedforward_layernorm>gate_proj+up_proj up_proj>down_proj"),
        ("phi3", {}, "input_layernorm>qkv_proj qkv_proj>o_proj "
         "post_attention_layernorm>gate_up_proj gate_up_proj>down_proj"),
        ("olmo2", {}, "v_proj>o_proj up_proj>down_proj"),
        ("gpt2", {}, "ln_1>c_attn c_attn>c_proj ln_2>c_fc"),
        ("opt", {"do_layer_norm_before": False}, "v_proj>out_proj"),
    ],
)  # fmt: skip
def test_the_folds_found(family, overrides, expected, tmp_path):
    _, structure, _ = next(walk(save_tiny(tmp_path, family, **overrides)))
    found = [f"{leaves([fold.producer])}>{leaves(fold.consumers)}" for fold in structure.folds]
    assert [fold for fold in found if fold != "fc1>fc2"] == expected.split()


@pytest.mark.parametrize(
    ("family", "overrides", "end", "factor"),
    [
        ("llama", {}, None, 1),
        ("granite", {}, None, 0.5),
        ("gpt_neox", {}, None, 1),
        ("falcon", {}, None, 1),
        ("opt", {"do_layer_norm_before": False}, "final_layer_norm", 1),
    ],
)
def test_a_residual_plus_the_layers_output_is_the_stream(family, overrides, end, factor, tmp_path):
    block, structure, stream = next(walk(save_tiny(tmp_path, family, **overrides)))
    assert sum(bool(group.residual) for group in structure.inputs) == 2
    last, call = structure.inputs[-1], next(stream.calls())
    names = [name for name, _ in last.residual if name]
    inputs, outputs = capture(block, call, [end] if end else [], [*names, last.layers[0]])
    outputs[""] = call.hidden_states
    total = sum(outputs[name].flatten() * weight for name, weight in (*last.residual, (last.layers[0], 1)))
    assert gap(total * factor, (inputs[end] if end else hidden_states_of(call.run(block))).flatten()) < 1e-4


def test_no_residual_is_claimed_behind_a_norm(tmp_path, quick):
    _, structure, _ = next(walk(save_tiny(tmp_path, "gemma2")))
    assert not any(group.residual for group in structure.inputs)
    assert len(ptq.quantize(tmp_path, tmp_path / "out", method="gptq", **quick)["fallbacks"][NO_RESIDUAL]) == 4
