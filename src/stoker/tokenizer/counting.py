"""Count the words of a sample, in bounded memory."""

import zlib
from collections import Counter
from collections.abc import Iterable
from itertools import pairwise

import numpy as np

from stoker.tokenizer.pretokenize import WordSplitter

_LONGEST_WORD = 256  # characters; the trainers are quadratic in this, so only a longer word's start is counted
_MOST_WORDS = 2**21
_BATCH = 2**16


def common_words(texts: Iterable[str], most_bytes: int) -> dict[str, int]:
    """Words and their counts, the commonest first. A trainer's memory follows the bytes of distinct words."""
    splitter = WordSplitter("llama3")
    words: Counter[str] = Counter()
    for text in texts:
        data = text.encode()
        edges = splitter.edges(np.frombuffer(data, np.uint8))
        for at in range(0, len(edges), _BATCH):
            spans = pairwise(edges[at : at + _BATCH + 1].tolist())
            words.update([data[start:end].decode()[:_LONGEST_WORD] for start, end in spans])
            if len(words) > _MOST_WORDS:
                words = Counter(_commonest(words, most_bytes))
    return _commonest(words, most_bytes)


def _commonest(words: Counter[str], most_bytes: int) -> dict[str, int]:
    kept: dict[str, int] = {}
    # A hash breaks ties, so that the rare words of the first source do not crowd out the last one's.
    for word in sorted(words, key=lambda word: zlib.crc32(word.encode()) - (words[word] << 32))[: _MOST_WORDS // 2]:
        most_bytes -= len(word.encode())
        if most_bytes < 0:
            break
        kept[word] = words[word]
    return kept
