"""Sequences of tokens from a dataset: a seeded sample to calibrate and validate on, or windows for perplexity.

For a sample, each record is ranked by a hash of the seed and its content. Calibration takes records from the top of
that order, and validation from the bottom. So neither depends on the file's order, and validation not on the number of
samples. Windows follow the papers' protocol: records are joined by a blank line and tokenized as one text.
"""

import hashlib
import heapq
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ptq.data.chats import Chat
from ptq.data.dataset import Dataset
from ptq.data.encoding import MAX_PIECE_CHARACTERS, Encoder, Window, chat_tokens, split_text, to_window
from ptq.data.reading import read_records
from ptq.data.records import Found, Record
from ptq.util.messages import PtqError, note
from ptq.util.numbers import counted

SHOWN_CHARACTERS = 120
SHOWN_IDS = 12
MAX_NOTES = 3
CHARACTERS_PER_TOKEN = 16  # a generous bound, to size what is kept of a large dataset
PASSAGE_CHARACTERS_PER_TOKEN = 4  # plain text is cut into records of about one sequence
HELD_OUT_SHARE = 8  # at most one part in so many of a small dataset
HUB_READ_FACTOR = 4  # a Hub dataset may be endless, so it is read only this many times as far as is kept
SEPARATOR = "\n\n"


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


def announced(found: Iterable[Found], dataset: Dataset, encoder: Encoder) -> Iterator[Record]:
    """The records as the model will be served them. The first from each column is shown in a note."""
    shown: set[str | None] = set()
    for stored, column in found:
        record = encoder.as_served(stored)
        if column not in shown and len(shown) < MAX_NOTES and not is_blank(record):
            shown.add(column)
            where = f"the column {column} of {dataset.name}" if column else dataset.name
            note(f"Reading {where} as {_start_of(record)}.")
        yield record


class Ranked(NamedTuple):
    rank: int
    number: int  # settles ties between equal records
    size: int
    record: Record


class _TopRanked:
    """Keeps the highest-ranked records, up to about `budget` characters."""

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.heap: list[Ranked] = []
        self.size = 0

    def add(self, entry: Ranked) -> None:
        heapq.heappush(self.heap, entry)
        self.size += entry.size
        while self.heap and self.size - self.heap[0].size >= self.budget:
            self.size -= heapq.heappop(self.heap).size

    def in_order(self) -> list[Ranked]:
        return sorted(self.heap, reverse=True)


