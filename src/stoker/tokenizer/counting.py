"""Count the words of a sample, in bounded memory and on several threads."""

import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from stoker.compiled import compiled
from stoker.tokenizer.pretokenize import Bytes, WordSplitter

_LONGEST_WORD = 256  # characters; the unigram trainer is quadratic in this, so only a longer word's start is counted
_MOST_WORDS = 2**21
_BATCH_BYTES = 2**23
_THREADS = 4  # more would only wait for the one that adds up their counts
_FNV_PRIME = 0x100000001B3
_END_OF_WORD = 0xFF  # a byte that UTF-8 never has

WordCounts = tuple[list[bytes], list[int]]


def common_words(texts: Iterable[str], most_bytes: int) -> dict[str, int]:
    """Return words and their counts, the commonest first. A trainer's memory follows the bytes of distinct words."""
    totals: dict[bytes, int] = {}
    for words, counts in _count_batches(texts):
        for word, count in zip(words, counts, strict=True):
            if len(word) > _LONGEST_WORD:
                word = word.decode()[:_LONGEST_WORD].encode()
            totals[word] = totals.get(word, 0) + count
        if len(totals) > _MOST_WORDS:
            totals = dict(_commonest(totals, most_bytes))
    return {word.decode(): count for word, count in _commonest(totals, most_bytes)}


def _count_batches(texts: Iterable[str]) -> Iterator[WordCounts]:
    """Yield the batches' counts in order. The compiled loops release the GIL, so threads count them side by side."""
    running: deque[Future[WordCounts]] = deque()
    with ThreadPoolExecutor(_THREADS) as pool:
        for batch in _batches(texts):
            if len(running) == _THREADS:
                yield running.popleft().result()
            running.append(pool.submit(_count_batch, batch))
        while running:
            yield running.popleft().result()


def _batches(texts: Iterable[str]) -> Iterator[list[bytes]]:
    batch: list[bytes] = []
    size = 0
    for text in texts:
        batch.append(text.encode())
        size += len(batch[-1])
        if size >= _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _count_batch(texts: list[bytes]) -> WordCounts:
    data = np.frombuffer(b"\0".join(texts), np.uint8)
    gaps = np.cumsum([len(text) + 1 for text in texts[:-1]], dtype=np.int64) - 1
    edges = WordSplitter("llama3").edges(data, gaps)
    # Rows that stay unused cost no memory.
    table = np.zeros(2 << len(edges).bit_length(), np.int32)
    spellings = np.empty(len(data) + len(edges), np.uint8)
    starts, counts = np.zeros((2, len(edges)), np.int64)
    distinct = _count(data, edges, np.append(gaps, -1), table, spellings, starts, counts)
    words = spellings[: starts[distinct]].tobytes().split(bytes([_END_OF_WORD]))
    return words[:distinct], counts[:distinct].tolist()


@compiled
def _count(
    data: Bytes,
    edges: NDArray[np.int64],
    gaps: NDArray[np.int64],
    table: NDArray[np.int32],
    spellings: Bytes,
    starts: NDArray[np.int64],
    counts: NDArray[np.int64],
) -> int:
    """Return the number of distinct words. Word `i` is spelt from `spellings[starts[i]]` on, and has `counts[i]`.

    `table` is an open-addressed hash table of `i + 1`. The bytes at `gaps`, which ends in -1, are not counted.
    """
    mask, distinct, gap = len(table) - 1, 0, 0
    for word in range(len(edges) - 1):
        start, length, digest = edges[word], edges[word + 1] - edges[word], 1
        if start == gaps[gap]:
            gap += 1
            continue
        for at in range(start, start + length):
            digest = (digest ^ data[at]) * _FNV_PRIME
        slot = (digest ^ digest >> 32) & mask
        while table[slot]:
            other, same = starts[table[slot] - 1], 0
            while same < length and data[start + same] == spellings[other + same]:
                same += 1
            if same == length and spellings[other + same] == _END_OF_WORD:
                break
            slot = (slot + 1) & mask
        if not table[slot]:
            first = starts[distinct]
            for at in range(length):
                spellings[first + at] = data[start + at]
            spellings[first + length] = _END_OF_WORD
            distinct += 1
            table[slot], starts[distinct] = distinct, first + length + 1
        counts[table[slot] - 1] += 1
    return distinct


def _commonest(totals: dict[bytes, int], most_bytes: int) -> list[tuple[bytes, int]]:
    counts = np.fromiter(totals.values(), np.int64)
    # A hash breaks ties, so that the rare words of the first source do not crowd out the last one's.
    hashes = np.fromiter(map(zlib.crc32, totals), np.int64)
    order = np.argsort(hashes - (counts << 32), kind="stable")[: _MOST_WORDS // 2]
    fitting = np.cumsum(np.fromiter(map(len, totals), np.int64)[order]) <= most_bytes
    items = list(totals.items())
    return [items[index] for index in order[fitting].tolist()]
