"""Calibration text that the model writes itself, so that no dataset is needed."""

import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig, LogitsProcessorList

from ptq.data.chats import Chat
from ptq.data.encoding import MARKER, Encoder, check_token_ids
from ptq.model.skeleton import Skeleton
from ptq.runtime.decoding import Decoder, graph_decoder, preallocated_cache
from ptq.runtime.sampler_model import SamplerModel
from ptq.util.files import write_tensors
from ptq.util.messages import PtqError, progress
from ptq.util.numbers import ceil_div, padding_to

LONG_SHARE = 8  # one part in so many of the tokens is in long sequences
COMMON_TOKENS = 8192  # vocabularies list their commonest tokens first
TOKENS_PER_RUN = 128
CPU_LOGITS_AT_ONCE = 2**21  # more would leave the cache
NOT_GIVEN = -1  # pads the shorter prompts of a batch
NOT_FINITE = -1  # drawn in place of a token, from logits that hold inf or NaN
STEPS_PER_CHECK = 32  # a check waits for the GPU, which then waits for Python


def with_plain_documents(prompts: Sequence[list[int]], encoder: Encoder, seed: int) -> list[list[int]]:
    """Half of a chat's prompts give way to a document's first word. Left to itself, a chat model writes only chats."""
    tokenizer = encoder.tokenizer
    texts = tokenizer.batch_decode(torch.arange(min(COMMON_TOKENS, tokenizer.vocab_size))[:, None])
    words = [token for token, text in enumerate(texts) if text.strip().isalnum()]
    choices = torch.randint(len(words), (len(prompts),), generator=torch.Generator().manual_seed(seed))
    documents = [[*encoder.opening, words[choice]] for choice in choices]
    # In pairs, as `vary_starts` moves every second sequence.
    return [documents[index] if index // 2 % 2 else prompt for index, prompt in enumerate(prompts)]


def vary_starts(sequences: Sequence[Tensor], opening: Sequence[int], seed: int) -> list[Tensor]:
    """Every second one starts in mid-document, and runs on into the start of another, as text does in training.

    Sampled sequences would otherwise all open alike. `opening` is what the tokenizer puts ahead of any text.
    """
    varied = list(sequences)
    generator = torch.Generator().manual_seed(seed)
    moved = range(1, len(sequences), 2)
    for index, following in zip(moved, [*moved[1:], *moved[:1]], strict=True):
        length = len(sequences[index])
        cut = len(opening) + int(torch.randint(1, max(2, length // 2), (), generator=generator))
        parts = [torch.tensor(opening, dtype=torch.long), sequences[index][cut:], sequences[following]]
        varied[index] = torch.cat(parts)[:length]
    return varied


def with_long_sequences(sequences: Sequence[Tensor], joined: int) -> list[Tensor]:
    """The same tokens, with the last few sequences joined, so many to each. Far positions are then seen too."""
    start = len(sequences) - len(sequences) // LONG_SHARE // joined * joined
    long = [torch.cat(list(sequences[index : index + joined])) for index in range(start, len(sequences), joined)]
    return [*sequences[:start], *long]


class SampleRequest(NamedTuple):
    sequences: int
    seed: int
    with_documents: bool = False  # whether a chat model writes plain documents too


def can_sample(skeleton: Skeleton) -> bool:
    """A classifier whose embeddings were tied still has the head that it was trained with."""
    config = skeleton.text_config
    is_causal = skeleton.is_decoder and getattr(config, "use_bidirectional_attention", None) is not True
    return skeleton.is_language_model or (is_causal and getattr(config, "tie_word_embeddings", False))


def _prompt(encoder: Encoder, config: Any) -> list[int]:
    """Where a document starts. With a chat template, where a user's turn starts: the model writes both sides."""
    tokenizer = encoder.tokenizer
    if encoder.template:
        text = encoder.render(Chat([{"role": "user", "content": MARKER}], place="A user's message"))
        if tokens := encoder.encode(text.partition(MARKER)[0]):
            return tokens
    for token in (tokenizer.bos_token_id, getattr(config, "bos_token_id", None), tokenizer.eos_token_id):
        if token is not None:
            return [token]
    return list(tokenizer("\n").input_ids)


def _invert(weights: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
    """Where each draw falls among its row's weights, and how far into that one, as a share."""
    cumulative = weights.cumsum(-1)
    targets = draws * cumulative[:, -1:]
    index = torch.searchsorted(cumulative, targets.clamp(min=torch.finfo(targets.dtype).tiny))
    index = index.clamp(max=weights.shape[1] - 1)
    return index, (1 - (cumulative.gather(1, index) - targets) / weights.gather(1, index)).clamp(0, 1)


def draw_tokens(logits: Tensor, draws: Tensor) -> Tensor:
    """By inverting the distribution, which takes one uniform number a row; torch.multinomial takes one a logit.

    A running sum is slow, so it goes over runs of tokens first, and then within one of them.
    """
    probabilities = logits.softmax(-1, dtype=torch.float32)
    if padding := padding_to(logits.shape[1], TOKENS_PER_RUN):
        probabilities = pad(probabilities, (0, padding))
    runs = probabilities.unflatten(1, (-1, TOKENS_PER_RUN))
    totals = runs.sum(-1)
    run, rest = _invert(totals, draws)
    place, _ = _invert(runs.take_along_dim(run[..., None], 1)[:, 0], rest)
    tokens = (TOKENS_PER_RUN * run + place).clamp(max=logits.shape[1] - 1)
    return torch.where(totals.sum(1, keepdim=True).isfinite(), tokens, NOT_FINITE)


Choose = Callable[[int, Tensor], Tensor]  # of a step and its logits, the tokens [sequences, 1]


def _decode(decoder: Decoder, start: Tensor, steps: int, choose: Choose) -> Tensor:
    tokens = [choose(0, decoder.prefill(start))]
    for step in range(1, steps):
        tokens.append(choose(step, decoder.step(tokens[-1])))
    return torch.cat([start, *tokens], 1)


def _decode_in_transformers(model: Any, start: Tensor, steps: int, choose: Choose) -> Tensor:
    """Slower, but it knows every kind of cache."""

    def keep_only_chosen(tokens: Tensor, logits: Tensor) -> Tensor:
        chosen = choose(tokens.shape[1] - start.shape[1], logits)
        return logits.zero_().scatter_(1, chosen, 1.0)

    model.generation_config = GenerationConfig(max_new_tokens=steps, do_sample=False, use_cache=True)
    processors = LogitsProcessorList([keep_only_chosen])
    with preallocated_cache(model, steps):
        return model.generate(input_ids=start, attention_mask=torch.ones_like(start), logits_processor=processors)


@torch.no_grad()
def _generate(model: Any, start: Tensor, given: Tensor, draws: Tensor, bar: Any) -> Tensor:
    """`draws` [sequences, new tokens] are uniform random numbers. The rest of a longer prompt is `given` instead.

    There is no end token: a sequence runs on into another document, as in training.
    """
    sequences, steps = draws.shape
    unchecked = []

    def choose(step: int, logits: Tensor) -> Tensor:
        rows = max(1, CPU_LOGITS_AT_ONCE // logits.shape[1]) if logits.is_cpu else len(logits)
        tokens = torch.cat(list(map(draw_tokens, logits.split(rows), draws[:, step, None].split(rows))))
        unchecked.append(tokens)
        if step % STEPS_PER_CHECK == 0 or step + 1 == steps:
            if (torch.cat(unchecked) == NOT_FINITE).any():
                raise PtqError("The model's own logits are not finite. Check its weights, or try --dtype bfloat16.")
            unchecked.clear()
        tokens = tokens.clamp(min=0)
        bar.update(len(logits))
        if step < given.shape[1]:
            tokens = torch.where(given[:, step, None] == NOT_GIVEN, tokens, given[:, step, None])
        return tokens

    if decoder := graph_decoder(model, sequences, start.shape[1] + steps):
        return _decode(decoder, start, steps, choose).cpu()
    return _decode_in_transformers(model, start, steps, choose).cpu()


def _inputs(request: SampleRequest, prompt: list[int], encoder: Encoder, seq_len: int) -> list[Tensor]:
    """The three tensors that `_generate` takes, with a row for each sequence."""
    prompts = [prompt] * request.sequences
    if request.with_documents and encoder.template:
        prompts = with_plain_documents(prompts, encoder, request.seed)
    padded = pad_sequence([torch.tensor(each) for each in prompts], batch_first=True, padding_value=NOT_GIVEN)
    shortest = min(map(len, prompts))
    draws = torch.rand(request.sequences, seq_len - shortest, generator=torch.Generator().manual_seed(request.seed))
    return [padded[:, :shortest], padded[:, shortest:], draws]


def _batch_path(folder: Path, remaining: Sequence[Tensor]) -> Path:
    """For the batch that starts these `remaining` inputs."""
    digest = hashlib.sha256()
    for tensor in remaining:
        digest.update(str(tensor.shape).encode() + tensor.numpy().tobytes())
    return folder / f".sampled-{digest.hexdigest()[:16]}.safetensors"


def sample_from_model(
    skeleton: Skeleton,
    encoder: Encoder,
    requests: Sequence[SampleRequest],
    seq_len: int,
    device: torch.device,
    memory_limit: int | None = None,
    keep_in: Path | None = None,
) -> list[Tensor]:
    """The sequences of each request, in order. Each batch is kept in the folder `keep_in`, and read from it if there.

    Requests share no batch, since a batch's size changes how its sums are rounded, and so in the end its text.
    """
    prompt = _prompt(encoder, skeleton.text_config)
    if len(prompt) >= seq_len:
        raise PtqError(f"The chat template alone takes {len(prompt)} tokens. Raise --seq-len.")
    check_token_ids([torch.tensor(prompt)], skeleton.text_config.vocab_size, "The start of a chat or document")
    all_inputs = [_inputs(request, prompt, encoder, seq_len) for request in requests if request.sequences]
    sampler = SamplerModel(skeleton, device, memory_limit)
    model = None
    sequences: list[Tensor] = []
    with progress(None, "Sampling text", sum(draws.numel() for *_, draws in all_inputs)) as bar:
        for inputs in all_inputs:
            remaining, new_tokens = inputs[-1].shape
            while remaining:
                path = _batch_path(keep_in, inputs) if keep_in else None
                if path and path.exists():
                    tokens = load_file(path)["tokens"].clone()
                    bar.update(len(tokens) * new_tokens)
                else:
                    model = model or sampler.load()
                    batches_left = ceil_div(remaining, sampler.batch_size(model, remaining, seq_len))
                    start, given, draws = (each[: ceil_div(remaining, batches_left)].to(device) for each in inputs)
                    tokens = _generate(model, start, given, draws, bar)
                    if path:
                        write_tensors(path, {"tokens": tokens})
                sequences += tokens
                inputs = [each[len(tokens) :] for each in inputs]
                remaining -= len(tokens)
    return sequences
