"""A row of data, however it was stored, as a record: a text, a conversation, or token ids."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ptq.util.errors import PtqError

USUAL_COLUMNS = ("messages", "conversations", "text", "content", "input_ids")
LIST_COLUMNS = ("messages", "conversations", "input_ids")
SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool", "function_call": "assistant"}
DEEPEST = 64  # levels of lists and objects; a tool's schema has about ten


class Chat(NamedTuple):
    messages: list[dict[str, Any]]
    tools: list[Any] | None = None


class Row(NamedTuple):
    """What a file holds for one record."""

    value: Any
    column: str | None  # the one to take, if that is known
    place: str  # for messages


Record = str | Chat | list[int]


def plain_name(name: object) -> str:
    return str(name).strip().lower()


def is_turn(value: Any) -> bool:
    return isinstance(value, dict) and any(plain_name(key) in ("role", "from") for key in value)


def choose_column(names: Sequence[str], texts: Sequence[str], column: str | None, place: str) -> str:
    """`texts` are the columns that hold text."""
    known = {plain_name(name): name for name in reversed(names)}
    wanted = [column] if column else [*USUAL_COLUMNS, *(texts if len(texts) == 1 else ())]
    if (found := next((known[plain_name(name)] for name in wanted if plain_name(name) in known), None)) is None:
        problem = f"no column {column!r}" if column else "no obvious text column"
        choices = ", ".join(str(name)[:40] for name in names[:30])
        raise PtqError(f"{place} has {problem}. Add ,column=NAME to the source, with one of: {choices}.")
    return found


def _check_depth(value: Any, place: str) -> None:
    level = [value]
    for _ in range(DEEPEST):
        nested = (item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list))
        if not (level := [inner for items in nested for inner in items]):
            return
    raise PtqError(f"{place} is nested more than {DEEPEST} deep, which is ptq's limit. Check the file.")


def _without_nulls(value: Any) -> Any:
    """Columnar files give every turn every key, and templates test for a key's presence."""
    if isinstance(value, dict):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None or key == "content"}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _decoded(value: Any, place: str) -> Any:
    """A list, which a table's cell may hold as JSON."""
    if not isinstance(value, str) or not value.strip():
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError) as error:
        raise PtqError(f"{place} should hold a JSON list of messages, tools or token ids, but does not.") from error


def _chat(turns: list[Any], row: Mapping[str, Any], place: str) -> Chat:
    _check_depth([turns, tools := _decoded(row.get("tools"), place) or None], place)
    turns = [{plain_name(key): value for key, value in turn.items()} for turn in _without_nulls(turns)]
    if all({"from", "value"} <= turn.keys() for turn in turns):
        turns = [{"role": SHAREGPT_ROLES.get(str(t["from"]).lower(), t["from"]), "content": t["value"]} for t in turns]
    if not all("role" in turn for turn in turns):
        raise PtqError(f"{place} has a turn without `role` and `content`, or `from` and `value`.")
    # A template that tests for "user" would drop a turn by "User".
    turns = [turn | {"role": str(turn["role"]).strip().lower()} for turn in turns]
    if row.get("system") and turns[0]["role"] != "system":
        turns.insert(0, {"role": "system", "content": row["system"]})
    return Chat(turns, _without_nulls(tools))


def to_record(row: Any, column: str | None, place: str) -> Record:
    value, fields = row, {}
    if isinstance(row, Mapping):
        texts = [name for name, value in row.items() if isinstance(value, str)]
        name, fields = choose_column(list(row), texts, column, place), {plain_name(k): v for k, v in row.items()}
        value = _decoded(row[name], place) if plain_name(name) in LIST_COLUMNS else row[name]
    if value is None or isinstance(value, str):
        # A lone surrogate, which JSON can spell, would stop the tokenizer.
        return (value or "").replace("\r\n", "\n").encode(errors="replace").decode()
    if isinstance(value, list) and all(type(item) is int for item in value):
        if any(abs(token) >= 2**31 for token in value):
            raise PtqError(f"{place} has numbers too large to be token ids.")
        mask = _decoded(fields.get("attention_mask"), place)
        is_padded = isinstance(mask, list) and len(mask) == len(value)
        return [token for token, real in zip(value, mask, strict=True) if real] if is_padded else value
    if isinstance(value, list) and all(isinstance(turn, dict) for turn in value):
        return _chat(value, fields, place)
    raise PtqError(f"{place} holds neither text, chat messages nor token ids.")
