"""Conversations, however they were stored, in the form that an OpenAI-style server passes to a chat template."""

import ast
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ptq.util.messages import PtqError

ROLE_ALIASES = {"human": "user", "gpt": "assistant", "observation": "tool", "function_call": "assistant"}
MAX_NESTING = 64  # levels of lists and objects; a tool's schema has about ten
ENCODED_TURNS = re.compile(r"""\s*[\[{].*?["'](role|from)["']\s*:""", re.DOTALL | re.IGNORECASE)

Message = dict[str, Any]


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    tools: list[Any] | None = None
    options: dict[str, Any] = field(default_factory=dict)  # variables of the template that the request set
    as_plain_text: str | None = field(default=None, repr=False, compare=False)  # for a model without a template
    place: str = field(default="A conversation", repr=False, compare=False)


def plain_name(name: object) -> str:
    return str(name).strip().lower()


def with_plain_names(fields: Mapping[Any, Any]) -> dict[str, Any]:
    """Of two names that differ only in case, the first wins."""
    plain: dict[str, Any] = {}
    for name, value in fields.items():
        plain.setdefault(plain_name(name), value)
    return plain


def is_turn(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    names = with_plain_names(value)
    return "role" in names or ("from" in names and "value" in names)


def is_conversation(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and is_turn(value[0])


def decode_cell(value: Any) -> Any:
    """A table's cell holds a list or an object as JSON, or as Python prints it. Anything else is returned as it is."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(value.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return value


def decode_turns(value: Any) -> Any:
    """Like `decode_cell`, but only for a cell that has turns in it."""
    if isinstance(value, str) and ENCODED_TURNS.match(value):
        return decode_cell(value)
    return value


def _check_nesting(value: Any, place: str) -> None:
    level = [value]
    for _ in range(MAX_NESTING):
        inner: list[Any] = []
        for item in level:
            if isinstance(item, dict | list):
                inner += item.values() if isinstance(item, dict) else item
        if not inner:
            return
        level = inner
    raise PtqError(f"{place} is nested more than {MAX_NESTING} deep, which is ptq's limit. Check the file.")


def _without_nulls(value: Any) -> Any:
    """Columnar files give every turn every key, and templates test for a key's presence."""
    if isinstance(value, dict):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    return value


def _with_parsed_arguments(call: Any, place: str) -> Any:
    """The API carries a tool call's arguments as a JSON string, and templates expect an object."""
    if not isinstance(call, dict) or not isinstance(call.get("function"), dict):
        return call
    arguments = decode_cell(call["function"].get("arguments")) or {}
    if not isinstance(arguments, dict):
        raise PtqError(f"{place} has a tool call whose arguments are no JSON object. Mend it, or take it out.")
    return call | {"function": call["function"] | {"arguments": arguments}}


def _to_message(turn: Any, place: str) -> Message:
    if not is_turn(turn):
        raise PtqError(f"{place} has a turn without `role` and `content`, or `from` and `value`.")
    message = with_plain_names(turn)
    if "role" not in message:
        message = {"role": message["from"], "content": message["value"]}
    role = plain_name(message["role"])  # a template that tests for "user" would drop a turn by "User"
    message["role"] = ROLE_ALIASES.get(role, role)
    if tool_calls := message.pop("tool_calls", None):
        calls = tool_calls if isinstance(tool_calls, list) else [tool_calls]
        message["tool_calls"] = [_with_parsed_arguments(call, place) for call in calls]
    if reasoning := message.get("reasoning") or message.get("reasoning_content"):
        message |= {"reasoning": reasoning, "reasoning_content": reasoning}  # templates differ in which they read
    if "content" not in message:
        # Beside a role, `text` and `value` can only mean the content. Any other name would be lost without a word.
        texts = [name for name in message if name not in ("role", "name", "reasoning", "reasoning_content")]
        texts = [name for name in texts if isinstance(message[name], str) and not name.endswith("id")]
        if texts and texts[0] not in ("text", "value"):
            raise PtqError(f"{place} has a turn with its text under `{texts[0]}`. Name that `content`.")
        message["content"] = message.pop(texts[0]) if texts else ""
    return message


def make_chat(turns: list[Any], fields: Mapping[str, Any], place: str, as_plain_text: str | None = None) -> Chat:
    """`fields` are those that stand beside the turns, with plain names."""
    tools = decode_cell(fields.get("tools")) or None
    if isinstance(tools, str) and tools.strip():
        raise PtqError(f"{place} should hold a JSON list of tools, but does not.")
    _check_nesting([turns, tools], place)
    messages = [_to_message(turn, place) for turn in _without_nulls(turns)]
    if fields.get("system") and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": fields["system"]})
    options = decode_cell(fields.get("chat_template_kwargs"))
    options = _without_nulls(options) if isinstance(options, dict) else {}
    return Chat(messages, None if isinstance(tools, str) else _without_nulls(tools), options, as_plain_text, place)
