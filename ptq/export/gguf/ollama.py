"""A model's chat template for Ollama, which reads none but its own, in Go's language.

The model's is recovered from what it makes of marked messages: the text between two of them depends on their roles.
"""

import json
import re
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from jinja2 import TemplateError

from ptq.data.encoding import Encoder
from ptq.export.gguf.tokenizer import stop_tokens
from ptq.sources.source import Source
from ptq.util.messages import PtqError

MODELFILE = "Modelfile"
START = ""
END = "end"
DATE = "Marked0date"
MESSAGE = re.compile(r"Marked(\d+)message")
TURNS = ("user", "assistant") * 3 + ("user",)
NO_SYSTEM = "Ollama stops with an error on a system message, which this chat template has no fixed place for."

Joints = dict[tuple[str, str], str]  # by the roles before and after


class OllamaSettings(NamedTuple):
    instructions: str  # of a Modelfile
    obstacle: str | None
    conditions: list[str]


def _joints(tokenizer: Any, roles: Sequence[str]) -> list[tuple[tuple[str, str], str]] | None:
    """None if the template refuses the chat, or does not give each message once, in order and unchanged."""
    messages = [{"role": role, "content": f"Marked{index}message"} for index, role in enumerate(roles)]
    try:
        text = tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True, strftime_now=lambda _: DATE
        )
    except (TemplateError, TypeError, ValueError):
        return None
    pieces = MESSAGE.split(text)
    if pieces[1::2] != list(map(str, range(len(roles)))):
        return None
    return list(zip(pairwise([START, *roles, END]), pieces[::2], strict=True))


def _recover(tokenizer: Any, opening: Sequence[str], known: Joints) -> Joints | None:
    """Chats of several lengths must agree on every joint."""
    found = dict(known)
    for length in range(1, len(TURNS) + 1, 2):
        joints = _joints(tokenizer, [*opening, *TURNS[:length]])
        if joints is None or any(found.setdefault(roles, text) != text for roles, text in joints):
            return None
    return found


def _literal(text: str) -> str:
    """As Go's strings, in which nothing can end the action or the Modelfile's quotes."""
    strings = (json.dumps(part, ensure_ascii=False)[1:-1] for part in text.split(DATE))
    escaped = (re.sub(r"\\(.)", lambda match: r"\x22" if match[1] == '"' else match[0], each) for each in strings)
    return "{{ currentDate }}".join(f'{{{{ "{each}" }}}}' for each in escaped)


def _go_template(joints: Joints) -> str:
    lines = [
        '{{- $previous := "" }}',
        "{{- range .Messages }}",
        # Ollama cuts a long chat anywhere, and an answer makes no sense without its question.
        '{{- if or (ne .Role "assistant") (eq $previous "user") }}',
    ]
    cases = [(before, role, text) for (before, role), text in joints.items() if role != END]
    for index, (before, role, text) in enumerate(cases):
        keyword = "else if" if index else "if"
        lines.append(f'{{{{- {keyword} and (eq $previous "{before}") (eq .Role "{role}") }}}}{_literal(text)}')
    lines += [
        '{{- else }}{{ index "This chat template has no place for this message" .Role }}',  # which is an error
        "{{- end }}{{ .Content }}{{ $previous = .Role }}",
        "{{- end }}{{ end }}",
        f'{{{{- if eq $previous "user" }}}}{_literal(joints["user", END])}{{{{ end }}}}',
    ]
    return "\n".join(lines)


def ollama_settings(source: Source) -> OllamaSettings:
    try:
        tokenizer = source.load_tokenizer()
    except PtqError:  # beside a template, a model may have none
        return OllamaSettings("", None, [])
    if not tokenizer.chat_template:
        return OllamaSettings("", None, [])
    without_system = _recover(tokenizer, [], {})
    if without_system is None:
        return OllamaSettings("", "ptq cannot put this chat template into its language, so there is no Modelfile", [])
    with_system = _recover(tokenizer, ["system"], without_system)
    joints = with_system or without_system
    opening = tokenizer.decode(Encoder(tokenizer).opening)  # which Ollama adds
    joints |= {roles: text.removeprefix(opening) for roles, text in joints.items() if roles[0] == START}
    stops = [tokenizer.decode([index]) for index in stop_tokens(source, tokenizer) if index < len(tokenizer)]
    lines = [f'TEMPLATE """{_go_template(joints)}"""']
    lines += [f'PARAMETER stop "{stop}"' for stop in stops if re.fullmatch(r'[^\s"]+', stop)]
    return OllamaSettings("\n".join(lines) + "\n", None, [] if with_system else [NO_SYSTEM])
