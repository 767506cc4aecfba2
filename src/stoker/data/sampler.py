"""Training samples as a pure function of the seed, the data and the sample's index.

Each epoch cuts the stream into windows from a new offset, and visits every window once in a new
order. The order is computed and never stored, so the only state to resume is the next index.
In a weighted mixture each source has its own epochs, and takes its turns at even distances.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from stoker.data.mixture import MixtureComponent
from stoker.data.shards import Tokens, TokenStream
from stoker.errors import StokerError

Words = NDArray[np.uint64]


def _mix(x: Words) -> Words:
    """SplitMix64 (Steele et al. 2014). NumPy's generators may change between releases; this cannot."""
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def permute(index: Words, size: int, key: Words) -> Words:
    """Where each index goes under the permutation of range(size) that its key selects.

    A Feistel network permutes the next power of four; a value past `size` goes through it again.
    """
    bits = ((size - 1).bit_length() + 1) // 2
    half, mask = np.uint64(bits), np.uint64(2**bits - 1)
    index, pending = index.copy(), np.arange(len(index))
    while len(pending):
        left, right, round_key = index[pending] >> half, index[pending] & mask, key[pending]
        for turn in range(4):
            left, right = right, left ^ (_mix(round_key + (right << np.uint64(2)) + np.uint64(turn)) & mask)
        index[pending] = left << half | right
        pending = pending[index[pending] >= size]
    return index


def shuffled(turns: Words, size: int, seed: int, source: int) -> tuple[Words, Words]:
    """The item of `size` that each turn takes, in a new order for each epoch; and that epoch's random word."""
    epoch, within = np.divmod(turns, np.uint64(size))
    key = _mix(_mix(np.array([seed], np.uint64)) + epoch + np.uint64(source << 48))
    return permute(within, size, key), _mix(key)


def dropout_seeds(seed: int, first: int, count: int) -> NDArray[np.int32]:
    """A random word for each sample, from which the model derives its dropout masks."""
    return _mix(np.arange(first, first + count, dtype=np.uint64) ^ ~_mix(np.array([seed], np.uint64))).astype(np.int32)


def take_turns(indices: Words, shares: Sequence[float]) -> tuple[NDArray[np.int64], Words]:
    """The source of each sample, and how many that source has given before.

    The first source takes a sample whenever its share of those so far passes a whole number, the second does so
    among the rest, and so on. After any number of samples, the k-th source is within k of its share.
    """
    sources, turns = np.zeros(len(indices), np.int64), indices.copy()
    for source, share in enumerate(shares[:-1]):
        rate, open_ = share / sum(shares[source:]), sources == source
        before, after = (np.floor((turns[open_] + np.uint64(step)) * rate).astype(np.uint64) for step in (0, 1))
        sources[open_] += after == before
        turns[open_] = np.where(after == before, turns[open_] - before, before)
    return sources, turns


class BatchSource(Protocol):
    """What a trainer draws its batches from."""

    def rows(self, first: int, count: int) -> tuple[NDArray[Any], ...]:
        """Samples `first` to `first + count`: tokens, targets, dropout keys, and any extras for the objective."""
        ...


def windows_in_a_pass(tokens: int, context: int) -> int:
    """Of a text that is read as a ring."""
    return -(-tokens // context)


class Sampler:
    _AHEAD = 4096  # windows located at once; NumPy's overhead would otherwise rival a small GPU step

    def __init__(
        self, stream: TokenStream, context: int, seed: int, mixture: Sequence[MixtureComponent] = (), wrap: bool = False
    ) -> None:
        """With `wrap`, a source is read as a ring, so an epoch has all its tokens. Otherwise it misses the two ends."""
        if len(stream) <= context:
            raise StokerError(
                f"The training text is {len(stream):,} tokens long, shorter than one context of {context:,} "
                "and its next token. Add text, or choose a shorter context with --set model.context=N."
            )
        self._stream, self._context, self._seed, self._wrap = stream, context, seed, wrap
        self._sizes = [each.tokens for each in mixture] or [len(stream)]
        self._shares, self._firsts = [each.share for each in mixture] or [1.0], [0, *accumulate(self._sizes)]
        self._first, self._located = 0, list[tuple[int, int]]()

    def _locate(self, indices: Words) -> list[tuple[int, int]]:
        """Each window's source, and its start within that source."""
        sources, turns = take_turns(indices, self._shares)
        starts = np.empty_like(turns)
        for source, size in enumerate(self._sizes):
            per_epoch, mine = max(1, size // self._context - 1), sources == source
            if self._wrap:
                per_epoch = windows_in_a_pass(size, self._context)
            window, word = shuffled(turns[mine], per_epoch, self._seed, source)
            slack = size - per_epoch * self._context
            offset = word % np.uint64(slack if slack > 0 else size)
            starts[mine] = (offset + window * np.uint64(self._context)) % np.uint64(size)
        return list(zip(sources.tolist(), starts.tolist(), strict=True))

    def _window(self, source: int, start: int) -> Tokens:
        first, size = self._firsts[source], self._sizes[source]
        if size <= self._context:  # too short for a window, so it repeats within one
            return np.resize(np.roll(self._stream.read(first, first + size), -start), self._context + 1)
        stop = start + self._context + 1
        if stop > size:
            end = self._stream.read(first + start, first + size)
            return np.concatenate([end, self._stream.read(first, first + stop - size)])
        return self._stream.read(first + start, first + stop)

    def windows(self, first: int, count: int) -> NDArray[np.int64]:
        """Samples `first` to `first + count`: (count, context + 1), so that each token has its next."""
        if not self._first <= first <= self._first + len(self._located) - count:
            indices = np.arange(first, first + max(count, self._AHEAD), dtype=np.uint64)
            self._first, self._located = first, self._locate(indices)
        return np.array([self._window(*place) for place in self._located[first - self._first :][:count]], np.int64)

    def rows(self, first: int, count: int) -> tuple[NDArray[Any], ...]:
        windows = self.windows(first, count)
        return windows[:, :-1], windows[:, 1:], self.dropout_seeds(first, count)

    def dropout_seeds(self, first: int, count: int) -> NDArray[np.int32]:
        return dropout_seeds(self._seed, first, count)
