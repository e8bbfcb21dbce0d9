from functools import partial

import pytest
import torch

import ptq
from ptq.data.encoding import Encoder
from ptq.kernels.linear import QuantizedLinear
from ptq.model.opening import open_source
from ptq.model.skeleton import build_skeleton
from ptq.model.stacked_experts import with_experts_split
from ptq.runtime import sampling
from ptq.runtime.decoding import cache_bytes_per_sequence, graph_decoder
from ptq.runtime.sampler_model import SamplerModel
from ptq.runtime.sampling import draw_tokens, vary_starts, with_long_sequences
from ptq.sources.model_ref import ModelRef
from ptq.util.torch_modes import capture_graph
from tests.tiny import WORDS, gap, logits, save_tiny, stock, tiny_model, tiny_tokenizer

CPU = torch.device("cpu")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def sample(folder, count=6, device="cpu", tokenizer=None, **options):
    skeleton = build_skeleton(open_source(ModelRef(folder)))
    encoder = Encoder(tokenizer or tiny_tokenizer())
    requests = [sampling.SampleRequest(count, seed=0, with_documents=True)]
    return torch.stack(sampling.sample_from_model(skeleton, encoder, requests, 24, torch.device(device), **options))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma3_text", "gemma4_text", "deepseek_v3", "qwen3_next"])
def test_each_token_is_the_one_that_a_pass_without_a_cache_would_draw(family, device, tmp_path):
    tokens = sample(save_tiny(tmp_path, family), device=device)
    cumulative = stock(tmp_path)(tokens).logits[:, :-1].softmax(-1).cumsum(-1)
    draws = torch.rand(6, 23, generator=torch.Generator().manual_seed(0))
    expected = torch.searchsorted(cumulative, draws[..., None])[..., 0]
    assert (tokens[:, 1:] == expected).float().mean() > 0.97


@pytest.mark.parametrize("device", DEVICES)
def test_a_chat_model_writes_plain_documents_beside_its_chats(llama, device):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = "<s> w7 w8 w9 <user> {{ messages[0].content }}"
    tokens = sample(llama, 8, device, tokenizer)
    chat_prompt = torch.tensor(tokenizer.convert_tokens_to_ids(["<s>", "w7", "w8", "w9", "<user>"]))
    is_chat = (tokens[:, :5] == chat_prompt).all(1)
    assert is_chat.tolist() == [True, True, False, False] * 2
    documents = tokens[~is_chat]
    assert (documents[:, 0] == tokenizer.bos_token_id).all()
    assert set(tokenizer.convert_ids_to_tokens(documents[:, 1])) <= set(WORDS)
    assert len(documents[:, 1].unique()) == 4

    cumulative = stock(llama)(tokens).logits[:, 1:-1].softmax(-1).cumsum(-1)
    draws = torch.rand(8, 22, generator=torch.Generator().manual_seed(0))
    was_drawn = tokens[:, 2:] == torch.searchsorted(cumulative, draws[..., None])[..., 0]
    assert was_drawn[~is_chat].float().mean() > 0.97
    assert was_drawn[is_chat, 3:].float().mean() > 0.97


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "granitemoe", "gpt_oss"])
def test_experts_are_sampled_packed_in_a_graph(family, tmp_path):
    source = save_tiny(tmp_path, family, dtype=torch.bfloat16)
    sampler = SamplerModel(
        with_experts_split(build_skeleton(open_source(ModelRef(source)))), torch.device("cuda"), None
    )
    assert sampler.notes() == ["Experts run faster packed, so the text is sampled from a copy in 8 bits."]
    model = sampler.load()
    with torch.no_grad():
        # The median, as a router's near tie may go either way.
        errors = (logits(model) - logits(stock(source))).norm(dim=-1) / logits(stock(source)).norm(dim=-1)
        assert errors.median() < 0.06
        if family == "gpt_oss":  # transformers 5.17 waits for the host while it makes the masks of eager attention
            hidden = torch.ones(4, 1, model.config.hidden_size, dtype=model.dtype, device=model.device)
            route = partial(model.model.layers[0].mlp, hidden)
            route()
            assert capture_graph(route, model.device) is not None
        else:
            assert graph_decoder(model, 4, 24) is not None


def test_the_cache_is_never_copied(llama, monkeypatch):
    monkeypatch.setattr("ptq.runtime.sampler_model.cache_bytes_per_sequence", lambda *_: 1)
    expected = sample(llama)
    monkeypatch.delattr("transformers.cache_utils.DynamicLayer.update")
    assert sample(llama).equal(expected)


