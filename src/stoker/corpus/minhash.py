"""MinHash (Broder 1997) over runs of five words, with locality-sensitive hashing to find the pairs to compare.

Two signatures agree in a share of their places that estimates the Jaccard similarity s of the two sets of runs. A pair
is compared if it agrees in a whole band, which happens with probability 1 - (1 - s⁶)²¹: 0.93 at 0.7, and 0.998 at 0.8.

A licence header would make short files alike, so pairs are found by their text without such notices. A notice is only
guessed at, and so a document goes only if all of its text is similar too.
"""

import numpy as np
import xxhash
from numpy.typing import NDArray

from stoker.compiled import compiled
from stoker.corpus.notices import notice_words
from stoker.corpus.words import Hashes, mix, ngrams, words

PLACES, BANDS, BAND_PLACES = 128, 21, 6
RUN_WORDS = 5
LEAST_WORDS = 10  # in a shorter document, punctuation or case may be most of the meaning
SHORT_WORDS = 25  # and in one shorter than this, a single word may be
UNSIGNED = np.full(PLACES, 2**32 - 1, np.uint32)  # the minimum over no runs
SKETCH = 2 * PLACES + 1
NO_SKETCH = np.full(SKETCH, 2**32 - 1, np.uint32)

_MOST_CANDIDATES = 256  # that one document is compared with, so that a huge family of pages takes linear time

Signatures = NDArray[np.uint16]  # (documents, PLACES or SKETCH): the low bits are enough to compare minima
Indices = NDArray[np.int64]


@compiled
def minima(runs: Hashes) -> NDArray[np.uint32]:
    low, high = np.empty(PLACES, np.uint32), np.empty(PLACES, np.uint32)
    for place in range(PLACES):
        word = mix(np.uint64(place + 1))
        low[place], high[place] = word | np.uint64(1), word >> np.uint64(32) | np.uint64(1)
    least = UNSIGNED.copy()
    for run in runs:
        a, b = np.uint32(run), np.uint32(run >> np.uint64(32))
        for place in range(PLACES):
            least[place] = min(least[place], np.uint32(np.uint32(a * low[place]) + np.uint32(b * high[place])))
    return least


def sketch(text: bytes) -> NDArray[np.uint32]:
    """(SKETCH,): the signature of the text without its notices, that of all of it, and 1 if the first is of few words.

    That of a text in pieces is the minimum of theirs.
    """
    found = words(text)
    if len(found.hashes) < LEAST_WORDS:
        return NO_SKETCH
    runs, in_notice = ngrams(found.hashes, RUN_WORDS), notice_words(text, found)
    own_words = len(in_notice) - int(np.count_nonzero(in_notice))
    if own_words in (0, len(in_notice)):
        own_words = len(in_notice)
        own = whole = minima(runs)
    elif own_words < LEAST_WORDS:  # so little counts as the same only if it is so exactly, with its punctuation
        first, last = np.flatnonzero(~in_notice)[[0, -1]]
        start = found.ends[first - 1] if first else 0
        end = found.starts[last + 1] if last + 1 < len(in_notice) else len(text)
        digest = xxhash.xxh3_64_intdigest(b"".join(text[start:end].split()))
        own, whole = minima(np.array([digest], np.uint64)), minima(runs)
    else:
        own, whole = minima(ngrams(found.hashes[~in_notice], RUN_WORDS)), minima(runs)
    result = np.empty(SKETCH, np.uint32)
    result[:PLACES], result[PLACES:-1], result[-1] = own, whole, own_words < SHORT_WORDS
    return result


@compiled
def band_keys(signatures: Signatures) -> Hashes:
    """(BANDS, documents)"""
    keys = np.zeros((BANDS, len(signatures)), np.uint64)
    for document in range(len(signatures)):
        for place in range(BANDS * BAND_PLACES):
            band = place // BAND_PLACES
            keys[band, document] = mix(keys[band, document] + np.uint64(signatures[document, place]) + np.uint64(1))
    return keys


@compiled
def _agreement(signatures: Signatures, a: int, b: int) -> float:
    """Where a document has two signatures, the lesser of their agreements."""
    least = PLACES
    for first in range(0, signatures.shape[1] - 1, PLACES):
        same = 0
        for place in range(first, first + PLACES):
            same += signatures[a, place] == signatures[b, place]
        least = min(least, same)
    return least / PLACES


@compiled
def _differ_in_few_words(sketches: Signatures, a: int, b: int) -> bool:
    """Whether one of the two is short, and their words are not the same."""
    return bool(sketches[a, -1] or sketches[b, -1]) and not (sketches[a, :PLACES] == sketches[b, :PLACES]).all()


@compiled
def similar_pairs(signatures: Signatures, keys: Hashes, order: Indices, threshold: float) -> Indices:
    """Pairs that share a key and are similar, enough of them to connect all such. `order` sorts the keys."""
    pairs, candidates, count = [(0, 0)], np.empty(_MOST_CANDIDATES, np.int64), 0
    for rank, document in enumerate(order):
        if rank and keys[document] != keys[order[rank - 1]]:
            count = 0
        before = len(pairs)
        for candidate in candidates[: min(count, _MOST_CANDIDATES)]:
            if _agreement(signatures, candidate, document) >= threshold:
                pairs.append((candidate, document))
        if len(pairs) == before:
            candidates[count % _MOST_CANDIDATES] = document
            count += 1
    return np.array(pairs)[1:]


@compiled
def _root(parents: Indices, node: int) -> int:
    while parents[node] != node:
        parents[node] = parents[parents[node]]
        node = parents[node]
    return node


@compiled
def connect(parents: Indices, pairs: Indices) -> None:
    """Join the pairs' families. Afterwards each document's parent is the first of its family."""
    for pair in range(len(pairs)):
        a, b = _root(parents, pairs[pair, 0]), _root(parents, pairs[pair, 1])
        parents[max(a, b)] = min(a, b)
    for node in range(len(parents)):
        parents[node] = parents[parents[node]]


@compiled
def choose_originals(
    signatures: Signatures,
    families: Indices,
    order: Indices,
    fixed: NDArray[np.bool_],
    only_fixed: bool,
    threshold: float,
) -> tuple[Indices, NDArray[np.float32]]:
    """For each document, the most similar earlier one that repeats no other, and their similarity; or itself, if
    none reaches the threshold. A `fixed` one repeats none. With `only_fixed`, no other is an original. Otherwise a
    short document repeats only one with the same words. `signatures` are whole sketches.

    A family may be a chain whose ends have little in common, so belonging to one is no reason to go.
    """
    originals, similarities = np.arange(len(families)), np.ones(len(families), np.float32)
    staying, count = np.empty(_MOST_CANDIDATES, np.int64), 0
    for document in order:
        if families[document] == document:
            count = 0
        best = threshold - 1e-9
        for candidate in staying[: 0 if fixed[document] else min(count, _MOST_CANDIDATES)]:
            share = _agreement(signatures, candidate, document)
            if share > best and (only_fixed or not _differ_in_few_words(signatures, candidate, document)):
                best = share
                originals[document], similarities[document] = candidate, share
        if originals[document] == document and (fixed[document] or not only_fixed):
            staying[count % _MOST_CANDIDATES] = document
            count += 1
    return originals, similarities
