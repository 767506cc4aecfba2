"""Whole examples packed into sequences, and the rows that a run draws from several kinds of data.

A row's extra is the position of each token within its own example or document, so 0 marks where one opens.
"""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.data.mixture import MixtureComponent
from stoker.data.sampler import BatchSource, dropout_seeds, shuffled, take_turns
from stoker.data.shards import TokenStream

Ids = NDArray[np.int64]


class Examples:
    """The examples of a stream as they fit a context. A longer one is cut, and left out if no reply remains.

    A document of plain text among them is split into pieces instead, so that each of its tokens is a target once.
    """

    def __init__(self, stream: TokenStream, context: int, begin: int | None = None) -> None:
        """With `begin`, every piece of a document starts from that token, in place of the one before its targets."""
        self._stream, self._replies, self._begin = stream, stream.replies(), begin
        edges, is_text = stream.edges(), stream.is_text()
        pieces = np.where(is_text, -(-(np.diff(edges) - 1) // context), 1)
        documents = np.repeat(np.arange(len(pieces)), pieces)
        piece_numbers = np.arange(len(documents)) - (np.cumsum(pieces) - pieces)[documents]
        starts, ends, is_text = edges[documents] + piece_numbers * context, edges[documents + 1], is_text[documents]
        stops = np.minimum(ends, starts + context + 1)  # the last token is only a target
        first_reply = self._replies[np.searchsorted(self._replies, starts, "right")]
        kept = is_text | (first_reply < stops)
        self.starts, self.stops, self.is_text = starts[kept], stops[kept], is_text[kept]
        self.documents = documents[kept]  # which document of the stream each one comes from
        self.cut, self.left_out = int(((stops < ends) & ~is_text & kept).sum()), int((~kept).sum())
        self.longest = stream.longest_example() - 1

    def __len__(self) -> int:
        return len(self.starts)

    def __iter__(self) -> Iterator[tuple[Ids, Ids]]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: int) -> tuple[Ids, Ids]:
        """The tokens, and their targets, which are -1 outside the replies."""
        start, stop = int(self.starts[index]), int(self.stops[index])
        ids = self._stream.read(start, stop).astype(np.int64)
        if self._begin is not None and self.is_text[index]:
            ids[0] = self._begin
        in_reply = np.searchsorted(self._replies, np.arange(start + 1, stop), "right") % 2 == 1
        return ids[:-1], np.where(in_reply, ids[1:], -1)

    def shortest_prompt(self) -> list[int]:
        """Up to its first reply. Empty if there is only plain text."""
        starts = self.starts[~self.is_text]
        if not len(starts):
            return []
        stops = np.maximum(starts + 1, self._replies[np.searchsorted(self._replies, starts, "right")])
        shortest = np.argmin(stops - starts)
        return self._stream.read(int(starts[shortest]), int(stops[shortest])).tolist()


def best_fit(lengths: Sequence[int], room: int) -> list[list[int]]:
    """Each row's items. The longest go first, each into the fullest row that takes it (Ding et al. 2024)."""
    rows, by_gap, gaps = list[list[int]](), defaultdict[int, list[list[int]]](list), list[int]()
    for item in sorted(range(len(lengths)), key=lambda item: -lengths[item]):
        if (at := bisect_left(gaps, lengths[item])) < len(gaps):
            row, gap = by_gap[gaps[at]].pop(), gaps[at]
            if not by_gap[gap]:
                del gaps[at]
        else:
            row, gap = [], room
            rows.append(row)
        row.append(item)
        gap -= lengths[item]
        if not by_gap[gap]:
            insort(gaps, gap)
        by_gap[gap].append(row)
    return rows


class PackedRows:
    """The packing is fixed, which changes no example's loss. Each epoch visits every row once, in a new order."""

    def __init__(self, examples: Examples, context: int, seed: int, mixture: Sequence[MixtureComponent] = ()) -> None:
        self._examples, self._context, self._seed = examples, context, seed
        lengths = (examples.stops - examples.starts - 1).tolist()
        ends = [0, *accumulate(each.tokens for each in mixture)] if mixture else [0, examples.stops[-1]]
        self._packs, self._shares = list[list[list[int]]](), list[float]()
        self.sequences = list[int]()  # of each source
        for source, (first, end) in enumerate(pairwise(np.searchsorted(examples.starts, ends).tolist())):
            packs = [[first + item for item in row] for row in best_fit(lengths[first:end], context)]
            self.sequences.append(len(packs))
            if packs:
                self._packs.append(packs)
                self._shares.append(mixture[source].share if mixture else 1.0)
        self.tokens = context * sum(self.sequences)  # of one pass, with the padding
        self.fill = sum(lengths) / self.tokens

    def rows(self, first: int, count: int) -> tuple[NDArray[Any], ...]:
        tokens, targets, positions = np.zeros((3, count, self._context), np.int64)
        targets -= 1
        sources, turns = take_turns(np.arange(first, first + count, dtype=np.uint64), self._shares)
        for source, packs in enumerate(self._packs):
            mine = np.flatnonzero(sources == source)
            for row, pack in zip(mine, shuffled(turns[mine], len(packs), self._seed, source)[0], strict=True):
                at = 0
                for ids, labels in map(self._examples.__getitem__, packs[pack]):
                    here = row, slice(at, at + len(ids))
                    at += len(ids)
                    tokens[here], targets[here], positions[here] = ids, labels, np.arange(len(ids))
        return tokens, targets, dropout_seeds(self._seed, first, count), positions


class WithEnds:
    """For a model whose documents close with a token of their own, where the stream has only the next one's begin."""

    def __init__(self, text: BatchSource, begin: int, end: int) -> None:
        self._text, self._begin, self._end = text, begin, end

    def rows(self, first: int, count: int) -> tuple[NDArray[Any], ...]:
        tokens, targets, keys = self._text.rows(first, count)
        return tokens, np.where(targets == self._begin, self._end, targets), keys


class AsPacked:
    """Rows of text, to go beside packed examples. `separator` and `begin` are those of `CausalLMLoss`."""

    def __init__(self, text: BatchSource, separator: int | None, begin: int | None) -> None:
        self._text, self._separator, self._begin = text, separator, begin

    def rows(self, first: int, count: int) -> tuple[NDArray[Any], ...]:
        tokens, targets, keys = self._text.rows(first, count)
        places = np.arange(tokens.shape[1])
        if self._begin is not None:
            tokens = np.where(places == 0, self._begin, tokens)
        return tokens, targets, keys, places - np.maximum.accumulate((tokens == self._separator) * places, axis=1)


class Blend:
    """Rows from `main`, and at even distances a `share` of them from `other`."""

    def __init__(self, main: BatchSource, other: BatchSource, share: float, seed: int) -> None:
        self._sources, self._shares, self._seed = (other, main), (share, 1 - share), seed

    def rows(self, first: int, count: int) -> tuple[NDArray[Any], ...]:
        sources, turns = take_turns(np.arange(first, first + count, dtype=np.uint64), self._shares)
        drawn = [
            rows.rows(int(mine[0]), len(mine))
            for source, rows in enumerate(self._sources)
            if len(mine := turns[sources == source])
        ]
        order = np.argsort(np.argsort(sources, kind="stable"))
        tokens, targets, _, *extras = (np.concatenate(arrays)[order] for arrays in zip(*drawn, strict=True))
        return tokens, targets, dropout_seeds(self._seed, first, count), *extras