def in_pieces(records: Iterable[Record], seq_len: int) -> Iterator[Record]:
    """So that one huge record is sampled as a file of text is, and never tokenized whole."""
    ids_per_piece = seq_len * max(1, MAX_PIECE_CHARACTERS // 4 // seq_len)
    for record in records:
        if isinstance(record, str):
            yield from split_text(record)
        elif isinstance(record, list):
            yield from (record[start : start + ids_per_piece] for start in range(0, len(record), ids_per_piece))
        else:
            yield record


def _rank(records: Iterable[Record], seed: int) -> Iterator[Ranked]:
    for number, record in enumerate(record for record in records if not is_blank(record)):
        text = f"{seed}{record}"
        digest = hashlib.blake2b(text.encode(errors="replace"), digest_size=8).digest()
        yield Ranked(int.from_bytes(digest), number, len(text), record)


def _chat_sequences(chat: Chat, encoder: Encoder, seq_len: int) -> Iterator[list[int]]:
    """The template opens the first. The later ones of a long conversation open as any text does."""
    tokens = chat_tokens(chat, encoder)
    opening: list[int] = []
    while part := list(islice(tokens, seq_len - len(opening))):
        yield opening + part
        opening = encoder.opening


def to_sequences(records: Iterable[Record], encoder: Encoder, seq_len: int) -> Iterator[list[int]]:
    """Texts run on from one to the next. A conversation or a list of ids starts its own sequence."""
    room = seq_len - len(encoder.opening)
    if room < 1:
        raise PtqError(f"The tokenizer opens each text with {len(encoder.opening)} tokens. Raise --seq-len.")
    separator = encoder.encode(SEPARATOR)
    pending: list[int] = []
    for record in records:
        if isinstance(record, Chat):
            yield from _chat_sequences(record, encoder, seq_len)
        elif isinstance(record, list):
            yield from (record[start : start + seq_len] for start in range(0, len(record), seq_len))
        else:
            if pending:
                pending += separator
            pending += encoder.encode(record)
            while len(pending) >= room:
                yield encoder.opening + pending[:room]
                pending = pending[room:]
    if pending:
        yield encoder.opening + pending


def _take(entries: Iterable[Ranked], count: int, encoder: Encoder, seq_len: int) -> tuple[list[list[int]], set[int]]:
    """Up to `count` sequences, and the ranks of the records that they came from."""
    used = set()

    def records() -> Iterator[Record]:
        for entry in entries:
            used.add(abs(entry.rank))
            yield entry.record

    return list(islice(to_sequences(records(), encoder, seq_len), count)), used


def draw_sequences(
    dataset: Dataset, encoder: Encoder, samples: int, held_out: int, seq_len: int, seed: int
) -> tuple[list[Tensor], list[Window]]:
    """Up to `samples` sequences to calibrate on, and up to `held_out` others."""
    sequence_characters = seq_len * CHARACTERS_PER_TOKEN
    small_size = HELD_OUT_SHARE * held_out * sequence_characters  # a dataset under this is kept whole
    top = _TopRanked(max((samples + held_out) * sequence_characters, small_size))
    bottom = _TopRanked(held_out * sequence_characters)
    found = read_records(dataset, "train", PASSAGE_CHARACTERS_PER_TOKEN * seq_len)
    size = 0
    record_count = 0
    for entry in _rank(in_pieces(announced(found, dataset, encoder), seq_len), seed):
        top.add(entry)
        if dataset.is_local or size < small_size:
            bottom.add(entry._replace(rank=-entry.rank))
        size += entry.size
        record_count += 1
        if not dataset.is_local and size >= max(HUB_READ_FACTOR * samples * sequence_characters, small_size):
            break
    found.close()

    if size < small_size:
        everything = list(to_sequences([entry.record for entry in top.in_order()], encoder, seq_len))
        boundary = len(everything) - min(held_out, max(1, len(everything) // HELD_OUT_SHARE))
        calibration = everything[:boundary][:samples]
        validation = everything[boundary:]
    else:
        validation, used = _take(bottom.in_order(), held_out, encoder, seq_len)
        calibration, _ = _take([entry for entry in top.in_order() if entry.rank not in used], samples, encoder, seq_len)

    if not calibration and not validation:
        raise PtqError(f"{dataset.name} holds no text. Pass a dataset that does, or --dataset self.")
    if samples and not calibration:
        raise PtqError(f"{dataset.name} is too small to hold any back for validation. Add text, or pass --no-validate.")
    if len(calibration) < samples:
        note(f"{dataset.name} gives {counted(len(calibration), 'sequence')}, short of the {samples} wanted.")
    elif samples:
        note(f"Drew {counted(samples, 'sequence')} at random from {counted(record_count, 'record')} of {dataset.name}.")
    if len(validation) < held_out:
        note(f"{dataset.name} is small, so only {counted(len(validation), 'sequence')} can be held out for validation.")
    return list(map(torch.tensor, calibration)), list(map(to_window, validation))


def _read_start(dataset: Dataset, encoder: Encoder, characters: int | None) -> tuple[list[Record], bool]:
    """The first records, of about so many characters. Also returns whether the dataset may go on."""
    found = read_records(dataset, "test", text_limit=characters)
    records = []
    size = 0
    for record in announced(found, dataset, encoder):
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


def _first_tokens(dataset: Dataset, encoder: Encoder, wanted: int | None) -> list[int]:
    """At least `wanted`, if there are so many; all for None."""
    characters = None if wanted is None else wanted * CHARACTERS_PER_TOKEN
    while True:
        records, has_more = _read_start(dataset, encoder, characters)
        tokens = _tokenize(records, encoder, wanted)
        if wanted is None or characters is None or len(tokens) >= wanted or not has_more:
            return tokens
        characters *= 4


def evaluation_windows(
    dataset: Dataset, encoder: Encoder, seq_len: int, most: int | None, opening: list[int] | None = None
) -> list[Window]:
    """Windows do not overlap, and a partial one is dropped. Each starts with `opening`, if that is given."""
    # One window more is read, since the last tokens before a cut may differ from those of the whole text.
    tokens = _first_tokens(dataset, encoder, None if most is None else (most + 1) * seq_len)
    opening = opening or []
    if tokens[: len(opening)] == opening:
        tokens = tokens[len(opening) :]
    length = seq_len - len(opening)
    count = len(tokens) // length if length > 0 else 0
    if count == 0:
        raise PtqError(
            f"{dataset.name} has {counted(len(tokens), 'token')}, short of one window of {seq_len}. "
            "Add text or lower --seq-len."
        )
    if most is None and len(tokens) % length:
        note(f"The last {len(tokens) % length:,} of {len(tokens):,} tokens fill no window, and are not scored.")
    if most is not None and count < most:
        note(f"{dataset.name} fills {counted(count, 'window')}, not {most}.")
    starts = range(0, min(count, most or count) * length, length)
    return [to_window(opening + tokens[start : start + length]) for start in starts]
