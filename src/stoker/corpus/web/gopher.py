"""Gopher's rules of quality and of repetition."""

import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from stoker.compiled import compiled
from stoker.corpus.web.characters import LETTER, PUNCTUATION, Kinds
from stoker.corpus.web.words import Integers, Words, key_of

# By n, the largest share of a document's characters in its commonest n-gram, and in n-grams that came before.
TOP_LIMITS = {2: 0.20, 3: 0.18, 4: 0.16}
REPEAT_LIMITS = {5: 0.15, 6: 0.14, 7: 0.13, 8: 0.12, 9: 0.11, 10: 0.10}

_LIMITS = TOP_LIMITS | REPEAT_LIMITS
_LAST_TOP, _LAST = max(TOP_LIMITS), max(REPEAT_LIMITS)
_PARAGRAPH_BREAK, _LINE_BREAK = re.compile(r"\n\n+"), re.compile(r"\n\n*")
_MULTIPLIER = 0x2545F4914F6CDD1D

TOO_LONG = "gopher: too many words"
MIN_WORDS, MAX_WORDS = 50, 100_000
STOP_WORDS = ("the", "be", "to", "of", "and", "that", "have", "with")

_STOP_KEYS = np.array([key_of(word) for word in STOP_WORDS], np.int64)
_ENGLISH_WORD_LENGTH = (3.0, 10.0)
# Wide enough for Chinese at one end and Greenlandic at the other.
_ANY_WORD_LENGTH = (1.5, 25.0)


def check_length(words: Words) -> str | None:
    count = len(words.kinds) - np.count_nonzero(words.kinds & PUNCTUATION)
    if count < MIN_WORDS:
        return "gopher: too few words"
    return TOO_LONG if count > MAX_WORDS else None


def check_quality(text: str, words: Words, english: bool) -> str | None:
    """The first rule of Rae et al. 2021, appendix A.1.1, that a document breaks, if it passed `check_length`."""
    tokens = len(words.keys)
    count, characters, alphabetic, stop_words = _count(words.lengths, words.keys, words.kinds)
    shortest, longest = _ENGLISH_WORD_LENGTH if english else _ANY_WORD_LENGTH
    if characters / count < shortest:
        return "gopher: words too short"
    if characters / count > longest:
        return "gopher: words too long"
    if text.count("#") / tokens > 0.1:
        return "gopher: too many hash signs"
    ellipses = text.count("...") + text.count("…")
    if ellipses / tokens > 0.1:
        return "gopher: too many ellipses"
    lines = text.splitlines()
    if sum(line.lstrip().startswith(("•", "-")) for line in lines) / len(lines) > 0.9:
        return "gopher: mostly bullet points"
    if ellipses and sum(line.rstrip().endswith(("...", "…")) for line in lines) / len(lines) > 0.3:
        return "gopher: lines end in ellipses"
    # How much punctuation is normal depends on the language, so only English is charged for it.
    if alphabetic / (tokens if english else count) < 0.8:
        return "gopher: too few alphabetic words"
    if english and stop_words.bit_count() < 2:
        return "gopher: too few stop words"
    return None


@compiled
def _count(lengths: Integers, keys: Integers, kinds: Kinds) -> tuple[int, int, int, int]:
    """Words other than punctuation, their characters, those with a letter, and a bit for each stop word seen."""
    count = characters = alphabetic = stop_words = 0
    for word in range(len(keys)):
        if not kinds[word] & PUNCTUATION:
            count += 1
            characters += lengths[word]
            alphabetic += kinds[word] & LETTER != 0
            for bit in range(len(_STOP_KEYS)):
                stop_words |= (keys[word] == _STOP_KEYS[bit]) << bit
    return count, characters, alphabetic, stop_words


def check_repetition(text: str, words: Words) -> str | None:
    """The first rule of Rae et al. 2021, table A1, that a document breaks."""
    for name, parts in (("paragraphs", _PARAGRAPH_BREAK.split(text.strip())), ("lines", _LINE_BREAK.split(text))):
        count, characters = repeats(parts)
        if count / len(parts) > 0.3 or characters / len(text) > 0.2:
            return f"gopher: repeated {name}"
    for (n, limit), characters in zip(_LIMITS.items(), ngram_characters(words), strict=True):
        if characters / len(text) > limit:
            return "gopher: one phrase dominates" if n in TOP_LIMITS else "gopher: repeated phrases"
    return None


def repeats(parts: Sequence[str]) -> tuple[int, int]:
    """How many parts equal an earlier one, and their characters."""
    distinct = set(parts)
    if len(distinct) == len(parts):
        return 0, 0
    return len(parts) - len(distinct), sum(map(len, parts)) - sum(map(len, distinct))


def ngram_characters(words: Words) -> list[int]:
    """The characters that count against each limit, for n from 2 to 10."""
    count = len(words.keys)
    table = np.empty(1 << (4 * count).bit_length(), np.int32)
    firsts, counts = np.empty((2, count), np.int32)
    totals = np.zeros(_LAST + 1, np.int64)
    _measure(
        words.keys, words.lengths, np.arange(count, dtype=np.int64), words.keys.copy(), firsts, counts, table, totals
    )
    return totals[2:].tolist()


@compiled
def _measure(
    keys: Integers,
    lengths: Integers,
    places: Integers,
    grams: Integers,
    firsts: NDArray[np.int32],
    counts: NDArray[np.int32],
    table: NDArray[np.int32],
    totals: Integers,
) -> None:
    """`grams[i]` is the hash of the n words from `places[i]`, and `table` finds the first i with a given hash.

    An n-gram repeats only where the shorter one did, so each round keeps only those places: few, in good text.
    """
    live = len(keys)
    for n in range(2, _LAST + 1):
        while live and places[live - 1] + n > len(keys):
            live -= 1
        size = 1
        while size <= 4 * live:
            size *= 2
        for slot in range(size):
            table[slot] = -1
        top = free = 0
        for i in range(live):
            at = places[i]
            gram = (grams[i] ^ (grams[i] >> 29)) * _MULTIPLIER + keys[at + n - 1]
            grams[i] = gram
            if at < free:
                continue
            slot = (gram >> 20) & (size - 1)
            while table[slot] >= 0 and grams[table[slot]] != gram:
                slot = (slot + 1) & (size - 1)
            first = table[slot]
            if first < 0:
                table[slot], firsts[i], counts[i] = i, i, 1
            elif n <= _LAST_TOP:
                firsts[i] = first
                counts[first] += 1
                if counts[first] > counts[top] or (counts[first] == counts[top] and first < top):
                    top = first
            else:
                # Stepping over a repeat counts no character twice.
                free = at + n
                for word in range(at, free):
                    totals[n] += lengths[word]
        if n <= _LAST_TOP and n <= len(keys):
            # Where nothing repeats, the first n-gram is as common as any.
            at, times = (places[top], counts[top]) if live and counts[top] > 1 else (0, 1)
            for word in range(at, at + n):
                totals[n] += (lengths[word] + (word > at)) * times
            kept = 0
            for i in range(live):
                places[kept], grams[kept] = places[i], grams[i]
                kept += counts[firsts[i]] > 1
            live = kept
