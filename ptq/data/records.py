"""Find what a model would be served in a row of data: a text, a conversation, or token ids."""

import re
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

from ptq.data.chats import (
    Chat,
    decode_cell,
    decode_turns,
    is_conversation,
    is_turn,
    make_chat,
    plain_name,
    with_plain_names,
)
from ptq.util.messages import PtqError

ID_OR_LABEL_NAME = re.compile(r"(.*[_\- ])?(id|uuid|guid|key|hash|url|label|class|category|tag|date|timestamp)s?")
# Scripts that are written without spaces: Thai to Myanmar, Khmer, kana and Han.
UNSPACED_CHARACTER = re.compile("[\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]")
CHARACTERS_PER_UNSPACED_WORD = 2
MIN_MEAN_WORDS = 2  # a person's name has this many
MAX_LABEL_WORDS = 5
LOOKED_AT = 2000  # characters of each value
CHAT_COLUMNS = ("messages", "conversations")
TEXT_COLUMNS = ("text", "content", "input_ids")
PROMPT_COLUMNS = ("prompt", "instruction")
ANSWER_COLUMNS = ("chosen", "completion", "response", "output")
REQUEST_COLUMNS = ("request", "body")
USUAL_COLUMNS = (*CHAT_COLUMNS, *TEXT_COLUMNS)
SAMPLED_ROWS = 20  # from which a column is judged
MAX_DEPTH = 3  # of a conversation within a row
LISTED_COLUMNS = 30

Record = str | Chat | list[int]
Fields = Mapping[str, Any]  # with plain names


def word_count(text: str) -> float:
    """Numbers, times and ids are no words."""
    text = text[:LOOKED_AT]
    spaced = UNSPACED_CHARACTER.sub(" ", text).split()
    words = sum(any(map(str.isalpha, token)) for token in spaced)
    return words + len(UNSPACED_CHARACTER.findall(text)) / CHARACTERS_PER_UNSPACED_WORD


def is_prose(column: str, values: Sequence[str]) -> bool:
    texts = [value for value in values if value.strip()]
    if not texts or ID_OR_LABEL_NAME.fullmatch(column):
        return False
    mean_words = statistics.mean(map(word_count, texts))
    are_repeated = 2 * len(set(texts)) <= len(texts)
    if are_repeated and mean_words <= MAX_LABEL_WORDS:
        return False
    return mean_words > MIN_MEAN_WORDS


class Row(NamedTuple):
    """What a file holds for one record."""

    value: Any
    place: str  # for messages


class Found(NamedTuple):
    record: Record
    column: str | None  # where in its row it was, if the row has columns


def to_text(value: str) -> str:
    # A lone surrogate, which JSON can spell, would stop the tokenizer.
    return value.replace("\r\n", "\n").encode(errors="replace").decode()


def _to_token_ids(ids: list[int], fields: Fields, place: str) -> list[int]:
    if any(abs(token) >= 2**31 for token in ids):
        raise PtqError(f"{place} has numbers too large to be token ids.")
    mask = decode_cell(fields.get("attention_mask"))
    if isinstance(mask, list) and len(mask) == len(ids):
        return [token for token, is_real in zip(ids, mask, strict=True) if is_real]
    return ids


def _to_record(value: Any, column: str | None, fields: Fields, place: str) -> Record:
    if column in (*CHAT_COLUMNS, "input_ids"):
        value = decode_cell(value)
        if isinstance(value, str) and value.strip():
            raise PtqError(f"{place} should hold a JSON list of messages or token ids, but does not.")
    elif is_conversation(decoded := decode_turns(value)):
        value = decoded
    if value is None or isinstance(value, str):
        return to_text(value or "")
    if isinstance(value, list) and all(type(item) is int for item in value):
        return _to_token_ids(value, fields, place)
    if isinstance(value, list) and all(isinstance(item, dict) for item in value):
        return make_chat(value, fields, place)
    raise PtqError(f"{place} holds neither text, chat messages nor token ids.")


def _logged_reply(fields: Fields) -> Any:
    """The first choice of a server's response: a message, a text, or None."""
    reply = decode_cell(fields.get("response"))
    if isinstance(reply, dict):
        reply = reply.get("body", reply)
    if not isinstance(reply, dict) or is_turn(reply):
        return reply
    choices = reply.get("choices")
    if isinstance(choices, list) and choices and isinstance(choices[0], dict):
        return choices[0].get("message") or choices[0].get("text")
    return None


def _as_turns(value: Any, role: str) -> list[Any]:
    value = decode_turns(value)
    if is_conversation(value):
        return list(value)
    if is_turn(value):
        return [value]
    if isinstance(value, str) and value.strip():
        return [{"role": role, "content": to_text(value)}]
    return []


def _role_of(turn: Any) -> str:
    names = with_plain_names(turn) if isinstance(turn, dict) else {}
    return plain_name(names.get("role") or names.get("from"))


