"""Show the user what ptq takes from a dataset."""

from collections.abc import Iterable, Iterator

from ptq.calibrate.data.chats import Chat
from ptq.calibrate.data.encoding import Encoder
from ptq.calibrate.data.records import Found, Record
from ptq.util.progress import note

SHOWN_CHARACTERS = 120
SHOWN_IDS = 12
MAX_NOTES = 3


def is_blank(record: Record) -> bool:
    return not record or (isinstance(record, str) and record.isspace())


def _start_of(record: Record) -> str:
    if isinstance(record, list):
        return f"token ids {record[:SHOWN_IDS]}"
    if isinstance(record, Chat):
        # A template's system prompt can be long, and is the same for any data.
        first = next((message for message in record.messages if message["role"] != "system"), record.messages[0])
        return f"chats, through the template, such as {first['role']}: {str(first['content'])[:SHOWN_CHARACTERS]!r}"
    return f"text, such as {record[: 4 * SHOWN_CHARACTERS].strip()[:SHOWN_CHARACTERS]!r}"


def announced(found: Iterable[Found], dataset: str, encoder: Encoder) -> Iterator[Record]:
    """The records as the model will be served them. The first from each column is shown in a note."""
    shown: set[str | None] = set()
    for stored, column in found:
        record = encoder.as_served(stored)
        if column not in shown and len(shown) < MAX_NOTES and not is_blank(record):
            shown.add(column)
            where = f"the column {column} of {dataset}" if column else dataset
            note(f"Reading {where} as {_start_of(record)}.")
        yield record
