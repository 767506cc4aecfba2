"""Split text into words and punctuation, much as spaCy does for English.

FineWeb applied Gopher's thresholds to such words, so a comma counts as one and "don't" as two. Each run between
spaces loses marks from its two ends, and what remains is cut at hyphens and the like unless it is a web address.
"""

# Numba compiles a test of membership far more slowly than the comparisons.
# ruff: noqa: SIM109

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.compiled import compiled
from stoker.corpus.web.characters import (
    ALONE,
    CLOSES,
    DENSE,
    DENSE_WORD,
    DIGIT,
    LETTER,
    LOWER,
    OPENS,
    PUNCTUATION,
    QUOTE,
    SPACE,
    UNSPACED,
    UNSPACED_WORD,
    UPPER,
    Codes,
    Kinds,
    characters_of,
)

Integers = NDArray[np.int64]

_DOT, _COMMA, _HYPHEN, _PLUS, _STAR, _CARET, _TILDE, _PERCENT, _DOLLAR = map(ord, ".,-+*^~%$")
_COLON, _SLASH, _LESS, _EQUALS, _GREATER, _QUESTION, _HASH, _AT, _UNDERSCORE = map(ord, ":/<=>?#@_")
_APOSTROPHE, _CURLY_APOSTROPHE, _EN_DASH, _EM_DASH, _SMALL_S, _CAPITAL_S = map(ord, "'’–—sS")

_NO_SPACES = DENSE | UNSPACED

_WHOLE = (
    "Mr. Mrs. Ms. Messrs. Dr. Prof. St. Mt. Jr. Gen. Gov. Sen. Rep. Rev. Adm. Co. co. Corp. Inc. Ltd. Bros. Ph.D. "
    "e.g. E.g. i.e. I.e. vs. a.m. p.m. Jan. Feb. Mar. Apr. Jun. Jul. Aug. Sep. Sept. Oct. Nov. Dec. "
    "and/or C++ '' 's ’s 'em ’em :) :( ;) :-) :-( ;-) ): (: :/ 8) <3"
)
ABBREVIATIONS = _WHOLE.split() + [f"{letter}." for letter in "abcdefghijklmnopqrstuvwxyz"]
CONTRACTIONS = ["n't", "'ll", "'re", "'ve", "'d", "'m"]
UNITS = ["km", "m", "cm", "mm", "nm", "in", "ft", "kg", "g", "mg", "lb", "oz", "mph", "K", "M", "G", "T"]
UNITS += ["kb", "mb", "gb", "KB", "MB", "GB", "TB"]


class Words(NamedTuple):
    starts: Integers
    lengths: Integers
    keys: Integers  # Equal words have equal keys.
    kinds: Kinds  # The union of a word's characters' kinds, with PUNCTUATION only if they all are.


_MULTIPLIER = 0x5851F42D4C957F2D


def key_of(word: str) -> int:
    """The key that `split_words` gives to this word."""
    key = 0
    for character in word:
        key = (key + ord(character) + 1) * _MULTIPLIER
        key = (key + 2**63) % 2**64 - 2**63
        key ^= key >> 32
    return key


def _keys(words: list[str]) -> Integers:
    return np.array([key_of(word) for word in words], np.int64)


_ABBREVIATIONS, _UNITS = _keys(ABBREVIATIONS), _keys(UNITS)
_CONTRACTIONS = _keys(CONTRACTIONS + [ending.replace("'", "’") for ending in CONTRACTIONS])
_LONGEST_LISTED = max(map(len, ABBREVIATIONS))


def split_words(text: str) -> Words:
    codes, kinds = characters_of(text)
    begins = np.zeros(len(codes) + 1, np.bool_)
    _mark_beginnings(codes, kinds, begins)
    size = np.count_nonzero(begins) + 1
    starts, lengths, keys = np.empty(size, np.int64), np.empty(size, np.int64), np.empty(size, np.int64)
    word_kinds = np.empty(size, np.uint16)
    _describe(codes, kinds, begins, starts, lengths, keys, word_kinds)
    return Words(starts[1:], lengths[1:], keys[1:], word_kinds[1:])