def test_the_cache_is_measured():
    assert cache_bytes_per_sequence(tiny_model(), 100) // 100 == 2 * 2 * 64 * 4  # blocks, keys and values, float32
    hybrid = tiny_model("qwen3_next")
    assert cache_bytes_per_sequence(hybrid, 2) > 4 * 32 * 32 * 4  # a recurrent state, whatever the length


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("limit", "bits", "tolerance"), [(2**30, None, 0.03), (650_000, 8, 0.04), (450_000, 4, 0.5)])
def test_a_model_that_does_not_fit_samples_from_a_rounded_copy(limit, bits, tolerance, device, tmp_path, monkeypatch):
    monkeypatch.setattr("ptq.runtime.sampler_model.fastest_dtype", lambda *_: torch.bfloat16)
    source = save_tiny(tmp_path, dtype=torch.bfloat16)
    sampler = SamplerModel(build_skeleton(open_source(ModelRef(source))), torch.device(device), limit)
    model = sampler.load()
    widths = {each.scheme.weights.element.bits for each in model.modules() if isinstance(each, QuantizedLinear)}
    assert widths == ({bits} if bits else set())
    assert bool(sampler.notes()) == bool(bits)
    assert gap(logits(model), logits(stock(source))) < tolerance
    assert sample(source, 3, device, memory_limit=limit).shape == (3, 24)


def test_a_model_that_fits_in_no_form_is_refused(llama):
    with pytest.raises(ptq.PtqError, match=r"Even in 4 bits .* --dataset"):
        sample(llama, memory_limit=10**5)


def test_finished_batches_outlive_an_interruption(llama, tmp_path, monkeypatch):
    options = {"count": 40, "memory_limit": 3 * 10**6}
    whole = sample(llama, **options)
    sizes = []
    generate = sampling._generate

    def stop_at_the_second(model, start, *rest):
        sizes.append(len(start))
        if len(sizes) == 2:
            raise KeyboardInterrupt
        return generate(model, start, *rest)

    monkeypatch.setattr(sampling, "_generate", stop_at_the_second)
    with pytest.raises(KeyboardInterrupt):
        sample(llama, keep_in=tmp_path, **options)
    assert sample(llama, keep_in=tmp_path, **options).equal(whole)
    assert sum(sizes) == 40 + sizes[1]


@pytest.mark.parametrize("opening", [[], [1]])
@pytest.mark.parametrize(("count", "length"), [(0, 4), (1, 4), (2, 2), (9, 32)])
def test_half_of_the_sequences_start_in_mid_document(count, length, opening):
    sequences = [torch.tensor([1, *range(100 * index + 2, 100 * index + 1 + length)]) for index in range(count)]
    varied = vary_starts(sequences, opening, seed=0)
    assert [len(each) for each in varied] == [length] * count
    for index, (before, after) in enumerate(zip(sequences, varied, strict=True)):
        assert after[: len(opening)].tolist() == opening
        assert after.equal(before) == (index % 2 == 0)


def test_long_sequences_keep_every_token():
    sequences = list(torch.arange(70 * 3).view(70, 3))
    joined = with_long_sequences(sequences, 4)
    assert [len(each) for each in joined] == [3] * 62 + [12] * 2
    assert torch.cat(joined).equal(torch.cat(sequences))


@pytest.mark.parametrize("vocabulary", [5, 128, 1000])
def test_draws_invert_the_distribution(vocabulary):
    logits = 3 * torch.randn(2000, vocabulary)
    logits[:, [0, -1]] = -torch.inf
    draws = torch.rand(2000, 1)
    draws[:2, 0] = torch.tensor([0, 1 - 2**-24])
    tokens = draw_tokens(logits, draws)
    probabilities = logits.double().softmax(-1)
    chosen, end = probabilities.gather(1, tokens), probabilities.cumsum(-1).gather(1, tokens)
    assert (chosen > 0).all()
    assert ((end - chosen - 1e-6 <= draws) & (draws <= end + 1e-6)).all()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("bad_step", [0, 3, 22])
def test_logits_that_are_not_finite_at_any_step_are_an_error(bad_step, device, llama, monkeypatch):
    steps = iter(range(24))

    def spoiled(logits, draws):
        if next(steps) == bad_step:
            logits[1, 7] = torch.nan
        return draw_tokens(logits, draws)

    monkeypatch.setattr(sampling, "draw_tokens", spoiled)
    monkeypatch.setattr(sampling, "_prompt", lambda *_: [1])
    with pytest.raises(ptq.PtqError, match="own logits are not finite"):
        sample(llama, device=device)
