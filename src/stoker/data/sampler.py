"""Training samples as a pure function of the seed, the data and the sample's index.

Each epoch cuts the stream into windows from a new offset, and visits every window once in a new
order. The order is computed and never stored, so the only state to resume is the next index.
"""

import numpy as np
from numpy.typing import NDArray

from stoker.data.shards import TokenStream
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


class Sampler:
    _AHEAD = 4096  # windows located at once; NumPy's overhead would otherwise rival a small GPU step

    def __init__(self, stream: TokenStream, context: int, seed: int) -> None:
        if len(stream) <= context:
            raise StokerError(
                f"The training text is {len(stream):,} tokens long, shorter than one context of {context:,} "
                "and its next token. Add text, or choose a shorter context with --set model.context=N."
            )
        self._stream, self._context = stream, context
        self._seed = _mix(np.array([seed], np.uint64))
        self._per_epoch = max(1, len(stream) // context - 1)
        self._first, self._located = 0, list[int]()

    def _locate(self, indices: Words) -> Words:
        epoch, within = np.divmod(indices, np.uint64(self._per_epoch))
        key = _mix(self._seed + epoch)
        offset = _mix(key) % np.uint64(len(self._stream) - self._per_epoch * self._context)
        return offset + permute(within, self._per_epoch, key) * np.uint64(self._context)

    def windows(self, first: int, count: int) -> NDArray[np.int64]:
        """Samples `first` to `first + count`: (count, context + 1), so that each token has its next."""
        if not self._first <= first <= self._first + len(self._located) - count:
            indices = np.arange(first, first + max(count, self._AHEAD), dtype=np.uint64)
            self._first, self._located = first, self._locate(indices).tolist()
        starts = self._located[first - self._first :][:count]
        return np.array([self._stream.read(start, start + self._context + 1) for start in starts], np.int64)

    def dropout_keys(self, first: int, count: int) -> NDArray[np.int32]:
        """A random word for each sample, from which the model derives its dropout masks."""
        return _mix(np.arange(first, first + count, dtype=np.uint64) ^ ~self._seed).astype(np.int32)
