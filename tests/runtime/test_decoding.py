"""Decoding with a static cache, against one pass of stock transformers over the whole sequence."""

import pytest
import torch

import ptq
from ptq.commands.whole_model import bench, generate
from ptq.runtime import decoding
from ptq.sources.model_ref import ModelRef
from tests.kernels import plain_block_ops
from tests.tiny import FAMILIES, gap, save_tiny, some_tokens, stock, tiny_model

LENGTH = 14
PLAIN = ["llama", "qwen2", "qwen3", "mixtral", "qwen2_moe", "qwen3_moe", "granitemoe"]


@pytest.fixture
def pretend_kernels(monkeypatch):
    for name in ("add_norm", "rope", "attend"):
        monkeypatch.setattr(f"ptq.kernels.block_ops.{name}", getattr(plain_block_ops, name))


def decoded_logits(decoder, tokens, prompt_length):
    steps = [decoder.prefill(tokens[:, :prompt_length]).clone()]
    steps += [decoder.step(token).clone() for token in tokens[:, prompt_length:].split(1, 1)]
    return torch.stack(steps, 1)


def check(decoder, model, tolerance):
    """Twice, as a decoder is used again."""
    for prompt_length in (5, 1):
        tokens = some_tokens(2, LENGTH).roll(prompt_length).to(model.device)
        expected = model(input_ids=tokens).logits[:, prompt_length - 1 :]
        assert gap(decoded_logits(decoder, tokens, prompt_length), expected) < tolerance


@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - {"mistral"}))
def test_blocks_are_fused_only_where_that_keeps_the_logits(family, pretend_kernels):
    model = tiny_model(family)
    decoder = decoding.fused_decoder(model, 2, LENGTH)
    assert (decoder is not None) == (family in PLAIN)
    if decoder:
        check(decoder, model, 1e-5)


def clamp_values(attention):
    attention.o_proj.register_forward_pre_hook(lambda _, args: (args[0].clamp(-50, 50),))


def drop_rotation(attention):
    def hook(_, args, keywords):
        cosines, sines = keywords["position_embeddings"]
        return args, keywords | {"position_embeddings": (torch.ones_like(cosines), torch.zeros_like(sines))}

    attention.register_forward_pre_hook(hook, with_kwargs=True)


def scale_slightly(attention):
    attention.register_forward_hook(lambda _, __, output: (1.001 * output[0], *output[1:]))


@pytest.mark.parametrize("change", [clamp_values, drop_rotation, scale_slightly])
def test_one_odd_block_is_noticed(change):
    model = tiny_model()
    change(model.model.layers[1].self_attn)
    assert decoding.fused_decoder(model, 1, LENGTH) is None


def test_an_fp8_cache_is_not_fused_away(llama, quick, tmp_path):
    ptq.quantize(llama, tmp_path, method="rtn", kv_cache="fp8", **quick)
    assert decoding.fused_decoder(ptq.load(tmp_path, device="cpu"), 1, LENGTH) is None


def test_greedy_decoding_stops_at_an_end_token(llama):
    model, prompt = stock(llama), some_tokens(1, 4)
    expected = model.generate(prompt, max_new_tokens=10, do_sample=False, eos_token_id=None)[0, 4:].tolist()
    decoder = decoding.eager_decoder(model, LENGTH)
    assert list(decoding.greedy_tokens(decoder, prompt, 10, [])) == expected
    assert (
        list(decoding.greedy_tokens(decoder, prompt, 10, [expected[3]])) == expected[: expected.index(expected[3]) + 1]
    )


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_a_graph_gives_the_models_own_logits(family):
    model = tiny_model(family, torch.float16).cuda()
    decoder = decoding.graph_decoder(model, 2, LENGTH)
    kinds = {"llama": "fused graph", "qwen3": "fused graph", "mistral": "graph", "gemma3_text": "graph"}
    if family in kinds:
        assert decoder.kind == kinds[family]
    if decoder:
        check(decoder, model, 0.02)


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "method"), [("llama", "rtn"), ("llama", "fp8"), ("qwen3_moe", "rtn")])
def test_commands_decode_in_a_fused_graph(family, method, quick, tmp_path):
    source, output = save_tiny(tmp_path / "in", family), tmp_path / "out"
    ptq.quantize(source, output, method=method, **quick)
    assert bench(ModelRef(output), prompt_tokens=8, tokens=4)["models"][0]["decoding"] == "fused graph"
    model = ptq.load(output)
    check(decoding.graph_decoder(model, 2, LENGTH), model, 0.1 if method == "fp8" else 0.02)
    assert generate(ModelRef(output), "w1 w2", lambda _: None, tokens=5)["tokens"] == 5
