"""A seeded sample of a dataset: sequences to calibrate on, and others to validate on.

Each record is ranked by a hash of the seed and its content. Calibration takes records from the top of that order,
and validation from the bottom. So neither depends on the file's order, and validation not on the number of samples.
"""

import hashlib
import heapq
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from ptq.calibrate.data.chats import Chat
from ptq.calibrate.data.describe import announced, is_blank
from ptq.calibrate.data.encoding import MAX_PIECE_CHARACTERS, Encoder, split_text
from ptq.calibrate.data.location import locate
from ptq.calibrate.data.reading import read_records
from ptq.calibrate.data.records import Record
from ptq.calibrate.data.turns import Window, chat_tokens, to_window
from ptq.util.errors import PtqError
from ptq.util.progress import note
from ptq.util.text import counted

CHARACTERS_PER_TOKEN = 16  # a generous bound, to size what is kept of a large dataset
PASSAGE_CHARACTERS_PER_TOKEN = 4  # plain text is cut into records of about one sequence
HELD_OUT_SHARE = 8  # at most one part in so many of a small dataset
HUB_READ_FACTOR = 4  # a Hub dataset may be endless, so it is read only this many times as far as is kept
SEPARATOR = "\n\n"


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


def _in_pieces(records: Iterable[Record], seq_len: int) -> Iterator[Record]:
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


def _to_sequences(records: Iterable[Record], encoder: Encoder, seq_len: int) -> Iterator[list[int]]:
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

    return list(islice(_to_sequences(records(), encoder, seq_len), count)), used


def draw_sequences(
    dataset: str, encoder: Encoder, samples: int, held_out: int, seq_len: int, seed: int
) -> tuple[list[Tensor], list[Window]]:
    """Up to `samples` sequences to calibrate on, and up to `held_out` others."""
    location = locate(dataset)
    sequence_characters = seq_len * CHARACTERS_PER_TOKEN
    small_size = HELD_OUT_SHARE * held_out * sequence_characters  # a dataset under this is kept whole
    top = _TopRanked(max((samples + held_out) * sequence_characters, small_size))
    bottom = _TopRanked(held_out * sequence_characters)
    found = read_records(location, "train", PASSAGE_CHARACTERS_PER_TOKEN * seq_len)
    size = 0
    record_count = 0
    for entry in _rank(_in_pieces(announced(found, location.name, encoder), seq_len), seed):
        top.add(entry)
        if location.is_local or size < small_size:
            bottom.add(entry._replace(rank=-entry.rank))
        size += entry.size
        record_count += 1
        if not location.is_local and size >= max(HUB_READ_FACTOR * samples * sequence_characters, small_size):
            break
    found.close()

    if size < small_size:
        everything = list(_to_sequences([entry.record for entry in top.in_order()], encoder, seq_len))
        boundary = len(everything) - min(held_out, max(1, len(everything) // HELD_OUT_SHARE))
        calibration = everything[:boundary][:samples]
        validation = everything[boundary:]
    else:
        validation, used = _take(bottom.in_order(), held_out, encoder, seq_len)
        calibration, _ = _take([entry for entry in top.in_order() if entry.rank not in used], samples, encoder, seq_len)

    if not calibration and not validation:
        raise PtqError(f"{dataset} holds no text. Pass a dataset that does, or --dataset self.")
    if samples and not calibration:
        raise PtqError(f"{dataset} is too small to hold any back for validation. Add text, or pass --no-validate.")
    if len(calibration) < samples:
        note(f"{dataset} gives {counted(len(calibration), 'sequence')}, short of the {samples} wanted.")
    elif samples:
        note(f"Drew {counted(samples, 'sequence')} at random from {counted(record_count, 'record')} of {dataset}.")
    if len(validation) < held_out:
        note(f"{dataset} is small, so only {counted(len(validation), 'sequence')} can be held out for validation.")
    return list(map(torch.tensor, calibration)), list(map(to_window, validation))
