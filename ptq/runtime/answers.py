"""A few prompts, answered greedily by a whole model."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers import GenerationConfig

from ptq.calibrate.data.chats import Chat
from ptq.calibrate.data.encoding import Encoder, check_token_ids
from ptq.calibrate.data.turns import Window
from ptq.model.architecture import parameter_count, position_limit
from ptq.model.loader import load_whole_model
from ptq.model.skeleton import build_skeleton
from ptq.runtime.decoding import end_tokens, graph_decoder, greedy_tokens
from ptq.runtime.diagnosis import token_texts
from ptq.runtime.figures import Texts
from ptq.runtime.runnable import Runnable
from ptq.util.errors import PtqError
from ptq.util.text import shared_length

PROMPTS = 3
PROMPT_TOKENS = 32
MAX_CHAT_PROMPT_TOKENS = 512
ANSWER_TOKENS = 32
QUESTIONS = ("Why is the sky blue?", "Write a Python function that reverses a string.", "What is 17 times 23?")
OPENINGS = ("Once upon a time, in a village by the sea,", "def fibonacci(n):", "The largest planet in the solar system")

Tokens = list[int]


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
    """Takes `whole_model_bytes`. For so few tokens, dequantizing once is quicker than readying any kernel."""
    skeleton = build_skeleton(runnable.skeleton.source, runnable.skeleton.dtype)
    model = load_whole_model(skeleton, runnable.device, backend="cpu")  # which dequantizes, on any device
    model.generation_config = greedy(skeleton.source.load_generation_config() or model.generation_config)
    limit = position_limit(model) or 2**30
    decoder = graph_decoder(model, 1, min(limit, max(map(len, prompts), default=0) + ANSWER_TOKENS))
    answers: list[Tokens] = []
    for prompt in prompts:
        ids = torch.tensor([prompt], device=runnable.device)
        check_token_ids(ids, skeleton.text_config.vocab_size, "A prompt")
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