@compiled
def _extend(key: int, code: int) -> int:
    key = (key + code + 1) * _MULTIPLIER
    return key ^ (key >> 32)


@compiled
def _is_listed(codes: Codes, start: int, end: int, listed: Integers) -> bool:
    if end - start > _LONGEST_LISTED:
        return False
    key = 0
    for at in range(start, end):
        key = _extend(key, codes[at])
    found = False
    for other in listed:
        found |= other == key
    return found


@compiled
def _prefix(codes: Codes, kinds: Kinds, start: int, end: int) -> int:
    """The length of the mark that comes off the front, or 0."""
    if kinds[start] & OPENS or (codes[start] == _PLUS and not (start + 1 < end and kinds[start + 1] & DIGIT)):
        return 1
    at = start
    while at < end and codes[at] == _DOT:
        at += 1
    return at - start if at - start > 1 else 0


@compiled
def _suffix(codes: Codes, kinds: Kinds, start: int, end: int) -> int:
    """The length of the mark or unit that comes off the end, or 0."""
    last = codes[end - 1]
    if kinds[end - 1] & CLOSES:
        return 1
    if end - start < 2:
        return 0
    before, kind = codes[end - 2], kinds[end - 2]
    if last == _DOT:
        at = end - 1
        while at > start and codes[at - 1] == _DOT:
            at -= 1
        if at < end - 1:
            return end - at
        if kind & (LOWER | DIGIT | CLOSES) or before == _PERCENT or before == _HYPHEN or before == _PLUS:
            return 1
        return 1 if end - start > 2 and kind & kinds[end - 3] & UPPER else 0
    if (last == _SMALL_S or last == _CAPITAL_S) and (before == _APOSTROPHE or before == _CURLY_APOSTROPHE):
        return 2
    if kind & DIGIT and (last == _PLUS or last == _PERCENT or last == _DOLLAR):
        return 1
    for size in range(1, min(4, end - start) if kinds[end - 1] & LETTER else 0):
        if kinds[end - size - 1] & DIGIT and _is_listed(codes, end - size, end, _UNITS):
            return size
    return 0


@compiled
def _is_address(codes: Codes, kinds: Kinds, start: int, end: int) -> bool:
    """Whether a host name, such as example.org, comes first or after a scheme or a user."""
    dotted, lower, size = False, True, 0
    at = start
    while at < end:
        code = codes[at]
        if code == _AT or (code == _COLON and at + 2 < end and codes[at + 1] == _SLASH and codes[at + 2] == _SLASH):
            at += 0 if code == _AT else 2
            dotted, lower, size = False, True, 0
        elif code == _DOT and size > 0:
            dotted, lower, size = True, True, 0
        elif kinds[at] & (LETTER | DIGIT) or code == _HYPHEN or code == _UNDERSCORE:
            lower = lower and kinds[at] & LOWER != 0
            size += 1
        else:
            port = code == _COLON and at + 1 < end and kinds[at + 1] & DIGIT != 0
            if port or code == _SLASH or code == _QUESTION or code == _HASH:
                break
            return False
        at += 1
    return dotted and lower and size > 1


