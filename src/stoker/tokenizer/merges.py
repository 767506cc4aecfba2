"""BPE's training (Sennrich et al. 2016): merge the commonest pair of neighbours, again and again.

The words lie end to end as a linked list of symbols, and each pair keeps the places where it occurs. A merge visits
only those places. It can only lower the counts of the pairs that there were before, so a heap of stale counts, each
checked when it comes to the top, finds the commonest. It holds only the pairs above a floor, which falls when none is
left.
"""

import heapq
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.compiled import compiled

Integers = NDArray[np.int64]
Index = int | np.int64
Places = NDArray[np.int32]  # narrow, since a merge spends its time waiting for these rows

# The columns of the table of places. PAIR is the pair that begins at the place, and -1 stands for none.
_SYMBOL, _BEFORE, _AFTER, _WEIGHT, _PAIR = range(5)
# The columns of the table of pairs. A pair's places are a linked list of occurrences, from FIRST to LAST.
_LEFT, _RIGHT, _COUNT, _FIRST, _LAST = range(5)
_PLACE, _NEXT = range(2)  # of the table of occurrences


def learn_merges(
    tokens: list[str],
    symbols: Integers,
    lengths: Integers,
    counts: Integers,
    limit: int,
    allowed: Callable[[str, str], bool] | None = None,
    ties_by_spelling: bool = False,
) -> list[tuple[str, str]]:
    """Up to `limit` merges of pairs that occur at least twice. Of equals, that of the earliest tokens wins.

    `symbols` are the words end to end, as indices into `tokens`. `lengths` and `counts` have an entry for each word.
    """
    tokens, known = list(tokens), set(tokens)
    places = _places(symbols, lengths, counts)
    # Each merge at a place removes a symbol, and adds at most two occurrences. Rows that stay unused cost no memory.
    pairs = np.empty((3 * len(places), 5), np.int64)
    occurrences = np.empty((3 * len(places), 2), np.int32)
    used = np.zeros(2, np.int64)  # the rows of those two tables
    index = np.full((2, len(tokens) + limit), -1, np.int64)
    _count_pairs(places, _by_left_symbol(places), pairs, occurrences, used, index)

    heap: list[tuple[int, Any, Any, int]] = []
    floor = int(pairs[: used[0], _COUNT].max(initial=0)) + 1  # most pairs are rare, and stay out of the heap

    def push_from(first: int) -> None:
        common = first + np.flatnonzero(pairs[first : used[0], _COUNT] >= floor)
        for pair, (left, right, count) in zip(common.tolist(), pairs[common, :_FIRST].tolist(), strict=True):
            if ties_by_spelling:
                heapq.heappush(heap, (-count, tokens[left], tokens[right], pair))
            else:
                heapq.heappush(heap, (-count, left, right, pair))

    merges: list[tuple[str, str]] = []
    while len(merges) < limit and (heap or floor > 2):
        if not heap:
            floor = max(2, floor // 4)
            push_from(0)
            continue
        stale_count, left_key, right_key, pair = heapq.heappop(heap)
        left, right, count = pairs[pair, :_FIRST].tolist()
        if count != -stale_count:
            if count >= floor:
                heapq.heappush(heap, (-count, left_key, right_key, pair))
            continue
        halves = tokens[left], tokens[right]
        joined = "".join(halves)
        if joined in known or (allowed and not allowed(*halves)):
            continue
        merges.append(halves)
        tokens.append(joined)
        known.add(joined)
        first_new = int(used[0])
        _merge(pair, len(tokens) - 1, places, pairs, occurrences, used, index)
        push_from(first_new)
    return merges


def _places(symbols: Integers, lengths: Integers, counts: Integers) -> Places:
    places = np.full((len(symbols), 5), -1, np.int32)
    places[:, _SYMBOL] = symbols
    places[:, _BEFORE] = np.arange(len(symbols)) - 1
    places[:, _AFTER] = np.arange(len(symbols)) + 1
    places[:, _WEIGHT] = np.repeat(counts, lengths)
    ends = np.cumsum(lengths[lengths > 0])
    places[ends - lengths[lengths > 0], _BEFORE] = -1
    places[ends - 1, _AFTER] = -1
    return places


def _by_left_symbol(places: Places) -> Integers:
    """The places where a pair begins. The narrowest type makes the sort a radix sort."""
    starts = np.flatnonzero(places[:, _AFTER] >= 0)
    symbols = places[starts, _SYMBOL]
    return starts[np.argsort(symbols.astype(np.min_scalar_type(symbols.max(initial=0))), kind="stable")]


@compiled
def _add_occurrence(
    place: Index, newest: Index, places: Places, pairs: Integers, occurrences: Any, used: Integers, index: Integers
) -> None:
    """Count the pair that begins at `place`, one of whose symbols is `newest`.

    Pairs are met one such symbol at a time, so `index` finds a pair by its other symbol, and no hash table is needed.
    """
    left, right = places[place, _SYMBOL], places[places[place, _AFTER], _SYMBOL]
    side, other = (0, right) if left == newest else (1, left)
    pair, occurrence = index[side, other], used[1]
    if pair >= 0 and pairs[pair, _LEFT] == left and pairs[pair, _RIGHT] == right:
        occurrences[pairs[pair, _LAST], _NEXT] = occurrence
    else:
        pair = index[side, other] = used[0]
        used[0] += 1
        pairs[pair, _LEFT], pairs[pair, _RIGHT], pairs[pair, _COUNT], pairs[pair, _FIRST] = left, right, 0, occurrence
    occurrences[occurrence, _PLACE], occurrences[occurrence, _NEXT] = place, -1
    used[1] += 1
    pairs[pair, _LAST] = occurrence
    pairs[pair, _COUNT] += places[place, _WEIGHT]
    places[place, _PAIR] = pair


@compiled
def _count_pairs(
    places: Places, starts: Integers, pairs: Integers, occurrences: Any, used: Integers, index: Integers
) -> None:
    for place in starts:
        _add_occurrence(place, np.int64(places[place, _SYMBOL]), places, pairs, occurrences, used, index)


@compiled
def _merge(
    pair: int, symbol: int, places: Places, pairs: Integers, occurrences: Any, used: Integers, index: Integers
) -> None:
    """Replace the pair by `symbol` wherever it still stands, from left to right."""
    occurrence = pairs[pair, _FIRST]
    while occurrence >= 0:
        place = np.int64(occurrences[occurrence, _PLACE])
        occurrence = occurrences[occurrence, _NEXT]
        if places[place, _PAIR] != pair:
            continue
        before, second, weight = places[place, _BEFORE], places[place, _AFTER], places[place, _WEIGHT]
        after = places[second, _AFTER]
        if after >= 0:
            pairs[places[second, _PAIR], _COUNT] -= weight
            places[after, _BEFORE] = place
        places[place, _SYMBOL], places[place, _AFTER] = symbol, after
        places[place, _PAIR] = places[second, _PAIR] = -1
        if before >= 0:
            pairs[places[before, _PAIR], _COUNT] -= weight
            _add_occurrence(np.int64(before), symbol, places, pairs, occurrences, used, index)
        if after >= 0:
            _add_occurrence(place, symbol, places, pairs, occurrences, used, index)
    pairs[pair, _COUNT] = 0
