"""Telling a column of prose from one of ids or labels, by a sample of its values."""

import re
import statistics
from collections.abc import Sequence

ID_OR_LABEL_NAME = re.compile(r"(.*[_\- ])?(id|uuid|guid|key|hash|url|label|class|category|tag|date|timestamp)s?")
# Scripts that are written without spaces: Thai to Myanmar, Khmer, kana and Han.
UNSPACED_CHARACTER = re.compile("[\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]")
CHARACTERS_PER_UNSPACED_WORD = 2
MIN_MEAN_WORDS = 2  # a person's name has this many
MAX_LABEL_WORDS = 5
LOOKED_AT = 2000  # characters of each value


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
