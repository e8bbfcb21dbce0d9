"""Where a model differs from its original: at which positions, in which passages, and in answers to a few prompts."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from transformers import GenerationConfig

from ptq.data.chats import Chat
from ptq.data.encoding import Encoder, Window, check_token_ids
from ptq.model.architecture import parameter_count, position_limit
from ptq.runtime.decoding import end_tokens, graph_decoder, greedy_tokens
from ptq.runtime.runnable import Runnable, load_dequantized
from ptq.scoring.figures import KL, Scored, Texts
from ptq.util.messages import PtqError, progress
from ptq.util.numbers import shared_length

FIRST_RANGE = 16  # positions; each later range is as long as all before it
PASSAGES = 3
PASSAGE_TOKENS = 16
CONTEXT_TOKENS = 24
PROMPTS = 3
PROMPT_TOKENS = 32
MAX_CHAT_PROMPT_TOKENS = 512
ANSWER_TOKENS = 32
QUESTIONS = ("Why is the sky blue?", "Write a Python function that reverses a string.", "What is 17 times 23?")
OPENINGS = ("Once upon a time, in a village by the sea,", "def fibonacci(n):", "The largest planet in the solar system")

Tokens = list[int]


class PositionRange(NamedTuple):
    end: int
    kl: float


class Passage(NamedTuple):
    context: str
    pieces: list[tuple[str, float]]  # each token's text, and the KL of its prediction
    kl: float


class Evidence(NamedTuple):
    by_position: list[PositionRange]
    passages: list[Passage]
    answers: list[dict[str, Any]]  # empty if the whole model does not fit


def kl_by_position(scored: Sequence[Scored]) -> list[PositionRange]:
    longest = max(len(each.window.tokens) for each in scored)
    ranges = []
    start = 1
    while start < longest:
        end = min(max(FIRST_RANGE, 2 * start), longest)
        values = torch.cat([each.scores[KL, start - 1 : end - 1] for each in scored])
        ranges.append(PositionRange(end, values.mean().item()))
        start = end
    return ranges


def token_texts(tokenizer: Any, context: Sequence[int], tokens: Sequence[int]) -> list[str]:
    """What each token adds to the text. One that ends inside a character adds nothing."""
    pieces = []
    shown = len(tokenizer.decode(context).rstrip("\ufffd"))
    for count in range(1, len(tokens) + 1):
        text = tokenizer.decode([*context, *tokens[:count]]).rstrip("\ufffd")
        pieces.append(text[shown:])
        shown = max(shown, len(text))
    return pieces


def _worst_start(scored: Scored) -> tuple[float, int]:
    """The mean KL of a window's worst run of tokens, and its first token."""
    kl = scored.scores[KL]
    means = kl.unfold(0, min(PASSAGE_TOKENS, len(kl)), 1).mean(1)
    return means.max().item(), int(means.argmax()) + 1


def worst_passages(scored: Sequence[Scored], tokenizer: Any) -> list[Passage]:
    """At most one from each window."""
    passages = []
    for each in sorted(scored, key=_worst_start, reverse=True)[:PASSAGES]:
        mean, start = _worst_start(each)
        tokens = each.window.tokens.tolist()
        context = tokens[max(0, start - CONTEXT_TOKENS) : start]
        texts = token_texts(tokenizer, context, tokens[start : start + PASSAGE_TOKENS])
        pieces = list(zip(texts, each.scores[KL, start - 1 :].tolist(), strict=False))
        passages.append(Passage(tokenizer.decode(context).rstrip("\ufffd"), pieces, mean))
    return passages


def encode_prompt(encoder: Encoder, prompt: str, raw: bool = False) -> Tokens:
    if encoder.template and not raw:
        return list(encoder.chat_tokens(Chat([{"role": "user", "content": prompt}], place="The prompt")))
    ids = encoder.tokenizer(prompt).input_ids
    if not ids:
        raise PtqError("The prompt is empty. Give --prompt some text.")
    return list(ids)


def greedy(config: GenerationConfig) -> GenerationConfig:
    """Only the special tokens are kept: beams, penalties and the like would change which token is taken."""
    return GenerationConfig(do_sample=False, eos_token_id=config.eos_token_id, pad_token_id=config.pad_token_id)


def _start_of(window: Window) -> Tokens:
    """Up to the assistant's first answer, if it has one."""
    answer_start = int(window.by_assistant[:MAX_CHAT_PROMPT_TOKENS].int().argmax())
    return window.tokens[: answer_start or PROMPT_TOKENS].tolist()


def own_prompts(texts: Texts) -> list[Tokens]:
    """From the user's text, if there is any."""
    own = [windows for name, windows in texts.items() if name != "self"]
    return [_start_of(windows[index]) for index in range(PROMPTS) for windows in own if index < len(windows)][:PROMPTS]


def built_in_prompts(encoder: Encoder) -> list[Tokens]:
    encoded = (encoder.tokenizer(prompt).input_ids for prompt in OPENINGS)
    return [encode_prompt(encoder, prompt) for prompt in QUESTIONS] if encoder.template else list(filter(None, encoded))


def whole_model_bytes(model: Runnable) -> int:
    return parameter_count(model.skeleton.model) * model.skeleton.dtype.itemsize


@torch.no_grad()
def answer(runnable: Runnable, prompts: Sequence[Tokens]) -> list[Tokens]:
    model = load_dequantized(runnable)
    model.generation_config = greedy(model.generation_config)
    limit = position_limit(model) or 2**30
    decoder = graph_decoder(model, 1, min(limit, max(map(len, prompts), default=0) + ANSWER_TOKENS))
    answers: list[Tokens] = []
    for prompt in progress(prompts, "Answering prompts"):
        ids = torch.tensor([prompt], device=runnable.device)
        check_token_ids(ids, runnable.skeleton.vocabulary_size, "A prompt")
        count = min(ANSWER_TOKENS, limit - len(prompt))
        if count <= 0:
            answers.append([])
        elif decoder:
            answers.append(list(greedy_tokens(decoder, ids, count, end_tokens(model.generation_config))))
        else:
            ids = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=count)
            answers.append(ids[0, len(prompt) :].tolist())
    return answers


def side_by_side(tokenizer: Any, prompt: Tokens, original: Tokens, other: Tokens) -> dict[str, Any]:
    """Each answer as its tokens' texts."""
    return {
        "prompt": tokenizer.decode(prompt),
        "original": token_texts(tokenizer, prompt, original),
        "answer": token_texts(tokenizer, prompt, other),
        "first_difference": None if original == other else shared_length(original, other),
    }
