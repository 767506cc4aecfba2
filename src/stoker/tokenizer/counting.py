"""Count the words of a sample, in bounded memory."""

import zlib
from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from stoker.compiled import compiled
from stoker.tokenizer.pretokenize import Bytes, WordSplitter

_LONGEST_WORD = 256  # characters; the unigram trainer is quadratic in this, so only a longer word's start is counted
_MOST_WORDS = 2**21
_BATCH_BYTES = 2**23
_FNV_PRIME = 0x100000001B3


def common_words(texts: Iterable[str], most_bytes: int) -> dict[str, int]:
    """Words and their counts, the commonest first. A trainer's memory follows the bytes of distinct words."""
    words: Counter[str] = Counter()
    for data, edges in _batches(texts):
        table = np.zeros((2 << len(edges).bit_length(), 2), np.int32)
        _count(np.frombuffer(data, np.uint8), edges, table)
        firsts, counts = table[table[:, 1] > 0].T
        for start, end, count in zip(edges[firsts].tolist(), edges[firsts + 1].tolist(), counts.tolist(), strict=True):
            word = data[start:end].decode()[:_LONGEST_WORD]
            words[word] = words.get(word, 0) + count
        if len(words) > _MOST_WORDS:
            words = Counter(_commonest(words, most_bytes))
    return _commonest(words, most_bytes)


def _batches(texts: Iterable[str]) -> Iterator[tuple[bytes, NDArray[np.int64]]]:
    """Some texts end to end, and the edges of their words."""
    splitter, data, edges = WordSplitter("llama3"), bytearray(), [np.zeros(1, np.int64)]
    for text in texts:
        encoded = text.encode()
        edges.append(splitter.edges(np.frombuffer(encoded, np.uint8))[1:] + len(data))
        data += encoded
        if len(data) >= _BATCH_BYTES:
            yield bytes(data), np.concatenate(edges)
            data, edges = bytearray(), edges[:1]
    yield bytes(data), np.concatenate(edges)


@compiled
def _count(data: Bytes, edges: NDArray[np.int64], table: NDArray[np.int32]) -> None:
    """Fill an open-addressed hash table. A row has the number of a word's first occurrence, and its count."""
    mask = len(table) - 1
    for word in range(len(edges) - 1):
        start, length, digest = edges[word], edges[word + 1] - edges[word], 1
        for at in range(start, start + length):
            digest = (digest ^ data[at]) * _FNV_PRIME
        slot = (digest ^ digest >> 32) & mask
        while table[slot, 1]:
            other, same = edges[table[slot, 0]], 0
            if edges[table[slot, 0] + 1] - other == length:
                while same < length and data[start + same] == data[other + same]:
                    same += 1
            if same == length:
                break
            slot = (slot + 1) & mask
        if not table[slot, 1]:
            table[slot, 0] = word
        table[slot, 1] += 1


def _commonest(words: Counter[str], most_bytes: int) -> dict[str, int]:
    kept: dict[str, int] = {}
    # A hash breaks ties, so that the rare words of the first source do not crowd out the last one's.
    for word in sorted(words, key=lambda word: zlib.crc32(word.encode()) - (words[word] << 32))[: _MOST_WORDS // 2]:
        most_bytes -= len(word.encode())
        if most_bytes < 0:
            break
        kept[word] = words[word]
    return kept
