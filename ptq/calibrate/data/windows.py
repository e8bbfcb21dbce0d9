"""Windows for perplexity, by the papers' protocol: records are joined by a blank line and tokenized as one text."""

from itertools import islice
from typing import Any

from ptq.calibrate.data.chats import Chat
from ptq.calibrate.data.describe import announced
from ptq.calibrate.data.draw import CHARACTERS_PER_TOKEN, SEPARATOR
from ptq.calibrate.data.encoding import Encoder
from ptq.calibrate.data.location import Location, locate
from ptq.calibrate.data.reading import read_records
from ptq.calibrate.data.records import Record
from ptq.calibrate.data.turns import Window, chat_tokens, to_window
from ptq.util.errors import PtqError
from ptq.util.progress import note
from ptq.util.text import counted


def _read_start(location: Location, encoder: Encoder, characters: int | None) -> tuple[list[Record], bool]:
    """The first records, of about so many characters. Also returns whether the dataset may go on."""
    found = read_records(location, "test", text_limit=characters)
    records = []
    size = 0
    for record in announced(found, location.name, encoder):
        if characters is not None and not isinstance(record, Chat):
            record = record[: characters - size]
        records.append(record)
        size += len(str(record))
        if characters is not None and size >= characters:
            found.close()
            return records, True
    return records, False


def _tokenize(records: list[Any], encoder: Encoder, most: int | None) -> list[int]:
    if all(isinstance(record, str) for record in records):
        return list(encoder.tokenizer(SEPARATOR.join(records), verbose=False).input_ids)
    tokens: list[int] = []
    for record in records:
        if isinstance(record, Chat):
            tokens += islice(chat_tokens(record, encoder), most)
        else:
            tokens += encoder.encode(record) if isinstance(record, str) else record
    return tokens


def _first_tokens(location: Location, encoder: Encoder, wanted: int | None) -> list[int]:
    """At least `wanted`, if there are so many; all for None."""
    characters = None if wanted is None else wanted * CHARACTERS_PER_TOKEN
    while True:
        records, has_more = _read_start(location, encoder, characters)
        tokens = _tokenize(records, encoder, wanted)
        if wanted is None or characters is None or len(tokens) >= wanted or not has_more:
            return tokens
        characters *= 4


def evaluation_windows(
    dataset: str, encoder: Encoder, seq_len: int, most: int | None, opening: list[int] | None = None
) -> list[Window]:
    """Windows do not overlap, and a partial one is dropped. Each starts with `opening`, if that is given."""
    # One window more is read, since the last tokens before a cut may differ from those of the whole text.
    tokens = _first_tokens(locate(dataset), encoder, None if most is None else (most + 1) * seq_len)
    opening = opening or []
    if tokens[: len(opening)] == opening:
        tokens = tokens[len(opening) :]
    length = seq_len - len(opening)
    count = len(tokens) // length if length > 0 else 0
    if count == 0:
        raise PtqError(
            f"{dataset} has {counted(len(tokens), 'token')}, short of one window of {seq_len}. "
            "Add text or lower --seq-len."
        )
    if most is None and len(tokens) % length:
        note(f"The last {len(tokens) % length:,} of {len(tokens):,} tokens fill no window, and are not scored.")
    if most is not None and count < most:
        note(f"{dataset} fills {counted(count, 'window')}, not {most}.")
    starts = range(0, min(count, most or count) * length, length)
    return [to_window(opening + tokens[start : start + length]) for start in starts]
