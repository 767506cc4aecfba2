"""Licence headers and other notices, which different documents share word for word."""

import re
from functools import cache

import numpy as np
from numpy.typing import NDArray

from stoker.compiled import compiled
from stoker.corpus.words import Hashes, Words, words

# A notice runs from one sure word to another, with words of either list between them.
_SURE = (
    "copyright copyrights copyleft license licenses licensed licence licences licensor licensee sublicense spdx "
    "warranty warranties liability liable damage damages merchantability noninfringement redistribute redistribution "
    "redistributions disclaimer gnu gpl gutenberg confidential recipient lizenz urheberrecht licencia licenza licença"
)
_LIKELY = (
    "permission permissions permitted rights reserved terms conditions hereby notice notices granted agreement law "
    "legal patent distribute distributed distribution derivative contributor contributors foundation shall prohibited "
    "covered convey copies trademark donations software entity definition definitions means contract ownership"
)
_LEAST_SURE = 3  # words in a notice
# Words between two of the lists'. A whole licence has longer gaps than a header, so each sure word allows more.
_FIRST_GAP, _MORE_GAP, _LONGEST_GAP = 30, 6, 400
_LEAST_COMMENT = 20  # words

_COMMENTS = re.compile(
    rb"(?:\s*+(?:/\*.*?\*/|<!--.*?-->|\(\*.*?\*\)|\{-.*?-\}|<#.*?#>|--\[\[.*?\]\]|<\?(?:php|xml[^>]*>)"
    rb'|""".*?"""'
    rb"|(?:#(?!include|define|if|pragma|import)|//|--|;|%|!)[^\n]*+))*+",
    re.DOTALL,
)
_BOOK_START = re.compile(rb"\*\*\* ?START OF TH(?:E|IS) PROJECT GUTENBERG[^\n]*")
_BOOK_END = re.compile(rb"\*\*\* ?END OF TH(?:E|IS) PROJECT GUTENBERG")

Mask = NDArray[np.bool_]


@cache
def _vocabulary() -> tuple[Hashes, Mask]:
    """A hash table with no collisions, and whether each entry is a sure word."""
    sure, likely = words(_SURE.encode()).hashes, words(_LIKELY.encode()).hashes
    both = np.concatenate([sure, likely])
    size = next(2**bits for bits in range(8, 20) if len(np.unique(both % np.uint64(2**bits))) == len(both))
    table = np.zeros(size, np.uint64)
    table[both % np.uint64(size)] = both
    return table, np.isin(table, sure)


@compiled
def _mark_notices(hashes: Hashes, start: int, end: int, table: Hashes, is_sure: Mask) -> Mask:
    """The words before `start` and from `end` on, and the legal passages between."""
    marked = np.ones(len(hashes), np.bool_)
    marked[start:end] = False
    first = last = latest = count = 0  # the passage's first and last sure words, and its latest of either list
    for at in range(start, end):
        slot = hashes[at] & np.uint64(len(table) - 1)
        if table[slot] != hashes[at]:
            continue
        if at - latest > min(_FIRST_GAP + _MORE_GAP * count, _LONGEST_GAP):
            count = 0
        latest = at
        if is_sure[slot]:
            if not count:
                first = last = at
            count += 1
            if count >= _LEAST_SURE:
                marked[first if count == _LEAST_SURE else last : at + 1] = True
            last = at
    if marked.all():  # a short text between two notices was taken for a part of them
        marked[start:end] = False
    return marked


def notice_words(text: bytes, found: Words) -> Mask:
    """Which of a text's words are in its opening comments, around a Project Gutenberg book, or in a legal passage."""
    first, last = 0, len(found.hashes)
    comments = _COMMENTS.match(text)
    if comments and comments.end():
        commented = int(np.searchsorted(found.starts, comments.end()))
        first = commented if _LEAST_COMMENT <= commented < last else 0
    if b"PROJECT GUTENBERG" in text:
        if start := _BOOK_START.search(text):
            first = int(np.searchsorted(found.starts, start.end()))
        if end := _BOOK_END.search(text):
            last = max(first, int(np.searchsorted(found.starts, end.start())))
    return _mark_notices(found.hashes, first, last, *_vocabulary())
