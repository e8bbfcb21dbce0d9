"""Records to sequences of tokens: a seeded sample for calibration, or windows by the papers' protocol."""

import hashlib
import heapq
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ptq.calibrate.data.location import locate
from ptq.calibrate.data.reading import read_records
from ptq.calibrate.data.records import Chat, Record
from ptq.util.errors import PtqError, first_line
from ptq.util.progress import note

CHARACTERS_PER_TOKEN = 16  # a generous bound, to size what is kept of a large source
SEPARATOR = "\n\n"


def set_chat_options(tokenizer: Any, options: Mapping[str, Any]) -> None:
    """Have every use of the tokenizer's template see these variables, such as enable_thinking."""
    for name in options:
        if name not in str(tokenizer.chat_template or ""):
            raise PtqError(
                f"The model's chat template has no variable {name!r}, so that --chat-option would do nothing."
            )
    if options:
        tokenizer.apply_chat_template = partial(tokenizer.apply_chat_template, **options)


def _encode(record: Record, tokenizer: Any) -> list[int]:
    if isinstance(record, Chat):
        try:
            record = tokenizer.apply_chat_template(record.messages, tools=record.tools, tokenize=False)
        except Exception as error:  # a template may raise anything
            raise PtqError(f"The model's chat template cannot render a conversation ({first_line(error)}).") from error
    if isinstance(record, str):
        return list(tokenizer(record, add_special_tokens=False, verbose=False).input_ids)
    return list(record)


def opening_tokens(tokenizer: Any) -> list[int]:
    """What the tokenizer puts ahead of any text: the BOS token, or nothing."""
    first = tokenizer("a").input_ids[:1]
    return list(first) if first == [tokenizer.bos_token_id] else []


def _draw(records: Iterable[Record], seed: int, budget: int, most: int | None) -> tuple[list[Record], int]:
    """A random sample of about `budget` characters, whatever the order of the records, and their number."""
    kept: list[tuple[int, int, int, Record]] = []
    size = count = read = 0
    for count, record in enumerate(filter(lambda r: r.strip() if isinstance(r, str) else r, records), 1):
        text = f"{seed}{record}"
        rank = int.from_bytes(hashlib.blake2b(text.encode(errors="replace"), digest_size=8).digest())
        heapq.heappush(kept, (rank, count, len(text), record))
        size, read = size + len(text), read + len(text)
        while size - kept[0][2] >= budget:
            size -= heapq.heappop(kept)[2]
        if most and read >= most:
            break
    return [entry[3] for entry in sorted(kept, reverse=True)], count


def _sequences(records: Iterable[Record], tokenizer: Any, length: int) -> Iterator[list[int]]:
    """Texts run on from one to the next and fill sequences. A conversation or a list of ids starts its own sequence."""
    opening, gap = opening_tokens(tokenizer), _encode(SEPARATOR, tokenizer)
    room = length - len(opening)
    running: list[int] = []
    for record in records:
        tokens = _encode(record, tokenizer)
        if isinstance(record, str):
            running += (gap if running else []) + tokens
            whole = len(running) // room * room
            yield from (opening + running[start : start + room] for start in range(0, whole, room))
            running = running[whole:]
        else:
            yield from (tokens[start : start + length] for start in range(0, len(tokens), length))
    if running:
        yield opening + running


def draw_sequences(
    source: str, tokenizer: Any, samples: int, held_out: int, length: int, seed: int
) -> tuple[list[Tensor], list[Tensor]]:
    """Sequences to calibrate on, and others to validate on."""
    location, wanted = locate(source), samples + held_out
    budget = wanted * length * CHARACTERS_PER_TOKEN
    # A Hub dataset may be endless, so only its beginning is drawn from.
    most = None if location.is_local else 4 * budget
    records, count = _draw(read_records(location, "train", 4 * length), seed, budget, most)
    sequences = [
        torch.tensor(sequence)
        for _, sequence in zip(range(wanted), _sequences(records, tokenizer, length), strict=False)
    ]
    if not sequences:
        raise PtqError(f"{source} holds no text. Pass a source that does, or --dataset self.")
    if len(sequences) < wanted:
        if samples and held_out and len(sequences) < 2:
            raise PtqError(f"{source} is too short to hold any back for validation. Add text, or pass --no-validate.")
        samples = min(samples, len(sequences) - min(held_out, max(1, len(sequences) // 8)))
        note(f"{source} gives {len(sequences)} sequences, short of the {wanted} wanted. All are used.")
    else:
        note(f"Drew {wanted} sequences at random from the {count:,} records read from {source}. The rest is not used.")
    return sequences[:samples], sequences[samples:]


def evaluation_windows(source: str, tokenizer: Any, length: int, most: int | None) -> list[Tensor]:
    """Records are joined by a blank line and tokenized whole. Windows do not overlap, and a partial one is dropped."""
    location, records, size = locate(source), [], 0
    for record in read_records(location, "test"):
        records.append(record)
        size += len(str(record))
        if most and size > (most + 1) * length * CHARACTERS_PER_TOKEN:
            break
    if all(isinstance(record, str) for record in records):
        tokens = tokenizer(SEPARATOR.join(map(str, records)), verbose=False).input_ids
    else:
        tokens = [token for record in records if record for token in _encode(record, tokenizer)]
    count = len(tokens) // length
    if not count:
        raise PtqError(
            f"{source} has {len(tokens)} tokens, short of one window of {length}. Add text or lower --seq-len."
        )
    if not most and len(tokens) % length:
        note(f"The last {len(tokens) % length:,} of {len(tokens):,} tokens fill no window, and are not scored.")
    if most and count < most:
        note(f"{source} fills {count} windows, not {most}.")
    return list(torch.tensor(tokens[: count * length]).view(count, length)[:most])


def check_token_ids(sequences: Iterable[Tensor], vocabulary: int) -> None:
    for sequence in sequences:
        if sequence.min() < 0 or sequence.max() >= vocabulary:
            raise PtqError(f"The data has token ids outside the model's 0..{vocabulary - 1}. Use its own tokenizer.")