@compiled
def _infix(codes: Codes, kinds: Kinds, at: int, end: int) -> int:
    """The length of the mark that divides a word at `at`, which is not its first character, or 0."""
    if kinds[at] & ALONE:
        return 1
    if at + 1 == end:
        return 0
    code, before, after = codes[at], kinds[at - 1], kinds[at + 1]
    if code == _DOT:
        stop = at + 1
        while stop < end and codes[stop] == _DOT:
            stop += 1
        return stop - at if stop > at + 1 or (before & (LOWER | QUOTE) and after & (UPPER | QUOTE)) else 0
    if code == _COMMA:
        return 1 if before & after & LETTER else 0
    arithmetic = code == _PLUS or code == _HYPHEN or code == _STAR or code == _CARET
    if arithmetic and before & DIGIT and (after & DIGIT or codes[at + 1] == _HYPHEN):
        return 1
    if not before & (LETTER | DIGIT):
        return 0
    if code == _HYPHEN or code == _EM_DASH:
        stop = at + 1
        while stop < min(at + 3, end - 1) and codes[stop] == code:
            stop += 1
        return stop - at if kinds[stop] & LETTER else 0
    divides = code == _EN_DASH or code == _TILDE or code == _COLON or code == _SLASH or _LESS <= code <= _GREATER
    return 1 if divides and after & LETTER else 0


@compiled
def _mark_run(codes: Codes, kinds: Kinds, start: int, end: int, begins: NDArray[np.bool_]) -> None:
    """Mark the words in a run that has no spaces."""
    while start < end:
        begins[start] = True
        if _is_listed(codes, start, end, _ABBREVIATIONS):
            return
        front = _prefix(codes, kinds, start, end)
        start += front
        if start == end:
            return
        begins[start] = True
        if front and _is_listed(codes, start, end, _ABBREVIATIONS):
            return
        back = _suffix(codes, kinds, start, end)
        if not front and not back:
            break
        if back:
            end -= back
            begins[end] = True
    if end - start < 2 or _is_address(codes, kinds, start, end):
        return
    for size in range(2, min(4, end - start)):
        if kinds[end - size - 1] & LETTER and _is_listed(codes, end - size, end, _CONTRACTIONS):
            end -= size
            begins[end] = True
            break
    at = start + 1
    while at < end:
        size = 0 if kinds[at] & LETTER else _infix(codes, kinds, at, end)
        if size:
            begins[at] = True
            if at + size < end:
                begins[at + size] = True
        at += max(size, 1)


@compiled
def _mark_beginnings(codes: Codes, kinds: Kinds, begins: NDArray[np.bool_]) -> None:
    # These loops have no branches, so that they vectorise.
    if len(kinds):
        begins[0] = kinds[0] & SPACE == 0
    before, here, marks = kinds[:-1], kinds[1:], begins[1:]
    for at in range(len(here)):
        marks[at] = (before[at] & (SPACE | _NO_SPACES) != 0) & (here[at] & SPACE == 0)
    # Only a run with something besides letters can hold more than one word.
    done = 0
    for at in range(len(kinds)):
        kind = kinds[at]
        if (kind & (SPACE | LETTER) != 0) & (kind & _NO_SPACES == 0) or at < done:
            continue
        start, script = at, kind & _NO_SPACES
        done = at + 1
        if script:
            begins[start] = True
            stop = min(len(kinds), at + (DENSE_WORD if script == DENSE else UNSPACED_WORD))
            while done < stop and kinds[done] & script:
                begins[done] = False
                done += 1
            continue
        while done < len(kinds) and not kinds[done] & (SPACE | _NO_SPACES):
            done += 1
        if done == at + 1 and kind & CLOSES:
            begins[at] = True
            continue
        while not begins[start]:
            start -= 1
        _mark_run(codes, kinds, start, done, begins)


@compiled
def _describe(
    codes: Codes,
    kinds: Kinds,
    begins: NDArray[np.bool_],
    starts: Integers,
    lengths: Integers,
    keys: Integers,
    word_kinds: Kinds,
) -> None:
    """Fill in the words from index 1. Spaces write to index 0, since a branch at each word would cost more."""
    word = key = union = length = 0
    for at in range(len(codes)):
        word += begins[at]
        same = 0 if begins[at] else -1
        key = _extend(key & same, codes[at])
        union = (union & same) | (kinds[at] ^ PUNCTUATION)
        length = (length & same) + 1
        to = np.uint64(word * (kinds[at] & SPACE == 0))
        starts[to], lengths[to], keys[to], word_kinds[to] = at + 1 - length, length, key, union ^ PUNCTUATION
