"""A compiled encoder for byte-level BPE and for Stoker's unigram, with the ids of `tokenizers`."""

import threading
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.compiled import compiled
from stoker.tokenizer.definition import Parts, WordRule, spell, unspell
from stoker.tokenizer.pretokenize import Bytes, WordSplitter

Integers = NDArray[np.int64]
Ids = NDArray[np.uint32]
# An open-addressed hash table, (slots, 2): a key, which is -1 in a free slot, and its value.
Table = NDArray[np.int64]

_LONGEST_WORD = 512  # bytes; merging here is quadratic, so a longer word goes to the library
_MEMO_SLOTS = 2**17
_MEMO_BYTES, _MEMO_IDS = 14, 4  # the longest word that is remembered, and its most ids
_MIXER = 0x2545F4914F6CDD1D
_NO_MERGE = 2**62
_UNKNOWN_PENALTY = 10.0  # below the lowest score, as in SentencePiece and `tokenizers`


class FastEncoder:
    def __init__(self, model: Parts, rule: WordRule, library_model: Any) -> None:
        self._splitter, self._library_model = WordSplitter(rule), library_model
        self._unigram = model["type"] == "Unigram"
        vocab, merges = model["vocab"], model.get("merges", [])
        if self._unigram:
            tokens = {spelling.encode(): i for i, (spelling, _) in enumerate(vocab)}
            self._byte_ids = np.arange(1, 257, dtype=np.int64)
        else:
            whole_words = vocab.items() if model["ignore_merges"] else []
            tokens = {data: i for spelling, i in whole_words if (data := unspell(spelling))}
            self._byte_ids = np.array([vocab.get(char, -1) for char in spell(bytes(range(256)))], np.int64)
        self._scores = np.array([score for _, score in vocab] if self._unigram else [0], np.float64)
        self._unknown_score = self._scores.min() - _UNKNOWN_PENALTY

        spellings = np.frombuffer(b"".join(tokens), np.uint8)
        self._trie, self._node_ids = _new_table(len(spellings)), np.full(len(spellings) + 1, -1, np.int64)
        lengths, ids = (np.fromiter(column, np.int64) for column in (map(len, tokens), tokens.values()))
        _fill_trie(self._trie, self._node_ids, spellings, lengths, ids)
        self._merges = _new_table(len(merges))
        triples = np.array([(vocab[a], vocab[b], vocab[a + b]) for a, b in merges], np.int64).reshape(-1, 3)
        _fill_merges(self._merges, triples)
        # A row is one recent word: two integers that hold its bytes, length and count of ids, and then the ids.
        self._memo, self._lock = np.zeros((_MEMO_SLOTS, 2 + _MEMO_IDS // 2), np.int64), threading.Lock()

    def encode(self, text: bytes) -> Ids:
        data = np.frombuffer(text, np.uint8)
        ids, count, word = np.empty(len(data) + _MEMO_IDS, np.uint32), 0, 0
        model = (self._unigram, self._byte_ids, self._trie, self._node_ids, self._merges)
        with self._lock:
            edges = self._splitter.edges(data)
            while True:
                word, count = _encode(
                    data, edges, word, ids, count, self._memo, *model, self._scores, self._unknown_score
                )
                if word == len(edges) - 1:
                    return ids[:count].copy()
                long = text[edges[word] : edges[word + 1]]
                tokens = self._library_model.tokenize(long.decode() if self._unigram else spell(long))
                ids[count : count + len(tokens)] = [token.id for token in tokens]
                word, count = word + 1, count + len(tokens)


def _new_table(entries: int) -> Table:
    return np.full((1 << (2 * entries).bit_length(), 2), -1, np.int64)


@compiled
def _slot(table: Table, first: int, second: int) -> int:
    """Where a pair is, or else the free slot where it belongs."""
    key, mask = first << 32 | second, len(table) - 1
    slot = (first * 1_000_003 + second) * _MIXER >> 32 & mask
    while table[slot, 0] != key and table[slot, 0] != -1:
        slot = (slot + 1) & mask
    return slot


@compiled
def _fill_trie(trie: Table, node_ids: Integers, spellings: Bytes, lengths: Integers, ids: Integers) -> None:
    """Maps a node and a byte to the next node. The root is 0."""
    at, nodes = 0, 1
    for token in range(len(ids)):
        node = 0
        for i in range(at, at + lengths[token]):
            slot = _slot(trie, node, spellings[i])
            if trie[slot, 0] == -1:
                trie[slot, 0], trie[slot, 1] = node << 32 | spellings[i], nodes
                nodes += 1
            node = trie[slot, 1]
        node_ids[node] = ids[token]
        at += lengths[token]


@compiled
def _fill_merges(merges: Table, triples: Integers) -> None:
    """Maps two ids to their merge's rank, in the high half, and the id that it makes."""
    for slot in range(len(merges)):
        merges[slot, 1] = _NO_MERGE
    for rank in range(len(triples)):
        left, right = triples[rank, 0], triples[rank, 1]
        slot = _slot(merges, left, right)
        merges[slot, 0], merges[slot, 1] = left << 32 | right, rank << 32 | triples[rank, 2]


@compiled
def _merge(word: Bytes, byte_ids: Integers, merges: Table, ids: Integers, pending: Integers) -> int:
    """Applies the earliest merge, leftmost first, until none is left. Returns the count of `ids`."""
    count = 0
    for byte in word:
        if byte_ids[byte] >= 0:  # the library drops a byte that has no token
            ids[count] = byte_ids[byte]
            count += 1
    for i in range(count - 1):
        pending[i] = merges[_slot(merges, ids[i], ids[i + 1]), 1]
    while count > 1:
        at, best = 0, pending[0]
        for i in range(1, count - 1):
            if pending[i] < best:
                at, best = i, pending[i]
        if best == _NO_MERGE:
            break
        ids[at] = best & 0xFFFFFFFF
        count -= 1
        for i in range(at + 1, count):
            ids[i], pending[i] = ids[i + 1], pending[i + 1]
        for i in range(max(at - 1, 0), min(at + 1, count - 1)):
            pending[i] = merges[_slot(merges, ids[i], ids[i + 1]), 1]
    return count


@compiled
def _viterbi(
    word: Bytes,
    byte_ids: Integers,
    trie: Table,
    node_ids: Integers,
    scores: NDArray[np.float64],
    unknown_score: float,
    ids: Integers,
    last: Integers,
    best: NDArray[np.float64],
) -> int:
    """The likeliest pieces; of equals, the path whose last piece is longest. Returns the count of `ids`."""
    # The best path to byte `i` scores best[i]. last[i] has its last piece's start, and its id or 0 for bytes.
    for i in range(len(word) + 1):
        best[i] = -np.inf if i else 0.0
    start = 0
    while start < len(word):
        after = start + 1
        while after < len(word) and word[after] & 0xC0 == 0x80:
            after += 1
        node, known = 0, False
        for end in range(start + 1, len(word) + 1):
            node = trie[_slot(trie, node, word[end - 1]), 1]
            if node < 0:
                break
            token = node_ids[node]
            if token >= 0:
                known |= end == after
                if best[start] + scores[token] > best[end]:
                    best[end], last[end] = best[start] + scores[token], start << 32 | token
        if not known and best[start] + unknown_score > best[after]:
            best[after], last[after] = best[start] + unknown_score, start << 32
        start = after
    count, end = 0, len(word)
    while end:
        start, token = last[end] >> 32, last[end] & 0xFFFFFFFF
        for i in range(1 if token else end - start):
            ids[count] = token if token else byte_ids[word[end - 1 - i]]
            count += 1
        end = start
    for i in range(count // 2):
        ids[i], ids[count - 1 - i] = ids[count - 1 - i], ids[i]
    return count


@compiled
def _encode(
    data: Bytes,
    edges: Integers,
    first: int,
    out: Ids,
    count: int,
    memo: Integers,
    unigram: bool,
    byte_ids: Integers,
    trie: Table,
    node_ids: Integers,
    merges: Table,
    scores: NDArray[np.float64],
    unknown_score: float,
) -> tuple[int, int]:
    """Encodes words from `first` on, up to one that is too long. Returns where it stopped, and the new `count`."""
    ids, scratch = np.empty(_LONGEST_WORD + 1, np.int64), np.empty(_LONGEST_WORD + 1, np.int64)
    best, memo_ids = np.empty(_LONGEST_WORD + 1, np.float64), memo.view(np.uint32)
    for word in range(first, len(edges) - 1):
        start, end = edges[word], edges[word + 1]
        if end - start > _LONGEST_WORD:
            return word, count
        head, tail, slot = end - start, 0, -1
        if end - start <= _MEMO_BYTES:
            for i in range(start, min(start + 7, end)):
                head = head << 8 | data[i]
            for i in range(start + 7, end):
                tail = tail << 8 | data[i]
            mixed = (head ^ head >> 29) * _MIXER + tail
            slot = (mixed ^ mixed >> 29) * _MIXER >> 40 & _MEMO_SLOTS - 1
            if memo[slot, 0] == head and memo[slot, 1] >> 3 == tail:
                for i in range(_MEMO_IDS):
                    out[count + i] = memo_ids[slot, 4 + i]
                count += memo[slot, 1] & 7
                continue

        if unigram:
            found = _viterbi(data[start:end], byte_ids, trie, node_ids, scores, unknown_score, ids, scratch, best)
        else:
            node = 0
            for i in range(start, end):
                node = trie[_slot(trie, node, data[i]), 1]
                if node < 0:
                    break
            if node >= 0 and node_ids[node] >= 0:
                ids[0], found = node_ids[node], 1
            else:
                found = _merge(data[start:end], byte_ids, merges, ids, scratch)
        for i in range(found):
            out[count + i] = ids[i]
        count += found
        if slot >= 0 and found <= _MEMO_IDS:
            memo[slot, 0], memo[slot, 1] = head, tail << 3 | found
            for i in range(found):
                memo_ids[slot, 4 + i] = ids[i]
    return len(edges) - 1, count