def _find_exchange(fields: Fields, place: str) -> Found | None:
    """A prompt and its answer: Alpaca, prompt/completion and preference records."""
    prompt_column = next((name for name in PROMPT_COLUMNS if name in fields), None)
    answer_column = next((name for name in ANSWER_COLUMNS if name in fields), None)
    if prompt_column is None or answer_column is None:
        return None
    prompt = fields[prompt_column]
    answer = _logged_reply(fields) if answer_column == "response" else fields[answer_column]
    columns = [prompt_column, answer_column]
    for extra in ("input", "context"):
        if extra in fields and isinstance(prompt, str):
            columns.insert(-1, extra)
            if isinstance(fields[extra], str) and fields[extra].strip():
                prompt += "\n\n" + fields[extra]
    turns = _as_turns(answer, "assistant")
    repeats_the_prompt = bool(turns) and _role_of(turns[0]) in ("system", "user", "human")
    if not repeats_the_prompt:
        turns = _as_turns(prompt, "user") + turns
    if not turns:
        return Found("", " and ".join(columns))
    plain_text = None
    if isinstance(fields.get("text"), str):  # the dataset's own rendering
        plain_text = to_text(fields["text"])
    elif isinstance(prompt, str) and isinstance(answer, str):
        is_continuation = prompt[-1:].isspace() or answer[:1].isspace()
        plain_text = to_text(prompt + ("" if is_continuation else "\n\n") + answer)
    return Found(make_chat(turns, fields, place, plain_text), " and ".join(columns))


def _conversations(fields: Fields, path: str = "", depth: int = 1) -> Iterator[tuple[str, list[Any], Fields]]:
    """Every list of turns in a row, with its path and the fields beside it."""
    for name, stored in fields.items():
        value = decode_turns(stored)
        if is_conversation(value):
            yield path + name, value, fields
        elif isinstance(value, dict) and depth < MAX_DEPTH:
            yield from _conversations(with_plain_names(value), f"{path}{name}.", depth + 1)


def _with_reply(turns: list[Any], row: Fields) -> list[Any]:
    if _role_of(turns[-1]) in ("assistant", "gpt"):
        return turns
    reply = row["chosen"] if "chosen" in row and row["chosen"] is not turns else _logged_reply(row)
    replies = _as_turns(reply, "assistant")
    return turns + replies if replies and _role_of(replies[0]) in ("assistant", "gpt") else turns


def _find_conversation(fields: Fields, place: str) -> Found | None:
    found = [entry for entry in _conversations(fields) if entry[0] != "rejected"]
    usual = [entry for entry in found if entry[0].rpartition(".")[2] in (*CHAT_COLUMNS, "conversation", "prompt")]
    candidates = usual[:1] or found
    if not candidates:
        return None
    if len(candidates) > 1:
        paths = ", ".join(path for path, _, _ in candidates)
        raise PtqError(f"{place} has several conversations. Add ,column=NAME to the dataset, with one of: {paths}.")
    path, turns, neighbours = candidates[0]
    return Found(make_chat(_with_reply(turns, fields), neighbours, place), path)


def _find_completion_request(fields: Fields) -> Found | None:
    """A log of the completions endpoint, which applies no template."""
    for name in REQUEST_COLUMNS:
        request = decode_cell(fields.get(name))
        if isinstance(request, dict) and isinstance(request.get("prompt"), str):
            reply = _logged_reply(fields)
            return Found(to_text(request["prompt"] + (reply if isinstance(reply, str) else "")), f"{name}.prompt")
    return None


def find_known_form(fields: Fields, place: str) -> Found | None:
    has_messages = any(fields.get(name) for name in CHAT_COLUMNS)
    if fields.get("input_ids") and not has_messages and not any(name in fields for name in ("text", "content")):
        return Found(_to_record(fields["input_ids"], "input_ids", fields, place), "input_ids")
    exchange = None if has_messages else _find_exchange(fields, place)
    if found := exchange or _find_conversation(fields, place) or _find_completion_request(fields):
        return found
    present = [name for name in USUAL_COLUMNS if name in fields]
    filled = [name for name in present if fields[name]]
    if "chosen" in fields and "rejected" in fields:  # whole transcripts as text
        present.append("chosen")
    if candidates := filled or present:
        return Found(_to_record(fields[candidates[0]], candidates[0], fields, place), candidates[0])
    return None


def ask_for_column(row: Row, problem: str) -> PtqError:
    names = ", ".join(str(name)[:40] for name in islice(row.value, LISTED_COLUMNS))
    return PtqError(f"{row.place} has {problem}. Add ,column=NAME to the dataset, with one of: {names}.")


def _take_column(row: Row, column: str) -> Found:
    """A dotted name reaches into nested objects."""
    fields = with_plain_names(row.value)
    name = plain_name(column)
    while name not in fields:
        outer, _, name = name.partition(".")
        inner = decode_cell(fields.get(outer))
        if not name or not isinstance(inner, dict):
            raise ask_for_column(row, f"no column {column!r}")
        fields = with_plain_names(inner)
    return Found(_to_record(fields[name], name, fields, row.place), column)


def _prose_columns(rows: Sequence[Row]) -> list[str]:
    values = defaultdict(list)
    for row in rows:
        if isinstance(row.value, Mapping):
            for name, value in with_plain_names(row.value).items():
                if isinstance(value, str) and decode_cell(value) is value:
                    values[name].append(value)
    return [name for name, texts in values.items() if is_prose(name, texts)]


def find_records(rows: Iterable[Row], column: str | None) -> Iterator[Found]:
    """Without a `column`: a conversation, a usual text column, or else the one column that holds prose."""
    rows = iter(rows)
    sample: list[Row] = []
    prose_columns = None
    while row := (sample.pop(0) if sample else next(rows, None)):
        if not isinstance(row.value, Mapping):
            yield Found(_to_record(row.value, None, {}, row.place), None)
        elif column:
            yield _take_column(row, column)
        elif found := find_known_form(with_plain_names(row.value), row.place):
            yield found
        else:
            if prose_columns is None:
                sample = list(islice(rows, SAMPLED_ROWS))
                prose_columns = _prose_columns([row, *sample])
            if len(prose_columns) != 1:
                raise ask_for_column(row, "several text columns" if prose_columns else "no column of prose")
            yield _take_column(row, prose_columns[0])
