"""Text as a sequence of hashed words, for comparing and classifying documents.

Case, punctuation and spacing are ignored. In scripts that are written without spaces, each character is a word.
"""

import unicodedata
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.compiled import compiled

Hashes = NDArray[np.uint64]

_TABLED = 0x20000  # later code points are nearly all ideographs
_UNSPACED = [
    (0x0E00, 0x109F),  # Thai, Lao, Tibetan, Myanmar
    (0x1780, 0x17FF),  # Khmer
    (0x1950, 0x1AAF),  # Tai scripts
    (0x1B00, 0x1B7F),  # Balinese
    (0x3040, 0x9FFF),  # kana and ideographs
    (0xA000, 0xA48F),  # Yi
    (0xA980, 0xAADF),  # Javanese, Cham, Tai Viet
    (0xF900, 0xFAFF),  # compatibility ideographs
    (0xFF66, 0xFF9F),  # half-width kana
]
_PRIME = np.uint64(0x9E3779B97F4A7C15)


class Words(NamedTuple):
    hashes: Hashes
    starts: NDArray[np.int32]  # in bytes
    ends: NDArray[np.int32]


@cache
def _table(size: int) -> NDArray[np.int32]:
    """For each code point: 0 between words, its lower case inside a word, or minus itself if it is a word alone."""
    table = np.zeros(size, np.int32)
    for point in range(size):
        category = unicodedata.category(chr(point))
        if category[0] in "LMN":
            table[point] = ord(chr(point).lower()[0])
        elif category == "So":
            table[point] = -point
    for first, last in _UNSPACED:
        table[first : last + 1] = -np.abs(table[first : last + 1])
    return table


@compiled
def mix(x: np.uint64) -> np.uint64:
    """SplitMix64's finaliser."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


@compiled
def _split(text: NDArray[np.uint8], table: NDArray[np.int32]) -> tuple[Hashes, NDArray[np.int32], NDArray[np.int32]]:
    most = 2 * len(text) // 3 + 2  # at worst a letter, then a symbol of two bytes
    hashes, starts, ends = np.empty(most, np.uint64), np.empty(most, np.int32), np.empty(most, np.int32)
    count, at, inside = 0, 0, False
    while at < len(text):
        point, size = int(text[at]), 1
        if point >= 0x80:
            size = 2 if point < 0xE0 else 3 if point < 0xF0 else 4
            point &= 0xFF >> (size + 1)
            for more in range(1, size):
                point = point << 6 | text[at + more] & 0x3F
        letter = int(table[point]) if point < len(table) else -point
        if letter:
            if letter < 0 or not inside:
                hashes[count], starts[count] = 0, at
                count += 1
            hashes[count - 1] = (hashes[count - 1] + np.uint64(abs(letter))) * _PRIME
            ends[count - 1] = at + size
        inside = letter > 0
        at += size
    for word in range(count):
        hashes[word] = mix(hashes[word])
    return hashes[:count], starts[:count], ends[:count]


def words(text: bytes) -> Words:
    """`text` must be valid UTF-8."""
    return Words(*_split(np.frombuffer(text, np.uint8), _table(128 if text.isascii() else _TABLED)))


@compiled
def ngrams(hashes: Hashes, n: int) -> Hashes:
    """A hash of each run of `n` words."""
    out = np.empty(max(0, len(hashes) - n + 1), np.uint64)
    for first in range(len(out)):
        total = np.uint64(n)
        for word in range(first, first + n):
            total = total * _PRIME + hashes[word]
        out[first] = mix(total)
    return out
